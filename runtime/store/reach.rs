//! Which objects a tree needs, and the lock that keeps a collection from taking one that is about to be needed.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::PathBuf;

use super::tree::Node;
use super::{Contents, Entry, Id, Kind, Store, Tree, TreeId, hash_file};
use crate::text::Text;

/// A hold on the store's lock.
pub struct Pin(#[expect(dead_code, reason = "closing it is what unlocks")] File);

impl Store {
    /// Keeps every object and layer from being collected. Hold it from storing something, or finding
    /// it already stored, until a trace refers to it.
    pub fn pin(&self) -> io::Result<Pin> {
        let folder = File::open(self.root())?;
        folder.lock_shared().map(|()| Pin(folder))
    }

    /// [`Self::pin`], or `None` if that would wait.
    pub fn try_pin(&self) -> io::Result<Option<Pin>> {
        let folder = File::open(self.root())?;
        match folder.try_lock_shared() {
            Ok(()) => Ok(Some(Pin(folder))),
            Err(std::fs::TryLockError::WouldBlock) => Ok(None),
            Err(std::fs::TryLockError::Error(error)) => Err(error),
        }
    }

    /// Waits until there is no pin, and keeps new ones waiting.
    pub fn exclude_others(&self) -> io::Result<Pin> {
        let folder = File::open(self.root())?;
        folder.lock().map(|()| Pin(folder))
    }

    pub fn try_exclude_others(&self) -> io::Result<Option<Pin>> {
        let folder = File::open(self.root())?;
        Ok(folder.try_lock().ok().map(|()| Pin(folder)))
    }

    /// Every file among the objects. A draft has no id.
    pub fn object_files(&self) -> io::Result<Vec<(Option<Id>, PathBuf)>> {
        let mut files = Vec::new();
        for folder in std::fs::read_dir(self.root().join("objects"))? {
            let folder = folder?;
            for file in std::fs::read_dir(folder.path())? {
                let file = file?;
                files.push((
                    format!("{}{}", folder.file_name().display(), file.file_name().display()).parse().ok(),
                    file.path(),
                ));
            }
        }
        Ok(files)
    }
}

#[derive(Default)]
pub struct Reached {
    blobs: HashSet<Id>,
    /// Apart from blobs, since a session can write a file that has the bytes of a node.
    nodes: HashSet<Id>,
}

impl Reached {
    pub fn contains(&self, id: Id) -> bool {
        self.blobs.contains(&id) || self.nodes.contains(&id)
    }

    pub fn add_blob(&mut self, id: Id) {
        self.blobs.insert(id);
    }

    /// A node that a power cut took leads nowhere, and is passed over.
    pub fn add_tree(&mut self, store: &Store, tree: TreeId) -> io::Result<()> {
        if !self.nodes.insert(tree.0) {
            return Ok(());
        }
        let mut pending: Vec<Tree> =
            unless_lost(store.root_of(tree))?.and_then(|root| root.folder().copied()).into_iter().collect();
        while let Some(tree) = pending.pop() {
            if !self.nodes.insert(tree.node) {
                continue;
            }
            match unless_lost(store.node(&tree))?.as_deref() {
                Some(Node::Split(parts)) => pending.extend(parts.iter().flatten()),
                Some(Node::Leaf(entries)) => entries.iter().for_each(|(_, entry)| match entry.kind {
                    Kind::File { blob, .. } => self.add_blob(blob),
                    Kind::Folder(tree) => pending.push(tree),
                    Kind::Link(_) => {}
                }),
                None => {}
            }
        }
        Ok(())
    }
}

fn unless_lost<T>(read: io::Result<T>) -> io::Result<Option<T>> {
    match read {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData) => Ok(None),
        read => read.map(Some),
    }
}

impl Contents {
    /// Whether every byte of `tree` can be read back, given a tree of which that is known.
    pub fn is_whole(&self, tree: TreeId, known: Option<&Entry>) -> bool {
        self.store.root_of(tree).and_then(|root| self.check(&Text::default(), known, &root)).is_ok()
    }

    fn check(&self, path: &Text, known: Option<&Entry>, folder: &Entry) -> io::Result<()> {
        for (name, known, entry) in self.store.differences(known.and_then(Entry::folder), folder.folder())? {
            let path = path.join(&name);
            match &entry {
                Some(Entry { kind: Kind::File { blob, size }, .. })
                    if hash_file(&self.open(&path, *blob, *size)?, *size)?.0 != *blob =>
                {
                    // Or it would be taken for the real thing when the same bytes are next stored.
                    crate::sys::fs::remove_path(&self.store.path(*blob))?;
                    self.store.drop_damaged_pieces(*blob)?;
                    return Err(io::ErrorKind::InvalidData.into());
                }
                Some(entry) if entry.folder().is_some() => self.check(&path, known.as_ref(), entry)?,
                _ => {}
            }
        }
        Ok(())
    }
}
