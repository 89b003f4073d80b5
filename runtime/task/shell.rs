//! Running one of a contract's commands, and telling a failure from a command that could not run.

use super::downloads::refused_download;
use crate::error::Result;
use crate::policy::{DenialKind, Span};
use crate::session::{Answer, CallRequest, Client, JobInfo, Session};
use crate::store::Id;
use crate::text::{Text, last_line};
use crate::trace::{Outcome, Verdict};

/// How much of the end of a command's output is kept with its result.
const TAIL: usize = 2000;

pub struct Ran {
    pub answer: Answer,
    pub stdout: String,
    pub tail: String,
    /// Of all the output that was kept.
    pub hash: Id,
}

/// Why something did not pass.
#[derive(Clone)]
pub struct Setback {
    pub verdict: Verdict,
    pub reason: String,
    pub output: String,
    pub output_hash: Option<Id>,
}

pub fn request(script: &str, timeout: Option<Span>) -> CallRequest {
    CallRequest { timeout, via: "task".into(), ..CallRequest::exec(["sh", "-c", script]) }
}

/// Whether a job was started by [`request`] for this script.
pub fn is_running(job: &JobInfo, script: &str) -> bool {
    job.argv == ["sh", "-c", script].map(Text::from)
}

/// [`request`], for a script whose status is a verdict. If it has several lines, the first that fails ends it.
///
/// `sh -e` alone lets `! a` and `a && b` fail unnoticed. So `strict.sh` has the shell itself find the lines on which a
/// whole command ends, and those inside blocks that begin with `!`. It follows each with a call that returns the same
/// status, which `-e` does notice.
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
    let hash = Id::of_value(&streams.each_ref().map(|bytes| Id::of(bytes)));
    Ok(Ran { answer, hash, stdout: String::from_utf8_lossy(&streams[0]).into_owned(), tail })
}

impl Ran {
    /// `session` is the one that it ran in.
    pub fn setback(&self, session: &Session) -> Result<Option<Setback>> {
        let Answer { call, ending, denials, .. } = &self.answer;
        let code = match ending.exit_code {
            Some(0) | None => return Ok(None),
            Some(code) => code,
        };
        let first = |kind| denials.iter().find(|denial| denial.kind == kind);
        let refusal = if code == 126 {
            denials.iter().find(|denial| denial.kind != DenialKind::Network).cloned()
        } else if first(DenialKind::Network).is_some() {
            refused_download(session, *call, code)?
        } else {
            None
        };
        let (verdict, reason) = if let Some(denial) = refusal {
            (Verdict::Blocked, format!("{} was refused: {}", denial.subject, denial.reason))
        } else if ending.outcome == Outcome::Interrupted {
            (Verdict::Blocked, "it was interrupted".into())
        } else if let Some(limit) = first(DenialKind::Limit) {
            (Verdict::Failed, limit.reason.clone())
        } else {
            let host = first(DenialKind::Network).map(|denial| format!(", after {} was refused", denial.subject));
            (Verdict::Failed, format!("it exited with {code}{}{}", host.unwrap_or_default(), last_line(&self.tail)))
        };
        Ok(Some(Setback { verdict, reason, output: self.tail.clone(), output_hash: Some(self.hash) }))
    }
}

impl Setback {
    pub fn of(self, what: &str) -> Self {
        Self { reason: format!("{what}: {}", self.reason), ..self }
    }
}
