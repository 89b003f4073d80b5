//! The tools that make calls, and those that follow a call that goes on.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::history::{PAGE, Page};
use super::{Server, Told};
use crate::error::{Context, Error, Result};
use crate::policy::{Denial, Span};
use crate::session::{Action, Answer, CallRequest, Event, Flight, Input, Output, blocking};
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
    /// In seconds. It can't be longer than the policy's.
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

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobOutput {
    /// A job, or the `call` of any earlier result.
    job: CallId,
    /// Page through one stream from this byte, without waiting.
    offset: Option<usize>,
    /// Page through standard error instead.
    #[serde(default)]
    stderr: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KillJob {
    job: CallId,
}

#[derive(Serialize, JsonSchema)]
pub struct Ran {
    call: CallId,
    /// There is none until the call has ended.
    step: Option<u64>,
    #[serde(flatten)]
    ending: Ending,
    stdout: String,
    stderr: String,
    truncated: bool,
    /// The `offset` that goes on from here.
    next_offset: Option<usize>,
    changes: Vec<FileChange>,
    denials: Vec<Denial>,
    /// Set while any of its processes is running.
    job: Option<CallId>,
    budget_left: serde_json::Value,
}

pub enum Tracked {
    /// With its output so far, and any request for approval that holds it up.
    Flying(Box<Flight>, [Vec<u8>; 2], Option<String>),
    /// It has this step.
    Ended(u64),
}

impl Tracked {
    /// Returns the call's answer, or its id if it was asked for that first.
    async fn follow(&mut self) -> Result<Result<Box<Answer>, CallId>> {
        let Self::Flying(flight, output, approval) = self else { return Err(Error::new("the call has ended")) };
        loop {
            match flight.next().await? {
                Event::Output(stream, bytes) => output[stream as usize].extend(bytes),
                Event::Asking(asked) => *approval = Some(asked.id),
                Event::Asked(_) => *approval = None,
                Event::Identified(call) => return Ok(Err(call)),
                Event::Ended(answer) => return Ok(Ok(answer)),
                Event::InputTaken => {}
            }
        }
    }

    fn land(&mut self, answer: Answer) -> Ran {
        let output = match std::mem::replace(self, Self::Ended(answer.step)) {
            Self::Flying(_, output, _) => output,
            Self::Ended(_) => Default::default(),
        };
        let Answer { call, step, ending, changes, denials, has_job, budget_left, .. } = answer;
        let (job, budget_left) = (has_job.then_some(call), budget_left.to_table());
        Ran { step: Some(step), changes, denials, job, budget_left, ..Ran::new(call, ending, &output) }
    }
}

impl Ran {
    fn new(call: CallId, ending: Ending, output: &[Vec<u8>; 2]) -> Self {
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
    fn told(mut self, is_file_call: bool) -> Told {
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
        let answer = loop {
            match flight.next().await? {
                Event::Output(Output::Stdout, bytes) if next_offset.is_none() => {
                    for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
                        if number >= wanted.end || kept.len() >= PAGE {
                            // A line that fills a page by itself is cut, and passed over.
                            let whole = kept.iter().rposition(|&byte| byte == b'\n');
                            kept.truncate(whole.map_or(PAGE, |end| end + 1));
                            next_offset = Some(number + usize::from(whole.is_none()));
                            break;
                        }
                        kept.extend(wanted.contains(&number).then_some(piece).into_iter().flatten());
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
            String::from_utf8_lossy(&kept).into_owned()
        };
        let ran = Tracked::Flying(flight.into(), [Vec::new(), errors], None).land(*answer);
        let next_offset = next_offset.filter(|_| !is_binary);
        Ok(Ran { stdout, truncated: next_offset.is_some(), next_offset, ..ran }.told(true))
    }

    async fn make(&self, request: CallRequest, input: Vec<u8>) -> Result<Told> {
        let is_file_call = !matches!(request.action, Action::Exec(_));
        let flight = self.settings.session.begin(CallRequest { via: "mcp".into(), ..request }, input).await?;
        let mut tracked = Tracked::Flying(flight.into(), Default::default(), None);
        let followed = match tokio::time::timeout(self.settings.patience, tracked.follow()).await {
            Ok(followed) => followed,
            Err(_) => {
                if let Tracked::Flying(flight, ..) = &mut tracked {
                    flight.send(Input::Identify);
                }
                tracked.follow().await
            }
        };
        let (call, told) = match followed? {
            Ok(answer) => (answer.call, tracked.land(*answer).told(is_file_call)),
            Err(call) => (call, self.so_far(call, &tracked).await?),
        };
        self.calls.lock().expect("no panic while locked").insert(call, Arc::new(Mutex::new(tracked)));
        Ok(told)
    }

    pub async fn job_output(&self, JobOutput { job, offset, stderr }: JobOutput) -> Result<Told> {
        let tracked = self.calls.lock().expect("no panic while locked").get(&job).cloned();
        let tracked = tracked.ok_or_else(|| Error::new(format!("no command of this client has the number {job}")))?;
        let mut tracked = tracked.lock().await;
        if offset.is_none()
            && matches!(*tracked, Tracked::Flying(..))
            && let Ok(followed) = tokio::time::timeout(self.settings.patience, tracked.follow()).await
            && let Ok(answer) = followed?
        {
            return Ok(tracked.land(*answer).told(false));
        }
        let Some(offset) = offset else { return self.so_far(job, &tracked).await };
        let (ending, output) = self.look(job, &tracked).await?;
        let (Page { text, next_offset }, mut ran) =
            (Page::of(&output[usize::from(stderr)], offset), Ran::new(job, ending, &Default::default()));
        *if stderr { &mut ran.stderr } else { &mut ran.stdout } = text;
        Ok(Told { is_error: false, ..Ran { next_offset, truncated: next_offset.is_some(), ..ran }.told(false) })
    }

    pub async fn kill_job(&self, KillJob { job }: KillJob) -> Result<Told> {
        let session = self.settings.session.clone();
        blocking(move || session.connect()?.kill_job(job)).await?;
        Ok(Told::new(format!("Job {job} has ended."), serde_json::json!({ "killed": job })))
    }

    async fn so_far(&self, call: CallId, tracked: &Tracked) -> Result<Told> {
        let (ending, output) = self.look(call, tracked).await?;
        let mut told = Told { is_error: false, ..Ran::new(call, ending, &output).told(false) };
        if let Tracked::Flying(_, _, Some(id)) = tracked {
            let _ = write!(told.text, "\nIt waits for a person to run `pinfold approve {id}`.");
        }
        Ok(told)
    }

    /// How a call or its job stands, and all that it has printed.
    async fn look(&self, call: CallId, tracked: &Tracked) -> Result<(Ending, [Vec<u8>; 2])> {
        let (session, step) =
            (self.settings.session.clone(), if let Tracked::Ended(step) = tracked { Some(*step) } else { None });
        blocking(move || {
            let (mut ending, mut output) = (Ending::imposed(Outcome::Running), <[Vec<u8>; 2]>::default());
            if let Some(step) = step.map(|step| session.step_record(step)).transpose()? {
                output = [session.stream(step.streams.stdout)?, session.stream(step.streams.stderr)?];
                if !step.has_job {
                    return Ok((step.ending, output));
                }
                ending = session.jobs(true)?.iter().find(|job| job.job == call).map_or(step.ending, |job| job.ending);
            }
            output
                .iter_mut()
                .zip(session.job_output(call).unwrap_or_default())
                .for_each(|(all, more)| all.extend(more));
            Ok((ending, output))
        })
        .await
    }
}
