//! The state folder, `$PINFOLD_HOME`, and where things are in it.

use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Session, SessionName};
use crate::error::{Context, Error, Result};
use crate::sandbox::Folders;
use crate::store::{Pack, Store};
use crate::sys::lock::Lock;
use crate::text::{Text, nearest};
use crate::trace::{Key, PublicKey, Writer};

/// The layout of the folder and the encoding of its store. Traces have a version of their own.
const FORMAT: &str = "1";
const PARTS: [&str; 7] = ["applying", "sessions", "running", "stage", "store/objects", "store/layers", "store/sources"];

#[derive(Clone)]
pub struct Home {
    root: PathBuf,
    /// Set for the folder that a bundle is unpacked into, where nothing may be started or mended.
    pub(super) pack: Option<Arc<Pack>>,
}

impl Home {
    /// Opens `$PINFOLD_HOME`, or `$XDG_STATE_HOME/pinfold`.
    pub fn from_env() -> Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let state = || variable("XDG_STATE_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let root = variable("PINFOLD_HOME").or_else(|| Some(state()?.join("pinfold")));
        Self::open(
            &root.ok_or_else(|| Error::new("there is no home folder to keep state in").hint("set PINFOLD_HOME"))?,
        )
    }

    /// Opens a state folder, making it if need be.
    pub fn open(root: &Path) -> Result<Self> {
        let step = || format!("cannot use {} as the state folder", Text::from(root));
        let format = std::fs::read_to_string(root.join("format")).ok();
        if format.is_none() {
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(root).with_context(step)?;
        }
        let found = std::fs::metadata(root).with_context(step)?;
        if found.uid() != rustix::process::geteuid().as_raw() {
            return Err(Error::new(format!("{}: it belongs to another user", step()))
                .hint("set PINFOLD_HOME to a folder of your own"));
        }
        if found.mode() & 0o077 != 0 {
            rustix::fs::chmod(root, 0o700.into()).with_context(step)?;
        }
        match format.as_deref().map(str::trim) {
            Some(FORMAT) => {}
            None | Some("") => lay_out(root).with_context(step)?,
            Some(other) => {
                let message =
                    format!("{}: it has format {}, and this Pinfold reads format {FORMAT}", step(), Text::from(other));
                return Err(Error::new(message).hint("upgrade Pinfold"));
            }
        }
        root.canonicalize().map(Self::already_open).with_context(step)
    }

    pub(super) fn already_open(root: PathBuf) -> Self {
        Self { root, pack: None }
    }

    pub(super) fn is_unpacked(&self) -> bool {
        self.pack.is_some()
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Finds the session that a person means: by its name, by its task's id, or as `last`.
    pub fn session(&self, reference: &str) -> Result<Session> {
        if reference == SessionName::LAST {
            return self.last();
        }
        match self.newest_of_task(&reference.parse()?) {
            Some(newest) => Ok(newest),
            None => self.exact_session(reference).or_else(|error| self.by_alias(reference).ok_or(error)),
        }
    }

    /// Finds the session with this very name, as a trace or a [`Session`] gave it, even if its task has a newer one.
    pub fn exact_session(&self, reference: &str) -> Result<Session> {
        let session = self.session_named(reference.parse()?);
        if session.exists() {
            return Ok(session);
        }
        let names = self.names_in("sessions");
        let error = Error::new(format!("there is no session named {reference}"));
        Err(match nearest(reference, names.iter().map(SessionName::as_str).filter(|name| *name != reference)) {
            Some(guess) => error.hint(format!("the nearest is {guess}; `pinfold ls` lists them all")),
            None => error,
        })
    }

    /// The session with this name, or if it is a task's id, the newest session of that task.
    pub(crate) fn newest(&self, name: SessionName) -> Option<Session> {
        self.newest_of_task(&name).or_else(|| self.existing(name))
    }

    pub fn existing(&self, name: SessionName) -> Option<Session> {
        Some(self.session_named(name)).filter(Session::exists)
    }

    /// Every session, by name.
    pub fn sessions(&self) -> Vec<Session> {
        self.names_in("sessions").into_iter().map(|name| self.session_named(name)).filter(Session::exists).collect()
    }

    /// The sessions that have a supervisor, or had one that never finished stopping.
    pub fn active_sessions(&self) -> Vec<Session> {
        self.names_in("running").into_iter().map(|name| self.session_named(name)).collect()
    }

    pub(super) fn session_named(&self, name: SessionName) -> Session {
        Session { home: self.clone(), name }
    }

    pub(super) fn store(&self) -> Arc<Store> {
        let mut store = Store::at(self.root.join("store"));
        store.pack.clone_from(&self.pack);
        Arc::new(store)
    }

    /// The key that signs this folder's traces. It is made when it is first needed.
    pub fn public_key(&self) -> Result<PublicKey> {
        Ok(Key::load(&self.key_path())?.public())
    }

    /// [`Self::public_key`], if there is one yet.
    pub fn own_key(&self) -> Option<PublicKey> {
        self.key_path().exists().then(|| self.public_key().ok())?
    }

    pub(super) fn key_path(&self) -> PathBuf {
        self.root.join("key")
    }

    pub(super) fn journals(&self) -> PathBuf {
        self.root.join("applying")
    }

    pub(super) fn set_last(&self, name: &SessionName) -> io::Result<()> {
        let draft = self.session_named(name.clone()).folder().join("last");
        crate::sys::fs::remove_path(&draft)?;
        std::os::unix::fs::symlink(name.as_str(), &draft)?;
        std::fs::rename(draft, self.root.join("last"))
    }

    fn last(&self) -> Result<Session> {
        let linked = std::fs::read_link(self.root.join("last")).ok().and_then(|name| name.to_str()?.parse().ok());
        let newest =
            || self.sessions().into_iter().max_by_key(|session| session.header().map(|header| header.created).ok());
        let last = linked.map(|name| self.session_named(name)).filter(Session::exists).or_else(newest);
        last.ok_or_else(|| Error::new("there are no sessions yet").hint("start one with `pinfold run -- COMMAND`"))
    }

    pub(super) fn names_in(&self, folder: &str) -> Vec<SessionName> {
        let entries = std::fs::read_dir(self.root.join(folder)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        names.sort();
        names
    }
}

fn lay_out(root: &Path) -> io::Result<()> {
    PARTS.iter().try_for_each(|part| std::fs::create_dir_all(root.join(part)))?;
    std::fs::write(root.join("format"), format!("{FORMAT}\n"))
}

impl Session {
    pub fn trace_path(&self) -> PathBuf {
        self.folder().join("trace.jsonl")
    }

    pub(super) fn writer(&self, lock: Lock) -> Result<Writer> {
        Writer::open(&self.trace_path(), lock, self.home.key_path())
    }

    pub(super) fn folder(&self) -> PathBuf {
        self.home.root.join("sessions").join(self.name.as_str())
    }

    /// There from before a start until a stop is complete. It holds the boot, and what to remove after a crash.
    pub(super) fn marker(&self) -> PathBuf {
        self.home.root.join("running").join(self.name.as_str())
    }

    /// There while a Job has the session. It names that Job, and has what its pod is known to have spent.
    pub(super) fn away_path(&self) -> PathBuf {
        self.home.root.join("away").join(self.name.as_str())
    }

    pub(super) fn folders(&self) -> Folders {
        let [home, tmp, trust, caches, view] =
            ["home", "tmp", "trust", "caches", "view"].map(|name| self.folder().join(name));
        Folders { home, tmp, trust, caches, view, stage: self.home.root.join("stage") }
    }

    /// Runs `act` on a path to the supervisor's socket that is short enough for a socket address.
    pub(super) fn at_socket<T>(&self, act: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
        let folder = crate::sys::fs::open_trusted_folder(&self.folder())?;
        act(crate::sys::fs::fd_path(&folder).join("socket"))
    }

    pub(super) fn exists(&self) -> bool {
        std::fs::metadata(self.trace_path()).is_ok_and(|trace| trace.len() > 0)
    }
}
