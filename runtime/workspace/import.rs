//! Freezes a source as a base. The first import copies everything; later ones add a layer with what
//! changed, or nothing at all.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{FileType, Mode};

use super::filter::Filter;
use super::layers::Manifest;
use super::refresh::Refresh;
use super::restore::{finish, make_link};
use super::scan::{Found, scan};
use super::workers::Workers;
use crate::error::{Context, Error, Result};
use crate::policy::WorkspaceRules;
use crate::store::{Base, Entry, Id, Kind, Store, Time, copy_and_hash};
use crate::sys::fs::{self, Owner};
use crate::sys::lock::Lock;
use crate::text::Text;
use crate::trace::LeftOut;

/// Every layer makes a lookup in the overlay slower.
const MOST_LAYERS: usize = 8;

/// Sessions see `owner` as `inner_ids`. `progress` hears how many of how many entries are done.
pub fn import(
    store: &Store,
    source: &Path,
    home: &Path,
    rules: &WorkspaceRules,
    (owner, inner_ids): (Owner, (u32, u32)),
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<(Base, LeftOut)> {
    let step = || format!("cannot import {}", Text::from(source));
    let (workers, began) = (Workers::new(), Time::now());
    let state = store.root().parent().unwrap_or(store.root());
    let (found, left_out) = scan(source, state, &Filter::new(rules, source).with_context(step)?, &workers)?;
    // A folder of an unpacked image is the one part of the state that can be a source.
    if home.starts_with(source)
        || (source.starts_with(state)
            && source.strip_prefix(state.join("images")).map_or(true, |rest| rest.iter().count() < 3))
    {
        return Err(Error::new(format!("{}: a session may not see the home folder or Pinfold's state", step()))
            .hint("run in a project's folder, or name one with --dir"));
    }
    let key = Id::of_value(&(Text::from(source), rules.kept_out(), owner.0));
    let pointer = store.root().join(format!("sources/{key:.32}"));
    let latest = || Manifest::latest(store, &pointer);
    let unchanged =
        |latest: &Option<Manifest>| Some(latest.as_ref().filter(|latest| latest.stamp == found.stamp)?.base.clone());
    if let Some(base) = unchanged(&latest()) {
        return Ok((base, left_out));
    }
    // Of several starts at once, one imports and the others find its work.
    let _lock = Lock::take(&pointer.with_extension("lock")).with_context(step)?;
    let latest = latest();
    if let Some(base) = unchanged(&latest) {
        return Ok((base, left_out));
    }
    let builder = Builder {
        store,
        workers: &workers,
        owner,
        inner_ids,
        began,
        progress,
        done: AtomicU64::new(0),
        total: found.count(),
    };
    let base = builder.layer(source, &found, choose_parent(store, latest, &found)).with_context(step)?;
    let draft = pointer.with_extension("new");
    fs::remove_path(&draft)
        .and_then(|()| std::os::unix::fs::symlink(&base.layers[0], &draft))
        .and_then(|()| std::fs::rename(&draft, &pointer))
        .with_context(step)?;
    Ok((base, left_out))
}

/// The base to build on. When the stack is full, that is its bottom, unless little of that is left.
fn choose_parent(store: &Store, latest: Option<Manifest>, found: &Found) -> Option<(Base, Found)> {
    fn unchanged_bytes(new: &Found, old: &Found) -> u64 {
        if new.stamp == old.stamp {
            return new.detail.bytes;
        }
        new.children.iter().filter_map(|child| Some(unchanged_bytes(child, old.child(&child.name)?))).sum()
    }
    let mut base = latest?.base;
    let is_full = base.layers.len() >= MOST_LAYERS;
    if is_full {
        base = Manifest::read(store, base.layers.last()?)?.base;
    }
    let old = postcard::from_bytes(&std::fs::read(store.layer(&base.layers[0]).join("scan")).ok()?).ok()?;
    (!is_full || unchanged_bytes(found, &old) >= found.detail.bytes / 2).then_some((base, old))
}

struct Builder<'a> {
    store: &'a Store,
    workers: &'a Workers,
    owner: Owner,
    inner_ids: (u32, u32),
    began: Time,
    progress: &'a (dyn Fn(u64, u64) + Sync),
    done: AtomicU64,
    total: u64,
}

/// A folder of the source and its twin in the new layer.
#[derive(Clone, Copy)]
struct Place<'a> {
    path: &'a Text,
    from: BorrowedFd<'a>,
    to: BorrowedFd<'a>,
}

impl Builder<'_> {
    fn layer(&self, source: &Path, found: &Found, parent: Option<(Base, Found)>) -> io::Result<Base> {
        let name = fs::random_hex(8)?;
        let built = self.fill_layer(&name, source, found, parent);
        if built.is_err() {
            let _ = fs::remove_path(&self.store.layer(&name));
        }
        built
    }

    fn fill_layer(&self, name: &str, source: &Path, found: &Found, parent: Option<(Base, Found)>) -> io::Result<Base> {
        let files = self.store.layer_files(name);
        std::fs::create_dir_all(&files)?;
        let (from, to) = (fs::open_trusted_folder(source)?, fs::open_trusted_folder(&files)?);
        let old_root = parent.as_ref().map(|(base, _)| self.store.root_of(base.tree)).transpose()?;
        let place = Place { path: &Text::default(), from: from.as_fd(), to: to.as_fd() };
        let root = self.folder(place, found, parent.as_ref().map(|(_, old)| old), old_root.as_ref())?;
        let layers = std::iter::once(name.to_owned()).chain(parent.into_iter().flat_map(|(base, _)| base.layers));
        let (layers, &Self { store, workers, owner, inner_ids, began, .. }) = (layers.collect::<Vec<_>>(), self);
        let root =
            Refresh { store, workers, source: place.from, found, began, owner, inner_ids }.index(&layers, root)?;
        let base = Base { layers, tree: store.commit(&root)? };
        let manifest = Manifest { base, stamp: found.stamp, boot: crate::sys::boot_id()? };
        std::fs::write(self.store.layer(name).join("scan"), postcard::to_stdvec(found).map_err(io::Error::other)?)?;
        manifest.write(self.store)?;
        Ok(manifest.base)
    }

    fn folder(&self, place: Place, found: &Found, old: Option<&Found>, old_entry: Option<&Entry>) -> io::Result<Entry> {
        let old_tree = old_entry.and_then(Entry::folder);
        let old = old.filter(|_| old_tree.is_some());
        let copy = |child: &Found| {
            let old_child = old.and_then(|old| old.child(&child.name));
            if old_child.is_some_and(|old| old.stamp == child.stamp) {
                self.done.fetch_add(child.count(), Relaxed);
                return Ok(None);
            }
            let entry = match self.entry(place, child, old_child, self.store.child(old_entry, &child.name)?) {
                // It went after the scan.
                Err(error) if fs::is_gone(&error) => None,
                entry => Some(entry.map_err(|error| match error.raw_os_error() {
                    Some(_) => io::Error::other(format!("{}: {error}", place.path.join(&child.name))),
                    None => error,
                })?),
            };
            (self.progress)(self.done.fetch_add(1, Relaxed), self.total);
            Ok(Some((child.name.clone(), entry)))
        };
        let mut edits: Vec<_> =
            self.workers.map(found.children.iter().collect(), copy)?.into_iter().flatten().collect();
        let removed = old.iter().flat_map(|old| &old.children).filter(|child| found.child(&child.name).is_none());
        edits.extend(removed.map(|child| (child.name.clone(), None)));
        for (name, _) in edits.iter().filter(|(_, entry)| entry.is_none() && old_tree.is_some()) {
            // To an overlay, this device means that the name is gone from the layers below.
            rustix::fs::mknodat(place.to, &name[..], FileType::CharacterDevice, Mode::empty(), 0)?;
        }
        let entry = described(found, Kind::Folder(self.store.update(old_tree, edits)?));
        finish(place.to, &entry, self.owner)?;
        Ok(entry)
    }

    fn entry(&self, place: Place, found: &Found, old: Option<&Found>, old_entry: Option<Entry>) -> io::Result<Entry> {
        let name = &found.name[..];
        let elsewhere = found.detail.moved_from.as_deref().map(fs::open_trusted_folder).transpose()?;
        let from = elsewhere.as_ref().map_or(place.from, AsFd::as_fd);
        match FileType::from_raw_mode(found.detail.mode) {
            FileType::Directory => {
                // The parts of a moved `.git` say where they are.
                let from = fs::open_folder(from, if elsewhere.is_some() && name == b".git" { b"" } else { name })?;
                rustix::fs::mkdirat(place.to, name, Mode::RWXU)?;
                let to = fs::open_folder(place.to, name)?;
                let place = Place { path: &place.path.join(name), from: from.as_fd(), to: to.as_fd() };
                self.folder(place, found, old, old_entry.as_ref())
            }
            FileType::Symlink => {
                let target = fs::read_link(from, name)?;
                make_link(place.to, name, &target, found.detail.modified, self.owner)?;
                Ok(described(found, Kind::Link(target)))
            }
            _ => {
                let (mut original, stat) = fs::open_file(from, name)?;
                let mut copy = fs::create_file(place.to, name)?;
                let (blob, size) = if name == b"config" && place.path.components().any(|part| part == b".git") {
                    let mut text = Vec::new();
                    original.read_to_end(&mut text)?;
                    let text = super::git::config::scrub(&String::from_utf8_lossy(&text), elsewhere.is_some());
                    copy.write_all(text.as_bytes())?;
                    (Id::of(text.as_bytes()), text.len() as u64)
                } else {
                    copy_and_hash(&original, stat.st_size as u64, &copy)?
                };
                let entry = described(found, Kind::File { blob, size });
                finish(copy.as_fd(), &entry, self.owner)?;
                Ok(entry)
            }
        }
    }
}

fn described(found: &Found, kind: Kind) -> Entry {
    Entry { mode: found.detail.mode & 0o7777, modified: found.detail.modified, kind }
}
