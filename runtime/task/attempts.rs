//! Runs a task's agent and verifies its work, until there is nothing more for it to do.

use std::collections::HashSet;

use super::prepare::end_jobs;
use super::verify::examine;
use super::{judge, prepare, shell};
use crate::contract::Contract;
use crate::error::Result;
use crate::policy::Tool;
use crate::session::{CallRequest, Client, Judgement, Session, StartOptions};
use crate::store::Id;
use crate::text::Text;
use crate::trace::{AgentEnding, Standing, TaskEvent, Verdict};

/// Of what an agent is told about its last attempt. A variable can't hold much more.
const LONGEST_FAILURES: usize = 30_000;

/// [`attempts`], for a stopped session.
pub(crate) fn go_on(session: &Session, options: &StartOptions, tell: &dyn Fn(&str)) -> Result<Judgement> {
    let (header, has_new_home) = (session.header()?, !session.has_home());
    let (_, mut client) = session.relaunch(options)?;
    prepare(session, &header, &mut client, has_new_home)?;
    attempts(header.contract()?, session, client, options, tell)
}

pub(super) fn attempts(
    task: &Contract,
    session: &Session,
    mut client: Client,
    options: &StartOptions,
    tell: &dyn Fn(&str),
) -> Result<Judgement> {
    let mut told = String::new();
    if !session.task_state()?.attempts.is_empty() {
        told = failures(session, &judge(session)?)?;
    }
    loop {
        let attempt = session.task_state()?.attempts.len() + 1;
        tell(&format!("attempt {attempt}"));
        let mut ran = None;
        if let Some(script) = &task.run {
            let env = [format!("PINFOLD_ATTEMPT={attempt}"), format!("PINFOLD_FAILURES={told}")]
                .map(|variable| Text(variable.into()));
            let request = CallRequest { agent: true, env: env.into(), ..shell::strict_request(script, None) };
            let result = shell::run(&mut client, request);
            let state = session.task_state()?;
            if state.blocked.is_some() || (state.plan_waits() && session.header()?.is_planning(&state)) {
                return session.stop().and_then(|()| judge(session));
            }
            ran = Some(result?);
        }
        // What a job wrote during the checks or after them would be delivered unchecked.
        if !task.service.is_empty() || ran.as_ref().is_some_and(|ran| ran.answer.has_job) {
            end_jobs(&mut client, |_| true)?;
        }
        tell(&format!("verifying attempt {attempt}"));
        let verification = examine(session, options)?;
        // First, so that a crash between the two records can't leave a failed agent's work passed.
        if let Some(ran) = &ran {
            let failure = ran.setback(session)?.map(|setback| setback.reason);
            let ending = AgentEnding { digest: verification.digest, failure, output: ran.tail.clone() };
            session.record_task(TaskEvent::AgentEnded(ending), &options.via)?;
        }
        session.record_task(TaskEvent::Verified(verification), &options.via)?;
        let mut judgement = judge(session)?;
        told = failures(session, &judgement)?;
        session.record_task(attempted(&judgement), &options.via)?;
        if judgement.verification.checks.iter().any(|check| check.result == Verdict::Blocked) {
            session.record_task(TaskEvent::Blocked { reason: "a check could not run".into() }, &options.via)?;
            judgement = judge(session)?;
        }
        if is_finished(task, session, &judgement)? {
            return client.stop(false).map(|_| judgement);
        }
        prepare(session, &session.header()?, &mut client, false)?;
    }
}

/// The record by which the next attempt can be known for a repeat.
fn attempted(judgement: &Judgement) -> TaskEvent {
    if judgement.passed {
        return TaskEvent::Attempted { failure: None, rejected: None };
    }
    let Judgement { reasons, agent_output, verification, result, .. } = judgement;
    let failed = verification.checks.iter().filter(|check| check.result != Verdict::Passed);
    let outputs: Vec<_> = failed.map(|check| (&check.output, check.output_hash)).collect();
    let failure = Id::of_value(&(reasons, agent_output, outputs, &verification.out_of_scope));
    let rejected = if *result == Verdict::Failed { Some(verification.digest) } else { None };
    TaskEvent::Attempted { failure: Some(failure), rejected }
}

/// Whether there is nothing more for the agent to do, short of something from a person.
pub(super) fn is_finished(task: &Contract, session: &Session, judgement: &Judgement) -> Result<bool> {
    let standing = session.standing()?;
    if judgement.result == Verdict::Blocked {
        // A check that could not run is tried again once a person has lifted the block.
        let have_run = judgement.verification.checks.iter().all(|check| check.result != Verdict::Blocked);
        return Ok(standing.task.blocked.is_some() || have_run);
    }
    let cannot_improve = task.run.is_none() || (task.check.is_empty() && judgement.result != Verdict::Failed);
    let is_over = judgement.passed || cannot_improve || !has_attempts_left(task, &standing);
    Ok(!standing.task.attempts.is_empty() && (is_over || early_stop(task, &standing).is_some()))
}

/// Why the agent is not run again although it has attempts left.
pub(super) fn early_stop(task: &Contract, standing: &Standing) -> Option<String> {
    let state = &standing.task;
    let ends_twice = |list: &[Option<Id>]| matches!(list, [.., Some(before), Some(last)] if before == last);
    let cause = if !has_attempts_left(task, standing) || task.run.is_none() {
        return None;
    } else if let Some(account) = standing.ledger.exhausted_for(Tool::Agent, "") {
        format!("the budget for {account} is spent")
    } else if ends_twice(&state.rejected) {
        "it is a repeat, with the same delivery as the attempt before".into()
    } else if ends_twice(&state.attempts) {
        "it is a repeat, with the same output as the attempt before".into()
    } else {
        return None;
    };
    Some(format!("stopped after attempt {} of {}: {cause}", state.attempts.len(), task.attempts.unwrap_or(1)))
}

fn has_attempts_left(task: &Contract, standing: &Standing) -> bool {
    standing.task.attempts.len() < task.attempts.unwrap_or(1) as usize
}

/// What the agent is told about its last attempt: each reason, with the output of the check that it is about.
fn failures(session: &Session, judgement: &Judgement) -> Result<String> {
    let mut text = String::new();
    let mut of_checks = HashSet::new();
    // The last checks that ran, which after an interrupted attempt were of earlier work.
    for check in session.task_state()?.verification.unwrap_or_default().checks {
        if let Some(reason) = check.reason {
            let heading = format!("{}: {reason}", check.name);
            text += &format!("{heading}\n{}\n", check.output);
            of_checks.insert(heading);
        }
    }
    let others = judgement.reasons.iter().filter(|reason| !of_checks.contains(*reason));
    let others: String = others.map(|reason| format!("{reason}\n")).collect();
    Ok(others.chars().chain(text.chars()).filter(|&letter| letter != '\0').take(LONGEST_FAILURES).collect())
}
