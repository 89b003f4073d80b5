//! What comes before any work: `setup`, the services, and `baseline`.

use std::path::Path;
use std::time::Duration;

use super::shell::{self, Setback};
use crate::contract::{self, Contract};
use crate::error::{Error, Result};
use crate::policy::Span;
use crate::session::{CallRequest, Client, JobInfo, Session};
use crate::text::last_line;
use crate::trace::{Header, Standing, TaskEvent, Verdict};

const RED: &str = "the baseline is red";
const READY_WITHIN: Span = Span(Duration::from_secs(60));

/// The task of a file for `--task`.
pub fn load_one(path: &Path) -> Result<Contract> {
    let tasks = <[Contract; 1]>::try_from(contract::load(path)?);
    tasks.map(|[task]| task).map_err(|tasks| {
        Error::new(format!("--task takes a file with one task, and this has {}", tasks.len()))
            .hint("`pinfold batch` runs many")
    })
}

/// Makes a session that has just been started, forked or resumed ready for work. If it can't be, it is
/// blocked and stopped. `has_new_home` says whether the services need their `init`.
pub fn prepare(session: &Session, header: &Header, client: &mut Client, has_new_home: bool) -> Result<()> {
    let Some(contract) = &header.task else { return Ok(()) };
    let before = session.standing()?;
    let is_prepared = before.task.is_prepared;
    let mut setback = if is_prepared { None } else { setup(session, client, contract)? };
    if setback.is_none() {
        setback = start_services(session, client, contract, has_new_home)?;
    }
    if setback.is_none() && !is_prepared {
        setback = baseline(session, client, contract)?
            .filter(|setback| !contract.repairs_baseline || setback.verdict == Verdict::Blocked);
    }
    record_set_up(session, header, &before)?;
    let Some(Setback { reason, output, .. }) = setback else {
        return if is_prepared { Ok(()) } else { session.record_task(TaskEvent::Prepared, "task") };
    };
    super::block(session, &reason, "task")?;
    let name = session.name();
    let repair = if reason.starts_with(RED) { ". If that is the job, set `repairs_baseline = true`" } else { "" };
    let hint = format!("`pinfold log {name}` has the steps{repair}");
    Err(Error::declined(format!("{name} is blocked: {reason}\n{output}").trim_end()).hint(hint))
}

/// Keeps what the task's own commands have written since `before` from being taken for an agent's work.
pub(super) fn record_set_up(session: &Session, header: &Header, before: &Standing) -> Result<()> {
    let tree = session.standing()?.tree;
    if tree == before.tree {
        return Ok(());
    }
    let has_work = |tree| session.has_work(&before.task, &session.delivery(header, header.tree, tree)?.changes);
    if !has_work(before.tree)? && has_work(tree)? {
        session.record_task(TaskEvent::SetUp { tree }, "task")?;
    }
    Ok(())
}

pub(super) fn setup(session: &Session, client: &mut Client, contract: &Contract) -> Result<Option<Setback>> {
    optional(session, client, contract.setup.as_ref(), "setup")
}

pub(super) fn baseline(session: &Session, client: &mut Client, contract: &Contract) -> Result<Option<Setback>> {
    optional(session, client, contract.baseline.as_ref(), RED)
}

pub(super) fn start_services(
    session: &Session,
    client: &mut Client,
    contract: &Contract,
    with_init: bool,
) -> Result<Option<Setback>> {
    for service in &contract.service {
        let what = format!("the service {} is missing", service.name);
        let mut setback = optional(session, client, service.init.as_ref().filter(|_| with_init), &what)?;
        let mut job = None;
        if setback.is_none() {
            let started = shell::run(client, CallRequest { background: true, ..shell::request(&service.run, None) })?;
            job = Some(started.answer.call);
            setback = started.setback(session)?.map(|setback| setback.of(&what));
        }
        if let Some(ready) = service.ready.as_ref().filter(|_| setback.is_none()) {
            // One call, however long the wait.
            let wait = shell::request(
                &format!("until ({ready}\n); do sleep 0.05; done"),
                service.timeout.or(Some(READY_WITHIN)),
            );
            setback = shell::run(client, wait)?
                .setback(session)?
                .map(|setback| setback.of(&format!("the service {} did not become ready", service.name)));
        }
        if let Some(setback) = setback {
            let said = job.and_then(|job| session.job_output(job).ok()).unwrap_or_default().concat();
            let reason = setback.reason + &last_line(&String::from_utf8_lossy(&said));
            return Ok(Some(Setback { verdict: Verdict::Blocked, reason, ..setback }));
        }
    }
    Ok(None)
}

/// Ends the running jobs that `is_wanted` picks, and returns them. The last goes first, since a service may need those
/// before it.
pub(super) fn end_jobs(client: &mut Client, is_wanted: impl Fn(&JobInfo) -> bool) -> Result<Vec<JobInfo>> {
    let jobs: Vec<_> = client.jobs()?.into_iter().rev().filter(is_wanted).collect();
    for job in &jobs {
        // One that has just ended by itself needs no ending.
        if let Err(error) = client.kill_job(job.job)
            && client.jobs()?.iter().any(|other| other.job == job.job)
        {
            return Err(error);
        }
    }
    Ok(jobs)
}

fn optional(session: &Session, client: &mut Client, script: Option<&String>, what: &str) -> Result<Option<Setback>> {
    let Some(script) = script else { return Ok(None) };
    let ran = shell::run(client, shell::strict_request(script, None))?;
    Ok(ran.setback(session)?.map(|setback| setback.of(what)))
}
