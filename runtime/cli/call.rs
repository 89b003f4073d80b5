//! Making a call, and reporting its answer.

use serde::Serialize;

use super::output::{self, Out, note};
use super::{Context, relay};
use crate::error::Result;
use crate::policy::{Account, Denial};
use crate::session::{Action, Answer, CallRequest, Client, Dropped};
use crate::trace::{CallId, Ending, FileChange, Outcome};

/// People are told what is left once a count is this low. JSON always says.
const RUNNING_LOW: u64 = 20;

pub struct Made {
    session: String,
    pub answer: Answer,
    /// Standard output and error, unless they were streamed.
    kept: [Vec<u8>; 2],
}

#[derive(Serialize)]
struct Json<'a> {
    session: &'a str,
    step: u64,
    call: CallId,
    #[serde(flatten)]
    ending: Ending,
    stdout: &'a str,
    stderr: &'a str,
    truncated: bool,
    dropped: Dropped,
    duration_ms: f64,
    changes: &'a [FileChange],
    denials: &'a [Denial],
    overlaps: &'a [CallId],
    job: Option<CallId>,
    budget_left: serde_json::Value,
}

pub fn request(context: &Context, action: Action) -> CallRequest {
    CallRequest { stream: !context.json, via: "cli".into(), ..CallRequest::new(action) }
}

pub fn make(context: &Context, client: &mut Client, request: CallRequest) -> Result<Made> {
    let (answer, kept) = relay::relay(&context.home, client, request)?;
    Ok(Made { session: client.name().to_string(), answer, kept })
}

impl Made {
    /// Returns the exit status.
    pub fn report(&self, context: &Context) -> u8 {
        let (session, answer) = (&self.session, &self.answer);
        if context.json {
            Out::new().json(&Json {
                session,
                step: answer.step,
                call: answer.call,
                ending: answer.ending,
                stdout: &String::from_utf8_lossy(&self.kept[0]),
                stderr: &String::from_utf8_lossy(&self.kept[1]),
                truncated: answer.dropped.stdout + answer.dropped.stderr > 0,
                dropped: answer.dropped,
                duration_ms: answer.duration_ms,
                changes: &answer.changes,
                denials: &answer.denials,
                overlaps: &answer.overlaps,
                job: answer.has_job.then_some(answer.call),
                budget_left: answer.budget_left.to_table(),
            });
        } else {
            output::denials(session, &answer.denials);
            let is_low = |(account, &left): (&Account, &u64)| {
                matches!(account, Account::Calls | Account::Tool(_)) && left <= RUNNING_LOW
            };
            match answer.ending.outcome {
                Outcome::Interrupted => {
                    note("the call was ended from outside: its session was stopped, or its job was killed")
                }
                Outcome::OverBudget => {}
                _ if answer.budget_left.0.iter().any(is_low) => {
                    note(format_args!("budget left: {}", answer.budget_left))
                }
                _ => {}
            }
        }
        answer.ending.exit_code.unwrap_or(0) as u8
    }
}
