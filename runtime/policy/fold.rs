//! Checks a policy file's values, and folds them onto the policy that it extends.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use super::counts::MOST_POOL_ITEMS;
use super::document::{At, Document};
use super::file::*;
use super::{Account, Forward, HostRule, PROXY_PORT, Policy, Pool, Rule, Secret, Size, Span, TASK_PORT, Tool};
use crate::error::{Context, Result};

impl Policy {
    /// `folder` is where the file is.
    pub(super) fn add(&mut self, file: PolicyFile, document: &Document, folder: &Path) -> Result<()> {
        self.add_commands(file.commands, document)?;
        self.add_limits(file.limits, document)?;
        self.add_budget(file.budget, document)?;
        self.add_workspace(file.workspace, document)?;
        self.add_filesystem(file.filesystem, document)?;
        self.add_env(file.env, document)?;
        self.add_network(file.network, document)?;
        file.secrets.into_iter().try_for_each(|(name, table)| self.add_secret(&name, table, document, folder))?;
        let items: usize = file.pools.values().map(|pool| pool.items.len() + usize::from(pool.size.unwrap_or(0))).sum();
        if items > MOST_POOL_ITEMS {
            return Err(format!("its pools have {items} items, and the limit is {MOST_POOL_ITEMS}"))
                .context(document.name);
        }
        file.pools.into_iter().try_for_each(|(name, table)| self.add_pool(&name, table, document))?;
        self.agent.calls.extend(rules(file.agent.calls, document)?);
        self.approvals.timeout = file.approvals.timeout.unwrap_or(self.approvals.timeout);
        self.notify = file.notify.command.or(self.notify.take());
        self.check_counts().context(document.name)
    }

    pub(super) fn withdraw(&mut self, replacements: &[Rule]) {
        let texts: HashSet<_> = replacements.iter().map(Rule::text).collect();
        for rules in [&mut self.commands.allow, &mut self.commands.ask, &mut self.commands.deny] {
            rules.retain(|rule| !texts.contains(rule.text()));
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
            (key, limit, written): (&str, &mut T, Option<At<T>>),
            range: std::ops::RangeInclusive<T>,
        ) -> Result<()> {
            let Some(written) = written else { return Ok(()) };
            *limit = *written;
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
            let rule = Rule::new(&text, String::new(), None).map_err(|why| document.error(&text, why))?;
            budget.insert(Account::Command(rule.text().into()), most);
        }
        Ok(())
    }

    fn add_workspace(&mut self, table: WorkspaceTable, document: &Document) -> Result<()> {
        let read = |written: Vec<At<String>>| -> Result<Vec<String>> {
            written.iter().map(|entry| pattern(entry).map_err(|why| document.error(entry, why))).collect()
        };
        let (hide, rules) = (read(table.hide)?, &mut self.workspace);
        let hidden: HashSet<_> = hide.iter().collect();
        rules.show.retain(|shown| !hidden.contains(shown));
        rules.hide.extend(hide);
        rules.show.extend(read(table.show)?);
        rules.exclude.extend(read(table.exclude)?);
        rules.protect.extend(read(table.protect)?);
        rules.readonly = table.readonly.unwrap_or(rules.readonly);
        Ok(())
    }

    fn add_filesystem(&mut self, table: FilesystemTable, document: &Document) -> Result<()> {
        for entry in &table.read {
            let path = expand_home(entry);
            if !path.is_absolute()
                || path.parent().is_none()
                || path.components().any(|part| part == Component::ParentDir)
            {
                return Err(document.error(entry, "`read` takes absolute paths beneath `/`, without `..`"));
            }
            self.filesystem.read.push(path.components().collect::<PathBuf>().into());
        }
        for entry in &table.home {
            let path = Path::new(entry.trim_start_matches("~/").trim_start_matches("./"));
            if path.file_name().is_none() || !path.components().all(|part| matches!(part, Component::Normal(_))) {
                return Err(document.error(entry, "`home` takes paths inside the home folder, without `..`"));
            }
            self.filesystem.home.push(path.components().collect::<PathBuf>().into());
        }
        for (path, text) in table.files {
            // Not /etc itself, where the loader and the C library keep their own.
            let rest = path.strip_prefix("~/").or(path.strip_prefix("/etc/").filter(|rest| rest.contains('/')));
            if !rest.is_some_and(|rest| crate::text::Text::from(rest).is_plain_relative()) {
                return Err(
                    document.error(&path, "`files` takes paths under `~/` or in a folder of `/etc`, without `..`")
                );
            }
            self.filesystem.files.insert(path.to_string(), text);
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
                _ => return Err(document.error(&name, format!("the value of `{}` must be a string", *name))),
            };
            if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
                return Err(document.error(&name, format!("`{}` can't be set as an environment variable", *name)));
            }
            self.env.set.insert(name.to_string(), value);
        }
        Ok(())
    }

    fn add_network(&mut self, table: NetworkTable, document: &Document) -> Result<()> {
        self.network.allow.extend(hosts(&table.allow, document)?);
        let (mut ports, mut own) = (HashSet::new(), Vec::new());
        for (written, to) in &table.forward {
            let port = written.parse().ok().filter(|&port| ![0, PROXY_PORT, TASK_PORT].contains(&port));
            let port = port.ok_or_else(|| {
                document.error(written, format!("`{}` is not a port that can be forwarded", **written))
            })?;
            let forward = Forward { port, to: to.parse().map_err(|why| document.error(written, why))? };
            if !ports.insert(port) {
                return Err(document.error(written, format!("the port {port} is forwarded twice")));
            }
            own.push(forward);
        }
        self.network.forward.retain(|forward| !ports.contains(&forward.port));
        self.network.forward.extend(own);
        self.network.unpublished = table.publish.map_or(self.network.unpublished, |publish| !publish);
        Ok(())
    }

    fn add_pool(&mut self, name: &At<String>, table: PoolTable, document: &Document) -> Result<()> {
        let is_name = |name: &str| {
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        };
        let mut items = match (table.items, table.size) {
            (items, None) if !items.is_empty() => items,
            (items, Some(size @ 1..)) if items.is_empty() => vec![Default::default(); size.into()],
            _ => return Err(document.error(name, "a pool needs either `items`, or a `size` of 1 or more")),
        };
        if !is_name(name) || items.iter().flatten().any(|(variable, value)| !is_name(variable) || value.contains('\0'))
        {
            return Err(
                document.error(name, "the names of a pool and of its variables take letters, digits, `_` and `-`")
            );
        }
        let variable = format!("PINFOLD_LEASE_{}", name.to_uppercase().replace('-', "_"));
        (1..).zip(&mut items).for_each(|(number, item)| drop(item.insert(variable.clone(), format!("{number}"))));
        self.pools.insert(name.to_string(), Pool { items, reset: table.reset });
        Ok(())
    }

    fn add_secret(&mut self, name: &At<String>, table: SecretTable, document: &Document, folder: &Path) -> Result<()> {
        let (hosts, wrong) = (hosts(&table.hosts, document)?, |why: &str| {
            Err(document.error(name, format!("the secret `{}` {why}", **name)))
        });
        let is_variable =
            |name: &String| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if !is_variable(name) || ["PATH", "HOME"].contains(&name.as_str()) || !table.env.iter().all(is_variable) {
            return wrong("and its `env` need names of their own that a variable can have, without `$`");
        }
        if hosts.is_empty() || hosts.iter().any(HostRule::is_everything) {
            return wrong("needs `hosts` to name the hosts that may get it; `*` will not do");
        }
        if table.env.is_some() == table.file.is_some() {
            return wrong("needs either `env` or `file`");
        }
        let file = table
            .file
            .map(|file| std::path::absolute(folder.join(expand_home(&file))))
            .transpose()
            .context("cannot find a secret's file")?;
        let is_unset =
            table.env.as_ref().is_some_and(|name| std::env::var_os(name).is_none_or(|value| value.is_empty()));
        self.secrets.remove(&**name);
        self.withheld.remove(&**name);
        let list = if table.optional && is_unset { &mut self.withheld } else { &mut self.secrets };
        list.insert(name.to_string(), Secret { env: table.env, file: file.map(Into::into), hosts });
        Ok(())
    }
}

fn expand_home(path: &str) -> PathBuf {
    path.strip_prefix("~/").zip(std::env::home_dir()).map_or_else(|| path.into(), |(rest, home)| home.join(rest))
}

fn hosts(written: &[At<String>], document: &Document) -> Result<Vec<HostRule>> {
    written.iter().map(|entry| entry.parse().map_err(|why| document.error(entry, why))).collect()
}

fn rules(written: Vec<At<WrittenRule>>, document: &Document) -> Result<Vec<Rule>> {
    let rule = |entry: &At<WrittenRule>| {
        let WrittenRule(table) = &**entry;
        Rule::new(&table.rule, document.place(entry), table.reason.clone()).map_err(|why| document.error(entry, why))
    };
    written.iter().map(rule).collect()
}

pub fn pattern(written: &str) -> Result<String, String> {
    let pattern = written
        .strip_prefix("./")
        .map_or_else(|| expand_home(written).to_string_lossy().into_owned(), |rest| format!("/{rest}"));
    if pattern.trim().is_empty() || pattern.starts_with(['!', '#']) || pattern.split('/').any(|part| part == "..") {
        return Err(format!("`{written}` is not a pattern for paths inside the source"));
    }
    let mut builder = ignore::gitignore::GitignoreBuilder::new("");
    builder.allow_unclosed_class(false).add_line(None, &pattern).map_err(|error| error.to_string())?;
    Ok(pattern)
}
