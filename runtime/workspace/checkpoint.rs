//! One pass over the doubted paths of a view, which stores what changed.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use rustix::fs::{FileType, Stat};

use super::leases::Leases;
use super::watch::{Doubt, Marks, Watcher};
use super::workers::Workers;
use crate::store::{Contents, Entry, Id, Kind, Pieces, Time, hash_file};
use crate::sys::fs;
use crate::text::Text;

/// The disk space that a session has left.
pub trait Room: Sync {
    fn has(&self, bytes: u64) -> bool;
    /// Sets the bytes aside, if there are that many.
    fn take(&self, bytes: u64) -> bool;
    fn release(&self, bytes: u64);
}

pub struct Pass<'a> {
    pub contents: &'a Contents,
    pub watcher: Mutex<&'a mut Watcher>,
    /// When the last pass began. A file whose status last changed before that has been seen.
    pub since: Time,
    pub room: &'a dyn Room,
    pub workers: Workers,
    pub leases: &'a Leases,
    /// What could not be stored, by size. It keeps its old entry.
    pub unstored: Mutex<Vec<(u64, Text)>>,
    /// The inode and link count of each file with several names that was read.
    pub linked: Mutex<Vec<(u64, u64)>>,
    /// The files that were read because of an event.
    pub read: Mutex<Vec<Text>>,
    /// Set when a name changed kind under the pass, whose result for it is then stale.
    pub raced: AtomicBool,
}

impl<'a> Pass<'a> {
    /// `all` is the doubt that falls on everything beneath the folder.
    pub fn folder(
        &self,
        folder: BorrowedFd,
        path: &Text,
        old: Option<&Entry>,
        marks: &Marks,
        all: Doubt,
    ) -> io::Result<Entry> {
        let store = &self.contents.store;
        let old_tree = old.and_then(Entry::folder);
        // The watch comes before the listing, so that nothing falls between them.
        let is_known = self.watcher().watch(path, folder, rustix::fs::fstat(folder)?.st_ino);
        let all = if is_known && old_tree.is_some() { all } else { Doubt::Full };
        let mut names: Vec<(Text, Option<Entry>)> = Vec::new();
        if all == Doubt::None {
            for name in marks.children.keys() {
                names.push((name.clone(), store.child(old, name)?));
            }
        } else {
            let mut known: std::collections::BTreeMap<_, _> = store.entries(old_tree)?.into_iter().collect();
            names.extend(fs::list(folder)?.into_iter().map(|name| {
                let entry = known.remove(&name);
                (name, entry)
            }));
            names.extend(known.into_iter().map(|(name, entry)| (name, Some(entry))));
        }
        let unmarked = Marks::default();
        let edits = self.workers.map(names, |(name, old)| {
            let marks = marks.children.get(&name).unwrap_or(&unmarked);
            let path = path.join(&name);
            let new = match self.entry(folder, &path, old.as_ref(), marks, all) {
                Err(error) if error.raw_os_error().is_some() && fs::is_gone(&error) => {
                    self.raced.store(true, Relaxed);
                    None
                }
                new => new?,
            };
            if new.is_none() {
                self.watcher().forget(&path);
            }
            Ok((new != old).then_some((name, new)))
        })?;
        let tree = store.update(old_tree, edits.into_iter().flatten().collect())?;
        Ok(Entry::new(&rustix::fs::fstat(folder)?, Kind::Folder(tree)))
    }

    fn entry(
        &self,
        folder: BorrowedFd,
        path: &Text,
        old: Option<&Entry>,
        marks: &Marks,
        all: Doubt,
    ) -> io::Result<Option<Entry>> {
        let name = path.file_name();
        let Some(stat) = fs::stat(folder, name)? else { return Ok(None) };
        let is_folder = fs::file_type(&stat) == FileType::Directory;
        if !is_folder || old.is_some_and(|old| old.folder().is_none()) {
            self.watcher().forget(path);
        }
        match fs::file_type(&stat) {
            FileType::Directory if path.components().count() >= fs::DEEPEST => self.leave(path, u64::MAX, old),
            FileType::Directory => self.folder(fs::open_folder(folder, name)?.as_fd(), path, old, marks, all).map(Some),
            FileType::Symlink => match fs::read_link(folder, name) {
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => Err(rustix::io::Errno::NOENT.into()),
                target => Ok(Some(Entry::new(&stat, Kind::Link(target?)))),
            },
            FileType::RegularFile => {
                if stat.st_nlink > 1 {
                    self.watcher().note_linked(path, stat.st_ino);
                }
                if all.max(marks.doubt) == Doubt::Full {
                    self.read.lock().expect("no panic while locked").push(path.clone());
                }
                match old.filter(|old| all.max(marks.doubt) < Doubt::Again && self.is_unchanged(old, &stat)) {
                    Some(old) => Ok(Some(old.clone())),
                    None => self.file(folder, path, old),
                }
            }
            // Sockets and FIFOs have no content to return to.
            _ => Ok(None),
        }
    }

    fn is_unchanged(&self, old: &Entry, stat: &Stat) -> bool {
        matches!(old.kind, Kind::File { size, .. } if size == stat.st_size as u64)
            && *old == Entry::new(stat, old.kind.clone())
            && Time::changed(stat).is_surely_before(self.since)
    }

    fn file(&self, folder: BorrowedFd, path: &Text, old: Option<&Entry>) -> io::Result<Option<Entry>> {
        let Some((file, stat)) = self.leases.open_file(folder, path)? else { return Ok(old.cloned()) };
        if stat.st_nlink > 1 {
            self.linked.lock().expect("no panic while locked").push((stat.st_ino, stat.st_nlink));
        }
        // A sparse file can be far larger than the disk, and must not be read to its end.
        let size = stat.st_size as u64;
        if size > (stat.st_blocks as u64 * 512).max(self.contents.base.bytes()).max(old.map_or(0, Entry::bytes))
            && !self.room.has(size)
        {
            return self.leave(path, size, old);
        }
        match Pieces::numbers(size).map(|numbers| self.large_file(&file, path, old, size, numbers)) {
            Some(Ok(Ok(blob))) => return Ok(Some(Entry::new(&stat, Kind::File { blob, size }))),
            Some(Ok(Err(needed))) => return self.leave(path, needed, old),
            Some(Err(error)) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
            // It is small, or is being cut short.
            _ => {}
        }
        let (mut blob, mut size) = hash_file(&file, size)?;
        let is_same = old.is_some_and(|old| old.kind == Kind::File { blob, size });
        if !is_same && !self.contents.holds(path, blob, size)? {
            if !self.room.take(size) {
                return self.leave(path, size, old);
            }
            (blob, size) = self.contents.store.put_file(&file, blob, size)?;
        }
        Ok(Some(Entry::new(&stat, Kind::File { blob, size })))
    }

    /// Returns its name, or how many bytes there was no room for.
    fn large_file(
        &self,
        file: &File,
        path: &Text,
        old: Option<&Entry>,
        size: u64,
        numbers: Vec<u64>,
    ) -> io::Result<Result<Id, u64>> {
        let store = &self.contents.store;
        let mut pieces = Pieces::new(self.workers.map(numbers, |number| Pieces::name(file, size, number))?, size);
        if self.contents.holds(path, pieces.id(), size)? {
            return Ok(Ok(pieces.id()));
        }
        let (missing, needed) = pieces.missing(store, old.map(|old| old.content().2));
        if !self.room.take(needed) {
            return Ok(Err(needed));
        }
        let stored = self.workers.map(missing, |number| Ok((number, store.put_piece(file, size, number)?)))?;
        stored.into_iter().for_each(|(number, name)| pieces.replace(number, name));
        store.put_list(&pieces).map(Ok)
    }

    fn leave(&self, path: &Text, size: u64, old: Option<&Entry>) -> io::Result<Option<Entry>> {
        self.unstored.lock().expect("no panic while locked").push((size, path.clone()));
        Ok(old.cloned())
    }

    fn watcher(&self) -> MutexGuard<'_, &'a mut Watcher> {
        self.watcher.lock().expect("no panic while locked")
    }
}
