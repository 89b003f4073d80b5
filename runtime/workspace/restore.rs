//! Writes a stored tree into a folder, touching only what differs.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{AtFlags, FileType, Mode, Timespec, Timestamps};

use super::workers::Workers;
use crate::store::{Contents, Entry, Kind, Time, copy_and_hash};
use crate::sys::fs::{self, Owner};
use crate::sys::rights;
use crate::text::Text;

pub struct Restorer<'a> {
    contents: &'a Contents,
    owner: Owner,
    workers: Workers,
}

impl<'a> Restorer<'a> {
    pub fn new(contents: &'a Contents, owner: Owner) -> Self {
        Self { contents, owner, workers: Workers::new() }
    }

    /// Turns the folder at `path`, which holds `from`, into `to`.
    pub fn folder(&self, folder: BorrowedFd, path: &Text, from: Option<&Entry>, to: &Entry) -> io::Result<()> {
        let differences = self.contents.store.differences(from.and_then(Entry::folder), to.folder())?;
        self.workers
            .map(differences, |(name, from, to)| self.entry(folder, &path.join(&name), from.as_ref(), to.as_ref()))?;
        finish(folder, to, self.owner)
    }

    /// Puts `to` at `path`, whose parent is `folder`.
    pub fn entry(&self, folder: BorrowedFd, path: &Text, from: Option<&Entry>, to: Option<&Entry>) -> io::Result<()> {
        let name = path.file_name();
        rights::lend(folder);
        let stays = from.and_then(Entry::folder).is_some()
            && to.and_then(Entry::folder).is_some()
            && fs::stat(folder, name)?.is_some_and(|stat| fs::file_type(&stat) == FileType::Directory);
        // A file is replaced, never rewritten: other names and open descriptors keep the old one.
        if !stays {
            fs::remove(folder, name)?;
        }
        let Some(to) = to else { return Ok(()) };
        match &to.kind {
            Kind::Folder(_) => {
                if !stays {
                    rustix::fs::mkdirat(folder, name, Mode::RWXU)?;
                }
                self.folder(fs::open_folder(folder, name)?.as_fd(), path, from.filter(|_| stays), to)
            }
            Kind::Link(target) => make_link(folder, name, target, to.modified, self.owner),
            Kind::File { blob, size } => {
                let file = fs::create_file(folder, name)?;
                if copy_and_hash(&self.contents.open(path, *blob, *size)?, *size, &file)? != (*blob, *size) {
                    return Err(io::Error::other(format!("the stored content of {path} is damaged")));
                }
                finish(file.as_fd(), to, self.owner)
            }
        }
    }
}

/// Gives an open file or folder its owner, mode and time. The owner comes first: a change of owner clears mode bits.
pub(super) fn finish(opened: BorrowedFd, entry: &Entry, owner: Owner) -> io::Result<()> {
    owner.give(opened, b"")?;
    rights::set_mode(opened, entry.mode)?;
    Ok(rustix::fs::futimens(opened, &timestamps(entry.modified))?)
}

pub(super) fn make_link(
    folder: BorrowedFd,
    name: &[u8],
    target: &Text,
    modified: Time,
    owner: Owner,
) -> io::Result<()> {
    rustix::fs::symlinkat(&target[..], folder, name)?;
    owner.give(folder, name)?;
    Ok(rustix::fs::utimensat(folder, name, &timestamps(modified), AtFlags::SYMLINK_NOFOLLOW)?)
}

pub(super) fn timestamps(modified: Time) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_OMIT },
        last_modification: Timespec { tv_sec: modified.0, tv_nsec: modified.1.into() },
    }
}
