//! What a client and a supervisor say to each other.

use serde::{Deserialize, Serialize};

use super::rewind::{Rewind, Rewound};
use crate::error::{Error, Result};
use crate::guest::protocol::{Action, Agent, Alive, Terminal};
use crate::policy::{Account, Amounts, Ceiling, Denial, Programs, Span, Tool};
use crate::sandbox::{HomeSeed, User};
use crate::text::Text;
use crate::trace::{
    Answered, Asked, CallId, Caller, Ending, FileChange, Header, Lease, Published, Record, Standing, View,
};

/// The kernel's limits, in bytes. The last is what it takes with the largest stack.
const LONGEST_PATH: usize = 4095;
const LONGEST_ARGUMENT: usize = (128 << 10) - 1;
const LARGEST_CALL: usize = 6 << 20;

/// The first message to a new supervisor. It comes with the locked trace.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub state: Text,
    pub header: Header,
    pub user: User,
    pub caller: Caller,
    /// The variables that `[env] pass` lets in.
    pub passed: Vec<(String, Text)>,
    pub seed: HomeSeed,
    pub real_home: Text,
    pub image_root: Option<std::path::PathBuf>,
    pub git_identity: String,
    pub view: Option<View>,
    /// Whether the session stops when this connection ends.
    pub tied: bool,
    pub ceilings: Vec<Ceiling>,
    /// Whether the session gets certificate authorities of its own.
    pub has_trust: bool,
    pub publish: Vec<Published>,
    pub only_saves: bool,
    pub leases: Vec<Lease>,
    /// How many frames follow, each with the lock of a lease.
    pub lease_locks: usize,
}

/// What the guest must not have in its memory, and so is sent only after it has been forked.
#[derive(Serialize, Deserialize)]
pub struct Private {
    pub egress: crate::egress::Settings,
    /// For hook commands.
    pub environment: Vec<(Text, Text)>,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Call(CallRequest),
    /// Only while a call is under way.
    Input(Input),
    /// With `settle`, what background jobs have changed becomes a step first.
    Standing {
        settle: bool,
    },
    Jobs,
    JobOutput(CallId),
    KillJob(CallId),
    Post(Postings),
    Approvals,
    Decide(Answered),
    Rewind {
        rewind: Rewind,
        via: String,
    },
    /// Only the record of an apply or of a task.
    Amend(Box<Record>),
    /// With `durably`, the answer waits until everything is on disk.
    Stop {
        durably: bool,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Postings {
    pub extends: bool,
    pub amounts: Vec<(Account, u64)>,
    pub via: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CallRequest {
    pub action: Action,
    /// Relative to where commands start.
    pub cwd: Option<Text>,
    /// As `NAME=value`.
    pub env: Vec<Text>,
    /// It can shorten the policy's, never lengthen it.
    pub timeout: Option<Span>,
    /// Answer once the command has started.
    pub background: bool,
    /// Make each command that it launches a call of its own. The command itself is then not counted, and has no
    /// timeout, so this is for whoever owns the session and never for the agent that works in it.
    pub agent: bool,
    pub terminal: Option<Terminal>,
    /// Send all output as it comes, rather than what the trace keeps at the end.
    pub stream: bool,
    /// Give the command one pipe for standard output and error, which keeps their order. All of it is then output.
    pub merge_output: bool,
    /// Whether [`Input::Data`] may follow.
    pub has_input: bool,
    /// The interface that it came through, for the trace.
    pub via: String,
}

impl CallRequest {
    pub fn new(action: Action) -> Self {
        let via = "library".into();
        Self {
            action,
            cwd: None,
            env: Vec::new(),
            timeout: None,
            background: false,
            agent: false,
            terminal: None,
            stream: false,
            merge_output: false,
            has_input: false,
            via,
        }
    }

    pub fn exec<T: Into<Text>>(argv: impl IntoIterator<Item = T>) -> Self {
        Self::new(Action::Exec(argv.into_iter().map(Into::into).collect()))
    }

    /// Catches misuse, which is no call at all.
    pub fn check(&self) -> Result<()> {
        let words = match &self.action {
            Action::Exec(argv) => argv,
            Action::Read(path) | Action::Write(path) | Action::Edit { path, .. } => std::slice::from_ref(path),
        };
        if words.first().is_none_or(|first| first.is_empty()) {
            return Err(Error::new("the command or the path is empty"));
        }
        self.check_size()?;
        if let Some(word) = words.iter().chain(&self.env).chain(&self.cwd).find(|word| word.contains(&0)) {
            return Err(Error::new(format!("{word} has a NUL byte, which the kernel can't pass on")));
        }
        if self.background && self.has_input {
            return Err(Error::new("a background command takes no input"));
        }
        if self.timeout.is_some_and(|timeout| timeout.0.is_zero()) {
            return Err(Error::new("a timeout must be at least 1ms"));
        }
        match self.env.iter().find(|variable| variable.iter().position(|&byte| byte == b'=').is_none_or(|at| at == 0)) {
            Some(variable) => Err(Error::new(format!("`{variable}` is not of the form NAME=value"))),
            None => Ok(()),
        }
    }

    /// All of a call goes into the trace, so one that the kernel would not take is refused before that.
    fn check_size(&self) -> Result<()> {
        let check = |what: &str, length: usize, limit: usize, hint: &str| {
            if length <= limit {
                return Ok(());
            }
            Err(Error::new(format!("{what} has {length} bytes, and the limit is {limit}")).hint(hint))
        };
        let by_input = "pass it as input, or put it in a file with `write`";
        let (words, path, text) = match &self.action {
            Action::Exec(argv) => (&argv[..], None, 0),
            Action::Read(path) | Action::Write(path) => (&[][..], Some(path), 0),
            Action::Edit { path, old, new, .. } => (&[][..], Some(path), old.len() + new.len()),
        };
        for path in path.into_iter().chain(&self.cwd) {
            check("a path", path.len(), LONGEST_PATH, "the kernel takes no longer one")?;
        }
        let mut total = 0;
        for word in words.iter().chain(&self.env) {
            check("an argument or a variable", word.len(), LONGEST_ARGUMENT, by_input)?;
            // The kernel counts its end, and a pointer to it.
            total += word.len() + 9;
        }
        check("the command", total, LARGEST_CALL, by_input)?;
        check("the text of the edit", text, LARGEST_CALL, "replace the whole file with `write`")
    }

    /// Whether it is a shell that would wait for a person's commands.
    pub fn is_interactive_shell(&self) -> bool {
        let Action::Exec(argv) = &self.action else { return false };
        // The cheap test comes first, since the list of shells takes a twentieth of a short call's time to read.
        (self.terminal.is_some() || argv.contains(&"-i".into())) && self.is_bare_shell()
    }

    /// Whether the command is a shell that is given nothing to run.
    fn is_bare_shell(&self) -> bool {
        let Action::Exec(argv) = &self.action else { return false };
        let Some((program, options)) = argv.split_first() else { return false };
        options.iter().all(|option| option.starts_with(b"-"))
            && Programs::known().shells.iter().any(|shell| shell.as_bytes() == program.file_name())
    }

    pub(super) fn agent(&self) -> Option<Agent> {
        if !self.agent || !matches!(self.action, Action::Exec(_)) {
            return None;
        }
        Some(if self.is_bare_shell() { Agent::Shell } else { Agent::ByRule })
    }

    /// The tool and the arguments, as the trace has them.
    pub(super) fn describe(&self) -> (Tool, Vec<Text>) {
        match &self.action {
            Action::Exec(argv) => (if self.agent().is_some() { Tool::Agent } else { Tool::Exec }, argv.clone()),
            Action::Read(path) => (Tool::Read, vec![path.clone()]),
            Action::Write(path) => (Tool::Write, vec![path.clone()]),
            Action::Edit { path, old, new, all } => {
                (Tool::Edit, [path, old, new].into_iter().cloned().chain(all.then(|| "--all".into())).collect())
            }
        }
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Input {
    /// The bytes follow the message. Wait for [`super::Event::InputTaken`] before sending more.
    Data {
        secret: bool,
    },
    End,
    Signal(i32),
    Resize(Terminal),
    /// Nobody is reading this stream any more.
    Close(Output),
    /// Asks for the call's id, which is also its job's.
    Identify,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Output {
    Stdout,
    Stderr,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// The bytes follow the message.
    Output(Output),
    InputTaken,
    Identified(CallId),
    Answer(Box<Answer>),
    Standing(Box<Live>),
    Jobs(Vec<JobInfo>),
    Rewound(Rewound),
    Approvals(Vec<Asked>),
    Asking(Box<Asked>),
    Asked(u64),
    SendPrivate,
    Done,
    Failed(Error),
}

#[derive(Serialize, Deserialize)]
pub struct Live {
    pub standing: Standing,
    pub limits: crate::policy::Limits,
    pub pid: u32,
    pub jobs: usize,
    /// Whether changes are found by notification rather than by scanning.
    pub notified: bool,
}

/// How a call ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Answer {
    pub step: u64,
    pub call: CallId,
    pub ending: Ending,
    pub dropped: Dropped,
    /// How many bytes of its input the command read.
    pub input_read: u64,
    pub duration_ms: f64,
    pub changes: Vec<FileChange>,
    pub denials: Vec<Denial>,
    pub overlaps: Vec<CallId>,
    /// Whether processes that it started are still running.
    pub has_job: bool,
    pub budget_left: Amounts,
}

/// How many bytes from the middle of each stream the trace does not keep.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Dropped {
    pub stdout: u64,
    pub stderr: u64,
}

/// The processes of a call.
#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
pub struct JobInfo {
    /// The id of the call that started it.
    pub job: CallId,
    pub argv: Vec<Text>,
    #[serde(flatten)]
    pub ending: Ending,
    pub processes: Vec<Alive>,
}
