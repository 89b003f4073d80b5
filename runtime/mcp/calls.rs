//! The tools that make calls.

use std::fmt::Write;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::history::PAGE;
use super::jobs::Tracked;
use super::{Server, Told};
use crate::error::{Context, Result};
use crate::policy::{Denial, Span};
use crate::session::{Action, Answer, CallRequest, Event, Flight, Input, Output};
use crate::text::{Text, clipped, some_of};
use crate::trace::{CallId, Ending, FileChange, Outcome};

/// Of each stream, in one answer.
const SHOWN: usize = 12 << 10;
const MOST_CHANGES: usize = 50;
const MOST_DENIALS: usize = 5;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    command: String,
    /// Relative to where commands start.
    cwd: Option<String>,
    /// In seconds. The policy's own still binds a call that is waited for.
    timeout: Option<f64>,
    /// Return at once, with a job. Use it for servers.
    #[serde(default)]
    background: bool,
    #[serde(default)]
    stdin: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadFile {
    path: String,
    /// The first line to show, from 1.
    offset: Option<usize>,
    /// How many lines.
    limit: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    path: String,
    content: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EditFile {
    path: String,
    old: String,
    new: String,
    #[serde(default)]
    all: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Ran {
    pub(super) call: CallId,
    /// There is none until the call has ended.
    pub(super) step: Option<u64>,
    #[serde(flatten)]
    pub(super) ending: Ending,
    pub(super) stdout: String,
    pub(super) stderr: String,
    pub(super) truncated: bool,
    /// The `offset` that goes on from here.
    pub(super) next_offset: Option<usize>,
    pub(super) changes: Vec<FileChange>,
    pub(super) denials: Vec<Denial>,
    /// Set while any of its processes is running.
    pub(super) job: Option<CallId>,
    pub(super) budget_left: serde_json::Value,
}

/// A call that is being followed, with the output that has come.
struct Following(Flight, [Vec<u8>; 2]);

impl Following {
    /// Returns the call's answer, or its id if it was asked for that first.
    async fn follow(&mut self, tracked: &watch::Sender<Tracked>) -> Result<Result<Box<Answer>, CallId>> {
        loop {
            match self.0.next().await? {
                Event::Output(stream, bytes) => self.1[stream as usize].extend(bytes),
                Event::Asking(asked) => drop(tracked.send_replace(Tracked::Flying(Some(asked.id)))),
                Event::Asked(_) => drop(tracked.send_replace(Tracked::Flying(None))),
                Event::Identified(call) => return Ok(Err(call)),
                Event::Ended(answer) => {
                    tracked.send_replace(Tracked::Ended(answer.step));
                    return Ok(Ok(answer));
                }
                Event::InputTaken => {}
            }
        }
    }
}

impl Ran {
    fn of(answer: Answer, output: &[Vec<u8>; 2]) -> Self {
        let Answer { call, step, ending, changes, denials, has_job, budget_left, .. } = answer;
        let (job, budget_left) = (has_job.then_some(call), budget_left.to_table());
        Self { step: Some(step), changes, denials, job, budget_left, ..Self::new(call, ending, output) }
    }

    pub(super) fn new(call: CallId, ending: Ending, output: &[Vec<u8>; 2]) -> Self {
        let [stdout, stderr] = output.each_ref().map(|bytes| clipped(bytes, SHOWN));
        let (truncated, job) =
            (output.iter().any(|bytes| bytes.len() > SHOWN), (ending.outcome == Outcome::Running).then_some(call));
        let (changes, denials, budget_left) = Default::default();
        Self {
            call,
            step: None,
            ending,
            stdout,
            stderr,
            truncated,
            next_offset: None,
            changes,
            denials,
            job,
            budget_left,
        }
    }

    /// A command that only fails is a result. One that Pinfold stood in the way of is an error.
    pub(super) fn told(mut self, is_file_call: bool) -> Told {
        let was_stopped = !matches!(self.ending.outcome, Outcome::Exited | Outcome::Signaled | Outcome::Running);
        let is_error = was_stopped || (self.ending.failed() && (is_file_call || !self.denials.is_empty()));
        let (mut text, call) = (self.stdout.clone(), self.call);
        let mut line = |line: String| {
            _ = write!(text, "{}{line}", if text.is_empty() || text.ends_with('\n') { "" } else { "\n" })
        };
        (!self.stderr.is_empty()).then(|| line(format!("[stderr]\n{}", self.stderr)));
        self.denials.dedup();
        self.denials.truncate(MOST_DENIALS);
        self.denials.iter().for_each(|denial| line(denial.to_string()));
        let paths: Vec<_> = self.changes.iter().map(|change| &change.path).collect();
        let facts = [
            Some(self.ending.to_string()),
            self.step.map(|step| format!("step {step}")),
            (!paths.is_empty()).then(|| format!("changed {}", some_of(&paths))),
            self.job.map(|job| format!("job {job} goes on: use job_output or kill_job")),
            self.next_offset.map(|offset| format!("more from offset {offset}")),
            (self.truncated && self.next_offset.is_none())
                .then(|| format!("job_output with job {call} and offset 0 pages through it")),
            self.budget_left["calls"].as_u64().filter(|&left| left <= 50).map(|left| format!("{left} calls left")),
        ];
        line(format!("[{}]", facts.into_iter().flatten().collect::<Vec<_>>().join("; ")));
        self.changes.truncate(MOST_CHANGES);
        Told { is_error, ..Told::new(text, self) }
    }
}

impl Server {
    pub async fn exec(&self, exec: Exec) -> Result<Told> {
        let timeout = exec.timeout.map(Duration::try_from_secs_f64).transpose().context("the timeout is wrong")?;
        let request = CallRequest {
            cwd: exec.cwd.as_deref().map(Text::from),
            timeout: timeout.map(Span),
            background: exec.background,
            ..CallRequest::exec([self.settings.shell.as_str(), "-c", &exec.command])
        };
        self.make(request, exec.stdin.into()).await
    }

    pub async fn write_file(&self, write: WriteFile) -> Result<Told> {
        self.make(CallRequest::new(Action::Write(write.path.as_str().into())), write.content.into()).await
    }

    pub async fn edit_file(&self, edit: EditFile) -> Result<Told> {
        let [path, old, new] = [edit.path, edit.old, edit.new].map(|text| Text(text.into()));
        self.make(CallRequest::new(Action::Edit { path, old, new, all: edit.all }), Vec::new()).await
    }

    /// The file streams by, and only the lines that were asked for are kept.
    pub async fn read_file(&self, read: ReadFile) -> Result<Told> {
        let request = CallRequest {
            stream: true,
            via: "mcp".into(),
            ..CallRequest::new(Action::Read(read.path.as_str().into()))
        };
        let mut flight = self.settings.session.begin(request, Vec::new()).await?;
        let first = read.offset.unwrap_or(1).max(1);
        let wanted = first..first.saturating_add(read.limit.unwrap_or(usize::MAX).max(1));
        let (mut number, mut kept, mut errors, mut next_offset) = (1, Vec::new(), Vec::new(), None);
        // Set while the rest of a line that fills a page by itself is passed over.
        let mut is_cut = false;
        let answer = loop {
            match flight.next().await? {
                Event::Output(Output::Stdout, bytes) if next_offset.is_none() => {
                    for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
                        if number >= wanted.end || (is_cut && number > first) {
                            next_offset = Some(number);
                            break;
                        }
                        kept.extend((wanted.contains(&number) && !is_cut).then_some(piece).into_iter().flatten());
                        if kept.len() > PAGE && !is_cut {
                            let whole = kept[..PAGE].iter().rposition(|&byte| byte == b'\n');
                            kept.truncate(whole.map_or(PAGE, |end| end + 1));
                            (is_cut, next_offset) = (whole.is_none(), whole.map(|_| number));
                        }
                        if next_offset.is_some() {
                            break;
                        }
                        number += usize::from(piece.ends_with(b"\n"));
                    }
                }
                Event::Output(Output::Stderr, bytes) => errors.extend(bytes),
                Event::Ended(answer) => break answer,
                _ => {}
            }
        };
        let is_binary = crate::store::patch::is_binary(&kept);
        let stdout = if is_binary {
            "[a binary file; look at it with exec]".into()
        } else {
            let cut = if is_cut { "\n[this line goes on; see the rest with exec]\n" } else { "" };
            String::from_utf8_lossy(&kept).into_owned() + cut
        };
        let ran = Ran::of(*answer, &[Vec::new(), errors]);
        let next_offset = next_offset.filter(|_| !is_binary);
        Ok(Ran { stdout, truncated: next_offset.is_some(), next_offset, ..ran }.told(true))
    }

    async fn make(&self, request: CallRequest, input: Vec<u8>) -> Result<Told> {
        let is_file_call = !matches!(request.action, Action::Exec(_));
        let flight = self.settings.session.begin(CallRequest { via: "mcp".into(), ..request }, input).await?;
        let (mut following, (tracked, news)) =
            (Following(flight, Default::default()), watch::channel(Tracked::Flying(None)));
        let followed = match tokio::time::timeout(self.settings.patience, following.follow(&tracked)).await {
            Ok(followed) => followed,
            Err(_) => {
                following.0.send(Input::Identify);
                following.follow(&tracked).await
            }
        }?;
        let call = followed.as_ref().map_or_else(|call| *call, |answer| answer.call);
        self.calls.lock().expect("no panic while locked").insert(call, news.clone());
        if let Ok(answer) = followed {
            return Ok(Ran::of(*answer, &following.1).told(is_file_call));
        }
        // Its input must keep going, whether or not the model asks again.
        tokio::spawn(async move {
            if let Err(error) = following.follow(&tracked).await {
                tracked.send_replace(Tracked::Failed(error));
            }
        });
        let now = news.borrow().clone();
        self.so_far(call, now, None).await
    }
}
