//! Running one of a contract's commands, and telling a failure from a command that could not run.

use crate::error::Result;
use crate::policy::{Denial, DenialKind, Span};
use crate::session::{Answer, CallRequest, Client};
use crate::trace::{Outcome, Verdict};

/// How much of the end of a command's output is kept with its result.
const TAIL: usize = 2000;

pub struct Ran {
    pub answer: Answer,
    pub stdout: String,
    pub tail: String,
}

/// Why something did not pass.
#[derive(Clone)]
pub struct Setback {
    pub verdict: Verdict,
    pub reason: String,
    pub output: String,
}

pub fn request(script: &str, timeout: Option<Span>) -> CallRequest {
    CallRequest { timeout, via: "task".into(), ..CallRequest::exec(["sh", "-c", script]) }
}

/// [`request`], for a script whose status is a verdict. If it has several lines, the first that fails ends it.
///
/// `sh -e` alone lets `! a` and `a && b` fail unnoticed. So `strict.sh` has the shell itself find the lines on which a
/// whole command ends, and follows each with `(exit $?)`, which `-e` does notice.
pub fn strict_request(script: &str, timeout: Option<Span>) -> CallRequest {
    if !script.trim().contains('\n') {
        return request(script, timeout);
    }
    let argv = ["sh", "-c", include_str!("strict.sh"), "sh"].into_iter().chain(script.lines());
    CallRequest { timeout, via: "task".into(), ..CallRequest::exec(argv) }
}

pub fn run(client: &mut Client, request: CallRequest) -> Result<Ran> {
    let (answer, streams) = client.call(request, &[])?;
    let tail =
        streams.iter().map(|bytes| String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(TAIL)..])).collect();
    Ok(Ran { answer, stdout: String::from_utf8_lossy(&streams[0]).into_owned(), tail })
}

impl Ran {
    pub fn setback(&self) -> Option<Setback> {
        let (ending, denials) = (self.answer.ending, &self.answer.denials);
        let code = ending.exit_code.filter(|&code| code != 0)?;
        // Tools try for updates, and tests provoke refusals, and then fail for reasons of their own.
        let names = |host: &str| {
            self.tail.contains("403") || self.tail.contains(host.rsplit_once(':').map_or(host, |(name, _)| name))
        };
        let is_cause = |denial: &&Denial| code == 126 || (denial.kind == DenialKind::Network && names(&denial.subject));
        let refusal = denials.iter().find(is_cause);
        let (verdict, reason) = match (refusal, denials.iter().find(|denial| denial.kind == DenialKind::Limit)) {
            (Some(denial), _) => (Verdict::Blocked, format!("{} was refused: {}", denial.subject, denial.reason)),
            _ if ending.outcome == Outcome::Interrupted => (Verdict::Blocked, "it was interrupted".into()),
            (_, Some(limit)) => (Verdict::Failed, limit.reason.clone()),
            _ => (Verdict::Failed, format!("it exited with {code}{}", last_line(&self.tail))),
        };
        Some(Setback { verdict, reason, output: self.tail.clone() })
    }
}

impl Setback {
    pub fn of(self, what: &str) -> Self {
        Self { reason: format!("{what}: {}", self.reason), ..self }
    }
}

/// To follow a reason.
pub fn last_line(output: &str) -> String {
    output.trim_end().lines().next_back().map(|line| format!(": {:.200}", line.trim())).unwrap_or_default()
}
