//! Making a call, and reporting its answer.

use super::output::{self, Out, note};
use super::{Context, relay};
use crate::error::Result;
use crate::policy::Account;
use crate::session::CallResult;
use crate::session::{Action, Answer, CallRequest, Client};
use crate::trace::Outcome;

/// People are told what is left once a count is this low. JSON always says.
const RUNNING_LOW: u64 = 20;

pub struct Made {
    session: String,
    pub answer: Answer,
    /// Standard output and error, unless they were streamed.
    kept: [Vec<u8>; 2],
}

pub fn request(context: &Context, action: Action) -> CallRequest {
    CallRequest { stream: !context.json, via: "cli".into(), ..CallRequest::new(action) }
}

pub fn make(context: &Context, client: &mut Client, mut request: CallRequest) -> Result<Made> {
    // Whoever has the command line owns the session, so their shell is an agent without being asked.
    request.agent |= request.is_interactive_shell();
    let (answer, kept) = relay::relay(&context.home, client, request)?;
    Ok(Made { session: client.name().to_string(), answer, kept })
}

impl Made {
    /// Returns the exit status.
    pub fn report(&self, context: &Context) -> u8 {
        let (session, answer) = (&self.session, &self.answer);
        if context.json {
            let [stdout, stderr] = self.kept.each_ref().map(|bytes| String::from_utf8_lossy(bytes).into_owned());
            Out::new().json(&CallResult::new(session.clone(), answer.clone(), stdout, stderr));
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
