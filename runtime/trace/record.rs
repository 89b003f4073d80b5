//! The records of a trace. `docs/trace.md` describes them for people who read the file.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Answered, Asked, Connection, Lease, Published, Standing, TaskRecord, TaskState};
use crate::contract::{Contract, Planning};
use crate::policy::{Account, Ceiling, Decision, Denial, Ledger, Policy, Span, Tool};
use crate::store::{Base, Change, ChangeKind, Id, TreeId};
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
pub struct Header {
    pub version: u32,
    pub pinfold: String,
    pub session: String,
    pub created: String,
    pub user: String,
    pub host: String,
    pub source: Text,
    /// Where commands start.
    pub cwd: Text,
    pub commit: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub policy: Policy,
    pub image: Image,
    pub base: Base,
    pub tree: TreeId,
    /// What the source has and the workspace does not.
    pub left_out: LeftOut,
    /// As asked for. A host port of 0 is any free one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub publish: Vec<Published>,
    /// The session whose workspace is this one's step 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<Origin>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<Contract>,
    /// The sessions whose work is in step 0, because its task needs them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<String>,
}

impl Header {
    /// Whether work must wait for a plan to be approved.
    pub fn is_planning(&self, state: &TaskState) -> bool {
        self.task.as_ref().is_some_and(|task| task.plan == Planning::Approved) && state.plan_approved != Some(true)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Origin {
    pub session: String,
    pub step: u64,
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

/// What a rollback or an undo did.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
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

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct LeftOut {
    /// Untracked files that are named like credentials.
    pub credentials: Vec<Text>,
    /// Unreadable files, sockets, FIFOs and devices.
    pub skipped: Vec<Text>,
    /// Pinfold's state folder, if it is inside the source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<Text>,
}

/// The files that a session sees besides its workspace.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Image {
    pub name: String,
    /// The value of `PATH`.
    pub path: Text,
    pub home: Text,
    /// Host paths that are visible, read-only.
    pub read_only: Vec<Text>,
    /// Host folders that are visible, and whose changes stay in the session.
    pub caches: Vec<Text>,
    /// Paths inside those that are covered up.
    pub masked: Vec<Text>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Start {
    pub caller: Caller,
    pub backend: String,
    pub view: View,
    pub kernel: String,
    pub boot: String,
    /// What holds each limit.
    pub enforcement: BTreeMap<String, Enforcer>,
    /// The names of the variables passed in from outside. Their values are not recorded.
    pub env_passed: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub published: Vec<Published>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leases: Vec<Lease>,
    /// Promises that this policy weakens.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub weakened: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum View {
    Overlay,
    Folder,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Enforcer {
    CgroupV1,
    CgroupV2,
    Rlimit,
    Affinity,
    /// The host has no more CPUs than the limit.
    Hardware,
    Watchdog,
    Supervisor,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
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

/// One exec, allowed or not.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Process {
    pub call: CallId,
    pub id: u64,
    /// The exec that started it: the same process's last one, or its nearest ancestor's.
    pub parent: Option<u64>,
    pub pid: i32,
    pub ppid: i32,
    pub exe: Text,
    pub argv: Vec<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interpreter: Option<Text>,
    pub decision: Decision,
    pub rule: Option<String>,
    /// The narrowest rules that allow it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub needs: Vec<String>,
    /// The request that a person was asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<Script>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub denial: Option<Denial>,
}

/// A script run from a place that the session can write, as it was then.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Script {
    pub path: Text,
    pub blob: Id,
    /// Of the whole file. The blob holds the start of a very large one.
    pub size: u64,
}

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

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub outcome: Outcome,
    /// What `exec` exits with. There is none while the command is running.
    pub exit_code: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileChange {
    pub path: Text,
    pub kind: ChangeKind,
}

impl From<&Change> for FileChange {
    fn from(change: &Change) -> Self {
        Self { path: change.path.clone(), kind: change.kind() }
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
    /// The sum of the records before it, so that a listing need not read them.
    pub standing: Standing,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
