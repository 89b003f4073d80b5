//! Locks on open files, which the kernel drops when their holder dies.

use std::fs::File;
use std::io;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

/// An exclusive lock. Unlike `flock`, it can be tested without being taken.
pub struct Lock(pub File);

impl Lock {
    /// `None` if someone else holds it.
    pub fn try_take(path: &Path) -> io::Result<Option<Self>> {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        match fcntl(&file, FcntlArg::F_OFD_SETLK(&whole_file())) {
            Ok(_) => Ok(Some(Self(file))),
            Err(Errno::EAGAIN | Errno::EACCES) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    pub fn take(path: &Path) -> io::Result<Self> {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        fcntl(&file, FcntlArg::F_OFD_SETLKW(&whole_file()))?;
        Ok(Self(file))
    }

    pub fn release(file: &File) -> io::Result<()> {
        fcntl(file, FcntlArg::F_OFD_SETLK(&libc::flock { l_type: libc::F_UNLCK as i16, ..whole_file() }))?;
        Ok(())
    }

    pub fn is_held(path: &Path) -> bool {
        let mut found = whole_file();
        File::open(path).is_ok_and(|file| fcntl(&file, FcntlArg::F_OFD_GETLK(&mut found)).is_ok())
            && found.l_type != libc::F_UNLCK as i16
    }
}

fn whole_file() -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as i16, l_whence: libc::SEEK_SET as i16, l_start: 0, l_len: 0, l_pid: 0 }
}
