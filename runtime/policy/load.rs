//! Finds a policy or a ceiling, and the policies that it extends.

use std::collections::HashSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::document::Document;
use super::file::PolicyFile;
use super::listing::Origins;
use super::{Ceiling, Decision, Policy, Rule, Size};
use crate::error::{Context, Error, Result};
use crate::text::Text;

const BUILT_IN: [(&str, &str); 5] = [
    ("minimal", include_str!("../../policies/minimal.toml")),
    ("default", include_str!("../../policies/default.toml")),
    ("readonly", include_str!("../../policies/readonly.toml")),
    ("claude", include_str!("../../policies/claude.toml")),
    ("codex", include_str!("../../policies/codex.toml")),
];
const LARGEST_FILE: Size = Size(1 << 20);
const LONGEST_CHAIN: usize = 32;

/// A command that a policy says it should decide in a certain way.
pub struct Example {
    pub origin: String,
    pub argv: Vec<String>,
    pub decision: Decision,
}

/// What the tools for policies need to know, and a session does not.
#[derive(Default)]
pub struct Notes {
    pub origins: Origins,
    /// Of the file itself, not of those that it extends.
    pub examples: Vec<Example>,
    /// The texts of the inherited `deny` and `ask` rules that the file itself took away or made milder.
    pub lifted: HashSet<String>,
}

impl Policy {
    /// Loads a built-in policy by name, or a file by path.
    pub fn load(reference: &str) -> Result<Self> {
        load(reference, Path::new(""), &mut Vec::new(), None)
    }

    pub fn is_built_in(reference: &str) -> bool {
        BUILT_IN.iter().any(|(name, _)| *name == reference)
    }

    pub fn load_with_notes(reference: &str) -> Result<(Self, Notes)> {
        let mut notes = Notes::default();
        Ok((load(reference, Path::new(""), &mut Vec::new(), Some(&mut notes))?, notes))
    }

    /// Adds a rule as a policy's own `allow` would.
    pub fn allow(&mut self, text: &str, origin: &str) -> Result<()> {
        let rule = Rule::new(text, origin.into(), None).map_err(Error::new)?;
        self.withdraw(std::slice::from_ref(&rule));
        self.commands.allow.push(rule);
        Ok(())
    }

    pub fn allow_host(&mut self, text: &str) -> Result<()> {
        self.network.allow.push(text.parse().map_err(Error::new)?);
        Ok(())
    }
}

impl Ceiling {
    pub fn load(path: &Path) -> Result<(Self, Notes)> {
        let (name, mut notes, mut policy) = (Text::from(path).to_string(), Notes::default(), Policy::unbounded());
        let text = read(path).with_context(|| format!("cannot read the ceiling {name}")).map_err(|error| {
            error
                .hint("a session needs the file of each ceiling that it has been under; an empty one restricts nothing")
        })?;
        let document = Document::new(&name, &text);
        let file: PolicyFile = document.parse()?;
        if let Some(parent) = &file.extends {
            return Err(document.error(parent, "a ceiling extends nothing"));
        }
        let (sessions, sink) = (file.limits.sessions.as_deref().copied(), file.audit.sink.as_deref().cloned());
        notes.add(&file, &document)?;
        policy.add(file, &document, path.parent().unwrap_or(path))?;
        let keys: std::collections::BTreeSet<_> =
            notes.origins.keys().filter(|key| !key.contains('=')).cloned().collect();
        if !keys.contains("commands.allow") {
            policy.commands.allow.push(Rule::new("*", name.clone(), None).map_err(Error::new)?);
        }
        Ok((
            Self {
                path: path.into(),
                hash: Self::hash(text.as_bytes()),
                policy: Policy { name, ..policy },
                keys,
                sessions,
                sink,
            },
            notes,
        ))
    }
}

impl Notes {
    fn add(&mut self, file: &PolicyFile, document: &Document) -> Result<()> {
        self.origins.extend(document.origins());
        let examples = file.example.iter().map(|example| {
            let argv = shlex::split(&example.command).filter(|argv| !argv.is_empty());
            let argv = argv
                .ok_or_else(|| document.error(example, "the example's command is empty, or has an unclosed quote"))?;
            Ok(Example { origin: document.place(example), argv, decision: example.decision })
        });
        self.examples = examples.collect::<Result<_>>()?;
        Ok(())
    }
}

/// `chain` holds the files that led here.
fn load(reference: &str, folder: &Path, chain: &mut Vec<PathBuf>, mut notes: Option<&mut Notes>) -> Result<Policy> {
    let path = folder.join(reference);
    let (name, text) = match BUILT_IN.iter().find(|(name, _)| *name == reference) {
        Some((name, text)) => (name.to_string(), text.to_string()),
        None => {
            let (name, real) =
                (Text::from(path.as_path()).to_string(), path.canonicalize().unwrap_or_else(|_| path.clone()));
            if chain.contains(&real) {
                return Err(Error::new(format!("the policy {name} extends itself")));
            }
            if chain.len() == LONGEST_CHAIN {
                return Err(Error::new(format!("more than {LONGEST_CHAIN} policy files extend one another")));
            }
            chain.push(real);
            let built_in =
                || format!("give a file, or a built-in policy: {}", BUILT_IN.map(|(name, _)| name).join(", "));
            let text = read(&path)
                .with_context(|| format!("cannot read the policy {name}"))
                .map_err(|error| error.hint(built_in()))?;
            (name, text)
        }
    };
    let (document, folder) = (Document::new(&name, &text), path.parent().unwrap_or(folder));
    let file: PolicyFile = document.parse()?;
    if let Some(sessions) = &file.limits.sessions {
        return Err(
            document.error(sessions, "`sessions` belongs in a ceiling, since a policy binds only its own session")
        );
    }
    if let Some(sink) = &file.audit.sink {
        return Err(document.error(sink, "`sink` belongs in a ceiling, which the person under review can't leave out"));
    }
    let mut policy = match &file.extends {
        Some(parent) => load(parent, folder, chain, notes.as_deref_mut())
            .map_err(|error| Error { message: document.error(parent, &error).message, ..error })?,
        None if reference == "minimal" => Policy::default(),
        None => load("default", folder, chain, notes.as_deref_mut())?,
    };
    let Some(notes) = notes else {
        policy.add(file, &document, folder)?;
        return Ok(Policy { name, ..policy });
    };
    notes.add(&file, &document)?;
    let inherited = policy.commands.clone();
    policy.add(file, &document, folder)?;
    notes.lifted = withdrawn(&inherited.deny, &policy.commands.deny);
    notes.lifted.extend(withdrawn(&inherited.ask, &policy.commands.ask));
    Ok(Policy { name, ..policy })
}

fn withdrawn(before: &[Rule], after: &[Rule]) -> HashSet<String> {
    let kept: HashSet<_> = after.iter().map(Rule::text).collect();
    before.iter().map(Rule::text).filter(|text| !kept.contains(text)).map(String::from).collect()
}

pub fn read(path: &Path) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    if std::fs::File::open(path)?.take(LARGEST_FILE.0 + 1).read_to_end(&mut bytes)? as u64 > LARGEST_FILE.0 {
        return Err(std::io::Error::other(format!("it is larger than {LARGEST_FILE}")));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.split(|&byte| byte == b'\n').count();
        std::io::Error::other(format!("line {line} is not UTF-8; save the file as UTF-8"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Span;

    fn load_text(text: &str) -> Result<Policy> {
        let scratch = tempfile::tempdir().unwrap();
        std::fs::write(scratch.path().join("team.toml"), text).unwrap();
        load("team.toml", scratch.path(), &mut Vec::new(), None)
    }

    #[test]
    fn every_built_in_policy_sets_every_limit() {
        for (name, _) in BUILT_IN {
            let limits = Policy::load(name).unwrap().limits;
            assert!(limits.memory.0 > 0 && limits.cpus > 0.0 && limits.processes > 0 && limits.disk.0 > 0, "{name}");
        }
    }

    #[test]
    fn an_unknown_key_names_its_line_and_the_nearest_key() {
        let error = load_text("[limits]\n\nmemroy = \"1G\"\n").unwrap_err();
        assert!(error.message.ends_with("team.toml:3: unknown key `memroy`; the nearest is `memory`"), "{error}");
    }

    #[test]
    fn a_file_saved_on_windows_works() {
        let policy =
            load_text("\u{feff}[limits]\r\nmemory = \"512 MB\"\r\ncpus = 2\r\ntimeout = \"1h30m\"\r\n").unwrap();
        assert_eq!((policy.limits.memory, policy.limits.timeout), (Size(512_000_000), Span::from_millis(5_400_000)));
    }

    #[test]
    fn a_string_of_several_lines_is_the_same_with_any_line_end() {
        for end in ["\n", "\r\n", "\r"] {
            let policy = load_text(&"notify.command = '''\na\nb'''\n".replace('\n', end)).unwrap();
            assert_eq!(policy.notify.as_deref(), Some("a\nb"), "{end:?}");
        }
    }

    #[test]
    fn an_own_allow_replaces_an_inherited_deny_but_not_an_own_one() {
        assert!(load_text("commands.allow = ['git  push']").unwrap().commands.deny.is_empty());
        assert_eq!(load_text("[commands]\nallow = ['git push']\ndeny = ['git push']").unwrap().commands.deny.len(), 1);
    }

    #[test]
    fn bad_values_are_errors_with_a_line() {
        for text in [
            "limits.memory = 512",
            "limits.cpus = 0",
            "budget.calls = -1",
            "commands.allow = ['']",
            "filesystem.home = ['../x']",
            "filesystem.read = ['relative']",
            "workspace.hide = ['a[']",
            "extends = 'team.toml'",
            "limits.sessions = 2",
            "network.allow = ['a b']",
            "network.forward = { 5432 = 'no-port' }",
            "secrets.A = { env = 'A' }",
            "secrets.A = { hosts = ['example.com'] }",
        ] {
            assert!(load_text(text).unwrap_err().message.contains("team.toml:1: "), "{text}");
        }
    }
}
