//! One policy file as it is written. The comments on its fields are what an editor shows.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::document::At;
use super::{Decision, Size, Span};

/// What a Pinfold session may do and spend.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "Pinfold policy")]
pub struct PolicyFile {
    /// A built-in policy (minimal, default, readonly, claude or codex), or a file relative to this one.
    pub extends: Option<At<String>>,
    pub commands: CommandsTable,
    pub limits: LimitsTable,
    pub budget: BudgetTable,
    pub workspace: WorkspaceTable,
    pub filesystem: FilesystemTable,
    pub env: EnvTable,
    pub network: NetworkTable,
    /// Each is a variable that holds a placeholder. The proxy puts in the real value.
    pub secrets: BTreeMap<At<String>, SecretTable>,
    /// Scarce things that tasks lease, one session at a time.
    pub pools: BTreeMap<At<String>, PoolTable>,
    pub agent: AgentTable,
    pub approvals: ApprovalsTable,
    pub notify: NotifyTable,
    pub audit: AuditTable,
    /// Commands and their expected decisions, for `pinfold policy check`.
    pub example: Vec<At<ExampleTable>>,
}

/// Deny beats ask, ask beats allow, and what no rule allows is denied.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CommandsTable {
    pub allow: Vec<At<WrittenRule>>,
    /// These wait for a person's approval.
    pub ask: Vec<At<WrittenRule>>,
    pub deny: Vec<At<WrittenRule>>,
    /// Whether programs that the session can write may run.
    pub workspace: Option<bool>,
    /// Whether the session may use ptrace, which weakens rules on arguments.
    pub debug: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PoolTable {
    /// Each as the variables that its holder gets.
    pub items: Vec<BTreeMap<String, String>>,
    /// In place of `items`, for plain slots.
    pub size: Option<u16>,
    /// A shell command, run on the host with an item's variables before each loan.
    pub reset: Option<String>,
}

/// At any moment, for the whole session.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LimitsTable {
    pub memory: Option<At<Size>>,
    pub cpus: Option<At<f64>>,
    /// Threads count too.
    pub processes: Option<At<u64>>,
    pub disk: Option<At<Size>>,
    /// Of one call.
    pub timeout: Option<At<Span>>,
    /// How much of each stream is kept.
    pub output: Option<At<Size>>,
    /// Don't start unless the kernel holds memory, cpus and processes.
    pub strict: Option<bool>,
    /// Only in a ceiling: how many sessions may run at once.
    pub sessions: Option<At<u64>>,
}

/// In total.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BudgetTable {
    pub calls: Option<u64>,
    pub tools: ToolsTable,
    /// How often the commands that each rule matches may start.
    pub commands: BTreeMap<At<String>, u64>,
    pub wall: Option<Span>,
    pub cpu: Option<Span>,
    /// Failed calls in a row.
    pub failures: Option<u64>,
    /// Failures of the same call on the same workspace.
    pub repeats: Option<u64>,
    /// Reported from outside, with `pinfold charge`.
    pub counters: BTreeMap<String, u64>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ToolsTable {
    pub exec: Option<u64>,
    pub read: Option<u64>,
    pub write: Option<u64>,
    pub edit: Option<u64>,
}

/// Patterns are written as in a .gitignore.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct WorkspaceTable {
    /// Readable, never changed.
    pub protect: Vec<At<String>>,
    /// Neither seen nor stored.
    pub hide: Vec<At<String>>,
    /// Exceptions to `hide`, and to the hiding of credentials.
    pub show: Vec<At<String>>,
    /// Too big to bring.
    pub exclude: Vec<At<String>>,
    pub readonly: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FilesystemTable {
    /// More of the host, read-only.
    pub read: Vec<At<String>>,
    /// Copied into the private home folder, and never stored.
    pub home: Vec<At<String>>,
    /// Settings for programs in the session: the text of each file, by a path under ~/ or in a folder of /etc.
    pub files: BTreeMap<At<String>, String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EnvTable {
    /// Names of variables to take from the caller.
    pub pass: Vec<String>,
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    pub set: BTreeMap<At<String>, toml::Value>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkTable {
    /// Such as "example.com", "*.example.com:8443" or "10.1.0.0/16:443". Without a port, 80 and 443.
    pub allow: Vec<At<String>>,
    /// Each port inside is carried to one "host:port" outside.
    pub forward: BTreeMap<At<String>, String>,
    /// Whether --publish may be used.
    pub publish: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SecretTable {
    /// The caller's variable that holds the value.
    pub env: Option<String>,
    /// The file that holds the value.
    pub file: Option<String>,
    /// The only hosts that get it. They are allowed too.
    pub hosts: Vec<At<String>>,
    /// Go on without it if its variable is not set.
    pub optional: bool,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AgentTable {
    /// Which of an agent's execs open a call.
    pub calls: Vec<At<WrittenRule>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ApprovalsTable {
    /// No answer in this time is a no.
    pub timeout: Option<Span>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NotifyTable {
    /// Run on the host by `sh -c` when an approval is wanted, or a budget reaches 80%.
    pub command: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AuditTable {
    /// Only in a ceiling: run on the host by `sh -c`, with a signed head or the final bundle on its input.
    pub sink: Option<At<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExampleTable {
    /// One program and its arguments, quoted as for a shell.
    pub command: String,
    pub decision: Decision,
}

/// A program, and then words that its arguments start with.
pub struct WrittenRule(pub RuleTable);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RuleTable {
    pub rule: String,
    /// Shown with a refusal.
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

/// Gives a type that can be written in two ways its schema.
macro_rules! written_as {
    ($type:ident, $other:ty, $description:literal) => {
        impl JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({ "description": $description, "anyOf": [{ "type": "string" }, generator.subschema_for::<$other>()] })
            }
        }
    };
}

written_as!(WrittenRule, RuleTable, "A program, and then words that its arguments start with, such as \"npm run *\".");
written_as!(Size, u64, "Such as \"512M\" or \"4GiB\", or a number of bytes.");
written_as!(Span, f64, "Such as \"30s\" or \"1h30m\", or a number of seconds.");

/// The JSON Schema of a policy file.
pub fn schema() -> serde_json::Value {
    schemars::generate::SchemaSettings::draft07().into_generator().into_root_schema_for::<PolicyFile>().into()
}
