//! What a session delivers: its changes, less `.git` and ignored, hidden and excluded files.

use std::collections::{HashMap, HashSet};
use std::io;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::filter::Filter;
use super::git::Tracked;
use crate::store::{Change, Contents, Entry, TreeId};
use crate::text::Text;
use crate::trace::Header;

#[derive(Default)]
pub struct Delivery {
    pub changes: Vec<Change>,
    /// Changes to ignored files, which are left out.
    pub ignored: Vec<Change>,
    /// Changes at paths that the session was not shown, or that are protected. They are never delivered.
    pub withheld: Vec<Change>,
}

impl Delivery {
    /// The delivery of the changes between two of a session's trees.
    pub fn between(contents: &Contents, header: &Header, from: TreeId, to: TreeId) -> io::Result<Self> {
        let mut delivery = Self::default();
        if from == to {
            return Ok(delivery);
        }
        let store = &contents.store;
        let (start, from, to) = (store.root_of(header.tree)?, store.root_of(from)?, store.root_of(to)?);
        let filter = Filter::new(&header.policy.workspace, header.source.as_path())?;
        let mut rules = [&start, &to].map(|root| IgnoreRules { contents, root, folders: HashMap::new() });
        let mut repositories = Repositories { contents, root: &start, source: &header.source, tracked: HashMap::new() };
        // The host's git may keep its own files under another name.
        let reserved = [header.left_out.state.clone(), git_folder(contents, &start, &Text::default(), &header.source)?];
        let was_left_out = |path: &Text| {
            let is_listed = |path: &std::path::Path| {
                [&header.left_out.credentials, &header.left_out.skipped]
                    .iter()
                    .any(|list| list.binary_search(&path.into()).is_ok())
            };
            path.as_path().ancestors().any(is_listed)
                || reserved.iter().flatten().any(|folder| path.as_path().starts_with(folder.as_path()))
        };
        for change in store.changes(&from, &to)? {
            let (path, is_folder) = (&change.path, change.is_folder());
            // On a file system that ignores case, `.GIT` is `.git`.
            if path.components().any(|part| part.eq_ignore_ascii_case(b".git")) {
                continue;
            }
            let list = if filter.hides(path, is_folder)
                || filter.excludes(path, is_folder)
                || filter.protect.cover(path, is_folder)
                || was_left_out(path)
            {
                &mut delivery.withheld
            } else if (rules[0].ignore(path, is_folder)? || rules[1].ignore(path, is_folder)?)
                && !repositories.track(path)?
            {
                &mut delivery.ignored
            } else {
                &mut delivery.changes
            };
            list.push(change);
        }
        // A file can take a folder's place only if the ignored files in that go too.
        let files: HashSet<_> = delivery
            .changes
            .iter()
            .filter(|change| !change.is_folder() && change.after.is_some())
            .map(|change| change.path.as_path())
            .collect();
        let displaced: Vec<_> = delivery
            .ignored
            .extract_if(.., |change| change.path.as_path().ancestors().any(|folder| files.contains(folder)))
            .collect();
        delivery.changes.extend(displaced);
        Ok(delivery)
    }
}

/// The `.gitignore` files of one tree, read as they are needed.
struct IgnoreRules<'a> {
    contents: &'a Contents,
    root: &'a Entry,
    /// Each folder's own rules, or `None` if the folder is itself ignored.
    folders: HashMap<Text, Option<Gitignore>>,
}

impl IgnoreRules<'_> {
    fn ignore(&mut self, path: &Text, is_folder: bool) -> io::Result<bool> {
        let mut folder = path.parent();
        self.load(&folder)?;
        // The deepest file that has an opinion decides.
        loop {
            let Some(rules) = &self.folders[&folder] else { return Ok(true) };
            let matched =
                rules.matched(path.as_path().strip_prefix(folder.as_path()).unwrap_or(path.as_path()), is_folder);
            if !matched.is_none() || folder.is_empty() {
                return Ok(matched.is_ignore());
            }
            folder = folder.parent();
        }
    }

    fn load(&mut self, folder: &Text) -> io::Result<()> {
        if self.folders.contains_key(folder) {
            return Ok(());
        }
        let mut rules = None;
        if folder.is_empty() || !self.ignore(folder, true)? {
            let mut builder = GitignoreBuilder::new(".");
            for file in [".git/info/exclude", ".gitignore"] {
                let text = self.contents.read_file(self.root, &folder.join(file.as_bytes()))?.unwrap_or_default();
                for line in String::from_utf8_lossy(&text).trim_start_matches('\u{feff}').lines() {
                    // Git passes over a pattern that it can't read.
                    let _ = builder.add_line(None, line);
                }
            }
            rules = Some(builder.build().map_err(io::Error::other)?);
        }
        self.folders.insert(folder.clone(), rules);
        Ok(())
    }
}

/// The indexes of the repositories in one tree, read as they are needed.
struct Repositories<'a> {
    contents: &'a Contents,
    root: &'a Entry,
    source: &'a Text,
    tracked: HashMap<Text, Option<Tracked>>,
}

impl Repositories<'_> {
    fn track(&mut self, path: &Text) -> io::Result<bool> {
        for folder in path.as_path().ancestors().skip(1) {
            let key = Text::from(folder);
            if !self.tracked.contains_key(&key) {
                self.tracked.insert(key.clone(), self.index_in(&key)?);
            }
            if let Some(tracked) = &self.tracked[&key] {
                return Ok(tracked.contains(&Text::from(path.as_path().strip_prefix(folder).unwrap_or(folder))));
            }
        }
        Ok(false)
    }

    fn index_in(&self, folder: &Text) -> io::Result<Option<Tracked>> {
        let read =
            |git: Text| Tracked::read(|name| self.contents.read_file(self.root, &git.join(name.as_bytes())).ok()?);
        Ok(git_folder(self.contents, self.root, folder, self.source)?.map(read))
    }
}

/// Where in the tree git keeps its files for `folder`. A `.git` that is not a folder names one.
fn git_folder(contents: &Contents, root: &Entry, folder: &Text, source: &Text) -> io::Result<Option<Text>> {
    let dot_git = folder.join(b".git");
    let Some(entry) = contents.store.lookup(root, &dot_git)? else { return Ok(None) };
    if entry.folder().is_some() {
        return Ok(Some(dot_git));
    }
    let pointer = contents.read(&dot_git, &entry)?;
    let target = Text::from(pointer.strip_prefix(b"gitdir: ").unwrap_or(&pointer).trim_ascii_end());
    let (start, target) = target
        .as_path()
        .strip_prefix(source.as_path())
        .map_or((folder.clone(), target.clone()), |inside| (Text::default(), inside.into()));
    let step = |at: Text, part: &[u8]| match part {
        b"." => at,
        b".." => at.parent(),
        name => at.join(name),
    };
    Ok(Some(target.components().fold(start, step)).filter(|found| !found.is_empty() && !target.starts_with(b"/")))
}
