//! The source as it is now, as the place to merge into. No link in it is followed.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Stat};
use serde::{Deserialize, Serialize};

use crate::store::merge::{Present, Target};
use crate::store::{Entry, Kind, Time, hash_file};
use crate::sys::fs;
use crate::text::Text;

/// Enough to tell that something has been changed or replaced. A rename leaves it as it is.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stamp(u64, Option<(u32, i64, Time)>);

impl Stamp {
    pub fn of(stat: &Stat) -> Self {
        let is_folder = fs::file_type(stat) == FileType::Directory;
        Self(stat.st_ino, (!is_folder).then(|| (stat.st_mode, stat.st_size, Time::modified(stat))))
    }

    pub fn is_folder(self) -> bool {
        self.1.is_none()
    }
}

/// For a path that is no longer as its [`Stamp`] says.
pub(super) fn changed() -> io::Error {
    io::Error::other("it changed while it was being applied; try again")
}

pub struct SourceTarget {
    pub(super) path: PathBuf,
    pub(super) root: OwnedFd,
    /// What each path was like when it was looked at.
    pub(super) seen: RefCell<HashMap<Text, Stat>>,
}

impl SourceTarget {
    pub fn open(source: &Path) -> io::Result<Self> {
        Ok(Self { path: source.into(), root: fs::open_trusted_folder(source)?, seen: RefCell::default() })
    }
}

impl Target for SourceTarget {
    fn at(&self, path: &Text) -> io::Result<Option<Present>> {
        let (parent, name) = (fs::open_folder(&self.root, &path.parent())?, path.file_name());
        let Some(stat) = fs::stat(&parent, name)? else { return Ok(None) };
        self.seen.borrow_mut().insert(path.clone(), stat);
        Ok(Some(match fs::file_type(&stat) {
            FileType::Directory => Present::Folder { mode: stat.st_mode & 0o7777 },
            FileType::Symlink => Present::Leaf(Entry::new(&stat, Kind::Link(fs::read_link(&parent, name)?))),
            FileType::RegularFile => {
                let (file, _) =
                    fs::open_file(&parent, name).map_err(|error| io::Error::other(format!("{path}: {error}")))?;
                let (blob, size) = hash_file(&file, stat.st_size as u64)?;
                Present::Leaf(Entry::new(&stat, Kind::File { blob, size }))
            }
            _ => Present::Other,
        }))
    }

    fn count_entries(&self, folder: &Text) -> io::Result<usize> {
        Ok(fs::list(fs::open_folder(&self.root, folder)?)?.len())
    }

    fn read(&self, path: &Text, _: &Entry) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        fs::open_file(&self.root, path)?.0.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
