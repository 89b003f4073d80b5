//! What an agent and a person tell each other about a task: notes, plans, claims, blocks and handoffs.

use serde::Serialize;

use super::checks::Trial;
use crate::error::{Error, Result};
use crate::sandbox::User;
use crate::session::{Judgement, Session, StartOptions};
use crate::text::some_of;
use crate::trace::{Asked, Checked, FileChange, Reader, Record, TaskEvent, TaskRecord};

const LONGEST_TEXT: usize = 16 << 10;

#[derive(Debug, Serialize)]
pub struct Handoff {
    pub goal: String,
    pub non_goals: Vec<String>,
    pub scope: Option<Vec<String>>,
    pub plan: Option<String>,
    pub plan_approved: Option<bool>,
    pub notes: Vec<Note>,
    pub changes: Vec<FileChange>,
    /// Only if it was run again.
    pub baseline: Option<Checked>,
    #[serde(flatten)]
    pub judgement: Judgement,
    /// The number of the first feature that does not pass.
    pub next_feature: Option<usize>,
    pub last_step: u64,
    pub budget_left: serde_json::Value,
}

#[derive(Debug, Serialize)]
pub struct Note {
    pub kind: String,
    pub text: String,
}

fn bounded(text: &str) -> Result<String> {
    match text.trim() {
        "" => Err(Error::new("the text is empty")),
        text if text.len() > LONGEST_TEXT => Err(Error::new(format!("the text is longer than {LONGEST_TEXT} bytes"))),
        text => Ok(text.into()),
    }
}

pub fn note(session: &Session, kind: &str, text: &str, via: &str) -> Result<()> {
    if !super::verbs::KINDS.contains(&kind) {
        return Err(Error::new(format!("a note's kind is one of: {}", super::verbs::KINDS.join(", "))));
    }
    session.record_task(TaskEvent::Note { kind: kind.into(), text: bounded(text)? }, via)
}

/// Claims that a feature with no check passes, with a step as the evidence.
pub fn claim(session: &Session, feature: usize, step: u64, via: &str) -> Result<()> {
    let features = super::judge(session)?.features;
    let item = features
        .get(feature.wrapping_sub(1))
        .ok_or_else(|| Error::new(format!("there is no feature {feature}; the task has {}", features.len())))?;
    if let Some(check) = &item.check {
        return Err(Error::declined(format!(
            "feature {feature} is decided by the check `{check}`, and can't be claimed"
        )));
    }
    let evidence = session.step(step)?.step;
    if evidence.call.is_none() || evidence.ending.exit_code != Some(0) {
        return Err(Error::declined(format!("step {step} is not a call that succeeded, so it is no evidence")));
    }
    session.record_task(TaskEvent::Claim { feature, step }, via)
}

pub fn submit_plan(session: &Session, text: &str, via: &str) -> Result<()> {
    session.header()?.contract()?;
    if session.standing()?.task.plan_approved == Some(true) {
        return Err(
            Error::declined("a plan has been approved already").hint("keep later decisions with `pinfold note`")
        );
    }
    session.record_task(TaskEvent::Plan { text: bounded(text)? }, via)
}

/// Stops the session for a person. A resume lifts the block.
pub fn block(session: &Session, reason: &str, via: &str) -> Result<()> {
    session.header()?.contract()?;
    session.record_task(TaskEvent::Blocked { reason: bounded(reason)? }, via)?;
    session.stop()
}

/// The plan, and the changes to how tests run, that wait for a person.
pub fn waiting(session: &Session) -> Vec<Asked> {
    let task = session.task_state().unwrap_or_default();
    let plan = task.plan.clone().filter(|_| task.plan_waits()).map(|plan| ("plan", "its plan", plan));
    let harness = task.harness_waits().map(|last| ("harness", "its changes to how tests run", some_of(&last.harness)));
    let ask = |(what, subject, reason): (&str, &str, String)| Asked {
        id: format!("{}:{what}", session.reference()),
        subject: subject.into(),
        reason,
        ..Asked::default()
    };
    plan.into_iter().chain(harness).map(ask).collect()
}

/// `what` is `plan` or `harness`. An approval of the latter is for the changes that the last `verify` found.
pub fn answer(session: &Session, what: &str, approved: bool, note: Option<String>, via: &str) -> Result<()> {
    let (task, user) = (session.task_state()?, User::current()?.login);
    let event = match (what, task.harness_waits()) {
        ("plan", _) if task.plan_waits() => TaskEvent::PlanAnswered { approved, user, note },
        ("harness", Some(last)) if approved => TaskEvent::HarnessApproved { digest: last.harness_digest, user },
        ("harness", Some(last)) => {
            let text =
                format!("{user} refused the changes to {}. {}", some_of(&last.harness), note.unwrap_or_default());
            TaskEvent::Note { kind: "blocker".into(), text }
        }
        _ => return Err(Error::declined(format!("{}:{what} is not waiting for an answer", session.name()))),
    };
    session.record_task(event, via)
}

/// With `recheck`, first runs the baseline and the checks again, on the work as it is now.
pub fn handoff(session: &Session, recheck: bool, options: &StartOptions) -> Result<Handoff> {
    let header = session.header()?;
    let (contract, mut baseline) = (header.contract()?, None);
    if recheck {
        super::verify(session, options)?;
        if contract.baseline.is_some() {
            baseline = Some(Trial::start(session, &header, Some(session.standing()?.tree), options)?.baseline()?);
        }
    }
    let (standing, mut notes) = (session.standing()?, Vec::new());
    for line in Reader::open(&session.trace_path())? {
        let Record::Task(TaskRecord { event, .. }) = line?.record else { continue };
        notes.extend(match event {
            TaskEvent::Note { kind, text } => Some(Note { kind, text }),
            TaskEvent::Blocked { reason } => Some(Note { kind: "blocker".into(), text: reason }),
            TaskEvent::PlanAnswered { note: Some(text), user, .. } => {
                Some(Note { kind: format!("{user}, on the plan"), text })
            }
            _ => None,
        });
    }
    let judgement = session.judge(&header, &standing)?;
    Ok(Handoff {
        goal: contract.goal.clone(),
        non_goals: contract.non_goals.clone(),
        scope: contract.scope.clone(),
        changes: session.delivery(&header, header.tree, standing.tree)?.changes.iter().map(FileChange::from).collect(),
        next_feature: judgement.features.iter().position(|feature| !feature.passes).map(|index| index + 1),
        last_step: standing.step,
        budget_left: standing.ledger.left().to_table(),
        plan: standing.task.plan,
        plan_approved: standing.task.plan_approved,
        notes,
        baseline,
        judgement,
    })
}
