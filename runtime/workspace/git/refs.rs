//! The branches and the stash of a repository in a stored tree.

use std::collections::BTreeMap;
use std::io;

use crate::store::{Contents, Entry};
use crate::text::Text;

/// Each branch, and the stash, that has a commit which neither the start had nor is checked out now.
/// The delivery has nothing of these. The value is the commit.
pub fn set_aside(contents: &Contents, start: &Entry, now: &Entry) -> io::Result<BTreeMap<String, String>> {
    let (known, mut refs) = (refs(contents, start)?, refs(contents, now)?);
    let head = text(contents, now, ".git/HEAD")?;
    let head = head
        .trim()
        .strip_prefix("ref: ")
        .map_or(Some(head.trim()), |branch| refs.get(branch).map(String::as_str))
        .map(str::to_owned);
    refs.retain(|name, commit| {
        (name.starts_with("refs/heads/") || name == "refs/stash")
            && Some(&*commit) != head.as_ref()
            && !known.values().any(|other| other == commit)
    });
    Ok(refs)
}

fn refs(contents: &Contents, root: &Entry) -> io::Result<BTreeMap<String, String>> {
    let packed = text(contents, root, ".git/packed-refs")?;
    let mut refs: BTreeMap<_, _> = packed
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(commit, name)| (name.to_owned(), commit.to_owned()))
        .collect();
    let top = Text::from(".git/refs");
    let mut pending: Vec<_> = contents.store.lookup(root, &top)?.map(|entry| (top, entry)).into_iter().collect();
    while let Some((path, entry)) = pending.pop() {
        if entry.folder().is_some() {
            pending.extend(
                contents.store.entries(entry.folder())?.into_iter().map(|(name, child)| (path.join(&name), child)),
            );
        } else if entry.bytes() < 1024 {
            refs.insert(
                path.lossy()[".git/".len()..].to_owned(),
                String::from_utf8_lossy(&contents.read(&path, &entry)?).trim().to_owned(),
            );
        }
    }
    Ok(refs)
}

fn text(contents: &Contents, root: &Entry, path: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&contents.read_file(root, &path.into())?.unwrap_or_default()).into_owned())
}
