//! A call's answer as every front end gives it to programs.

use schemars::JsonSchema;
use serde::Serialize;

use super::{Answer, Dropped};
use crate::guest::protocol::{A_FOLDER, NOT_EXECUTABLE};
use crate::policy::Denial;
use crate::trace::{CallId, Ending, FileChange};

#[derive(Debug, Serialize, JsonSchema)]
pub struct CallResult {
    pub session: String,
    pub step: u64,
    pub call: CallId,
    #[serde(flatten)]
    pub ending: Ending,
    pub stdout: String,
    pub stderr: String,
    pub truncated: bool,
    pub dropped: Dropped,
    pub duration_ms: f64,
    pub changes: Vec<FileChange>,
    pub denials: Vec<Denial>,
    pub overlaps: Vec<CallId>,
    /// Set while processes that it started are running.
    pub job: Option<CallId>,
    pub budget_left: serde_json::Value,
}

impl CallResult {
    pub fn new(session: String, answer: Answer, stdout: String, stderr: String) -> Self {
        let Answer {
            step, call, ending, dropped, duration_ms, changes, denials, overlaps, has_job, budget_left, ..
        } = answer;
        let (truncated, job, budget_left) =
            (dropped.stdout + dropped.stderr > 0, has_job.then_some(call), budget_left.to_table());
        Self {
            session,
            step,
            call,
            ending,
            stdout,
            stderr,
            truncated,
            dropped,
            duration_ms,
            changes,
            denials,
            overlaps,
            job,
            budget_left,
        }
    }
}

impl Answer {
    /// The system's reason for a file call's failure, or for a program's not being executable, from the guest's words.
    pub fn errno(&self, is_file_call: bool, stderr: &[u8]) -> Option<i32> {
        let said = str::from_utf8(stderr).ok()?.strip_prefix("pinfold: ")?.trim_end();
        match self.ending.exit_code? {
            126 if said.ends_with(NOT_EXECUTABLE) => Some(libc::EACCES),
            1 if is_file_call && said.ends_with(A_FOLDER) => Some(libc::EISDIR),
            1 if is_file_call => said.strip_suffix(')')?.rsplit_once("(os error ")?.1.parse().ok(),
            _ => None,
        }
    }
}
