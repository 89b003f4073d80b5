//! The records of a trace. `docs/trace.md` describes them for people who read the file.

use serde::{Deserialize, Serialize};

use super::{
    Answered, Asked, Connection, Ending, FileChange, Header, Origin, Process, Standing, Start, Step, Streams,
    TaskRecord,
};
use crate::policy::{Account, Ceiling, Denial, Ledger, Span, Tool};
use crate::store::{Id, TreeId};
use crate::text::Text;

/// The format of traces. Every later release must open every earlier version.
pub const VERSION: u32 = 1;

/// Identifies a call from its admission on. Its step is numbered only when it ends.
pub type CallId = u64;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Record {
    /// The first record, which is also step 0.
    Session(Box<Header>),
    /// A container was made, at the start or on a resume.
    Start(Start),
    Call(Call),
    Process(Process),
    Step(Box<Step>),
    /// The last process that a call left behind has ended.
    JobEnd(JobEnd),
    /// Before a connection is made, or when it is refused.
    Connect(Connection),
    Disconnect(Connection),
    Ask(Asked),
    Answer(Answered),
    /// The ceilings from here on.
    Ceilings {
        ceilings: Vec<Ceiling>,
    },
    Task(TaskRecord),
    Charge(Posting),
    Extend(Posting),
    Meters(Meters),
    Apply(Apply),
    /// What comes before it was copied from the parent.
    Fork(Fork),
    Stop(Stop),
    /// Ends the records that were added to a stopped session.
    Summary(Standing),
}

impl Record {
    /// The trees and the blobs in the store that it names.
    pub fn references(&self) -> (Vec<TreeId>, Vec<Id>) {
        let blobs = |streams: &Streams| {
            [streams.stdin, streams.stdout, streams.stderr].iter().flatten().map(|stream| stream.blob).collect()
        };
        match self {
            Self::Session(header) => (vec![header.base.tree, header.tree], Vec::new()),
            Self::Process(process) => (Vec::new(), process.script.iter().map(|script| script.blob).collect()),
            Self::Step(step) => (vec![step.tree], blobs(&step.streams)),
            Self::JobEnd(end) => (Vec::new(), blobs(&end.streams)),
            Self::Apply(apply) => (vec![apply.tree], Vec::new()),
            Self::Start(_)
            | Self::Call(_)
            | Self::Connect(_)
            | Self::Disconnect(_)
            | Self::Ask(_)
            | Self::Answer(_)
            | Self::Ceilings { .. }
            | Self::Task(_)
            | Self::Charge(_)
            | Self::Extend(_)
            | Self::Meters(_)
            | Self::Fork(_)
            | Self::Stop(_)
            | Self::Summary(_) => Default::default(),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Fork {
    pub caller: Caller,
    pub parent: Origin,
    /// The parent's at the time of the fork, even for a fork from an earlier step.
    pub ledger: Ledger,
    /// Whether it has a contract of its own, for which nothing has been approved or verified.
    #[serde(default, skip_serializing_if = "is_default")]
    pub new_task: bool,
    pub meters: Meters,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Apply {
    pub caller: Caller,
    pub step: u64,
    /// For the source: step 0 with all that has been delivered so far. For a branch: the step's own tree.
    pub tree: TreeId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<Branch>,
    pub forced: bool,
    pub changes: Vec<FileChange>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Branch {
    pub name: String,
    pub commit: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Caller {
    pub uid: u32,
    pub pid: i32,
    /// The interface that it came through.
    pub via: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Call {
    pub call: CallId,
    pub tool: Tool,
    pub caller: Caller,
    /// A command's arguments, or a file call's: the path, then for `edit` the old and the new text.
    pub argv: Vec<Text>,
    pub cwd: Text,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<Text>,
    pub timeout: Option<Span>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub background: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub terminal: bool,
    /// Standard error went to standard output, and is recorded as part of it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub merged_output: bool,
    /// False for an agent, and for a call that the budget refused. These spend nothing.
    pub counted: bool,
    /// The same for the same call on the same workspace.
    pub attempt: String,
    /// The agent that launched it. Its caller's uid and pid are then as the session sees them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<CallId>,
}

impl Call {
    /// A call that has yet to be admitted.
    pub fn new(tool: Tool, caller: Caller, argv: Vec<Text>, cwd: Text) -> Self {
        Self {
            call: 0,
            tool,
            caller,
            argv,
            cwd,
            env: Vec::new(),
            timeout: None,
            background: false,
            terminal: false,
            merged_output: false,
            counted: false,
            attempt: String::new(),
            agent: None,
        }
    }

    /// How a refusal names it.
    pub fn subject(&self) -> String {
        match (self.tool, self.argv.first()) {
            (Tool::Read | Tool::Write | Tool::Edit, Some(path)) => format!("{} {path}", self.tool.name()),
            _ => crate::text::command_line(&self.argv),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobEnd {
    pub call: CallId,
    pub argv: Vec<Text>,
    #[serde(flatten)]
    pub ending: Ending,
    /// What it wrote after its call had ended.
    pub streams: Streams,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub denials: Vec<Denial>,
}

/// An amount spent from, or added to, a budget.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Posting {
    pub account: Account,
    pub amount: u64,
    /// Who posted it from outside. A counted command has its `call` instead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller: Option<Caller>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<CallId>,
}

/// Totals since the session began.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Meters {
    pub wall_ms: u64,
    pub cpu_ms: u64,
    pub stored_bytes: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stop {
    pub reason: String,
    /// Set if a later command wrote it, because the supervisor never did.
    #[serde(default, skip_serializing_if = "is_default")]
    pub crashed: bool,
    /// The sum of the records before it, so that a listing need not read them.
    pub standing: Standing,
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
