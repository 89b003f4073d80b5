//! Folders as immutable trees. A large folder is split by the hashes of its names, so that changing
//! one entry costs the same however many there are.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use rustix::fs::Stat;
use serde::{Deserialize, Serialize};

use super::{Id, Store};
use crate::text::Text;

const LARGEST_LEAF: u64 = 128;
pub(super) const FAN_OUT: usize = 32;
/// A full leaf of the longest names and links is smaller.
const LARGEST_NODE: u64 = 1 << 20;
const MOST_CACHED_NODES: usize = 1024;

/// Names a whole workspace, with the mode and time of its root.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TreeId(pub Id);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub i64, pub u32);

impl Time {
    pub fn modified(stat: &Stat) -> Self {
        Self(stat.st_mtime, stat.st_mtime_nsec as u32)
    }

    pub fn changed(stat: &Stat) -> Self {
        Self(stat.st_ctime, stat.st_ctime_nsec as u32)
    }

    /// The clock that file systems read: no later change gets an earlier time.
    pub fn now() -> Self {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
        Self(now.tv_sec, now.tv_nsec as u32)
    }

    /// No file has a later time yet, even one with a finer clock.
    pub fn precisely_now() -> Self {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Realtime);
        Self(now.tv_sec, now.tv_nsec as u32)
    }

    /// Whether this time from a file is surely before `other`, also on a file system with coarse times.
    pub fn is_surely_before(self, other: Self) -> bool {
        if self.1 == 0 { self.0.saturating_add(2) < other.0 } else { self < other }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Permission bits.
    pub mode: u32,
    pub modified: Time,
    pub kind: Kind,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    File { blob: Id, size: u64 },
    Link(Text),
    Folder(Tree),
}

/// The entries of a folder, or one part of a large folder's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tree {
    pub node: Id,
    /// Names, modes and bytes at every depth, without the times.
    pub content: Id,
    pub entries: u64,
    /// How many of the entries are folders.
    pub folders: u64,
    /// The size of the files at every depth.
    pub bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Node {
    Leaf(Vec<(Text, Entry)>),
    Split(Vec<Option<Tree>>),
}

/// One name in a folder, with its entry on each side.
pub type Difference = (Text, Option<Entry>, Option<Entry>);

impl Entry {
    pub fn new(stat: &Stat, kind: Kind) -> Self {
        Self { mode: crate::sys::rights::own_mode(stat), modified: Time::modified(stat), kind }
    }

    pub fn folder(&self) -> Option<&Tree> {
        match &self.kind {
            Kind::Folder(tree) => Some(tree),
            _ => None,
        }
    }

    /// Equal for entries that differ only in their times.
    pub fn content(&self) -> (u32, u8, Id) {
        match &self.kind {
            Kind::File { blob, .. } => (self.mode, 0, *blob),
            Kind::Link(target) => (self.mode, 1, Id::of(target)),
            Kind::Folder(tree) => (self.mode, 2, tree.content),
        }
    }

    pub fn bytes(&self) -> u64 {
        match &self.kind {
            Kind::File { size, .. } => *size,
            Kind::Link(_) => 0,
            Kind::Folder(tree) => tree.bytes,
        }
    }
}

impl Node {
    pub(super) fn summary(&self, id: Id) -> Tree {
        match self {
            Node::Leaf(entries) => Tree {
                node: id,
                content: Id::of_value(&(
                    0u8,
                    entries.iter().map(|(name, entry)| (name, entry.content())).collect::<Vec<_>>(),
                )),
                entries: entries.len() as u64,
                folders: entries.iter().filter(|(_, entry)| entry.folder().is_some()).count() as u64,
                bytes: entries.iter().map(|(_, entry)| entry.bytes()).fold(0, u64::saturating_add),
            },
            Node::Split(parts) => Tree {
                node: id,
                content: Id::of_value(&(
                    1u8,
                    parts.iter().map(|part| part.map(|part| part.content)).collect::<Vec<_>>(),
                )),
                entries: parts.iter().flatten().map(|part| part.entries).fold(0, u64::saturating_add),
                folders: parts.iter().flatten().map(|part| part.folders).fold(0, u64::saturating_add),
                bytes: parts.iter().flatten().map(|part| part.bytes).fold(0, u64::saturating_add),
            },
        }
    }
}

fn part_of(name: &[u8], depth: usize) -> usize {
    usize::from(Id::of(name).0[depth]) % FAN_OUT
}

fn split<T>(items: Vec<(Text, T)>, depth: usize) -> Vec<Vec<(Text, T)>> {
    let mut parts: Vec<_> = (0..FAN_OUT).map(|_| Vec::new()).collect();
    for item in items {
        parts[part_of(&item.0, depth)].push(item);
    }
    parts
}

impl Store {
    pub fn commit(&self, root: &Entry) -> io::Result<TreeId> {
        Ok(TreeId(self.put(&postcard::to_stdvec(root).map_err(io::Error::other)?)?))
    }

    pub fn root_of(&self, tree: TreeId) -> io::Result<Entry> {
        postcard::from_bytes(&self.read_up_to(tree.0, LARGEST_NODE)?).map_err(io::Error::other)
    }

    pub fn child(&self, folder: Option<&Entry>, name: &[u8]) -> io::Result<Option<Entry>> {
        let (mut part, mut depth) = (folder.and_then(Entry::folder).copied(), 0);
        while let Some(tree) = part {
            match &*self.node(&tree)? {
                Node::Leaf(entries) => {
                    let found = entries.binary_search_by(|(other, _)| other.0[..].cmp(name));
                    return Ok(found.ok().map(|index| entries[index].1.clone()));
                }
                Node::Split(parts) => part = parts[part_of(name, depth)],
            }
            depth += 1;
        }
        Ok(None)
    }

    pub fn lookup(&self, root: &Entry, path: &Text) -> io::Result<Option<Entry>> {
        path.components().try_fold(Some(root.clone()), |folder, name| self.child(folder.as_ref(), name))
    }

    /// A folder's entries, sorted by name.
    pub fn entries(&self, tree: Option<&Tree>) -> io::Result<Vec<(Text, Entry)>> {
        let mut entries = Vec::new();
        self.collect(tree, false, &mut entries)?;
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(entries)
    }

    /// The folders in a folder, without reading the parts that have none.
    pub fn subfolders(&self, tree: &Tree) -> io::Result<Vec<(Text, Entry)>> {
        let mut entries = Vec::new();
        self.collect(Some(tree), true, &mut entries)?;
        Ok(entries)
    }

    /// The folder with these entries set, or with `None`, removed.
    pub fn update(&self, tree: Option<&Tree>, edits: Vec<(Text, Option<Entry>)>) -> io::Result<Tree> {
        self.update_part(tree, edits, 0)?.map_or_else(|| self.save(Node::Leaf(Vec::new())), Ok)
    }

    /// The names whose entries differ in any way, sorted.
    pub fn differences(&self, before: Option<&Tree>, after: Option<&Tree>) -> io::Result<Vec<Difference>> {
        let mut sides = BTreeMap::new();
        self.pair_up(before, after, &mut sides)?;
        Ok(sides.into_iter().filter(|(_, (old, new))| old != new).map(|(name, (old, new))| (name, old, new)).collect())
    }

    /// Drops the nodes that were kept for the work in hand.
    pub fn forget_nodes(&self) {
        *self.nodes.lock().expect("no panic while locked") = Default::default();
    }

    fn pair_up(
        &self,
        before: Option<&Tree>,
        after: Option<&Tree>,
        sides: &mut BTreeMap<Text, (Option<Entry>, Option<Entry>)>,
    ) -> io::Result<()> {
        if before == after {
            return Ok(());
        }
        if let (Some(before), Some(after)) = (before, after)
            && let (Node::Split(old), Node::Split(new)) = (&*self.node(before)?, &*self.node(after)?)
        {
            return old.iter().zip(new).try_for_each(|(old, new)| self.pair_up(old.as_ref(), new.as_ref(), sides));
        }
        for (name, entry) in self.entries(before)? {
            sides.entry(name).or_default().0 = Some(entry);
        }
        for (name, entry) in self.entries(after)? {
            sides.entry(name).or_default().1 = Some(entry);
        }
        Ok(())
    }

    fn collect(&self, tree: Option<&Tree>, only_folders: bool, into: &mut Vec<(Text, Entry)>) -> io::Result<()> {
        let Some(tree) = tree.filter(|tree| !only_folders || tree.folders > 0) else { return Ok(()) };
        match &*self.node(tree)? {
            Node::Leaf(entries) => {
                into.extend(entries.iter().filter(|(_, entry)| !only_folders || entry.folder().is_some()).cloned());
                Ok(())
            }
            Node::Split(parts) => parts.iter().try_for_each(|part| self.collect(part.as_ref(), only_folders, into)),
        }
    }

    /// The shape depends only on the entries, never on their history, so equal folders have equal ids.
    fn update_part(
        &self,
        tree: Option<&Tree>,
        edits: Vec<(Text, Option<Entry>)>,
        depth: usize,
    ) -> io::Result<Option<Tree>> {
        if edits.is_empty() {
            return Ok(tree.copied());
        }
        let node = tree.map(|tree| self.node(tree)).transpose()?;
        if let Some(Node::Split(parts)) = node.as_deref() {
            let updated = parts.iter().zip(split(edits, depth));
            let parts: Vec<_> = updated
                .map(|(part, edits)| self.update_part(part.as_ref(), edits, depth + 1))
                .collect::<io::Result<_>>()?;
            if parts.iter().flatten().map(|part| part.entries).sum::<u64>() > LARGEST_LEAF {
                return self.save(Node::Split(parts)).map(Some);
            }
            let mut entries = Vec::new();
            parts.iter().try_for_each(|part| self.collect(part.as_ref(), false, &mut entries))?;
            return self.build(entries, depth);
        }
        let mut merged: BTreeMap<_, _> =
            self.entries(tree)?.into_iter().map(|(name, entry)| (name, Some(entry))).collect();
        merged.extend(edits);
        self.build(merged.into_iter().filter_map(|(name, entry)| Some((name, entry?))).collect(), depth)
    }

    fn build(&self, mut entries: Vec<(Text, Entry)>, depth: usize) -> io::Result<Option<Tree>> {
        if entries.is_empty() {
            return Ok(None);
        }
        let node = if entries.len() as u64 <= LARGEST_LEAF {
            entries.sort_by(|a, b| a.0.cmp(&b.0));
            Node::Leaf(entries)
        } else {
            Node::Split(
                split(entries, depth).into_iter().map(|part| self.build(part, depth + 1)).collect::<io::Result<_>>()?,
            )
        };
        self.save(node).map(Some)
    }

    fn save(&self, node: Node) -> io::Result<Tree> {
        let id = self.put(&postcard::to_stdvec(&node).map_err(io::Error::other)?)?;
        Ok(node.summary(id))
    }

    pub(super) fn node(&self, tree: &Tree) -> io::Result<Arc<Node>> {
        if let Some(node) = self.nodes.lock().expect("no panic while locked").get(&tree.node) {
            return Ok(node.clone());
        }
        let node: Arc<Node> =
            Arc::new(postcard::from_bytes(&self.read_up_to(tree.node, LARGEST_NODE)?).map_err(io::Error::other)?);
        let mut nodes = self.nodes.lock().expect("no panic while locked");
        if nodes.len() >= MOST_CACHED_NODES {
            nodes.clear();
        }
        nodes.insert(tree.node, node.clone());
        Ok(node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(number: u32) -> (Text, Option<Entry>) {
        let name = Text::from(number.to_string().as_str());
        (name.clone(), Some(Entry { mode: 0o777, modified: Time::default(), kind: Kind::Link(name) }))
    }

    #[test]
    fn equal_folders_have_equal_ids_however_they_came_about() {
        let scratch = tempfile::tempdir().unwrap();
        let store = Store::at(scratch.path().into());
        let large = store.update(None, (0..5000).map(link).collect()).unwrap();
        for kept in [0, 100, 129, 4000] {
            let shrunk =
                store.update(Some(&large), (kept..5000).map(|number| (link(number).0, None)).collect()).unwrap();
            assert_eq!(shrunk, store.update(None, (0..kept).map(link).collect()).unwrap());
            assert_eq!(store.update(Some(&shrunk), (kept..5000).map(link).collect()).unwrap(), large);
            assert_eq!(store.differences(Some(&shrunk), Some(&large)).unwrap().len(), 5000 - kept as usize);
        }
    }

    #[test]
    fn one_edit_in_a_large_folder_stores_little() {
        let scratch = tempfile::tempdir().unwrap();
        let store = Store::at(scratch.path().into());
        let large = store.update(None, (0..20_000).map(link).collect()).unwrap();
        let before = store.added_bytes();
        store.update(Some(&large), vec![link(20_000)]).unwrap();
        assert!(store.added_bytes() - before <= 16 << 10);
    }
}
