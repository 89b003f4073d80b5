//! Taking back one step, and keeping the later ones.

use std::collections::HashSet;
use std::io;

use super::Delivery;
use crate::store::merge::{Conflict, TreeTarget, merge};
use crate::store::{Contents, Time, TreeId};
use crate::trace::Header;

/// `current` without the step that led from `before` to `after`.
pub fn undone(
    contents: &Contents,
    header: &Header,
    [before, after, current]: [TreeId; 3],
) -> io::Result<Result<TreeId, Vec<Conflict>>> {
    let store = &contents.store;
    let ignored: HashSet<_> =
        Delivery::between(contents, header, before, after)?.ignored.into_iter().map(|change| change.path).collect();
    let (before, after, current) = (store.root_of(before)?, store.root_of(after)?, store.root_of(current)?);
    let changes = store.changes(&after, &before)?;
    let mut merged = merge(contents, &after, &before, &changes, &TreeTarget(contents, &current))?;
    // Even `git status` rewrites the index. If the step did nothing else to the repository, today's will do.
    if changes.iter().all(|change| !change.path.starts_with(b".git/") || &change.path[..] == b".git/index") {
        merged.conflicts.retain(|conflict| &conflict.path[..] != b".git/index");
    }
    if !merged.conflicts.is_empty() {
        return Ok(Err(merged.conflicts));
    }
    if merged.edits.is_empty() {
        return store.commit(&current).map(Ok);
    }
    // A build must see that an input has changed, and must not take an old output for a new one.
    let now = Time::precisely_now();
    for edit in merged.edits.iter_mut().filter(|edit| !ignored.contains(&edit.path)) {
        edit.after.iter_mut().for_each(|entry| entry.modified = now);
    }
    store.commit(&store.edited(&current, &merged.edits, now)?).map(Ok)
}
