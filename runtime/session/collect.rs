//! Frees what no session refers to. It is safe beside running sessions.

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::fork::SCRATCH;
use super::{Home, Session, State};
use crate::error::{Context, Result};
use crate::store::{Reached, Store};
use crate::sys::fs;
use crate::trace::{Position, Reader, Record};
use crate::workspace;

/// How many objects go in one hold of the store's lock, which keeps checkpoints waiting.
const BATCH: usize = 2000;

#[derive(Debug, Default, Serialize)]
pub struct Collected {
    pub dry_run: bool,
    pub sessions: Vec<String>,
    pub objects: usize,
    pub layers: usize,
    pub freed_bytes: u64,
}

impl Home {
    /// With `older_than`, first removes the stopped sessions that have been idle that long and have nothing unapplied.
    pub fn collect(&self, older_than: Option<Duration>, dry_run: bool) -> Result<Collected> {
        let mut collected = Collected { dry_run, ..Collected::default() };
        for session in self.sessions().into_iter().filter(|session| session.is_spare(older_than)) {
            collected.freed_bytes += session.folder_bytes();
            collected.sessions.push(session.name.to_string());
            if !dry_run {
                session.remove(true)?;
            }
        }
        let store = self.store();
        let gone = if dry_run { &collected.sessions[..] } else { &[] };
        let mut roots = Roots {
            home: self,
            store: &store,
            gone,
            reached: Reached::default(),
            layers: HashSet::new(),
            read: HashMap::new(),
        };
        // Most of the reading is done before anyone is kept waiting.
        roots.catch_up()?;
        let mut candidates = store.object_files().context("cannot list the store")?;
        let (mut objects, mut freed_bytes) = (0, 0);
        let layers = loop {
            candidates.retain(|(id, _)| !id.is_some_and(|id| roots.reached.contains(id)));
            let batch = candidates.split_off(candidates.len().saturating_sub(BATCH));
            let lock = store.exclude_others().context("cannot lock the store")?;
            roots.catch_up()?;
            let layers =
                workspace::spare_layers(&store, &roots.layers, &mut roots.reached).context("cannot read the bases")?;
            // Layers go first, since a new session could otherwise build on one whose trees have gone.
            if !dry_run {
                layers
                    .iter()
                    .try_for_each(|layer| workspace::retire_layer(&store, layer))
                    .context("cannot remove a base")?;
            }
            let spare = batch.into_iter().filter(|(id, _)| !id.is_some_and(|id| roots.reached.contains(id)));
            let pieces = candidates.is_empty().then(|| store.spare_pieces(&roots.reached)).transpose();
            for path in &spare
                .map(|(_, path)| path)
                .chain(pieces.context("cannot list the store")?.into_iter().flatten())
                .collect::<Vec<_>>()
            {
                let Ok(found) = std::fs::metadata(path) else { continue };
                (objects, freed_bytes) =
                    (objects + 1, freed_bytes + std::os::unix::fs::MetadataExt::blocks(&found) * 512);
                if !dry_run {
                    std::fs::remove_file(path).context("cannot remove an object")?;
                }
            }
            drop(lock);
            if candidates.is_empty() {
                break layers;
            }
        };
        let doomed: Vec<_> = if dry_run {
            layers.iter().map(|layer| store.layer(layer)).collect()
        } else {
            workspace::retired_layers(&store)
        };
        freed_bytes +=
            doomed.iter().filter_map(|path| fs::open_trusted_folder(path).ok()).map(fs::disk_use).sum::<u64>();
        if !dry_run {
            doomed.iter().try_for_each(|path| fs::remove_path(path)).context("cannot remove a base")?;
        }
        Ok(Collected { objects, layers: doomed.len(), freed_bytes: collected.freed_bytes + freed_bytes, ..collected })
    }

    /// Removes the layers that neither a session nor the next start of a source can use. It reads only
    /// headers, and gives way to anyone who is using the store.
    pub fn prune_layers(&self) -> Result<()> {
        let store = self.store();
        let Some(lock) = store.try_exclude_others().context("cannot lock the store")? else { return Ok(()) };
        // Usually each source has only its newest base, and no header need be read.
        let is_tidy = workspace::unused_layers(&store, &HashSet::new(), true).is_ok_and(|layers| layers.is_empty());
        if is_tidy && workspace::retired_layers(&store).is_empty() {
            return Ok(());
        }
        let Ok(headers) = self.sessions().iter().map(Session::header).collect::<Result<Vec<_>>>() else {
            return Ok(());
        };
        let used = headers.into_iter().flat_map(|header| header.base.layers).collect();
        let retired = || -> io::Result<()> {
            workspace::unused_layers(&store, &used, true)?
                .iter()
                .try_for_each(|layer| workspace::retire_layer(&store, layer))?;
            drop(lock);
            workspace::retired_layers(&store).iter().try_for_each(|path| fs::remove_path(path))
        };
        retired().context("cannot remove a base")
    }
}

impl Session {
    /// The disk space that the session takes, apart from the base that it shares.
    pub fn disk_bytes(&self) -> Result<u64> {
        Ok(self.folder_bytes().saturating_add(self.look(false)?.0.meters.stored_bytes))
    }

    fn folder_bytes(&self) -> u64 {
        fs::open_trusted_folder(&self.folder()).map_or(0, fs::disk_use)
    }

    fn is_spare(&self, older_than: Option<Duration>) -> bool {
        let idle_for =
            || SystemTime::now().duration_since(std::fs::metadata(self.trace_path()).ok()?.modified().ok()?).ok();
        let is_old = older_than.is_some_and(|age| idle_for().is_some_and(|idle| idle >= age));
        let is_scratch = self.name.as_str().starts_with("scratch-")
            && self.header().is_ok_and(|header| header.labels.contains_key(SCRATCH));
        (is_old || is_scratch)
            && self.status().is_ok_and(|status| status.state == State::Stopped)
            && (is_scratch || (self.check_nothing_unapplied().is_ok() && self.settle_with_sinks().is_ok()))
    }
}

/// What the traces refer to, as far as they have been read.
struct Roots<'a> {
    home: &'a Home,
    store: &'a Store,
    /// In a dry run, the sessions that would have been removed.
    gone: &'a [String],
    reached: Reached,
    layers: HashSet<String>,
    /// By the trace's identity, since a name can be used again.
    read: HashMap<(u64, Option<SystemTime>), Position>,
}

impl Roots<'_> {
    /// A trace that can't be read stops the collection: there is no knowing what it needs.
    fn catch_up(&mut self) -> Result<()> {
        for session in self.home.sessions() {
            let Ok(file) = std::fs::metadata(session.trace_path()) else { continue };
            if self.gone.contains(&session.name.to_string()) {
                continue;
            }
            let key = (std::os::unix::fs::MetadataExt::ino(&file), file.created().ok());
            let from = self.read.get(&key).copied().filter(|_| key.1.is_some()).unwrap_or_default();
            if from.length() == file.len() {
                continue;
            }
            let mut reader = match Reader::open_at(&session.trace_path(), from) {
                Err(_) if !session.exists() => continue,
                reader => reader?,
            };
            let hint =
                || format!("nothing more was collected; `pinfold rm --force {}` removes that session", session.name);
            for line in &mut reader {
                self.add(&line.map_err(|error| error.hint(hint()))?.record).context("cannot read the store")?;
            }
            self.read.insert(key, reader.position());
        }
        Ok(())
    }

    fn add(&mut self, record: &Record) -> io::Result<()> {
        if let Record::Session(header) = record {
            self.layers.extend(header.base.layers.iter().cloned());
        }
        let (trees, blobs) = record.references();
        blobs.into_iter().for_each(|blob| self.reached.add_blob(blob));
        trees.into_iter().try_for_each(|tree| self.reached.add_tree(self.store, tree))
    }
}
