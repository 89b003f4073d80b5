//! What changed between two trees, path by path.

use std::io;

use serde::{Deserialize, Serialize};

use super::{Entry, Store};
use crate::text::Text;

/// A file or link whose bytes or mode changed. A folder appears only if nothing beneath it implies
/// the change: it is empty and came or went, or its mode changed. A change of time alone is not one.
#[derive(Debug, Clone, PartialEq)]
pub struct Change {
    pub path: Text,
    pub before: Option<Entry>,
    pub after: Option<Entry>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

impl ChangeKind {
    pub fn letter(self) -> char {
        match self {
            Self::Added => 'A',
            Self::Modified => 'M',
            Self::Deleted => 'D',
        }
    }
}

impl Change {
    pub fn kind(&self) -> ChangeKind {
        match (&self.before, &self.after) {
            (None, _) => ChangeKind::Added,
            (_, None) => ChangeKind::Deleted,
            _ => ChangeKind::Modified,
        }
    }

    pub fn is_folder(&self) -> bool {
        self.before.iter().chain(&self.after).all(|entry| entry.folder().is_some())
    }
}

impl Store {
    pub fn changes(&self, before: &Entry, after: &Entry) -> io::Result<Vec<Change>> {
        let mut changes = Vec::new();
        self.changes_beneath(&Text::default(), Some(before), Some(after), &mut changes)?;
        Ok(changes)
    }

    fn changes_beneath(
        &self,
        path: &Text,
        before: Option<&Entry>,
        after: Option<&Entry>,
        into: &mut Vec<Change>,
    ) -> io::Result<()> {
        for (name, before, after) in self.differences(before.and_then(Entry::folder), after.and_then(Entry::folder))? {
            if before.as_ref().map(Entry::content) == after.as_ref().map(Entry::content) {
                continue;
            }
            let path = path.join(&name);
            let is_folder = |entry: &Entry| entry.folder().is_some();
            let (old_folder, new_folder) = (before.clone().filter(is_folder), after.clone().filter(is_folder));
            let (old_leaf, new_leaf) =
                (before.filter(|entry| !is_folder(entry)), after.filter(|entry| !is_folder(entry)));
            // What goes is listed before what takes its place.
            let leaf = Change { path: path.clone(), before: old_leaf, after: new_leaf };
            if leaf.before.is_some() {
                into.push(leaf.clone());
            }
            let worth_listing = match (&old_folder, &new_folder) {
                (Some(old), Some(new)) => old.mode != new.mode,
                (Some(only), None) | (None, Some(only)) => only.folder().is_some_and(|tree| tree.entries == 0),
                (None, None) => false,
            };
            self.changes_beneath(&path, old_folder.as_ref(), new_folder.as_ref(), into)?;
            if worth_listing {
                into.push(Change { path, before: old_folder, after: new_folder });
            }
            if leaf.before.is_none() && leaf.after.is_some() {
                into.push(leaf);
            }
        }
        Ok(())
    }
}
