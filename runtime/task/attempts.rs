//! Runs a task's agent and verifies its work, until there is nothing more for it to do.

use super::{judge, prepare, shell, verify};
use crate::contract::Contract;
use crate::error::Result;
use crate::policy::Tool;
use crate::session::{CallRequest, Client, Judgement, Session, StartOptions};
use crate::store::Id;
use crate::text::{Text, some_of};
use crate::trace::{Standing, TaskEvent, Verdict, Verification};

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
    loop {
        let before = session.task_state()?;
        let attempt = before.attempts.len() + 1;
        tell(&format!("attempt {attempt}"));
        let mut mishap = None;
        if let Some(script) = &task.run {
            let failures = before.verification.as_ref().map(failures).unwrap_or_default();
            let env = [format!("PINFOLD_ATTEMPT={attempt}"), format!("PINFOLD_FAILURES={failures}")]
                .map(|variable| Text(variable.into()));
            let ran =
                shell::run(&mut client, CallRequest { agent: true, env: env.into(), ..shell::request(script, None) });
            let state = session.task_state()?;
            if state.blocked.is_some() || (state.plan_waits() && session.header()?.is_planning(&state)) {
                return session.stop().and_then(|()| judge(session));
            }
            mishap = ran?.setback(session)?.map(|setback| setback.of("its agent").reason);
        }
        tell(&format!("verifying attempt {attempt}"));
        let mut judgement = verify(session, options)?;
        // Times and counts differ from one run of the same failure to the next. A check's own number is progress.
        let words = failures(&judgement.verification).replace(|letter: char| letter.is_ascii_digit(), "");
        let values: Vec<_> = judgement.verification.checks.iter().map(|check| check.value).collect();
        let failure = (!judgement.passed).then(|| Id::of_value(&(words, values)));
        session.record_task(TaskEvent::Attempted { failure }, &options.via)?;
        if judgement.verification.checks.iter().any(|check| check.result == Verdict::Blocked) {
            session.record_task(TaskEvent::Blocked { reason: "a check could not run".into() }, &options.via)?;
            judgement = judge(session)?;
        }
        judgement.reasons.extend(mishap.filter(|_| !judgement.passed));
        if is_finished(task, session, &judgement)? {
            return client.stop(false).map(|_| judgement);
        }
    }
}

/// Whether there is nothing more for the agent to do, short of something from a person.
pub(super) fn is_finished(task: &Contract, session: &Session, judgement: &Judgement) -> Result<bool> {
    let Standing { task: state, ledger, .. } = session.standing()?;
    let is_spent = ledger.exhausted_for(Tool::Agent, "").is_some();
    let is_repeat = matches!(state.attempts[..], [.., before, last] if last.is_some() && before == last);
    let is_last =
        state.attempts.len() >= task.attempts.unwrap_or(1) as usize || task.run.is_none() || task.check.is_empty();
    Ok(match judgement.result {
        // A check that could not run is tried again once a person has lifted the block.
        Verdict::Blocked => {
            state.blocked.is_some()
                || judgement.verification.checks.iter().all(|check| check.result != Verdict::Blocked)
        }
        _ => !state.attempts.is_empty() && (judgement.passed || is_repeat || is_last || is_spent),
    })
}

fn failures(verification: &Verification) -> String {
    let checks = verification
        .checks
        .iter()
        .filter_map(|check| Some(format!("{}: {}\n{}\n", check.name, check.reason.as_ref()?, check.output)));
    let drift = Some(&verification.out_of_scope)
        .filter(|paths| !paths.is_empty())
        .map(|paths| format!("changes outside the task's scope: {}\n", some_of(paths)));
    drift
        .into_iter()
        .chain(checks)
        .collect::<String>()
        .chars()
        .filter(|&letter| letter != '\0')
        .take(LONGEST_FAILURES)
        .collect()
}
