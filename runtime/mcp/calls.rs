//! The tools that make calls.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, watch};

use super::Server;
use super::jobs::Tracked;
use super::lines::Lines;
use super::ran::Ran;
use super::results::ToolResult;
use crate::error::{Context, Error, Result};
use crate::policy::Span;
use crate::session::{Action, Answer, CallRequest, Event, Flight, Input, Output};
use crate::text::Text;
use crate::trace::CallId;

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

/// A call that is under way, with the output that has come.
struct Following {
    flight: Flight,
    output: [Vec<u8>; 2],
    /// Once the supervisor has named it.
    call: Option<CallId>,
    _place: OwnedSemaphorePermit,
}

impl Following {
    /// Takes one event, and returns the answer if that was the last.
    async fn advance(&mut self) -> Result<Option<Answer>> {
        match self.flight.next().await? {
            Event::Output(stream, bytes) => self.output[stream as usize].extend(bytes),
            Event::Asking(asked) => self.call = Some(asked.job),
            Event::Identified(call) => self.call = Some(call),
            Event::Ended(answer) => return Ok(Some(*answer)),
            _ => {}
        }
        Ok(None)
    }

    async fn finish(&mut self) -> Result<Answer> {
        loop {
            if let Some(answer) = self.advance().await? {
                return Ok(answer);
            }
        }
    }
}

impl Server {
    pub async fn exec(&self, exec: Exec) -> Result<ToolResult> {
        let timeout = exec.timeout.map(Duration::try_from_secs_f64).transpose().context("the timeout is wrong")?;
        let request = CallRequest {
            cwd: exec.cwd.as_deref().map(Text::from),
            timeout: timeout.map(Span),
            background: exec.background,
            ..CallRequest::exec([self.settings.shell.as_str(), "-c", &exec.command])
        };
        self.make(request, exec.stdin.into()).await
    }

    pub async fn write_file(&self, write: WriteFile) -> Result<ToolResult> {
        self.make(CallRequest::new(Action::Write(write.path.as_str().into())), write.content.into()).await
    }

    pub async fn edit_file(&self, edit: EditFile) -> Result<ToolResult> {
        let [path, old, new] = [edit.path, edit.old, edit.new].map(|text| Text(text.into()));
        self.make(CallRequest::new(Action::Edit { path, old, new, all: edit.all }), Vec::new()).await
    }

    pub async fn read_file(&self, read: ReadFile) -> Result<ToolResult> {
        let request = CallRequest { stream: true, ..CallRequest::new(Action::Read(read.path.as_str().into())) };
        let mut following = self.begin(request, Vec::new()).await?;
        let mut lines = Lines::new(read.offset, read.limit);
        let answer = loop {
            if let Some(answer) = following.advance().await? {
                break answer;
            }
            lines.take(&std::mem::take(&mut following.output[Output::Stdout as usize]));
        };
        let ran = Ran::of(answer, &following.output);
        if ran.ending.failed() {
            return Ok(ran.file_result());
        }
        let (stdout, next_offset) = lines.page();
        Ok(Ran { stdout, truncated: next_offset.is_some(), next_offset, ..ran }.file_result())
    }

    /// Waits for the call's turn, and begins it.
    async fn begin(&self, request: CallRequest, input: Vec<u8>) -> Result<Following> {
        request.check()?;
        let Ok(place) = tokio::time::timeout(self.settings.patience, self.room.clone().acquire_owned()).await else {
            return Err(Error::new("too many calls are under way, so this one was not made")
                .hint("wait for some with job_output, or end them with kill_job"));
        };
        let _place = place.expect("the semaphore is never closed");
        let flight = self.settings.session.begin(CallRequest { via: "mcp".into(), ..request }, input).await?;
        Ok(Following { flight, output: Default::default(), call: None, _place })
    }

    async fn make(&self, request: CallRequest, input: Vec<u8>) -> Result<ToolResult> {
        let is_file_call = !matches!(request.action, Action::Exec(_));
        let deadline = tokio::time::Instant::now() + self.settings.patience;
        let mut following = self.begin(request, input).await?;
        let mut answer = tokio::time::timeout_at(deadline, following.finish()).await.ok().transpose()?;
        if answer.is_none() {
            following.flight.send(Input::Identify);
        }
        loop {
            if let Some(answer) = answer {
                self.track(answer.call, Tracked::Ended(answer.step));
                let ran = Ran::of(answer, &following.output);
                return Ok(if is_file_call { ran.file_result() } else { ran.result() });
            }
            if let Some(call) = following.call {
                return self.leave_running(call, following).await;
            }
            answer = following.advance().await?;
        }
    }

    /// The call's input must keep going, whether or not the model asks again.
    async fn leave_running(&self, call: CallId, mut following: Following) -> Result<ToolResult> {
        let tracked = self.track(call, Tracked::Running);
        tokio::spawn(async move {
            tracked.send_replace(match following.finish().await {
                Ok(answer) => Tracked::Ended(answer.step),
                Err(error) => Tracked::Failed(error),
            });
        });
        self.so_far(call, Tracked::Running, None).await
    }

    fn track(&self, call: CallId, tracked: Tracked) -> watch::Sender<Tracked> {
        let (sender, receiver) = watch::channel(tracked);
        self.calls.lock().expect("no panic while locked").insert(call, receiver);
        sender
    }
}
