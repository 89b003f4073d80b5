//! The folder that the containers of a worker's pod share. On any other machine only root could make it.

use std::path::{Path, PathBuf};

pub const SHARED: &str = "/run/pinfold-worker";

pub fn is_here() -> bool {
    Path::new(SHARED).exists()
}

pub fn path(name: &str) -> PathBuf {
    Path::new(SHARED).join(name)
}

/// The socket of the container in which checks run, or of the one in which the agent does.
pub fn slot(is_for_checks: bool) -> PathBuf {
    path(if is_for_checks { "checks.socket" } else { "work.socket" })
}
