//! The policy's `hide`, `show` and `exclude`, ready to test paths against.

use std::io;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::policy::WorkspaceRules;
use crate::text::Text;

pub struct Filter {
    hide: Patterns,
    show: Patterns,
    exclude: Patterns,
}

impl Filter {
    pub fn new(rules: &WorkspaceRules) -> io::Result<Self> {
        Ok(Self {
            hide: Patterns::new(&rules.hide)?,
            show: Patterns::new(&rules.show)?,
            exclude: Patterns::new(&rules.exclude)?,
        })
    }

    pub fn hides(&self, path: &Text, is_folder: bool) -> bool {
        self.hide.cover(path, is_folder) && !self.shows(path, is_folder)
    }

    pub fn shows(&self, path: &Text, is_folder: bool) -> bool {
        self.show.cover(path, is_folder)
    }

    /// Whether a hidden folder could still have something in it that is shown.
    pub fn has_exceptions(&self) -> bool {
        self.show.0.is_some()
    }

    pub fn excludes(&self, path: &Text, is_folder: bool) -> bool {
        self.exclude.cover(path, is_folder)
    }
}

struct Patterns(Option<Gitignore>);

impl Patterns {
    fn new(patterns: &[String]) -> io::Result<Self> {
        if patterns.is_empty() {
            return Ok(Self(None));
        }
        let mut builder = GitignoreBuilder::new(".");
        for pattern in patterns {
            builder.add_line(None, pattern).map_err(io::Error::other)?;
        }
        builder.build().map(|built| Self(Some(built))).map_err(io::Error::other)
    }

    fn cover(&self, path: &Text, is_folder: bool) -> bool {
        self.0
            .as_ref()
            .is_some_and(|patterns| patterns.matched_path_or_any_parents(path.as_path(), is_folder).is_ignore())
    }
}
