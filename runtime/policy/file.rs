//! One policy file as it is written, and errors that point into it.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::{Size, Span};
use crate::error::{Error, Result};
use crate::text::nearest;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PolicyFile {
    pub extends: Option<Spanned<String>>,
    pub commands: CommandsTable,
    pub limits: LimitsTable,
    pub budget: BudgetTable,
    pub workspace: WorkspaceTable,
    pub filesystem: FilesystemTable,
    pub env: EnvTable,
    pub agent: AgentTable,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentTable {
    pub calls: Vec<Spanned<WrittenRule>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CommandsTable {
    pub allow: Vec<Spanned<WrittenRule>>,
    pub ask: Vec<Spanned<WrittenRule>>,
    pub deny: Vec<Spanned<WrittenRule>>,
    pub workspace: Option<bool>,
    pub debug: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LimitsTable {
    pub memory: Option<Spanned<Size>>,
    pub cpus: Option<Spanned<f64>>,
    pub processes: Option<Spanned<u64>>,
    pub disk: Option<Spanned<Size>>,
    pub timeout: Option<Spanned<Span>>,
    pub output: Option<Spanned<Size>>,
    pub strict: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BudgetTable {
    pub calls: Option<u64>,
    pub tools: ToolsTable,
    pub commands: BTreeMap<Spanned<String>, u64>,
    pub wall: Option<Span>,
    pub cpu: Option<Span>,
    pub failures: Option<u64>,
    pub repeats: Option<u64>,
    pub counters: BTreeMap<String, u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ToolsTable {
    pub exec: Option<u64>,
    pub read: Option<u64>,
    pub write: Option<u64>,
    pub edit: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WorkspaceTable {
    pub hide: Vec<Spanned<String>>,
    pub show: Vec<Spanned<String>>,
    pub exclude: Vec<Spanned<String>>,
    pub readonly: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FilesystemTable {
    pub read: Vec<Spanned<String>>,
    pub home: Vec<Spanned<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EnvTable {
    pub pass: Vec<String>,
    pub set: BTreeMap<Spanned<String>, toml::Value>,
}

/// `"git push"`, or `{ rule = "git push", reason = "…" }`.
pub struct WrittenRule(pub RuleTable);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RuleTable {
    pub rule: String,
    pub reason: Option<String>,
}

impl<'de> Deserialize<'de> for WrittenRule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = RuleTable;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a rule, such as \"git push\" or { rule = \"git push\", reason = \"…\" }")
            }

            fn visit_str<E>(self, rule: &str) -> Result<RuleTable, E> {
                Ok(RuleTable { rule: rule.into(), reason: None })
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<RuleTable, A::Error> {
                RuleTable::deserialize(MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_any(Either).map(Self)
    }
}

/// A TOML file's text, with the name that messages use for it.
pub struct Document<'a> {
    name: &'a str,
    text: &'a str,
    line_ends: Vec<usize>,
}

impl<'a> Document<'a> {
    pub fn new(name: &'a str, text: &'a str) -> Self {
        Self { name, text, line_ends: text.match_indices('\n').map(|(at, _)| at).collect() }
    }

    pub fn parse(&self) -> Result<PolicyFile> {
        toml::from_str(self.text).map_err(|error| {
            let start = error.span().map_or(0, |span| span.start);
            let message = error.message();
            // Serde lists the unknown key and then the known ones, each in backticks.
            let mut keys = message.split('`').skip(1).step_by(2);
            match keys.next().filter(|_| message.starts_with("unknown field")) {
                Some(key) => {
                    let guess = nearest(key, keys.clone()).unwrap_or_default();
                    self.error_at(start, format!("unknown key `{key}`; the nearest is `{guess}`"))
                        .hint(format!("the keys here are {}", keys.collect::<Vec<_>>().join(", ")))
                }
                None => {
                    let line = self.text.lines().nth(self.line(start) - 1).unwrap_or_default().trim();
                    let line: String = line.chars().take(100).collect();
                    let message = message.replace("u64", "a whole number, 0 or more").replace("f64", "a number");
                    self.error_at(start, format!("{message}, in `{line}`"))
                }
            }
        })
    }

    /// `team.toml:4`.
    pub fn place<T>(&self, value: &Spanned<T>) -> String {
        format!("{}:{}", self.name, self.line(value.span().start))
    }

    pub fn error<T>(&self, value: &Spanned<T>, message: impl Display) -> Error {
        self.error_at(value.span().start, message)
    }

    fn error_at(&self, offset: usize, message: impl Display) -> Error {
        Error::new(format!("{}:{}: {message}", self.name, self.line(offset)))
    }

    fn line(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|&end| end < offset) + 1
    }
}
