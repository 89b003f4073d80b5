//! The store on disk: one file for each object, named by its hash and renamed into place whole.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tempfile::NamedTempFile;

use super::pack::{LARGEST_PACKED, Pack};
use super::tree::Node;
use super::{Blob, Id, copy_and_hash, hash_file};

const BLOCK: u64 = 4096;
/// Past this many objects, one sync of the file system beats a sync of each.
const MOST_SYNCED_SINGLY: usize = 32;

/// The most of a stream that a policy can keep.
const LARGEST_READ: u64 = 256 << 20;

pub struct Store {
    root: PathBuf,
    /// The disk space taken by the objects that this handle has added.
    added: AtomicU64,
    /// Objects that this handle relies on and has not synced.
    unsynced: Mutex<Vec<Id>>,
    pub(super) nodes: Mutex<HashMap<Id, Arc<Node>>>,
    /// Takes the small objects of [`Self::put_stream`].
    pub pack: Option<Arc<Pack>>,
}

impl Store {
    pub fn at(root: PathBuf) -> Self {
        Self { root, added: AtomicU64::new(0), unsynced: Mutex::default(), nodes: Mutex::default(), pack: None }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn added_bytes(&self) -> u64 {
        self.added.load(Ordering::Relaxed)
    }

    pub(super) fn path(&self, id: Id) -> PathBuf {
        let name = id.to_string();
        self.root.join(format!("objects/{}/{}", &name[..2], &name[2..]))
    }

    /// The size is checked because a power cut can leave an object cut short.
    pub fn has(&self, id: Id, size: u64) -> bool {
        let found = std::fs::metadata(self.path(id)).is_ok_and(|found| found.len() == size);
        if found {
            // Whoever wrote it may not have synced it.
            self.rely_on(id);
        }
        found
    }

    pub fn put(&self, bytes: &[u8]) -> io::Result<Id> {
        let id = Id::of(bytes);
        if !self.has(id, bytes.len() as u64) {
            let mut draft = self.draft(id)?;
            draft.as_file_mut().write_all(bytes)?;
            self.publish(draft, id, bytes.len() as u64)?;
        }
        Ok(id)
    }

    /// Stores the first `size` bytes of a file that hashed to `expected`. Returns what was really
    /// copied, which differs if someone is still writing.
    pub fn put_file(&self, file: &File, expected: Id, size: u64) -> io::Result<(Id, u64)> {
        let draft = self.draft(expected)?;
        let (id, size) = copy_and_hash(file, size, draft.as_file())?;
        if id != expected {
            std::fs::create_dir_all(self.folder(id))?;
        }
        self.publish(draft, id, size)?;
        Ok((id, size))
    }

    /// Stores what `reader` has, if it hashes to `expected`. Returns whether it did.
    pub fn put_stream(&self, mut reader: impl io::Read, expected: Id) -> io::Result<bool> {
        let mut start = Vec::new();
        (&mut reader).take(LARGEST_PACKED + 1).read_to_end(&mut start)?;
        if let Some(pack) = self.pack.as_ref().filter(|_| start.len() as u64 <= LARGEST_PACKED) {
            return (Id::of(&start) == expected)
                .then(|| pack.put(expected, &start))
                .transpose()
                .map(|put| put.is_some());
        }
        let mut draft = self.draft(expected)?;
        let size = io::copy(&mut start.chain(reader), draft.as_file_mut())?;
        let is_whole = hash_file(draft.as_file(), size)? == (expected, size);
        is_whole.then(|| self.publish(draft, expected, size)).transpose().map(|_| is_whole)
    }

    /// A store of other things than objects, which is laid out in the same way.
    pub(super) fn part(&self, name: &str) -> Self {
        Self::at(self.root.join(name))
    }

    pub(super) fn put_in(&self, part: &str, id: Id, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        let part = self.part(part);
        let mut draft = part.draft(id)?;
        fill(draft.as_file_mut())?;
        let size = draft.as_file().metadata()?.len();
        part.publish(draft, id, size)?;
        self.added.fetch_add(part.added_bytes(), Ordering::Relaxed);
        self.rely_on_all();
        Ok(())
    }

    /// Makes the next sync one of the whole file system.
    pub(super) fn rely_on_all(&self) {
        self.unsynced.lock().expect("no panic while locked").resize(MOST_SYNCED_SINGLY + 1, Id::default());
    }

    /// Takes in every object of a store on the same file system.
    pub fn adopt(&self, other: &Self) -> io::Result<()> {
        for id in other.pack.iter().flat_map(|pack| pack.ids()) {
            self.put(&other.read(id)?)?;
        }
        for (id, path) in other.object_files()?.into_iter().filter_map(|(id, path)| Some((id?, path))) {
            let size = std::fs::metadata(&path)?.len();
            if !self.has(id, size) && !self.put_in_pieces(&File::open(&path)?, size)? {
                std::fs::create_dir_all(self.folder(id))?;
                crate::sys::fs::remove_path(&self.path(id))?;
                std::fs::hard_link(path, self.path(id))?;
                self.rely_on(id);
            }
        }
        Ok(())
    }

    pub fn open(&self, id: Id) -> io::Result<Blob> {
        if let Some(packed) = self.pack.as_ref().and_then(|pack| pack.get(id)) {
            return packed.map(|bytes| Blob::Small(io::Cursor::new(bytes)));
        }
        let split = |error| {
            self.pieces_of(id).map(|pieces| Blob::Split(Self::at(self.root.clone()).into(), pieces, 0)).ok_or(error)
        };
        File::open(self.path(id)).map(Blob::Whole).or_else(split).map_err(|error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => damaged(id, error.kind()),
            kind => io::Error::new(kind, format!("stored object {id:.16}: {error}")),
        })
    }

    /// Reads a stream or a script, and checks it against its name.
    pub fn read(&self, id: Id) -> io::Result<Vec<u8>> {
        self.read_up_to(id, LARGEST_READ)
    }

    pub(super) fn read_up_to(&self, id: Id, most: u64) -> io::Result<Vec<u8>> {
        let mut file = self.open(id)?;
        let size = file.size()?;
        let mut bytes = vec![0; if size <= most { size as usize } else { 0 }];
        file.read_exact(&mut bytes)?;
        Some(bytes).filter(|bytes| Id::of(bytes) == id).ok_or_else(|| damaged(id, io::ErrorKind::InvalidData))
    }

    /// Makes every object that this handle has used survive a power cut.
    pub fn sync(&self) -> io::Result<()> {
        let unsynced = std::mem::take(&mut *self.unsynced.lock().expect("no panic while locked"));
        if unsynced.len() > MOST_SYNCED_SINGLY {
            return self.sync_file_system();
        }
        let files = unsynced.iter().map(|&id| self.path(id));
        let folders = unsynced.iter().map(|&id| self.folder(id));
        files.chain(folders).try_for_each(|path| match File::open(path) {
            // Collected since, so nothing refers to it.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            file => file?.sync_all(),
        })
    }

    pub fn sync_file_system(&self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(File::open(&self.root)?)?)
    }

    fn folder(&self, id: Id) -> PathBuf {
        self.root.join(format!("objects/{id:.2}"))
    }

    fn draft(&self, id: Id) -> io::Result<NamedTempFile> {
        let folder = self.folder(id);
        NamedTempFile::new_in(&folder).or_else(|_| {
            std::fs::create_dir_all(&folder)?;
            NamedTempFile::new_in(&folder)
        })
    }

    fn publish(&self, draft: NamedTempFile, id: Id, size: u64) -> io::Result<()> {
        draft.persist(self.path(id))?;
        self.added.fetch_add(size.next_multiple_of(BLOCK), Ordering::Relaxed);
        self.rely_on(id);
        Ok(())
    }

    fn rely_on(&self, id: Id) {
        let mut unsynced = self.unsynced.lock().expect("no panic while locked");
        if unsynced.len() <= MOST_SYNCED_SINGLY && !unsynced.contains(&id) {
            unsynced.push(id);
        }
    }
}

fn damaged(id: Id, kind: io::ErrorKind) -> io::Error {
    io::Error::new(kind, format!("stored object {id:.16} is missing or damaged"))
}
