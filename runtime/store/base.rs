//! A frozen copy of a source, and where to find the bytes of a file in any tree built on it.
//!
//! A base's bytes are on disk once, in its layers. So a file that is the same as the base's file at
//! its path may have no object, and every other file has one, or is in pieces.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Blob, Entry, Id, Kind, Store, TreeId};
use crate::sys::fs;
use crate::text::Text;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Base {
    /// Newest first. Each holds what changed since the next, as an overlay reads it. With none, as
    /// in a bundle, every file has an object.
    pub layers: Vec<String>,
    pub tree: TreeId,
}

impl Store {
    pub fn layer(&self, name: &str) -> PathBuf {
        self.root().join("layers").join(name)
    }

    pub fn layer_files(&self, name: &str) -> PathBuf {
        self.layer(name).join("files")
    }

    /// Whether a layer is known to have reached the disk.
    pub fn is_synced(&self, layer: &str) -> bool {
        self.layer(layer).join("synced").exists()
    }

    pub fn sync_base(&self, base: &Base) -> io::Result<()> {
        if base.layers.iter().all(|layer| self.is_synced(layer)) {
            return Ok(());
        }
        self.sync_file_system()?;
        base.layers.iter().try_for_each(|layer| File::create(self.layer(layer).join("synced"))?.sync_all())
    }
}

#[derive(Clone)]
pub struct Contents {
    pub store: Arc<Store>,
    pub base: Entry,
    layers: Arc<[OwnedFd]>,
}

impl Contents {
    pub fn new(store: Arc<Store>, base: &Base) -> io::Result<Self> {
        let layers = base.layers.iter().map(|layer| fs::open_trusted_folder(&store.layer_files(layer)));
        Ok(Self { base: store.root_of(base.tree)?, layers: layers.collect::<io::Result<_>>()?, store })
    }

    /// Whether these bytes can be found for `path` without storing them.
    pub fn holds(&self, path: &Text, blob: Id, size: u64) -> io::Result<bool> {
        Ok(self.is_in_base(path, blob, size)? || self.store.has(blob, size) || self.store.is_in_pieces(blob, size))
    }

    pub fn open(&self, path: &Text, blob: Id, size: u64) -> io::Result<Blob> {
        let found = if !self.layers.is_empty() && self.is_in_base(path, blob, size)? {
            self.layers.iter().find_map(|layer| fs::open_file(layer, path).ok()).map(|(file, _)| Blob::Whole(file))
        } else {
            self.store.open(blob).ok()
        };
        let whole = found.filter(|file| file.size().is_ok_and(|found| found == size));
        whole.ok_or_else(|| io::Error::other(format!("the stored content of {path} is missing or damaged")))
    }

    /// A file's bytes, or a link's target.
    pub fn read(&self, path: &Text, entry: &Entry) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        match &entry.kind {
            Kind::File { blob, size } => drop(self.open(path, *blob, *size)?.read_to_end(&mut bytes)?),
            Kind::Link(target) => bytes.extend_from_slice(target),
            Kind::Folder(_) => {}
        }
        Ok(bytes)
    }

    /// The bytes of the regular file at `path` in a tree, if there is one.
    pub fn read_file(&self, root: &Entry, path: &Text) -> io::Result<Option<Vec<u8>>> {
        let file = self.store.lookup(root, path)?.filter(|entry| matches!(entry.kind, Kind::File { .. }));
        file.map(|entry| self.read(path, &entry)).transpose()
    }

    fn is_in_base(&self, path: &Text, blob: Id, size: u64) -> io::Result<bool> {
        Ok(self.store.lookup(&self.base, path)?.is_some_and(|entry| entry.kind == Kind::File { blob, size }))
    }
}
