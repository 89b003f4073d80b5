//! The record of a step: how a call ended, and what it left.

use serde::{Deserialize, Serialize};

use super::record::is_default;
use super::{CallId, Caller, Meters};
use crate::policy::{Denial, Tool};
use crate::store::{Change, ChangeKind, Id, TreeId};
use crate::text::Text;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Step {
    pub step: u64,
    pub call: Option<CallId>,
    pub tool: Tool,
    #[serde(flatten)]
    pub ending: Ending,
    pub duration_ms: f64,
    pub usage: Usage,
    #[serde(default, skip_serializing_if = "is_default")]
    pub streams: Streams,
    pub changes: Vec<FileChange>,
    pub denials: Vec<Denial>,
    /// The calls that ran at the same time. A change belongs to the first of them to end after it.
    pub overlaps: Vec<CallId>,
    /// Whether processes that it started were still running.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_job: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rewind: Option<Rewinding>,
    pub tree: TreeId,
    /// The workspace's content, without its times.
    pub content: Id,
    pub meters: Meters,
}

impl Step {
    /// A step with nothing else filled in.
    pub fn new(tool: Tool, ending: Ending) -> Self {
        Self {
            step: 0,
            call: None,
            tool,
            ending,
            duration_ms: 0.0,
            usage: Usage::default(),
            streams: Streams::default(),
            changes: Vec::new(),
            denials: Vec::new(),
            overlaps: Vec::new(),
            has_job: false,
            rewind: None,
            tree: TreeId::default(),
            content: Id::default(),
            meters: Meters::default(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Ending {
    pub outcome: Outcome,
    /// What `exec` exits with. There is none while the command is running.
    pub exit_code: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Exited,
    Signaled,
    TimedOut,
    Denied,
    OverBudget,
    OverLimit,
    Running,
    Interrupted,
}

impl Ending {
    pub const SUCCESS: Self = Self::exited(0);

    pub const fn exited(code: i32) -> Self {
        Self { outcome: Outcome::Exited, exit_code: Some(code), signal: None }
    }

    pub fn signaled(signal: i32) -> Self {
        Self { outcome: Outcome::Signaled, exit_code: Some(signal.saturating_add(128)), signal: Some(signal) }
    }

    /// An ending that Pinfold brought about.
    pub fn imposed(outcome: Outcome) -> Self {
        let exit_code = match outcome {
            Outcome::Running => None,
            Outcome::TimedOut => Some(124),
            Outcome::Denied | Outcome::OverBudget => Some(126),
            _ => Some(128 + libc::SIGKILL),
        };
        Self { outcome, exit_code, signal: None }
    }

    pub fn failed(self) -> bool {
        self.exit_code.is_some_and(|code| code != 0)
    }
}

impl std::fmt::Display for Ending {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&match (self.outcome, self.signal) {
            (Outcome::Exited, _) => format!("exit {}", self.exit_code.unwrap_or(0)),
            (Outcome::Signaled, Some(signal)) => nix::sys::signal::Signal::try_from(signal)
                .map_or(format!("signal {signal}"), |signal| signal.to_string()),
            (outcome, _) => crate::text::name_of(outcome),
        })
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    /// Of the command and the children that it waited for.
    pub cpu_ms: f64,
    /// Of the largest of those processes.
    pub peak_memory: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Streams {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stdin: Option<Stream>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stdout: Option<Stream>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stderr: Option<Stream>,
}

/// What is kept of a stream. If `dropped` is not 0, that many bytes are missing after the first `head`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stream {
    pub blob: Id,
    pub head: u64,
    pub dropped: u64,
}

impl Stream {
    /// The kept bytes, with a line that says where some are missing.
    pub fn mark_gap(head: u64, dropped: u64, mut kept: Vec<u8>) -> Vec<u8> {
        if dropped > 0 {
            let at = (head as usize).min(kept.len());
            kept.splice(at..at, format!("\n[pinfold: {dropped} bytes dropped]\n").into_bytes());
        }
        kept
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct FileChange {
    pub path: Text,
    pub kind: ChangeKind,
}

impl From<&Change> for FileChange {
    fn from(change: &Change) -> Self {
        Self { path: change.path.clone(), kind: change.kind() }
    }
}

/// What a rollback or an undo did.
#[derive(Debug, Clone, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Rewinding {
    /// The step that was returned to, or taken back.
    pub target: u64,
    pub caller: Caller,
    /// The jobs that were held still meanwhile.
    pub paused: Vec<CallId>,
    /// The jobs that could not be, and were ended.
    pub ended: Vec<CallId>,
    /// Ignored files that an undo left as they are, because later steps changed them too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kept: Vec<Text>,
}
