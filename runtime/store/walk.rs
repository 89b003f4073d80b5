//! Visits the objects that trees are made of, and checks that they are well formed. A tree from a
//! bundle could otherwise name `..`, or expand without end.

use std::collections::HashMap;
use std::io;

use super::tree::{FAN_OUT, Node};
use super::{Id, Kind, Store, Tree, TreeId};
use crate::sys::fs::DEEPEST;
use crate::text::Text;

/// Between this many and twice as many objects are remembered, so memory does not grow with a trace.
const REMEMBERED: usize = 50_000;
const MOST_ENTRIES: u64 = 10_000_000;
/// Enough for a folder of more entries than that.
const MOST_SPLITS: usize = 8;

pub enum Object<'a> {
    /// Part of a tree. It has been read, and checked against its name.
    Node(Id),
    File {
        path: &'a Text,
        blob: Id,
        size: u64,
    },
}

/// What a tree holds at every depth.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub bytes: u64,
    pub entries: u64,
    depth: usize,
    splits: usize,
}

type Visit<'a> = &'a mut dyn FnMut(Object) -> io::Result<()>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Seen {
    Root(TreeId),
    /// The hash of all that a parent says about it.
    Part(Id),
    Blob(Id, Option<u64>),
}

/// Passes over what it has seen lately, so a tree costs what it does not share with the last.
pub struct Walk<'a> {
    store: &'a Store,
    seen: [HashMap<Seen, Extent>; 2],
}

impl<'a> Walk<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store, seen: Default::default() }
    }

    pub fn tree(&mut self, tree: TreeId, visit: Visit) -> io::Result<Extent> {
        if let Some(extent) = self.recall(Seen::Root(tree)) {
            return Ok(extent);
        }
        let root = self.store.root_of(tree)?;
        visit(Object::Node(tree.0))?;
        let extent = self.part(root.folder().ok_or_else(malformed)?, &Text::default(), 0, visit)?;
        Ok(self.remember(Seen::Root(tree), extent))
    }

    /// Whether this is the first time, lately, that a blob is asked about.
    pub fn is_new(&mut self, blob: Id, size: Option<u64>) -> bool {
        let is_new = self.recall(Seen::Blob(blob, size)).is_none();
        if is_new {
            self.remember(Seen::Blob(blob, size), Extent::default());
        }
        is_new
    }

    fn part(&mut self, tree: &Tree, path: &Text, splits: usize, visit: Visit) -> io::Result<Extent> {
        let (key, depth) = (Seen::Part(Id::of_value(tree)), path.components().count());
        let is_bounded = |extent: &Extent| depth + extent.depth <= DEEPEST && splits + extent.splits <= MOST_SPLITS;
        let known = self.recall(key);
        require(is_bounded(&known.unwrap_or_default()))?;
        if let Some(extent) = known {
            return Ok(extent);
        }
        let (node, mut extent) = (self.store.node(tree)?, Extent { bytes: tree.bytes, ..Extent::default() });
        require(node.summary(tree.node) == *tree)?;
        visit(Object::Node(tree.node))?;
        let mut add = |inner: Extent| {
            extent.entries += inner.entries;
            (extent.depth, extent.splits) = (extent.depth.max(inner.depth), extent.splits.max(inner.splits));
            require(extent.entries <= MOST_ENTRIES)
        };
        match &*node {
            Node::Split(parts) => {
                require(parts.len() == FAN_OUT)?;
                for part in parts.iter().flatten() {
                    let inner = self.part(part, path, splits + 1, visit)?;
                    require(inner.entries > 0).and_then(|()| add(Extent { splits: inner.splits + 1, ..inner }))?;
                }
            }
            Node::Leaf(entries) => {
                require(entries.is_sorted_by(|a, b| a.0 < b.0))?;
                for (name, entry) in entries {
                    require(name.is_plain_relative() && !name.contains(&b'/') && entry.mode <= 0o7777)?;
                    let inner = match entry.kind {
                        Kind::Folder(inner) => self.part(&inner, &path.join(name), 0, visit)?,
                        Kind::File { blob, size } if self.is_new(blob, Some(size)) => {
                            visit(Object::File { path: &path.join(name), blob, size }).map(|()| Extent::default())?
                        }
                        _ => Extent::default(),
                    };
                    add(Extent { entries: inner.entries + 1, depth: inner.depth + 1, splits: 0, ..inner })?;
                }
            }
        }
        require(is_bounded(&extent)).map(|()| self.remember(key, extent))
    }

    fn recall(&mut self, key: Seen) -> Option<Extent> {
        let [recent, older] = &mut self.seen;
        recent.get(&key).copied().or_else(|| older.remove(&key).inspect(|&old| _ = recent.insert(key, old)))
    }

    fn remember(&mut self, key: Seen, extent: Extent) -> Extent {
        if self.seen[0].len() >= REMEMBERED {
            self.seen.swap(0, 1);
            self.seen[0].clear();
        }
        self.seen[0].insert(key, extent);
        extent
    }
}

fn require(holds: bool) -> io::Result<()> {
    holds.then_some(()).ok_or_else(malformed)
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a tree is malformed, too deep or too large")
}
