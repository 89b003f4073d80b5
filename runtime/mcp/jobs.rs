//! The tools that follow a call that goes on, or the job that it left.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::calls::Ran;
use super::history::Page;
use super::{Server, Told};
use crate::error::{Error, Result};
use crate::session::{Session, blocking};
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
    /// With any request for approval that holds it up.
    Flying(Option<String>),
    /// It has this step.
    Ended(u64),
    Failed(Error),
}

impl Server {
    pub async fn job_output(&self, JobOutput { job, offset, stderr }: JobOutput) -> Result<Told> {
        let news = self.calls.lock().expect("no panic while locked").get(&job).cloned();
        let news = news.ok_or_else(|| Error::new(format!("no command of this client has the number {job}")))?;
        let mut later = news.clone();
        let end = async {
            let _ = later.wait_for(|tracked| !matches!(tracked, Tracked::Flying(_))).await;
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
        self.so_far(job, now, offset.map(|offset| (offset, stderr))).await
    }

    pub async fn kill_job(&self, KillJob { job }: KillJob) -> Result<Told> {
        let session = self.settings.session.clone();
        blocking(move || session.connect()?.kill_job(job)).await?;
        Ok(Told::new(format!("Job {job} has ended."), serde_json::json!({ "killed": job })))
    }

    /// How a call or its job stands. `page` is an offset, and whether it is in standard error.
    pub(super) async fn so_far(&self, call: CallId, tracked: Tracked, page: Option<(usize, bool)>) -> Result<Told> {
        let (step, approval) = match tracked {
            Tracked::Flying(approval) => (None, approval),
            Tracked::Ended(step) => (Some(step), None),
            Tracked::Failed(error) => return Err(error),
        };
        let session = self.settings.session.clone();
        let (mut ran, output) = blocking(move || look(&session, call, step)).await?;
        if let Some((offset, is_stderr)) = page {
            let Page { text, next_offset } = Page::of(&output[usize::from(is_stderr)], offset);
            (ran.stdout, ran.stderr) = if is_stderr { (String::new(), text) } else { (text, String::new()) };
            (ran.next_offset, ran.truncated) = (next_offset, next_offset.is_some());
        }
        let mut told = ran.told(false);
        told.is_error &= page.is_none();
        told.text.extend(approval.map(|id| format!("\nIt waits for a person to run `pinfold approve {id}`.")));
        Ok(told)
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
    Ok((Ran { step: number, changes, denials, budget_left, ..Ran::new(call, ending, &output) }, output))
}
