//! The folders of a worker's pod. On any other machine only root could make them.
//!
//! A pod stands in for the machine that sent it its task, so what a session would take from that machine is given here.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::de::DeserializeOwned;

/// In every container.
pub const SHARED: &str = "/run/pinfold-worker";
/// In the supervisor's alone, and in memory.
pub const PRIVATE: &str = "/run/pinfold-private";

#[derive(Debug, Clone, Copy)]
pub enum Given {
    Ceilings,
    Leases,
    Secrets,
    /// What a session sees of the worker's image.
    Image,
    /// The pod's name, and its image's.
    Place,
    /// The state folder that the session goes back to.
    Origin,
}

pub fn is_here() -> bool {
    static IS_HERE: LazyLock<bool> = LazyLock::new(|| Path::new(SHARED).exists());
    *IS_HERE
}

/// The socket of the container in which checks run, or of the one in which the agent does.
pub fn slot(is_for_checks: bool) -> PathBuf {
    Path::new(SHARED).join(if is_for_checks { "checks.socket" } else { "work.socket" })
}

impl Given {
    /// `None` outside a pod.
    pub fn read<T: DeserializeOwned>(self) -> io::Result<Option<T>> {
        is_here().then(|| Ok(serde_json::from_slice(&std::fs::read(self.path())?)?)).transpose()
    }

    #[cfg(feature = "kubernetes")]
    pub fn write(self, value: &impl serde::Serialize) -> io::Result<()> {
        let draft = tempfile::NamedTempFile::new_in(PRIVATE)?;
        serde_json::to_writer(draft.as_file(), value)?;
        Ok(draft.persist(self.path()).map(drop)?)
    }

    fn path(self) -> PathBuf {
        Path::new(PRIVATE).join(format!("{self:?}.json"))
    }
}
