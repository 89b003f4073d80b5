//! The tools that follow a call that goes on, or the job that it left.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Server;
use super::ran::Ran;
use super::results::{Page, ToolResult};
use crate::error::{Error, Result};
use crate::session::{Output, Session, blocking};
use crate::trace::{CallId, Ending, Outcome};

const LOOK_EVERY: Duration = Duration::from_millis(100);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobOutput {
    /// A job, or the `call` of an earlier command.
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

#[derive(Clone)]
pub enum Tracked {
    Running,
    /// It has this step.
    Ended(u64),
    Failed(Error),
}

impl Server {
    pub async fn job_output(&self, JobOutput { job, offset, stderr }: JobOutput) -> Result<ToolResult> {
        let news = self.calls.lock().expect("no panic while locked").get(&job).cloned();
        let news = news.ok_or_else(|| Error::new(format!("no command of this client has the number {job}")))?;
        let mut later = news.clone();
        let end = async {
            let _ = later.wait_for(|tracked| !matches!(tracked, Tracked::Running)).await;
            let is_running =
                |session: Session| move || Ok::<_, Error>(session.jobs(false)?.iter().any(|one| one.job == job));
            while blocking(is_running(self.settings.session.clone())).await.unwrap_or(false) {
                tokio::time::sleep(LOOK_EVERY).await;
            }
        };
        if offset.is_none() {
            let _ = tokio::time::timeout(self.settings.patience, end).await;
        }
        let now = news.borrow().clone();
        let stream = if stderr { Output::Stderr } else { Output::Stdout };
        self.so_far(job, now, offset.map(|offset| (stream, offset))).await
    }

    pub async fn kill_job(&self, KillJob { job }: KillJob) -> Result<ToolResult> {
        let session = self.settings.session.clone();
        blocking(move || session.connect()?.kill_job(job)).await?;
        Ok(ToolResult::new(format!("Job {job} has ended."), serde_json::json!({ "killed": job })))
    }

    /// How a call or its job stands. `page` is a stream, and an offset in it.
    pub(super) async fn so_far(
        &self,
        call: CallId,
        tracked: Tracked,
        page: Option<(Output, usize)>,
    ) -> Result<ToolResult> {
        let step = match tracked {
            Tracked::Running => None,
            Tracked::Ended(step) => Some(step),
            Tracked::Failed(error) => return Err(error),
        };
        let session = self.settings.session.clone();
        let (mut ran, output) = blocking(move || look(&session, call, step)).await?;
        let Some((stream, offset)) = page else { return Ok(ran.result()) };
        let Page { text, next_offset } = Page::of(&output[stream as usize], offset);
        (ran.stdout, ran.stderr) = match stream {
            Output::Stdout => (text, String::new()),
            Output::Stderr => (String::new(), text),
        };
        (ran.next_offset, ran.truncated) = (next_offset, next_offset.is_some());
        // The command's own result has told of these, and the page needs their room.
        (ran.changes, ran.denials) = Default::default();
        Ok(ToolResult { is_error: false, ..ran.result() })
    }
}

/// With all that it has printed.
fn look(session: &Session, call: CallId, step: Option<u64>) -> Result<(Ran, [Vec<u8>; 2])> {
    let step = step.map(|step| session.step_record(step)).transpose()?;
    let (mut ending, mut output, mut denials) =
        (Ending::imposed(Outcome::Running), <[Vec<u8>; 2]>::default(), Vec::new());
    if let Some(step) = &step {
        (ending, denials) = (step.ending, step.denials.clone());
        output = [session.stream(step.streams.stdout)?, session.stream(step.streams.stderr)?];
    }
    if step.as_ref().is_none_or(|step| step.has_job) {
        ending = session.jobs(step.is_some())?.iter().find(|job| job.job == call).map_or(ending, |job| job.ending);
        output.iter_mut().zip(session.job_output(call).unwrap_or_default()).for_each(|(all, more)| all.extend(more));
        let later = session.refusals_of(call)?.into_iter().filter(|denial| !denials.contains(denial));
        denials.extend(later.collect::<Vec<_>>());
    }
    let (number, changes) = step.map(|step| (step.step, step.changes)).unzip();
    let (changes, budget_left) = (changes.unwrap_or_default(), session.budget_left()?.to_table());
    let mut approvals = if ending.outcome == Outcome::Running { session.approvals() } else { Vec::new() };
    approvals.retain(|asked| asked.job == call);
    Ok((Ran { step: number, changes, denials, budget_left, approvals, ..Ran::new(call, ending, &output) }, output))
}
