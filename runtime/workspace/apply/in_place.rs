//! Replaces the content of a file that is itself a mount, as a container's bind-mounted file is. No rename can.
//!
//! A copy of it is staged as `saved-N`. That becomes `old-N` just before the file is written to, so that, as for any
//! other edit, `old-N` says that there is something to take back.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::os::fd::BorrowedFd;

use rustix::fs::{Mode, OFlags};

use super::target::{Stamp, changed};
use crate::sys::fs;
use crate::text::Text;

/// Copies the file as it is into the staging folder.
pub fn save(root: BorrowedFd, path: &Text, staging: BorrowedFd, index: usize) -> io::Result<()> {
    // For writing, so that a read-only mount stops the apply before anything is touched.
    let file = open(root, path).map_err(|error| io::Error::other(format!("{path}: {error}")))?;
    copy(&file, &fs::create_file(staging, format!("saved-{index}").as_bytes())?)
}

pub fn make(
    root: BorrowedFd,
    path: &Text,
    expected: Option<Stamp>,
    staging: BorrowedFd,
    index: usize,
) -> io::Result<()> {
    let file = open(root, path)?;
    if Some(Stamp::of(&rustix::fs::fstat(&file)?)) != expected {
        return Err(changed());
    }
    rustix::fs::renameat(staging, format!("saved-{index}"), staging, format!("old-{index}"))?;
    rustix::fs::fsync(staging)?;
    copy(&staged(staging, "new", index)?, &file)
}

/// If the user has changed the file since, theirs stays, and the earlier one is kept beside it as `spare`.
pub fn take_back(parent: BorrowedFd, name: &[u8], spare: &[u8], staging: BorrowedFd, index: usize) -> io::Result<()> {
    let old = match staged(staging, "old", index) {
        Err(error) if fs::is_gone(&error) => return Ok(()),
        old => old?,
    };
    match open(parent, name) {
        Ok(file) if is_between(&file, &old, &staged(staging, "new", index)?)? => copy(&old, &file)?,
        Err(error) if !fs::is_gone(&error) => return Err(error),
        _ => copy(&old, &fs::create_file(parent, spare)?)?,
    }
    fs::remove(staging, format!("old-{index}").as_bytes())
}

/// Whether a copy of `new` over `old` could have left `file`, however far it got and whatever a power cut lost.
fn is_between(file: &File, old: &File, new: &File) -> io::Result<bool> {
    if file.metadata()?.len() < old.metadata()?.len().min(new.metadata()?.len()) {
        return Ok(false);
    }
    let (mut old, mut new) = (BufReader::new(old).bytes(), BufReader::new(new).bytes());
    for byte in BufReader::new(file).bytes() {
        let (byte, before, after) = (byte?, old.next().transpose()?, new.next().transpose()?);
        let is_unwritten = byte == 0 && before.is_none() && after.is_some();
        if Some(byte) != before && Some(byte) != after && !is_unwritten {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Content and mode. `to` is cut to length last, so that it keeps its blocks for the way back on a full disk.
fn copy(mut from: &File, mut to: &File) -> io::Result<()> {
    from.rewind()?;
    to.rewind()?;
    let length = io::copy(&mut from, &mut to)?;
    to.set_len(length)?;
    // Only its owner may set a file's mode, even to what it is.
    let mode = rustix::fs::fstat(from)?.st_mode & 0o7777;
    if rustix::fs::fstat(to)?.st_mode & 0o7777 != mode {
        rustix::fs::fchmod(to, Mode::from(mode))?;
    }
    to.sync_all()
}

fn open(folder: BorrowedFd, path: &[u8]) -> io::Result<File> {
    Ok(fs::open_beneath(folder, path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::NOCTTY)?.into())
}

fn staged(staging: BorrowedFd, kind: &str, index: usize) -> io::Result<File> {
    Ok(fs::open_file(staging, format!("{kind}-{index}").as_bytes())?.0)
}
