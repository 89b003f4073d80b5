//! An overlay mounted by an ordinary user refuses, with `EXDEV`, to rename a folder that is in a
//! lower layer. So before such a rename, the folder is rebuilt in the upper layer.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{Mode, renameat};
use rustix::io::Errno;

use super::restore::timestamps;
use crate::store::Time;
use crate::sys::fs;

pub fn make_renamable(parent: BorrowedFd, name: &[u8]) -> io::Result<()> {
    let spare = format!(".pinfold-renaming-{}", fs::random_hex(8)?);
    let modified = Time::modified(&rustix::fs::fstat(parent)?);
    let moved = move_entry(parent, name, parent, spare.as_bytes());
    if moved.is_err() && fs::stat(parent, spare.as_bytes())?.is_some() {
        // Whatever was moved goes back, so a full disk fails the rename and loses nothing.
        merge_back(parent, spare.as_bytes(), parent, name)?;
    }
    moved?;
    renameat(parent, &spare, parent, name)?;
    Ok(rustix::fs::futimens(parent, &timestamps(modified))?)
}

fn move_entry(from: BorrowedFd, name: &[u8], to: BorrowedFd, new_name: &[u8]) -> io::Result<()> {
    match renameat(from, name, to, new_name) {
        Err(Errno::XDEV) => {}
        result => return Ok(result?),
    }
    let old = fs::open_folder(from, name)?;
    let stat = rustix::fs::fstat(&old)?;
    rustix::fs::mkdirat(to, new_name, Mode::RWXU)?;
    let new = fs::open_folder(to, new_name)?;
    fs::list(&old)?.iter().try_for_each(|child| move_entry(old.as_fd(), child, new.as_fd(), child))?;
    rustix::fs::fchmod(&new, Mode::from(stat.st_mode & 0o7777))?;
    rustix::fs::futimens(&new, &timestamps(Time::modified(&stat)))?;
    Ok(rustix::fs::unlinkat(from, name, rustix::fs::AtFlags::REMOVEDIR)?)
}

fn merge_back(from: BorrowedFd, name: &[u8], to: BorrowedFd, old_name: &[u8]) -> io::Result<()> {
    let Ok(old) = fs::open_folder(to, old_name) else { return Ok(renameat(from, name, to, old_name)?) };
    let moved = fs::open_folder(from, name)?;
    fs::list(&moved)?.iter().try_for_each(|child| merge_back(moved.as_fd(), child, old.as_fd(), child))?;
    Ok(rustix::fs::unlinkat(from, name, rustix::fs::AtFlags::REMOVEDIR)?)
}
