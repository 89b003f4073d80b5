//! What a session may do and spend. Everything here is a pure decision, apart from reading policy files.

mod budget;
mod ceiling;
mod commands;
mod counts;
mod document;
mod file;
mod fold;
mod hosts;
mod lint;
mod listing;
mod load;
mod network;
mod programs;
mod rule;
mod units;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use budget::{Account, Amounts, Budget, Ledger};
pub use ceiling::Ceiling;
pub use commands::{CommandRules, Commands, Decision, Form, Ground, Program, Verdict, WORKSPACE_RULE};
pub(crate) use counts::check_count;
pub(crate) use document::{At, Document};
pub use file::schema;
pub(crate) use fold::pattern;
pub use hosts::{Endpoint, HostRule, is_public};
pub use lint::{Surroundings, warnings};
pub use listing::listing;
pub use load::Notes;
pub(crate) use load::read as read_file;
pub use network::{Forward, Network, PROXY_PORT, Secret, TASK_PORT};
pub use programs::{Programs, glob_matches};
pub use rule::Rule;
pub use units::{Size, Span};

use crate::text::Text;

/// A policy with everything that it extends folded in.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Policy {
    /// The built-in name or the file that it was loaded from.
    pub name: String,
    pub commands: Commands,
    pub limits: Limits,
    pub budget: Budget,
    pub workspace: WorkspaceRules,
    pub filesystem: Filesystem,
    pub env: Env,
    pub agent: AgentRules,
    pub network: Network,
    /// By the variable that holds the placeholder. Values are never part of a policy.
    pub secrets: BTreeMap<String, Secret>,
    /// Those that a ceiling took away, or that are optional and unset. They are not sent, and their values stay out of the session.
    pub withheld: BTreeMap<String, Secret>,
    pub approvals: Approvals,
    /// A shell command, run on the host.
    pub notify: Option<String>,
    pub pools: BTreeMap<String, Pool>,
    pub ceilings: Vec<Ceiling>,
}

/// Scarce things outside, each as the variables that a session gets while it has the lease.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pool {
    pub items: Vec<BTreeMap<String, String>>,
    /// A shell command, run on the host before each loan.
    pub reset: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Approvals {
    pub timeout: Span,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct AgentRules {
    /// An exec by an agent that matches one of these opens a call.
    pub calls: Vec<Rule>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Limits {
    pub memory: Size,
    pub cpus: f64,
    pub processes: u64,
    pub disk: Size,
    pub timeout: Span,
    pub output: Size,
    pub strict: bool,
}

/// Patterns are written as in a `.gitignore` at the root of the source.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct WorkspaceRules {
    pub hide: Vec<String>,
    pub show: Vec<String>,
    pub exclude: Vec<String>,
    pub protect: Vec<String>,
    /// What a ceiling hides. No `show` opens these.
    pub forbid: Vec<String>,
    pub readonly: bool,
}

impl WorkspaceRules {
    /// The patterns that decide which files a workspace has.
    pub fn kept_out(&self) -> [Vec<String>; 4] {
        [&self.hide, &self.forbid, &self.exclude, &self.show].map(Vec::clone)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Filesystem {
    /// Absolute paths.
    pub read: Vec<Text>,
    /// Paths relative to the home folder.
    pub home: Vec<Text>,
    /// Text for the session to find, by a path that begins with `~/` or `/etc/`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, String>,
}

impl Filesystem {
    /// Those of `files` whose paths begin with `folder`, by the rest of the path.
    pub fn files_in(&self, folder: &str) -> Vec<(Text, String)> {
        self.files.iter().filter_map(|(path, text)| Some((path.strip_prefix(folder)?.into(), text.clone()))).collect()
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Env {
    /// Globs of names.
    pub pass: Vec<String>,
    pub set: BTreeMap<String, String>,
}

/// What a step did. The first four are calls, which budgets count.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tool {
    Exec,
    Read,
    Write,
    Edit,
    /// A program whose commands were calls.
    Agent,
    Background,
    Rollback,
    Undo,
}

impl Tool {
    pub const CALLS: [Self; 4] = [Self::Exec, Self::Read, Self::Write, Self::Edit];

    pub fn name(self) -> &'static str {
        match self {
            Self::Exec => "exec",
            Self::Read => "read",
            Self::Write => "write",
            Self::Edit => "edit",
            Self::Agent => "agent",
            Self::Background => "background",
            Self::Rollback => "rollback",
            Self::Undo => "undo",
        }
    }
}

/// A refusal: what was refused, by which rule, and what would allow it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Denial {
    pub kind: DenialKind,
    pub subject: String,
    /// The rule's text or the policy's key. `None` when no rule allowed the act.
    pub rule: Option<String>,
    pub reason: String,
    /// Where the rule is written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_by: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DenialKind {
    Command,
    Budget,
    Limit,
    Path,
    Network,
    Protect,
}

impl Denial {
    pub fn new(kind: DenialKind, subject: impl Into<String>, reason: impl Into<String>) -> Self {
        let (subject, reason) = (subject.into(), reason.into());
        Self { kind, subject, rule: None, reason, origin: None, hint: None, started_by: None }
    }

    /// The session went past the limit with this key.
    pub fn limit(key: &str, reason: String) -> Self {
        Self::new(DenialKind::Limit, key, reason)
            .rule(format!("limits.{key}"))
            .hint(format!("raise `{key}` under [limits] in a policy"))
    }

    /// No change to the session's own policy would help.
    pub fn by_ceiling(self, ceiling: &str) -> Self {
        let origin = self.origin.or_else(|| Some(ceiling.into()));
        Self { origin, hint: Some(format!("the ceiling {ceiling} decides this; ask whoever keeps it")), ..self }
    }

    pub fn rule(self, rule: impl Into<String>) -> Self {
        Self { rule: Some(rule.into()), ..self }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }
}

impl std::fmt::Display for Denial {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let one_line = |text: &str| crate::text::escape(text.as_bytes(), "");
        let heading = if self.kind == DenialKind::Limit { "over limit" } else { "refused" };
        let rule = self.rule.as_ref().map(|rule| match &self.origin {
            Some(origin) => format!("\"{rule}\" ({origin})"),
            None => rule.clone(),
        });
        write!(f, "{heading}: {}", one_line(&self.subject))?;
        let fields = [
            ("started by:", self.started_by.as_ref()),
            ("rule:", rule.as_ref()),
            ("reason:", Some(&self.reason)),
            ("hint:", self.hint.as_ref()),
        ];
        fields
            .into_iter()
            .try_for_each(|(name, value)| value.map_or(Ok(()), |value| write!(f, "\n  {name:<12}{}", one_line(value))))
    }
}
