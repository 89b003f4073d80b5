//! What is known about particular programs, from `policies/programs.toml`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

use super::{Program, Rule};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Programs {
    loaders: Vec<String>,
    pub multi_call: Vec<String>,
    pub toolboxes: Vec<String>,
    interpreters: Vec<String>,
    pub shells: Vec<String>,
    colon_tasks: Vec<String>,
    pub version_folders: Vec<String>,
    program: BTreeMap<String, Syntax>,
    pub(super) helpers: Vec<Helpers>,
    downloads: Vec<Downloads>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Downloads {
    commands: Vec<String>,
    codes: Vec<i32>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Syntax {
    pub subcommands: bool,
    pub valued: Vec<String>,
    pub plain: Vec<String>,
    pub aliases: BTreeMap<String, Vec<String>>,
    pub parts: BTreeMap<String, Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Helpers {
    pub of: Vec<String>,
    pub paths: Vec<String>,
    pub commands: Vec<String>,
}

impl Programs {
    pub fn known() -> &'static Self {
        static KNOWN: LazyLock<Programs> = LazyLock::new(|| {
            toml::from_str(include_str!("../../policies/programs.toml")).expect("programs.toml is valid")
        });
        &KNOWN
    }

    pub fn is_loader(&self, name: &str) -> bool {
        any_matches(&self.loaders, name)
    }

    pub fn is_interpreter(&self, name: &str) -> bool {
        any_matches(&self.interpreters, name)
    }

    /// Whether its job is to fetch something, and it exits with `code` when it can't.
    pub fn is_download(&self, program: &Program, code: i32) -> bool {
        let groups = self.downloads.iter().filter(|group| group.codes.contains(&code));
        let mut commands = groups.flat_map(|group| &group.commands);
        commands.any(|text| Rule::new(text, String::new(), None).is_ok_and(|rule| program.is_counted_by(&rule)))
    }

    /// Whether a rule with these words is about tasks whose names have colons, such as `npm run test:unit`.
    pub(super) fn has_colon_tasks(&self, words: &[String]) -> bool {
        let before_last = words[..words.len().saturating_sub(1)].join(" ") + " ";
        self.colon_tasks.iter().any(|runner| glob_matches(&format!("{runner} *"), &before_last))
    }

    pub fn has_helpers(&self, name: &str) -> bool {
        self.helpers.iter().any(|group| any_matches(&group.of, name))
    }

    pub(super) fn syntax(&self, name: &str) -> &Syntax {
        static UNKNOWN: LazyLock<Syntax> = LazyLock::new(Syntax::default);
        self.program.iter().find(|(glob, _)| glob_matches(glob, name)).map_or(&UNKNOWN, |(_, syntax)| syntax)
    }
}

pub(super) fn any_matches(globs: &[String], text: &str) -> bool {
    globs.iter().any(|glob| glob_matches(glob, text))
}

/// `*` stands for any text and `?` for one character.
pub fn glob_matches(glob: &str, text: &str) -> bool {
    match glob.bytes().position(|byte| matches!(byte, b'*' | b'?')) {
        None => glob == text,
        Some(_) => {
            glob.split(['*', '?']).all(|literal| text.contains(literal))
                && wildmatch::WildMatch::new(glob).matches(text)
        }
    }
}
