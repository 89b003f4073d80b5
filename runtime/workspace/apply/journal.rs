//! Makes a merge's edits in the source, all of them or none.
//!
//! Everything new is first written to a staging folder, so a full disk stops it before the source is
//! touched. Then each edit is two renames: what is there goes to `old-N` in the staging folder, and
//! `new-N` takes its place. Which of those two exist says how far it got, and how to go back.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Gid, Mode, Stat, Uid, renameat};
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::in_place;
use super::staging::{self, Plan, Route};
use super::target::{SourceTarget, Stamp, changed};
use crate::store::merge::{Edit, Present};
use crate::store::{Contents, Id, Kind, copy_and_hash};
use crate::sys::fs;
use crate::sys::lock::Lock;
use crate::sys::process::{self, CloneFlags};
use crate::text::Text;
use crate::workspace::workers::Workers;

/// Past this many files, one sync of the file system beats a sync of each.
const MOST_SYNCED_SINGLY: usize = 32;

/// The right to write to one source, and the record of a write that is under way.
pub struct Journal {
    folder: PathBuf,
    lock: Lock,
}

#[derive(Serialize, Deserialize)]
struct Places {
    source: Text,
    staging: Text,
    /// The staging folders of mounts inside the source.
    #[serde(default)]
    on_mounts: Vec<Text>,
}

impl Places {
    fn stagings(&self) -> impl Iterator<Item = &Path> {
        [&self.staging].into_iter().chain(&self.on_mounts).map(Text::as_path)
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Move {
    path: Text,
    old: Option<Stamp>,
    new: Option<Stamp>,
    /// For a folder that stays: its mode before and after.
    modes: Option<(u32, u32)>,
    #[serde(default)]
    route: Route,
}

impl Journal {
    /// Waits for any other write to `source`. `journals` is a folder in the state folder.
    pub fn lock(journals: &Path, source: &Path) -> io::Result<Self> {
        let folder = journals.join(format!("{:.32}", Id::of(&Text::from(source))));
        Ok(Self { lock: Lock::take(&folder.with_extension("lock"))?, folder })
    }

    /// The journals of writes that were cut short. One that is being finished is waited for.
    pub fn unfinished(journals: &Path) -> impl Iterator<Item = Self> {
        let folders = std::fs::read_dir(journals)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
            .filter(|path| path.extension().is_none());
        folders.filter_map(|folder| {
            let path = folder.with_extension("lock");
            let lock =
                if folder.join("moves").exists() { Lock::take(&path).ok()? } else { Lock::try_take(&path).ok()?? };
            Some(Self { lock, folder })
        })
    }

    /// Makes the edits. `receipt` is handed back by [`Self::settle`] if this process dies once they are made.
    pub fn write(
        &self,
        target: &SourceTarget,
        contents: &Contents,
        edits: &[Edit],
        receipt: &impl Serialize,
    ) -> io::Result<()> {
        std::fs::create_dir(&self.folder)?;
        let Plan { folders, routes } = staging::plan(&self.folder, target, edits)?;
        let mut paths = folders.iter().map(|path| Text::from(path.as_path()));
        let (source, staging) = (target.path.as_path().into(), paths.next().unwrap_or_default());
        self.save("places", &Places { source, staging, on_mounts: paths.collect() })?;
        let mut stagings = Vec::new();
        for path in &folders {
            rustix::fs::mkdir(path, Mode::RWXU)?;
            stagings.push(fs::open_trusted_folder(path)?);
        }
        let syncs_each = edits.len() <= MOST_SYNCED_SINGLY;
        let (source, seen, root) = (target.root.as_fd(), &*target.seen.borrow(), rustix::fs::fstat(&target.root)?);
        let moves = Workers::new().map(edits.iter().zip(routes).enumerate().collect(), |(index, (edit, route))| {
            let staging = stagings[route.staging].as_fd();
            if route.in_place {
                in_place::save(source, &edit.path, staging, index)?;
            }
            let mut owners = edit.path.as_path().ancestors().filter_map(|path| seen.get(&Text::from(path)));
            let owner = owners.next().unwrap_or(&root);
            let staged = stage(staging, contents, index, edit, seen.get(&edit.path), owner, syncs_each)?;
            Ok(Move { route, ..staged })
        })?;
        stagings.iter().try_for_each(if syncs_each { rustix::fs::fsync } else { rustix::fs::syncfs })?;
        self.save("receipt", receipt)?;
        self.save("moves", &moves)?;

        let commit = || {
            let made = moves.iter().enumerate().try_for_each(|(index, one)| {
                one.make(source, stagings[one.route.staging].as_fd(), index)
                    .map_err(|error| io::Error::other(format!("{}: {error}", one.path)))
            });
            let synced = made.and_then(|()| match syncs_each {
                true => moves
                    .iter()
                    .filter_map(|one| fs::open_folder(&target.root, &one.path.parent()).ok())
                    .try_for_each(|folder| File::from(folder).sync_all()),
                false => Ok(stagings.iter().try_for_each(rustix::fs::syncfs)?),
            });
            synced.and_then(|()| self.save("done", &())).or_else(|error| self.take_back().and(Err(error)))
        };
        let needed: Vec<_> = stagings.iter().map(AsFd::as_fd).chain([source]).collect();
        self.out_of_reach_of_signals(&needed, commit)
    }

    /// If the last write was cut short, puts the source back as it was. If it was complete, returns its receipt.
    pub fn settle<R: DeserializeOwned>(&self) -> io::Result<Option<R>> {
        if self.folder.join("done").exists() { self.load("receipt") } else { self.take_back().map(|()| None) }
    }

    /// Forgets a write that has been settled.
    pub fn close(&self) -> io::Result<()> {
        let places: Option<Places> = self.load("places")?;
        // First, or a later recovery would take the missing staging folder for edits that were made.
        fs::remove_path(&self.folder.join("moves"))?;
        places.iter().flat_map(Places::stagings).try_for_each(fs::remove_path)?;
        fs::remove_path(&self.folder)
    }

    fn take_back(&self) -> io::Result<()> {
        let (Some(places), Some(moves)) = (self.load::<Places>("places")?, self.load::<Vec<Move>>("moves")?) else {
            return Ok(());
        };
        let Ok(root) = fs::open_trusted_folder(places.source.as_path()) else { return Ok(()) };
        let mut stagings = Vec::new();
        for path in places.stagings() {
            stagings.push(match fs::open_trusted_folder(path) {
                Err(error) if fs::is_gone(&error) => None,
                staging => Some(staging?),
            });
        }
        for (index, one) in moves.iter().enumerate().rev() {
            if let Some(Some(staging)) = stagings.get(one.route.staging) {
                one.take_back(root.as_fd(), staging.as_fd(), index)?;
            }
        }
        Ok(stagings.iter().flatten().try_for_each(rustix::fs::syncfs)?)
    }

    /// Runs `commit` in a process of its own, so that killing this one does not leave the source half done.
    fn out_of_reach_of_signals(&self, needed: &[BorrowedFd], commit: impl Fn() -> io::Result<()>) -> io::Result<()> {
        let (mut failure, mut report) = io::pipe()?;
        let report_fd: OwnedFd = report.try_clone()?.into();
        let keep: Vec<_> = needed.iter().copied().chain([self.lock.0.as_fd(), report_fd.as_fd()]).collect();
        let child = process::fork(CloneFlags::empty(), &keep, || {
            let _ = rustix::process::setsid();
            let _ = nix::sys::signal::SigSet::all().thread_block();
            commit().map_or_else(
                |error| rustix::io::write(&report_fd, error.to_string().as_bytes()).map_or(1, |_| 1),
                |()| 0,
            )
        });
        // A program with threads can't fork, and relies on the journal alone.
        let Ok(child) = child else { return commit() };
        drop(keep);
        report.flush()?;
        drop((report, report_fd));
        let message = io::read_to_string(&mut failure)?;
        process::wait(child.as_raw_pid(), 0);
        match self.folder.join("done").exists() {
            true => Ok(()),
            false => Err(io::Error::other(if message.is_empty() { "it was killed" } else { &message })),
        }
    }

    fn save(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
        draft.write_all(&serde_json::to_vec(value)?)?;
        draft.persist(self.folder.join(name))?.sync_all()?;
        File::open(&self.folder)?.sync_all()
    }

    /// A file that a power cut left empty was never relied on.
    fn load<T: DeserializeOwned>(&self, name: &str) -> io::Result<Option<T>> {
        match std::fs::read(self.folder.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => Ok(Some(bytes?)
                .filter(|bytes| !bytes.is_empty())
                .map(|bytes| serde_json::from_slice(&bytes))
                .transpose()?),
        }
    }
}

/// Writes `new-N`. It gets the owner of what it replaces, or of the folder above, and never a set-id bit.
fn stage(
    staging: BorrowedFd,
    contents: &Contents,
    index: usize,
    edit: &Edit,
    old: Option<&Stat>,
    owner: &Stat,
    sync: bool,
) -> io::Result<Move> {
    let (path, name) = (edit.path.clone(), format!("new-{index}"));
    let old = old.filter(|_| edit.before.is_some()).map(Stamp::of);
    let Some(entry) = &edit.after else { return Ok(Move { path, old, ..Move::default() }) };
    match &entry.kind {
        Kind::Folder(_) => {
            // Its owner must be able to put things in it.
            let mode = entry.mode & 0o777 | 0o700;
            if let Some(Present::Folder { mode: before }) = edit.before {
                return Ok(Move { path, modes: Some((before, before & !0o777 | mode)), ..Move::default() });
            }
            rustix::fs::mkdirat(staging, &name, Mode::RWXU)?;
            rustix::fs::chmodat(staging, &name, Mode::from(mode), AtFlags::empty())?;
        }
        Kind::Link(target) => rustix::fs::symlinkat(&target[..], staging, &name)?,
        Kind::File { blob, size } => {
            let file = fs::create_file(staging, name.as_bytes())?;
            if copy_and_hash(&contents.open(&path, *blob, *size)?, *size, &file)? != (*blob, *size) {
                return Err(io::Error::other(format!("the stored content of {path} is damaged")));
            }
            rustix::fs::fchmod(&file, Mode::from(entry.mode & 0o777))?;
            if sync {
                file.sync_all()?;
            }
        }
    }
    // Only root can give a file away, but anyone can keep its group.
    let uid = rustix::process::geteuid().is_root().then(|| Uid::from_raw(owner.st_uid));
    let _ = rustix::fs::chownat(staging, &name, uid, Some(Gid::from_raw(owner.st_gid)), AtFlags::SYMLINK_NOFOLLOW);
    Ok(Move { path, old, new: stamp(staging, name.as_bytes())?, ..Move::default() })
}

fn stamp(folder: impl AsFd, name: &[u8]) -> io::Result<Option<Stamp>> {
    Ok(fs::stat(folder, name)?.as_ref().map(Stamp::of))
}

/// Whether this is exactly what was expected, and if it is a folder, empty.
fn is_as_expected(folder: BorrowedFd, name: &[u8], expected: Option<Stamp>) -> io::Result<bool> {
    Ok(stamp(folder, name)? == expected
        && (!expected.is_some_and(Stamp::is_folder) || fs::list(fs::open_folder(folder, name)?)?.is_empty()))
}

/// An overlay, such as a container's own file system, can't rename a folder of its lower layer.
fn move_empty_folder(parent: BorrowedFd, name: &[u8], staging: BorrowedFd, new_name: &str) -> io::Result<()> {
    let stat = fs::stat(parent, name)?.ok_or_else(changed)?;
    rustix::fs::mkdirat(staging, new_name, Mode::RWXU)?;
    // As for a staged file, the owner is kept where that is allowed.
    let (uid, gid) = (Uid::from_raw(stat.st_uid), Gid::from_raw(stat.st_gid));
    let _ = rustix::fs::chownat(staging, new_name, Some(uid), Some(gid), AtFlags::empty());
    rustix::fs::chmodat(staging, new_name, Mode::from(stat.st_mode & 0o7777), AtFlags::empty())?;
    Ok(rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

impl Move {
    fn make(&self, root: BorrowedFd, staging: BorrowedFd, index: usize) -> io::Result<()> {
        let (parent, name) = (fs::open_folder(root, &self.path.parent())?, self.path.file_name());
        if let Some((_, mode)) = self.modes {
            return Ok(rustix::fs::fchmod(fs::open_folder(parent, name)?, Mode::from(mode))?);
        }
        if self.route.in_place {
            return in_place::make(root, &self.path, self.old, staging, index);
        }
        // Checked once it is out of the way, where nobody can change it any more.
        if self.old.is_some() {
            let old = format!("old-{index}");
            match renameat(&parent, name, staging, &old) {
                Ok(()) if is_as_expected(staging, old.as_bytes(), self.old)? => {}
                Ok(()) => return Err(changed()),
                Err(Errno::XDEV) if self.old.is_some_and(Stamp::is_folder) => {
                    move_empty_folder(parent.as_fd(), name, staging, &old)?
                }
                Err(errno) => return Err(errno.into()),
            }
        }
        if self.new.is_some() {
            is_as_expected(parent.as_fd(), name, None)?.then_some(()).ok_or_else(changed)?;
            renameat(staging, format!("new-{index}"), &parent, name)?;
        }
        Ok(())
    }

    /// What the user has changed since is theirs, and stays. A file that then has no place to go back to
    /// is kept under another name.
    fn take_back(&self, root: BorrowedFd, staging: BorrowedFd, index: usize) -> io::Result<()> {
        let (old, new, name) = (format!("old-{index}"), format!("new-{index}"), self.path.file_name());
        let has_old = stamp(staging, old.as_bytes())?.is_some();
        let kept = &[name, format!(".before-apply-{}", fs::random_hex(2)?).as_bytes()].concat()[..];
        let keep_in = |folder: BorrowedFd| -> io::Result<()> {
            if has_old && !self.old.is_some_and(Stamp::is_folder) {
                Ok(renameat(staging, &old, folder, kept)?)
            } else {
                Ok(())
            }
        };
        let parent = match fs::open_folder(root, &self.path.parent()) {
            // The staging folder of a mount is in a folder of the source, on that mount.
            Err(error) if fs::is_gone(&error) && self.route.staging > 0 => {
                return keep_in(fs::open_trusted_folder(&fs::fd_path(staging).join(".."))?.as_fd());
            }
            Err(error) if fs::is_gone(&error) => return keep_in(root),
            parent => parent?,
        };
        if let Some((mode, _)) = self.modes {
            return fs::open_folder(parent, name)
                .map_or(Ok(()), |folder| Ok(rustix::fs::fchmod(folder, Mode::from(mode))?));
        }
        if self.route.in_place {
            return in_place::take_back(parent.as_fd(), name, kept, staging, index);
        }
        if self.new.is_some()
            && stamp(staging, new.as_bytes())?.is_none()
            && is_as_expected(parent.as_fd(), name, self.new)?
        {
            renameat(&parent, name, staging, &new)?;
        }
        if has_old && stamp(&parent, name)?.is_none() {
            return Ok(renameat(staging, &old, &parent, name)?);
        }
        keep_in(parent.as_fd())
    }
}
