//! The layers of bases in the store: what each was made from, and which can go.

use std::collections::HashSet;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::store::Contents;
use crate::store::{Base, Reached, Store};
use crate::sys::fs::Owner;

const RETIRED: &str = "retired-";

/// Kept in each layer, beside the scan that it was made from.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub base: Base,
    pub stamp: [u8; 16],
    pub boot: String,
}

impl Manifest {
    /// `None` also for a base that a power cut may have damaged.
    pub fn read(store: &Store, layer: &str) -> Option<Self> {
        let manifest: Self =
            serde_json::from_slice(&std::fs::read(store.layer(layer).join("manifest.json")).ok()?).ok()?;
        (store.is_synced(layer) || manifest.boot == crate::sys::boot_id().ok()?).then_some(manifest)
    }

    /// The newest base of the source that `pointer` stands for.
    pub fn latest(store: &Store, pointer: &std::path::Path) -> Option<Self> {
        Self::read(store, std::fs::read_link(pointer).ok()?.to_str()?)
    }

    pub fn write(&self, store: &Store) -> io::Result<()> {
        std::fs::write(store.layer(&self.base.layers[0]).join("manifest.json"), serde_json::to_vec(self)?)
    }
}

/// Writes the one layer of `base` from objects.
pub fn build_layer(store: &Arc<Store>, base: &Base, owner: Owner) -> io::Result<()> {
    let contents = Contents::new(store.clone(), &Base { layers: Vec::new(), tree: base.tree })?;
    let files = store.layer_files(&base.layers[0]);
    std::fs::create_dir_all(&files)?;
    let folder = crate::sys::fs::open_trusted_folder(&files)?;
    super::Restorer::new(&contents, owner).folder(folder.as_fd(), &Default::default(), None, &contents.base)
}

/// The layers that are not in `used`. A source's newest base is kept for its next start if it is
/// built on a layer that is used, or with `keep_newest`, always.
pub fn unused_layers(store: &Store, used: &HashSet<String>, keep_newest: bool) -> io::Result<Vec<String>> {
    let mut kept = used.clone();
    for pointer in std::fs::read_dir(store.root().join("sources"))? {
        let layers = Manifest::latest(store, &pointer?.path()).map(|manifest| manifest.base.layers).unwrap_or_default();
        if keep_newest || layers.iter().any(|layer| used.contains(layer)) {
            kept.extend(layers);
        }
    }
    Ok(names(store).filter(|layer| !kept.contains(layer) && !layer.starts_with(RETIRED)).collect())
}

/// The layers that no session needs. Adds the trees of all the others to `reached`.
pub fn spare_layers(store: &Store, used: &HashSet<String>, reached: &mut Reached) -> io::Result<Vec<String>> {
    let unused = unused_layers(store, used, false)?;
    let kept = names(store).filter(|layer| !unused.contains(layer) && !layer.starts_with(RETIRED));
    kept.filter_map(|layer| Manifest::read(store, &layer))
        .try_for_each(|manifest| reached.add_tree(store, manifest.base.tree))?;
    Ok(unused)
}

/// Takes a layer out of use at once. Deleting its files can then take its time.
pub fn retire_layer(store: &Store, layer: &str) -> io::Result<()> {
    std::fs::rename(store.layer(layer), store.layer(&format!("{RETIRED}{layer}")))
}

pub fn retired_layers(store: &Store) -> Vec<PathBuf> {
    names(store).filter(|layer| layer.starts_with(RETIRED)).map(|layer| store.layer(&layer)).collect()
}

fn names(store: &Store) -> impl Iterator<Item = String> {
    std::fs::read_dir(store.root().join("layers"))
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
}
