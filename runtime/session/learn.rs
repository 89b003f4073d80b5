//! The smallest readable policy under which some sessions' work would have run.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use super::Session;
use crate::error::Result;
use crate::policy::{Account, Commands, Decision, Ground, Policy, Program, Rule, WORKSPACE_RULE, is_public};
use crate::text::{Text, escape};
use crate::trace::{Connection, Header, Reader, Record, Route};

/// What the sessions did, and the parts of their policies that they relied on.
#[derive(Default)]
struct Needs {
    names: Vec<String>,
    /// By table, then key. Each value is written as TOML.
    lists: BTreeMap<(String, &'static str), BTreeSet<String>>,
    values: BTreeMap<(String, String), String>,
    refused: BTreeSet<String>,
    most_calls: u64,
}

/// Returns the policy's text. What was refused did not run, so it is only mentioned in comments.
pub fn learn(sessions: &[Session]) -> Result<String> {
    let (mut needs, minimal) = (Needs::default(), Policy::load("minimal")?);
    for session in sessions {
        let header = session.header()?;
        needs.most_calls = needs.most_calls.max(session.standing()?.ledger.spent.of(&Account::Calls));
        needs.add_policy(&header, &minimal);
        for line in Reader::open(&session.trace_path())? {
            match line?.record {
                Record::Process(process) if process.decision == Decision::Allow && process.approval.is_some() => {
                    process.rule.into_iter().for_each(|rule| needs.add("commands", "ask", rule))
                }
                Record::Process(process) if process.decision == Decision::Allow => {
                    process.needs.into_iter().for_each(|rule| needs.add_rule(rule))
                }
                Record::Process(process) => needs.refused.extend(process.needs),
                Record::Connect(connection) if connection.denial.is_some() => {
                    needs.refused.insert(format!("the host {}", connection.target));
                }
                Record::Connect(connection) | Record::Disconnect(connection) => {
                    needs.add_connection(&connection, &header.policy)
                }
                Record::Start(start) => start
                    .env_passed
                    .into_iter()
                    .filter(|name| !minimal.passes(name))
                    .for_each(|name| needs.add("env", "pass", name)),
                _ => {}
            }
        }
    }
    if needs.most_calls > minimal.budget.of(&Account::Calls) {
        needs.set("budget", "calls", needs.most_calls);
    }
    needs
        .refused
        .retain(|what| !needs.lists.iter().any(|((table, _), rules)| table == "commands" && rules.contains(what)));
    needs.drop_implied_rules();
    Ok(needs.write())
}

fn quoted(text: impl ToString) -> String {
    toml::Value::from(text.to_string()).to_string()
}

impl Needs {
    fn add(&mut self, table: &str, key: &'static str, item: impl ToString) {
        self.lists.entry((table.into(), key)).or_default().insert(item.to_string());
    }

    fn set(&mut self, table: &str, key: &str, value: impl ToString) {
        self.values.insert((table.into(), key.into()), value.to_string());
    }

    fn add_rule(&mut self, rule: String) {
        if rule == WORKSPACE_RULE {
            self.set("commands", "workspace", true)
        } else {
            self.add("commands", "allow", rule)
        }
    }

    /// A trace does not show which files were read, so what the policy showed or hid is kept.
    fn add_policy(&mut self, header: &Header, minimal: &Policy) {
        let (policy, workspace) = (&header.policy, &header.policy.workspace);
        self.names.push(header.session.clone());
        for (key, patterns) in [
            ("hide", &workspace.hide),
            ("show", &workspace.show),
            ("exclude", &workspace.exclude),
            ("protect", &workspace.protect),
        ] {
            patterns.iter().for_each(|pattern| self.add("workspace", key, pattern));
        }
        for (key, paths) in [("read", &policy.filesystem.read), ("home", &policy.filesystem.home)] {
            paths.iter().map(Text::lossy).for_each(|path| self.add("filesystem", key, path));
        }
        policy.env.set.iter().for_each(|(name, value)| self.set("env.set", &quoted(name), quoted(value)));
        policy
            .agent
            .calls
            .iter()
            .filter(|rule| !minimal.agent.calls.contains(rule))
            .for_each(|rule| self.add("agent", "calls", rule.text()));
        let (limits, usual) = (policy.limits, minimal.limits);
        let raised = [
            ("memory", limits.memory > usual.memory, limits.memory.0.to_string()),
            ("cpus", limits.cpus > usual.cpus, limits.cpus.to_string()),
            ("processes", limits.processes > usual.processes, limits.processes.to_string()),
            ("disk", limits.disk > usual.disk, limits.disk.0.to_string()),
            ("timeout", limits.timeout > usual.timeout, quoted(limits.timeout)),
        ];
        raised
            .into_iter()
            .filter(|(_, is_raised, _)| *is_raised)
            .for_each(|(key, _, value)| self.set("limits", key, value));
        if policy.commands.debug {
            self.set("commands", "debug", true);
        }
    }

    fn add_connection(&mut self, connection: &Connection, policy: &Policy) {
        let target = &connection.target;
        match connection.route {
            Route::Published => {}
            Route::Forward => policy
                .network
                .forward
                .iter()
                .filter(|forward| forward.to == *target)
                .for_each(|forward| self.set("network.forward", &forward.port.to_string(), quoted(target))),
            _ => {
                self.add("network", "allow", target.as_rule());
                let private = connection.address.iter().filter(|address| {
                    address.parse().is_ok_and(|address| {
                        !is_public(address) && policy.host_rules().any(|rule| rule.names(address, target.port))
                    })
                });
                private.for_each(|address| {
                    self.add("network", "allow", crate::policy::Endpoint::new(address, target.port).as_rule())
                });
            }
        }
        for (name, secret) in policy.secrets.iter().filter(|(name, _)| connection.secrets.contains(*name)) {
            let table = format!("secrets.{name}");
            self.add(&table, "hosts", target.as_rule());
            secret.env.iter().for_each(|variable| self.set(&table, "env", quoted(variable)));
            secret.file.iter().for_each(|file| self.set(&table, "file", quoted(file.lossy())));
        }
    }

    /// Leaves out each rule that the others already allow, as a helper or under a broader rule.
    fn drop_implied_rules(&mut self) {
        let Some(texts) = self.lists.get_mut(&("commands".into(), "allow")) else { return };
        for text in texts.clone() {
            let others = texts
                .iter()
                .filter(|other| **other != text)
                .filter_map(|other| Rule::new(other, String::new(), None).ok());
            let (others, program) = (
                Commands { allow: others.collect(), ..Commands::default() },
                Program::named(&shlex::split(&text).unwrap_or_default()),
            );
            // `cc` is a helper of `cargo`, but has helpers of its own.
            let has_helpers = crate::policy::Programs::known().has_helpers(&text);
            if matches!(others.decide(&program), Ground::Allowed(_))
                || (matches!(others.decide(&program), Ground::Helper(_)) && !has_helpers)
            {
                texts.remove(&text);
            }
        }
    }

    fn write(self) -> String {
        let mut tables: BTreeMap<String, String> = BTreeMap::new();
        for ((table, key), value) in self.values {
            let _ = writeln!(tables.entry(table).or_default(), "{key} = {value}");
        }
        for ((table, key), items) in self.lists {
            let lines: String = items.iter().map(|item| format!("    {},\n", quoted(item))).collect();
            let _ = writeln!(tables.entry(table).or_default(), "{key} = [\n{lines}]");
        }
        let refused: String = self
            .refused
            .iter()
            .map(|what| format!("# Refused, and so not allowed here: {}\n", escape(what.as_bytes(), "")))
            .collect();
        let tables: String = tables.iter().map(|(table, body)| format!("\n[{table}]\n{body}")).collect();
        format!("# Learned from {}.\n{refused}extends = \"minimal\"\n{tables}", self.names.join(", "))
    }
}
