//! Makes the file calls on one file take effect one after another.
//!
//! The locks are bytes of a file in memory, one byte for each path. A lock on the user's file itself
//! would wait for the programs that lock it, which an editor outside does not.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::sys::lock::{self, Sharing};

/// The one lock of all files with several names, since an ordinary user's overlay can give each name its own inode
/// number. Paths take the bytes below it. A call locks its path first, so no two calls wait for each other.
const HARD_LINKS: u64 = 1 << 61;

pub struct FileLocks(OwnedFd);

impl FileLocks {
    pub fn new() -> io::Result<Self> {
        Ok(Self(memfd_create("file-locks", MemfdFlags::CLOEXEC)?))
    }

    /// Opens a file once it is this process's turn, which lasts until [`Self::release`] or the end of the process.
    pub fn open(&self, path: &Path, sharing: Sharing, open: impl FnOnce() -> io::Result<File>) -> io::Result<File> {
        lock::lock_byte(&self.0, byte_of(resolved(path)), sharing)?;
        let file = open()?;
        if file.metadata()?.nlink() > 1 {
            lock::lock_byte(&self.0, HARD_LINKS, sharing)?;
        }
        Ok(file)
    }

    pub fn release(&self) -> io::Result<()> {
        lock::unlock_bytes(&self.0)
    }
}

impl AsFd for FileLocks {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn byte_of(path: PathBuf) -> u64 {
    let mut hasher = DefaultHasher::new();
    path.hash(&mut hasher);
    hasher.finish() % HARD_LINKS
}

/// The same for every spelling of a path, whether or not its last part exists.
fn resolved(path: &Path) -> PathBuf {
    let in_its_folder = || Some(Path::new(".").join(path.parent()?).canonicalize().ok()?.join(path.file_name()?));
    path.canonicalize().ok().or_else(in_its_folder).unwrap_or_else(|| path.into())
}
