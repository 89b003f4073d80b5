//! What an agent or a person can ask about a task, from any front end, and the answer in words.

use std::fmt::Write;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Handoff;
use crate::error::{Error, Result};
use crate::session::{Judgement, Session, StartOptions};
use crate::text::{escape, name_of, one_line, some_of};
use crate::trace::Verdict;

/// So that a handoff stays about a page. JSON has everything.
const MOST_LINES: usize = 20;
pub(super) const KINDS: [&str; 5] = ["note", "decision", "attempt", "blocker", "next"];

fn plain_note() -> String {
    KINDS[0].into()
}

#[derive(clap::Subcommand, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    /// Run the task's checks on the work so far, in a new container
    Verify(Verify),
    /// Keep a decision, a failed attempt, a blocker or a next step for whoever comes next
    Note(Note),
    /// Submit a plan for a person's approval
    Plan(Words),
    /// Stop the task until a person has looked at it
    Block(Words),
    /// Print what a new context needs to go on with the task
    Handoff(Recheck),
}

#[derive(clap::Args, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Verify {
    /// Run nothing, and say where the work stands
    #[arg(long)]
    #[serde(default)]
    pub status: bool,
}

#[derive(clap::Args, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Note {
    text: String,
    #[arg(long, default_value = "note", value_parser = KINDS)]
    #[serde(default = "plain_note")]
    #[schemars(extend("enum" = KINDS))]
    kind: String,
    /// Claim that this feature, numbered from 1, passes
    #[arg(long, value_name = "N", requires = "step")]
    feature: Option<usize>,
    /// The step that is the evidence for the claim
    #[arg(long, value_name = "N", requires = "feature")]
    step: Option<u64>,
}

#[derive(clap::Args, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Words {
    #[arg(allow_hyphen_values = true)]
    text: String,
}

#[derive(clap::Args, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Recheck {
    /// First run the baseline and the checks again
    #[arg(long)]
    #[serde(default)]
    check: bool,
}

/// The answer for people and for programs.
#[derive(Serialize, Deserialize)]
pub struct Said {
    pub is_yes: bool,
    pub text: String,
    pub json: serde_json::Value,
}

impl Verb {
    pub fn carry_out(self, session: &Session, options: &StartOptions) -> Result<Said> {
        let via = &options.via;
        let done =
            |text: String| Said { is_yes: true, text, json: serde_json::json!({ "session": session.name().as_str() }) };
        Ok(match self {
            Self::Verify(Verify { status }) => {
                let judgement = if status { super::judge(session) } else { super::verify(session, options) }?;
                Said { is_yes: judgement.passed, text: describe(&judgement), json: serde_json::json!(judgement) }
            }
            Self::Note(Note { text, kind, feature, step }) => {
                match (feature, step) {
                    (Some(feature), Some(step)) => super::claim(session, feature, step, via)?,
                    (None, None) => {}
                    _ => return Err(Error::new("a claim needs both `feature` and `step`")),
                }
                super::note(session, &kind, &text, via).map(|()| done(String::new()))?
            }
            Self::Plan(Words { text }) => super::submit_plan(session, &text, via)
                .map(|()| done(format!("the plan waits for `pinfold approve {}:plan`", session.name())))?,
            Self::Block(Words { text }) => super::block(session, &text, via).map(|()| done(String::new()))?,
            Self::Handoff(Recheck { check }) => {
                let handoff = super::handoff(session, check, options)?;
                Said { is_yes: true, text: page(&handoff), json: serde_json::json!(handoff) }
            }
        })
    }
}

fn describe(judgement: &Judgement) -> String {
    let (mut text, verification) = (String::new(), &judgement.verification);
    for check in &verification.checks {
        let _ = writeln!(
            text,
            "{:<12}{}{}",
            name_of(check.result),
            one_line(&check.name),
            check.value.map(|value| format!(" = {value}")).unwrap_or_default()
        );
        if check.result != Verdict::Passed {
            text += &quoted(&check.output);
        }
        text.extend(check.artifacts.iter().map(|artifact| format!("    kept {}\n", artifact.path)));
    }
    let findings = verification.findings.iter().map(|finding| {
        format!(
            "{}: {}{}",
            finding.kind,
            finding.path,
            finding.line.as_ref().map(|line| format!(": {line}")).unwrap_or_default()
        )
    });
    section(&mut text, "For the reviewer", findings.collect());
    let features = (1..).zip(&judgement.features).filter(|(_, feature)| feature.passes).map(|(number, feature)| {
        format!(
            "{number}. {}{}",
            feature.description,
            feature.claimed_at_step.map(|step| format!(" (a claim, citing step {step})")).unwrap_or_default()
        )
    });
    section(&mut text, "Features that pass", features.collect());
    let _ = writeln!(text, "\n{}: {}", judgement.session, name_of(judgement.result));
    text.extend(judgement.reasons.iter().map(|reason| format!("  {}\n", one_line(reason))));
    text + &quoted(judgement.agent_output.as_deref().unwrap_or_default())
}

/// The last lines of a command's output, set off from Pinfold's own.
pub fn quoted(output: &str) -> String {
    let lines: Vec<_> = output.lines().collect();
    lines[lines.len().saturating_sub(MOST_LINES / 2)..]
        .iter()
        .map(|line| format!("    | {}\n", escape(line.as_bytes(), "\t")))
        .collect()
}

fn page(handoff: &Handoff) -> String {
    let mut text = format!("Goal: {}\n", handoff.goal);
    section(&mut text, "Not goals", handoff.non_goals.clone());
    section(&mut text, "Scope", handoff.scope.iter().map(|scope| some_of(scope)).collect());
    let standing = handoff.plan_approved.map_or("waiting", |approved| if approved { "approved" } else { "refused" });
    section(
        &mut text,
        &format!("Plan ({standing})"),
        handoff.plan.iter().flat_map(|plan| plan.lines()).map(String::from).collect(),
    );
    section(
        &mut text,
        "Notes, newest first",
        handoff.notes.iter().rev().map(|note| format!("{}: {:.400}", note.kind, note.text)).collect(),
    );
    section(
        &mut text,
        "Changed files",
        handoff.changes.iter().map(|change| format!("{} {}", change.kind.letter(), change.path)).collect(),
    );
    section(
        &mut text,
        "Baseline",
        handoff.baseline.iter().map(|baseline| baseline.reason.clone().unwrap_or_else(|| "passed".into())).collect(),
    );
    let _ = write!(text, "\n{}", describe(&handoff.judgement));
    if let Some((number, feature)) =
        handoff.next_feature.map(|number| (number, &handoff.judgement.features[number - 1]))
    {
        section(
            &mut text,
            &format!("Next feature ({number})"),
            [&feature.description].into_iter().chain(&feature.steps).cloned().collect(),
        );
    }
    format!("{text}\nSteps so far: {}\nBudget left: {}\n", handoff.last_step, handoff.budget_left)
}

fn section(text: &mut String, title: &str, lines: Vec<String>) {
    if !lines.is_empty() {
        let more =
            (lines.len() > MOST_LINES).then(|| format!("and {} more; --json has them all", lines.len() - MOST_LINES));
        let _ = writeln!(text, "\n{title}:");
        text.extend(lines.into_iter().take(MOST_LINES).chain(more).map(|line| format!("  {}\n", one_line(&line))));
    }
}
