//! Exporting a session, and opening a bundle as a session that can only be read.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use super::{Home, Session};
use crate::error::{Context, Error, Result};
use crate::policy::Size;
use crate::store::{Id, Pack};
use crate::sys::fs;
use crate::text::Text;
use crate::trace::Key;
use crate::trace::bundle::{self, Manifest};
use crate::workspace::Filter;

const UNPACK_LIMIT: Size = Size(8 << 30);

/// Nothing in it has been checked, but for the manifest's signature. Its files go when it is dropped.
pub struct Bundle {
    pub session: Session,
    pub manifest: Manifest,
    /// To compare with the manifest's. `None` if only the trace was unpacked.
    pub objects: Option<Id>,
    pub limit: Size,
    pub opened_by: Home,
    _scratch: Scratch,
}

/// A folder in the state folder, which is removed when it is dropped, or after a kill, by the next command to make one.
pub(super) struct Scratch {
    folder: tempfile::TempDir,
    _lock: File,
}

impl Scratch {
    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

impl Home {
    pub fn open_bundle(&self, path: &Path, with_content: bool) -> Result<Bundle> {
        let named = |error: Error| Error { message: format!("{}: {error}", Text::from(path)), ..error };
        let packed = File::open(path).context("cannot read it").map_err(named)?;
        self.unpack(packed, with_content).map_err(named)
    }

    pub(super) fn unpack(&self, packed: File, with_content: bool) -> Result<Bundle> {
        let limit = std::env::var("PINFOLD_UNPACK_LIMIT").ok().map(|size| size.parse()).transpose();
        let limit = limit.context("cannot use $PINFOLD_UNPACK_LIMIT")?.unwrap_or(UNPACK_LIMIT);
        let scratch = self.scratch_folder()?;
        let mut home = Self::open(scratch.path())?;
        home.pack = Some(Pack::new(tempfile::tempfile_in(scratch.path()).context("cannot unpack it")?).into());
        let (trace, store) = (scratch.path().join("trace"), home.store());
        let unpacked = bundle::unpack(packed, &trace, with_content.then_some(&store), limit)?;
        let manifest = Manifest::parse(&unpacked.manifest)?;
        let session = home.session_named(manifest.head.session.parse()?);
        std::fs::create_dir(session.folder())
            .and_then(|()| std::fs::rename(trace, session.trace_path()))
            .context("cannot unpack it")?;
        Ok(Bundle {
            session,
            manifest,
            objects: with_content.then_some(unpacked.objects),
            limit,
            opened_by: self.clone(),
            _scratch: scratch,
        })
    }

    pub(super) fn scratch_folder(&self) -> Result<Scratch> {
        let make = || {
            let parent = self.root().join("scratch");
            std::fs::create_dir_all(&parent)?;
            // Keeps a new folder from being swept before it is locked.
            let turn = File::open(&parent)?;
            turn.lock()?;
            for left in std::fs::read_dir(&parent)?.flatten().map(|entry| entry.path()) {
                if File::open(&left).is_ok_and(|folder| folder.try_lock().is_ok()) {
                    let _ = fs::remove_path(&left);
                }
            }
            let folder = tempfile::tempdir_in(parent)?;
            let lock = File::open(folder.path())?;
            lock.lock().map(|()| Scratch { folder, _lock: lock })
        };
        make().context("cannot write to the state folder")
    }

    pub(super) fn check_not_unpacked(&self) -> Result<()> {
        if self.is_unpacked() { Err(Error::new("a bundle can only be read, or replayed")) } else { Ok(()) }
    }
}

impl Session {
    /// Writes the session's bundle, with its steps so far.
    pub fn export(&self, out: impl Write) -> Result<()> {
        self.home.check_not_unpacked()?;
        let (header, standing) = (self.header()?, self.standing()?);
        // A ceiling whose file has gone hides nothing new.
        if let Ok(bounded) = self.bounded(&header, &standing) {
            self.check_kept_out(&header, standing.tree, &bounded.policy)?;
        }
        // The base of a session that began from another was made under that one's policy.
        let (store, rules) = (self.home.store(), Filter::new(&header.policy.workspace, header.source.as_path()));
        let hidden =
            header.from.as_ref().map(|_| rules?.first_kept_out(&store, &store.root_of(header.base.tree)?, &|_| false));
        if let Some(path) = hidden.transpose().context("cannot read the base")?.flatten() {
            return Err(Error::new(format!("the history of {} has {path}, which its policy keeps out", self.name)));
        }
        self.write_bundle(out, true)
    }

    pub(super) fn write_bundle(&self, out: impl Write, with_base: bool) -> Result<()> {
        let (header, key) = (self.header()?, Key::load(&self.home.key_path())?);
        bundle::pack(out, &self.trace_path(), &header, &self.contents(&header)?, &key, with_base)
    }
}
