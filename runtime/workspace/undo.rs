//! Taking back one step, and keeping the later ones.

use std::collections::HashSet;
use std::io;

use super::Delivery;
use super::git::Tracked;
use crate::store::merge::{Conflict, Edit, TreeTarget, merge};
use crate::store::{Contents, Entry, Time, TreeId};
use crate::text::Text;
use crate::trace::Header;

pub struct Undone {
    pub tree: TreeId,
    /// Ignored files that later steps changed too, and that stay as they are.
    pub kept: Vec<Text>,
}

/// `current` without the step that led from `before` to `after`.
pub fn undone(
    contents: &Contents,
    header: &Header,
    [before, after, current]: [TreeId; 3],
) -> io::Result<Result<Undone, Vec<Conflict>>> {
    let store = &contents.store;
    let (step, so_far) = (
        Delivery::between(contents, header, before, after)?,
        Delivery::between(contents, header, header.tree, current)?,
    );
    let ignored: HashSet<_> = step.ignored.iter().map(|change| &change.path).collect();
    let (before, after, current) = (store.root_of(before)?, store.root_of(after)?, store.root_of(current)?);
    let mut changes = store.changes(&after, &before)?;
    // Later steps may rely on objects that this one gave to git, and an unused one does no harm.
    changes.retain(|change| change.after.is_some() || !is_git_object(&change.path));
    // Even `git status` rewrites the index.
    let staged = |root: &Entry| {
        Tracked::read(|name| contents.read_file(root, &Text::from(".git").join(name.as_bytes())).ok()?).staged()
    };
    changes.retain(|change| {
        &change.path[..] != b".git/index" || change.after.is_none() || staged(&before) != staged(&after)
    });

    let mut merged = merge(contents, &after, &before, &changes, &TreeTarget(contents, &current))?;
    // Beside a change to the sources, ignored files are build outputs, which the next build puts right.
    let kept = merged.conflicts.extract_if(.., |conflict| !step.changes.is_empty() && ignored.contains(&conflict.path));
    let kept = kept.map(|conflict| conflict.path).collect();
    if !merged.conflicts.is_empty() {
        return Ok(Err(merged.conflicts));
    }
    if merged.edits.is_empty() {
        return Ok(Ok(Undone { tree: store.commit(&current)?, kept }));
    }

    // A build must see that an input has changed, so what comes back gets the time now. But it may be
    // an old output, so the sources that were newer than it stay newer.
    let (now, edited): (_, HashSet<_>) =
        (Time::precisely_now(), merged.edits.iter().map(|edit| edit.path.clone()).collect());
    let outputs =
        merged.edits.iter().filter(|edit| ignored.contains(&edit.path)).filter_map(|edit| edit.after.as_ref());
    let oldest_output = outputs.map(|entry| entry.modified).min();
    let newer = so_far.changes.into_iter().filter(|change| !change.is_folder() && !edited.contains(&change.path));
    let newer = newer.filter(|change| {
        change.after.as_ref().zip(oldest_output).is_some_and(|(source, output)| source.modified > output)
    });
    merged.edits.extend(newer.map(|change| Edit { path: change.path, before: None, after: change.after }));
    let later = Time::precisely_now().max(Time(now.0, (now.1 + 1).min(999_999_999)));
    for edit in &mut merged.edits {
        edit.after.iter_mut().for_each(|entry| entry.modified = if ignored.contains(&edit.path) { now } else { later });
    }
    Ok(Ok(Undone { tree: store.commit(&store.edited(&current, &merged.edits, now)?)?, kept }))
}

fn is_git_object(path: &Text) -> bool {
    path.components().skip_while(|part| *part != b".git").any(|part| part == b"objects")
}
