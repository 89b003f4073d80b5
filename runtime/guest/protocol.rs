//! What the supervisor and the guest say to each other. The supervisor believes none of it blindly.

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::policy::{CommandRules, Denial};
use crate::text::Text;
use crate::trace::{CallId, Ending, Peer, Process, Usage};

/// Between SIGTERM and SIGKILL.
pub const GRACE: std::time::Duration = std::time::Duration::from_millis(500);
/// The most of a script that is recorded.
pub const LARGEST_SCRIPT: u64 = 4 << 20;
/// Fits a script and the longest command line that the kernel takes, however it is encoded.
pub const LONGEST_REPORT: usize = 64 << 20;

/// The ends of two messages on a call's standard error, which stand for errors of the system.
pub const NOT_EXECUTABLE: &str = "is not an executable file";
pub const A_FOLDER: &str = "it is a folder";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Setup {
    pub session: String,
    pub workspace: Text,
    pub home: Text,
    pub path: Text,
    /// Every command's environment, as `NAME=value`.
    pub env: Vec<Text>,
    pub caches: Vec<Text>,
    pub rules: CommandRules,
    /// These are no part of the image, even if they are read-only.
    pub workspace_mounts: Vec<u64>,
    /// Set where affinity is what limits the CPUs.
    pub pinned: bool,
    pub trap_renames: bool,
    pub last_process: u64,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Spawn(Spawn),
    /// To the command's process group, or the foreground group of its terminal.
    Signal {
        call: CallId,
        signal: i32,
    },
    /// Kills every process of a call. `gently` gives them [`GRACE`] after SIGTERM, which for an
    /// agent's call is the supervisor's to time.
    End {
        call: CallId,
        gently: bool,
    },
    Answer {
        question: u64,
        ruling: Ruling,
    },
    /// An agent's call has its step, so the agent may learn that it has ended.
    Release(CallId),
    /// Holds every process still until [`Order::Resume`].
    Pause,
    Resume,
    Survey(Wanted),
    /// A ceiling has changed.
    Rules(Box<CommandRules>),
    /// Which process has a socket with this port?
    Owner(u16),
    Socket {
        is_v6: bool,
    },
    /// Asks for [`Report::Alive`].
    Ping,
    /// The session may be idle for long, so memory that set-up needed should go back.
    Rest,
}

#[derive(Serialize, Deserialize)]
pub enum Ruling {
    Allow,
    Refuse(Denial),
    /// The process begins this call.
    Open(CallId),
    /// With the number of the request.
    Approved(u64),
    Unapproved(u64, Denial),
}

/// Which of a program's execs are calls.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Agent {
    /// Those that `[agent] calls` names.
    ByRule,
    /// All of them, as for an interactive shell.
    Shell,
}

#[derive(Serialize, Deserialize)]
pub struct Spawn {
    pub call: CallId,
    pub action: Action,
    pub cwd: Text,
    pub env: Vec<Text>,
    pub terminal: Option<Terminal>,
    pub merge_output: bool,
    pub agent: Option<Agent>,
    pub largest_file: u64,
    /// Set where no cgroup counts processes.
    pub process_limit: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Action {
    Exec(Vec<Text>),
    Read(Text),
    /// The content comes on standard input.
    Write(Text),
    Edit {
        path: Text,
        old: Text,
        new: Text,
        all: bool,
    },
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Terminal {
    pub rows: u16,
    pub columns: u16,
    /// Whether standard error goes to the terminal too, rather than to a pipe.
    pub with_stderr: bool,
}

impl Terminal {
    pub fn size(self) -> rustix::termios::Winsize {
        rustix::termios::Winsize { ws_row: self.rows, ws_col: self.columns, ws_xpixel: 0, ws_ypixel: 0 }
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Wanted {
    /// Measure memory, and do it exactly if a quick look finds more than this.
    pub memory_over: Option<u64>,
    /// Look at open files.
    pub files: bool,
    /// Look at mappings too.
    pub mappings: bool,
    /// Count what has been written to disk.
    pub writes: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Alive,
    /// Comes with three descriptors: the far ends of standard input, output and error.
    Started {
        call: CallId,
    },
    NotStarted {
        call: CallId,
        error: Error,
        out_of_processes: bool,
    },
    /// Comes with the content of its script, the first time that is seen.
    Process(Box<Process>),
    Ask {
        question: u64,
        call: CallId,
        about: Question,
    },
    /// A workspace file is getting another name.
    Linking(Text),
    /// The command itself has ended. `leftovers` says whether processes that it started live on.
    /// `all_cpu_ms` is the time of every process that has ended in this container.
    Exited {
        call: CallId,
        ending: Ending,
        usage: Usage,
        leftovers: bool,
        all_cpu_ms: u64,
    },
    /// The last of the leftovers has ended.
    Finished {
        call: CallId,
    },
    /// Whether every process is still.
    Paused(bool),
    Survey(Survey),
    Owner(Peer),
    /// Whether a descriptor comes with it.
    Socket(bool),
    /// Something other than an exec was refused.
    Refused {
        call: CallId,
        denial: Denial,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// May this command, which these counted rules match, start?
    Count { rules: Vec<String>, subject: String },
    /// Does a person let this command start? `denial` is the refusal if not.
    Approve { pid: i32, exe: Text, argv: Vec<Text>, rules: Vec<String>, denial: Box<Denial> },
    /// May an agent begin a call with this command?
    Open { pid: i32, argv: Vec<Text>, cwd: Text },
    /// May this many bytes be set aside on disk?
    Space(u64),
    /// These workspace folders are about to be renamed.
    Rename(Vec<Text>),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    /// Of every process that has ever run in this container.
    pub cpu_ms: u64,
    pub memory: u64,
    pub threads: u64,
    /// Disk space held by open files that have no name.
    pub unlinked_bytes: u64,
    /// What every process that has ever run in this container has written to disk.
    pub written_bytes: u64,
    /// Workspace files that can be written through a mapping.
    pub mapped: Vec<Text>,
    pub processes: Vec<Alive>,
}

#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Alive {
    pub job: CallId,
    pub call: CallId,
    pub pid: i32,
    pub name: Text,
    pub memory: u64,
}
