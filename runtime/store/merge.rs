//! Three-way merge: carries the changes between two trees over to a third place, line by line for text.

use std::collections::HashSet;
use std::io;

use serde::Serialize;

use super::patch::{LARGEST_TEXT, is_binary};
use super::{Change, Contents, Entry, Id, Kind, Store, Time};
use crate::text::Text;

/// What is at a path in the place that is merged into.
#[derive(Debug, Clone, PartialEq)]
pub enum Present {
    /// A file or a link.
    Leaf(Entry),
    Folder {
        mode: u32,
    },
    /// Something that can't be read or replaced.
    Other,
}

/// The place that is merged into. It is asked only about paths whose parent is a folder.
pub trait Target {
    fn at(&self, path: &Text) -> io::Result<Option<Present>>;
    fn count_entries(&self, folder: &Text) -> io::Result<usize>;
    fn read(&self, path: &Text, file: &Entry) -> io::Result<Vec<u8>>;
}

/// One step of a merge. Made in order, each finds its parent folder there, and a folder that it removes empty.
#[derive(Debug, Clone)]
pub struct Edit {
    pub path: Text,
    pub before: Option<Present>,
    /// A folder stands only for itself, not for what is in it.
    pub after: Option<Entry>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Conflict {
    pub path: Text,
    pub reason: &'static str,
}

#[derive(Default)]
pub struct Merged {
    pub edits: Vec<Edit>,
    pub conflicts: Vec<Conflict>,
}

impl Merged {
    /// The edits, with `to` winning every conflict.
    pub fn overruled(mut self, store: &Store, to: &Entry) -> io::Result<Vec<Edit>> {
        for Conflict { path, .. } in self.conflicts {
            self.edits.retain(|edit| !edit.path.as_path().starts_with(path.as_path()));
            let mut pending = vec![(store.lookup(to, &path)?, path)];
            while let Some((after, path)) = pending.pop() {
                pending.extend(
                    store
                        .entries(after.as_ref().and_then(Entry::folder))?
                        .into_iter()
                        .map(|(name, entry)| (Some(entry), path.join(&name))),
                );
                self.edits.push(Edit { path, before: None, after });
            }
        }
        Ok(self.edits)
    }
}

/// Merges `changes`, which are some of those from `from` to `to`.
pub fn merge(
    contents: &Contents,
    from: &Entry,
    to: &Entry,
    changes: &[Change],
    target: &dyn Target,
) -> io::Result<Merged> {
    let chosen: HashSet<&Text> = changes.iter().map(|change| &change.path).collect();
    let mut above = HashSet::new();
    for change in changes {
        let mut folder = change.path.parent();
        while !folder.is_empty() && above.insert(folder.clone()) {
            folder = folder.parent();
        }
    }
    let mut merger = Merger { contents, target, chosen, above, merged: Merged::default() };
    merger.children(&Text::default(), Some(from), Some(to), true)?;
    Ok(merger.merged)
}

struct Merger<'a> {
    contents: &'a Contents,
    target: &'a dyn Target,
    chosen: HashSet<&'a Text>,
    /// The folders that lead to those.
    above: HashSet<Text>,
    merged: Merged,
}

impl Merger<'_> {
    /// Returns how many entries were removed from the folder.
    fn children(&mut self, path: &Text, from: Option<&Entry>, to: Option<&Entry>, exists: bool) -> io::Result<usize> {
        let mut removed = 0;
        for (name, from, to) in
            self.contents.store.differences(from.and_then(Entry::folder), to.and_then(Entry::folder))?
        {
            let path = path.join(&name);
            let is_chosen = self.chosen.contains(&path);
            if is_chosen || self.above.contains(&path) {
                let present = if exists { self.target.at(&path)? } else { None };
                self.entry(&path, from, to.filter(|to| is_chosen || to.folder().is_some()), present)?;
                removed +=
                    usize::from(self.merged.edits.last().is_some_and(|edit| edit.path == path && edit.after.is_none()));
            }
        }
        Ok(removed)
    }

    fn entry(
        &mut self,
        path: &Text,
        from: Option<Entry>,
        to: Option<Entry>,
        present: Option<Present>,
    ) -> io::Result<()> {
        let is_folder = |side: &Option<Entry>| side.as_ref().and_then(Entry::folder).is_some();
        let is = |side: &Option<Entry>| match (&present, side) {
            (Some(Present::Leaf(here)), Some(side)) => here.content() == side.content(),
            (here, side) => here.is_none() && side.is_none(),
        };
        match (&present, &to) {
            (Some(Present::Folder { mode }), Some(new)) if is_folder(&to) => {
                if self.chosen.contains(path) && from.as_ref().is_some_and(|old| old.mode == *mode) && new.mode != *mode
                {
                    self.edit(path, present.clone(), to.clone());
                }
                self.children(path, from.as_ref(), to.as_ref(), true)?;
            }
            (Some(Present::Folder { .. }), _) if is_folder(&from) => {
                // What was added here meanwhile, or was never shown, keeps the folder alive.
                if self.children(path, from.as_ref(), None, true)? == self.target.count_entries(path)? {
                    self.edit(path, present, to);
                } else if to.is_some() {
                    self.conflict(path, "a folder here has other files in it, and would be replaced");
                }
            }
            _ if is_folder(&to) && (present.is_none() || is(&from)) => {
                let (made_at, was_absent) = (self.merged.edits.len(), present.is_none());
                self.edit(path, present, to.clone());
                self.children(path, from.as_ref(), to.as_ref(), false)?;
                // A folder that was deleted here comes back only for something new.
                if was_absent && is_folder(&from) && self.merged.edits.len() == made_at + 1 {
                    self.merged.edits.pop();
                }
            }
            _ if is(&to) => {}
            _ if is(&from) || (present.is_none() && is_folder(&from)) => self.edit(path, present, to),
            (Some(Present::Leaf(here)), Some(new)) => match self.merge_files(path, from.as_ref(), here, new)? {
                Ok(merged) if merged.content() == here.content() => {}
                Ok(merged) => self.edit(path, present, Some(merged)),
                Err(reason) => self.conflict(path, reason),
            },
            (None, _) | (Some(Present::Leaf(_)), None) => {
                self.conflict(path, "it was changed on one side and deleted on the other")
            }
            _ => self.conflict(path, DIFFERENT_KINDS),
        }
        Ok(())
    }

    fn merge_files(
        &self,
        path: &Text,
        from: Option<&Entry>,
        here: &Entry,
        to: &Entry,
    ) -> io::Result<Result<Entry, &'static str>> {
        fn pick<T: PartialEq>(from: Option<T>, here: T, to: T) -> Option<T> {
            if from.as_ref() == Some(&here) { Some(to) } else { (here == to || from == Some(to)).then_some(here) }
        }
        let is_file = |entry: &Entry| matches!(entry.kind, Kind::File { .. });
        if !is_file(here) || !is_file(to) {
            return Ok(Err(DIFFERENT_KINDS));
        }
        let from = from.filter(|from| is_file(from));
        // Each bit that changed on either side takes its new value.
        let mode = from.map_or(here.mode | (to.mode & 0o111), |from| {
            from.mode ^ ((from.mode ^ here.mode) | (from.mode ^ to.mode))
        });
        if let Some(kind) = pick(from.map(|from| &from.kind), &here.kind, &to.kind) {
            // Bytes that only the target has must be stored, to be written with their new mode.
            if *kind == here.kind && mode != here.mode {
                self.contents.store.put(&self.target.read(path, here)?)?;
            }
            return Ok(Ok(Entry { mode, modified: to.modified, kind: kind.clone() }));
        }
        let Some(from) = from else { return Ok(Err("it was added on both sides, with different content")) };
        if [from, here, to].iter().any(|side| side.bytes() > LARGEST_TEXT) {
            return Ok(Err("it was changed on both sides, and is too large to merge"));
        }
        let sides = [self.contents.read(path, from)?, self.target.read(path, here)?, self.contents.read(path, to)?];
        if sides.iter().any(|side| is_binary(side)) {
            return Ok(Err("it was changed on both sides, and is not text"));
        }
        let Some(text) = super::lines::merge(&sides[0], &sides[1], &sides[2]) else {
            return Ok(Err("the same lines were changed on both sides"));
        };
        let blob: Id = self.contents.store.put(&text)?;
        Ok(Ok(Entry { mode, modified: to.modified, kind: Kind::File { blob, size: text.len() as u64 } }))
    }

    fn edit(&mut self, path: &Text, before: Option<Present>, after: Option<Entry>) {
        self.merged.edits.push(Edit { path: path.clone(), before, after });
    }

    fn conflict(&mut self, path: &Text, reason: &'static str) {
        self.merged.conflicts.push(Conflict { path: path.clone(), reason });
    }
}

const DIFFERENT_KINDS: &str = "it was changed on both sides, and is not a plain file on both";

/// A stored tree as the place to merge into.
pub struct TreeTarget<'a>(pub &'a Contents, pub &'a Entry);

impl Target for TreeTarget<'_> {
    fn at(&self, path: &Text) -> io::Result<Option<Present>> {
        let entry = self.0.store.lookup(self.1, path)?;
        Ok(entry.map(|entry| {
            if entry.folder().is_some() { Present::Folder { mode: entry.mode } } else { Present::Leaf(entry) }
        }))
    }

    fn count_entries(&self, folder: &Text) -> io::Result<usize> {
        Ok(self
            .0
            .store
            .lookup(self.1, folder)?
            .and_then(|entry| entry.folder().map(|tree| tree.entries as usize))
            .unwrap_or(0))
    }

    fn read(&self, path: &Text, file: &Entry) -> io::Result<Vec<u8>> {
        self.0.read(path, file)
    }
}

impl Store {
    /// The tree that results from making a merge's edits. Each folder that they touch gets the time `now`.
    pub fn edited(&self, root: &Entry, edits: &[Edit], now: Time) -> io::Result<Entry> {
        let mut sorted: Vec<(Vec<&[u8]>, &Edit)> =
            edits.iter().map(|edit| (edit.path.components().collect(), edit)).collect();
        sorted.sort_by(|a, b| a.0.cmp(&b.0));
        self.edited_folder(root.mode, Some(root), &sorted, 0, now)
    }

    fn edited_folder(
        &self,
        mode: u32,
        old: Option<&Entry>,
        edits: &[(Vec<&[u8]>, &Edit)],
        depth: usize,
        now: Time,
    ) -> io::Result<Entry> {
        let mut changed = Vec::new();
        for group in edits.chunk_by(|a, b| a.0[depth] == b.0[depth]) {
            let name = group[0].0[depth];
            let old_child = self.child(old, name)?;
            let (own, beneath) = group.split_at(usize::from(group[0].0.len() == depth + 1));
            let entry = match own.first().map_or(old_child.clone(), |(_, edit)| edit.after.clone()) {
                Some(folder) if folder.folder().is_some() => {
                    Some(self.edited_folder(folder.mode, old_child.as_ref(), beneath, depth + 1, now)?)
                }
                leaf => leaf,
            };
            changed.push((name.into(), entry));
        }
        Ok(Entry { mode, modified: now, kind: Kind::Folder(self.update(old.and_then(Entry::folder), changed)?) })
    }
}
