//! The policy's `[workspace]` patterns, ready to test paths against.

use std::io;
use std::path::Path;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::policy::WorkspaceRules;
use crate::store::{Entry, Store};
use crate::text::Text;

pub struct Filter {
    hide: Patterns,
    forbid: Patterns,
    show: Patterns,
    exclude: Patterns,
    pub protect: Patterns,
}

impl Filter {
    pub fn new(rules: &WorkspaceRules, source: &Path) -> io::Result<Self> {
        let [hide, forbid, show, exclude, protect] =
            [&rules.hide, &rules.forbid, &rules.show, &rules.exclude, &rules.protect]
                .map(|patterns| Patterns::new(patterns, source));
        Ok(Self { hide: hide?, forbid: forbid?, show: show?, exclude: exclude?, protect: protect? })
    }

    pub fn hides(&self, path: &Text, is_folder: bool) -> bool {
        self.forbid.cover(path, is_folder) || (self.hide.cover(path, is_folder) && !self.shows(path, is_folder))
    }

    pub fn shows(&self, path: &Text, is_folder: bool) -> bool {
        self.show.cover(path, is_folder)
    }

    /// Whether a hidden folder could still have something in it that is shown.
    pub fn has_exceptions(&self) -> bool {
        !self.show.is_empty()
    }

    pub fn excludes(&self, path: &Text, is_folder: bool) -> bool {
        self.exclude.cover(path, is_folder)
    }

    /// A file in the tree that an import would have left out. `hidden` adds to what counts.
    pub fn first_kept_out(
        &self,
        store: &Store,
        root: &Entry,
        hidden: &dyn Fn(&Text) -> bool,
    ) -> io::Result<Option<Text>> {
        let mut pending = vec![(Text::default(), root.clone())];
        while let Some((folder, entry)) = pending.pop() {
            for (name, entry) in store.entries(entry.folder())? {
                let path = folder.join(&name);
                if entry.folder().is_some() {
                    pending.push((path, entry));
                } else if self.hides(&path, false)
                    || self.excludes(&path, false)
                    || (hidden(&path) && !self.shows(&path, false))
                {
                    return Ok(Some(path));
                }
            }
        }
        Ok(None)
    }
}

pub struct Patterns(Option<Gitignore>);

impl Patterns {
    /// A pattern that is written as an absolute path into `source` means the same as one from its root.
    pub fn new(patterns: &[String], source: &Path) -> io::Result<Self> {
        if patterns.is_empty() {
            return Ok(Self(None));
        }
        let mut builder = GitignoreBuilder::new(".");
        for pattern in patterns {
            let from_root =
                pattern.strip_prefix(&*source.to_string_lossy()).filter(|rest| rest.len() > 1 && rest.starts_with('/'));
            for spelling in [pattern.as_str()].into_iter().chain(from_root) {
                builder.add_line(None, spelling).map_err(io::Error::other)?;
            }
        }
        builder.build().map(|built| Self(Some(built))).map_err(io::Error::other)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn cover(&self, path: &Text, is_folder: bool) -> bool {
        self.covering(path, is_folder).is_some()
    }

    /// [`Self::cover`], except that git's own files need a pattern that names `.git`: `tests/` is no branch.
    pub fn protect(&self, path: &Text, is_folder: bool) -> bool {
        let names_git = |path: &[u8]| path.split(|&byte| byte == b'/').any(|part| part == b".git");
        self.covering(path, is_folder).is_some_and(|pattern| !names_git(path) || names_git(pattern.as_bytes()))
    }

    /// The pattern that covers a path.
    pub fn covering(&self, path: &Text, is_folder: bool) -> Option<&str> {
        let matched = self.0.as_ref()?.matched_path_or_any_parents(path.as_path(), is_folder);
        matched.inner().filter(|_| matched.is_ignore()).map(|pattern| pattern.original())
    }
}
