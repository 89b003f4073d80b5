//! Locks on open files, which the kernel drops when their holder dies.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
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

#[derive(Clone, Copy)]
pub enum Sharing {
    Shared,
    Exclusive,
}

/// Waits for a lock on one byte. It belongs to this process, so processes that share the descriptor exclude each other.
pub fn lock_byte(file: impl AsFd, offset: u64, sharing: Sharing) -> io::Result<()> {
    let kind = match sharing {
        Sharing::Shared => libc::F_RDLCK,
        Sharing::Exclusive => libc::F_WRLCK,
    };
    let byte = libc::flock { l_type: kind as i16, l_start: offset as i64, l_len: 1, ..whole_file() };
    fcntl(file, FcntlArg::F_SETLKW(&byte))?;
    Ok(())
}

/// Gives up all that [`lock_byte`] has taken.
pub fn unlock_bytes(file: impl AsFd) -> io::Result<()> {
    fcntl(file, FcntlArg::F_SETLK(&libc::flock { l_type: libc::F_UNLCK as i16, ..whole_file() }))?;
    Ok(())
}

fn whole_file() -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as i16, l_whence: libc::SEEK_SET as i16, l_start: 0, l_len: 0, l_pid: 0 }
}
