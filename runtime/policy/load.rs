//! Finds a policy, and folds it onto the ones that it extends.

use std::io::Read;
use std::path::{Component, Path, PathBuf};

use toml::Spanned;

use super::file::{
    BudgetTable, CommandsTable, Document, EnvTable, FilesystemTable, LimitsTable, WorkspaceTable, WrittenRule,
};
use super::{Account, Policy, Rule, Size, Span, Tool};
use crate::error::{Context, Error, Result};
use crate::text::Text;

const BUILT_IN: [(&str, &str); 3] = [
    ("minimal", include_str!("../../policies/minimal.toml")),
    ("default", include_str!("../../policies/default.toml")),
    ("readonly", include_str!("../../policies/readonly.toml")),
];
const LARGEST_FILE: Size = Size(1 << 20);

impl Policy {
    /// Loads a built-in policy by name, or a file by path.
    pub fn load(reference: &str) -> Result<Self> {
        load(reference, Path::new(""), &mut Vec::new())
    }

    /// Adds a rule as a policy's own `allow` would.
    pub fn allow(&mut self, text: &str, origin: &str) -> Result<()> {
        let rule = Rule::new(text, origin.into(), None).map_err(Error::new)?;
        self.withdraw(std::slice::from_ref(&rule));
        self.commands.allow.push(rule);
        Ok(())
    }

    fn withdraw(&mut self, replacements: &[Rule]) {
        for rules in [&mut self.commands.allow, &mut self.commands.ask, &mut self.commands.deny] {
            rules.retain(|rule| replacements.iter().all(|new| new.text() != rule.text()));
        }
    }

    fn add_commands(&mut self, table: CommandsTable, document: &Document) -> Result<()> {
        let (allow, ask, deny) =
            (rules(table.allow, document)?, rules(table.ask, document)?, rules(table.deny, document)?);
        self.withdraw(&allow);
        self.withdraw(&ask);
        let commands = &mut self.commands;
        commands.allow.extend(allow);
        commands.ask.extend(ask);
        // A policy's own rule comes first, so that its reason is the one given.
        commands.deny.splice(..0, deny);
        commands.workspace = table.workspace.unwrap_or(commands.workspace);
        commands.debug = table.debug.unwrap_or(commands.debug);
        Ok(())
    }

    fn add_limits(&mut self, table: LimitsTable, document: &Document) -> Result<()> {
        fn set<T: Copy + PartialOrd + std::fmt::Display>(
            document: &Document,
            (key, limit, written): (&str, &mut T, Option<Spanned<T>>),
            range: std::ops::RangeInclusive<T>,
        ) -> Result<()> {
            let Some(written) = written else { return Ok(()) };
            *limit = *written.get_ref();
            if range.contains(limit) {
                return Ok(());
            }
            Err(document
                .error(&written, format!("`{key}` is {limit}, but must be from {} to {}", range.start(), range.end())))
        }
        let limits = &mut self.limits;
        set(document, ("memory", &mut limits.memory, table.memory), Size(8 << 20)..=Size(1 << 50))?;
        set(document, ("cpus", &mut limits.cpus, table.cpus), 0.01..=65_536.0)?;
        set(document, ("processes", &mut limits.processes, table.processes), 1..=4_000_000)?;
        set(document, ("disk", &mut limits.disk, table.disk), Size(512 << 10)..=Size(1 << 60))?;
        set(
            document,
            ("timeout", &mut limits.timeout, table.timeout),
            Span::from_millis(1)..=Span::from_millis(u64::MAX),
        )?;
        set(document, ("output", &mut limits.output, table.output), Size(0)..=Size(256 << 20))?;
        limits.strict = table.strict.unwrap_or(limits.strict);
        Ok(())
    }

    fn add_budget(&mut self, table: BudgetTable, document: &Document) -> Result<()> {
        let written = [
            (Account::Calls, table.calls),
            (Account::Tool(Tool::Exec), table.tools.exec),
            (Account::Tool(Tool::Read), table.tools.read),
            (Account::Tool(Tool::Write), table.tools.write),
            (Account::Tool(Tool::Edit), table.tools.edit),
            (Account::Wall, table.wall.map(Span::millis)),
            (Account::Cpu, table.cpu.map(Span::millis)),
            (Account::Failures, table.failures),
            (Account::Repeats, table.repeats),
        ];
        let budget = &mut self.budget.0;
        budget.extend(written.into_iter().filter_map(|(account, most)| Some((account, most?))));
        budget.extend(table.counters.into_iter().map(|(name, most)| (Account::Counter(name), most)));
        for (text, most) in table.commands {
            let rule = Rule::new(text.get_ref(), String::new(), None).map_err(|why| document.error(&text, why))?;
            budget.insert(Account::Command(rule.text().into()), most);
        }
        Ok(())
    }

    fn add_workspace(&mut self, table: WorkspaceTable, document: &Document) -> Result<()> {
        let read = |written: Vec<Spanned<String>>| -> Result<Vec<String>> {
            written.iter().map(|entry| pattern(entry.get_ref()).map_err(|why| document.error(entry, why))).collect()
        };
        let (hide, rules) = (read(table.hide)?, &mut self.workspace);
        rules.show.retain(|shown| !hide.contains(shown));
        rules.hide.extend(hide);
        rules.show.extend(read(table.show)?);
        rules.exclude.extend(read(table.exclude)?);
        rules.readonly = table.readonly.unwrap_or(rules.readonly);
        Ok(())
    }

    fn add_filesystem(&mut self, table: FilesystemTable, document: &Document) -> Result<()> {
        for entry in &table.read {
            let path = match (entry.get_ref().strip_prefix("~/"), std::env::home_dir()) {
                (Some(rest), Some(home)) => home.join(rest),
                _ => PathBuf::from(entry.get_ref()),
            };
            if !path.is_absolute()
                || path.parent().is_none()
                || path.components().any(|part| part == Component::ParentDir)
            {
                return Err(document.error(entry, "`read` takes absolute paths beneath `/`, without `..`"));
            }
            self.filesystem.read.push(path.components().collect::<PathBuf>().into());
        }
        for entry in &table.home {
            let path = Path::new(entry.get_ref().trim_start_matches("~/").trim_start_matches("./"));
            if path.file_name().is_none() || !path.components().all(|part| matches!(part, Component::Normal(_))) {
                return Err(document.error(entry, "`home` takes paths inside the home folder, without `..`"));
            }
            self.filesystem.home.push(path.components().collect::<PathBuf>().into());
        }
        Ok(())
    }

    fn add_env(&mut self, table: EnvTable, document: &Document) -> Result<()> {
        self.env.pass.extend(table.pass);
        for (name, value) in table.set {
            let value = match value {
                toml::Value::String(text) => text,
                toml::Value::Integer(number) => number.to_string(),
                toml::Value::Boolean(flag) => flag.to_string(),
                _ => return Err(document.error(&name, format!("the value of `{name}` must be a string"))),
            };
            if name.get_ref().is_empty() || name.get_ref().contains(['=', '\0']) || value.contains('\0') {
                return Err(document.error(&name, format!("`{name}` can't be set as an environment variable")));
            }
            self.env.set.insert(name.into_inner(), value);
        }
        Ok(())
    }
}

/// `chain` holds the files that led here.
fn load(reference: &str, folder: &Path, chain: &mut Vec<PathBuf>) -> Result<Policy> {
    let path = folder.join(reference);
    let (name, text) = match BUILT_IN.iter().find(|(name, _)| *name == reference) {
        Some((name, text)) => (name.to_string(), text.to_string()),
        None => (Text::from(path.as_path()).to_string(), read(&path, chain)?),
    };
    let document = Document::new(&name, &text);
    let file = document.parse()?;
    let mut policy = match &file.extends {
        Some(parent) => load(parent.get_ref(), path.parent().unwrap_or(folder), chain)
            .map_err(|error| Error { message: document.error(parent, &error).message, ..error })?,
        None if reference == "minimal" => Policy::default(),
        None => load("default", folder, chain)?,
    };
    policy.add_commands(file.commands, &document)?;
    policy.add_limits(file.limits, &document)?;
    policy.add_budget(file.budget, &document)?;
    policy.add_workspace(file.workspace, &document)?;
    policy.add_filesystem(file.filesystem, &document)?;
    policy.add_env(file.env, &document)?;
    policy.agent.calls.extend(rules(file.agent.calls, &document)?);
    Ok(Policy { name, ..policy })
}

fn read(path: &Path, chain: &mut Vec<PathBuf>) -> Result<String> {
    let step = || format!("cannot read the policy {}", Text::from(path));
    let file = std::fs::File::open(path).with_context(step).map_err(|error| {
        error.hint(format!("give a file, or a built-in policy: {}", BUILT_IN.map(|(name, _)| name).join(", ")))
    })?;
    let real = path.canonicalize().unwrap_or_else(|_| path.into());
    if chain.contains(&real) {
        return Err(Error::new(format!("the policy {} extends itself", Text::from(path))));
    }
    chain.push(real);
    let mut text = String::new();
    if file.take(LARGEST_FILE.0 + 1).read_to_string(&mut text).with_context(step)? as u64 > LARGEST_FILE.0 {
        return Err(Error::new(format!("{}: it is larger than {LARGEST_FILE}", step())));
    }
    Ok(text)
}

fn rules(written: Vec<Spanned<WrittenRule>>, document: &Document) -> Result<Vec<Rule>> {
    let rule = |entry: &Spanned<WrittenRule>| {
        let WrittenRule(table) = entry.get_ref();
        Rule::new(&table.rule, document.place(entry), table.reason.clone()).map_err(|why| document.error(entry, why))
    };
    written.iter().map(rule).collect()
}

fn pattern(written: &str) -> Result<String, String> {
    let pattern = written.strip_prefix("./").map_or(written.to_owned(), |rest| format!("/{rest}"));
    if pattern.trim().is_empty() || pattern.starts_with(['!', '#']) || pattern.split('/').any(|part| part == "..") {
        return Err(format!("`{written}` is not a pattern for paths inside the source"));
    }
    let mut builder = ignore::gitignore::GitignoreBuilder::new("");
    builder.allow_unclosed_class(false).add_line(None, &pattern).map_err(|error| error.to_string())?;
    Ok(pattern)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load_text(text: &str) -> Result<Policy> {
        let scratch = tempfile::tempdir().unwrap();
        std::fs::write(scratch.path().join("team.toml"), text).unwrap();
        load("team.toml", scratch.path(), &mut Vec::new())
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
        ] {
            assert!(load_text(text).unwrap_err().message.contains("team.toml:1: "), "{text}");
        }
    }
}
