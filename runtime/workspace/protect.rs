//! `[workspace] protect`: which paths to mount read-only, and taking back any other change that matches.

use std::io;

use super::filter::Patterns;
use crate::store::merge::{TreeTarget, merge};
use crate::store::{Change, Contents, Entry, Kind, TreeId};
use crate::text::Text;

/// Each is a mount. Changes to the rest are reverted instead.
const MOST_MOUNTS: usize = 10_000;

/// The files and whole folders in `root` that are protected.
pub fn existing(contents: &Contents, root: &Entry, patterns: &Patterns) -> io::Result<Vec<Text>> {
    let (mut found, mut pending) = (Vec::new(), vec![(Text::default(), root.clone())]);
    while let Some((folder, entry)) = pending.pop().filter(|_| !patterns.is_empty()) {
        for (name, entry) in contents.store.entries(entry.folder())? {
            let path = folder.join(&name);
            match entry.kind {
                // A pattern that takes a name that no file has, takes everything in the folder.
                Kind::Folder(_) if patterns.protect(&path.join(b"\x01"), false) => found.push(path),
                Kind::Folder(_) => pending.push((path, entry)),
                Kind::File { .. } if patterns.protect(&path, false) => found.push(path),
                _ => {}
            }
        }
    }
    found.truncate(MOST_MOUNTS);
    Ok(found)
}

/// The paths that changed from `before` to `after` and are protected, with the tree in which they have not.
pub fn reverted(
    contents: &Contents,
    before: &Entry,
    after: &Entry,
    changes: &[Change],
    patterns: &Patterns,
) -> io::Result<Option<(Vec<Text>, TreeId)>> {
    let (store, is_protected) = (&contents.store, |change: &Change| patterns.protect(&change.path, change.is_folder()));
    if !changes.iter().any(is_protected) {
        return Ok(None);
    }
    let back: Vec<_> = store.changes(after, before)?.into_iter().filter(is_protected).collect();
    let merged = merge(contents, after, before, &back, &TreeTarget(contents, after))?;
    let tree = store.commit(&store.edited(after, &merged.overruled(store, before)?, after.modified)?)?;
    Ok(Some((back.into_iter().map(|change| change.path).collect(), tree)))
}
