//! How a call or its job stands, as the model is told.

use schemars::JsonSchema;
use serde::Serialize;

use super::results::{MOST_DENIALS, STREAMS, ToolResult, more_from};
use super::size;
use crate::policy::Denial;
use crate::session::Answer;
use crate::text::{one_line, some_of};
use crate::trace::{Asked, CallId, Ending, FileChange, Outcome};

/// Of a denial, and of the list of changed paths, in the text.
const LONGEST_FACT: usize = 550;
const LONGEST_SUBJECT: usize = 150;
const RUNNING_LOW: u64 = 50;

#[derive(Serialize, JsonSchema)]
pub struct Ran {
    pub call: CallId,
    /// There is none until the call has ended.
    pub step: Option<u64>,
    #[serde(flatten)]
    pub ending: Ending,
    pub stdout: String,
    pub stderr: String,
    pub truncated: bool,
    /// The `offset` that goes on from here.
    pub next_offset: Option<usize>,
    pub changes: Vec<FileChange>,
    pub denials: Vec<Denial>,
    /// Set while any of its processes is running.
    pub job: Option<CallId>,
    pub budget_left: serde_json::Value,
    /// The requests that hold it up. They are told as a hint.
    #[serde(skip)]
    pub approvals: Vec<Asked>,
}

impl Ran {
    pub fn of(answer: Answer, output: &[Vec<u8>; 2]) -> Self {
        let Answer { call, step, ending, changes, denials, has_job, budget_left, .. } = answer;
        let (job, budget_left) = (has_job.then_some(call), budget_left.to_table());
        Self { step: Some(step), changes, denials, job, budget_left, ..Self::new(call, ending, output) }
    }

    pub fn new(call: CallId, ending: Ending, [stdout, stderr]: &[Vec<u8>; 2]) -> Self {
        // Each stream has half of the room, and whatever the other leaves of its half.
        let room_beside = |other: &[u8]| STREAMS - size::of_text(&other[..size::head(other, STREAMS / 2)]);
        let stdout_room = room_beside(stderr);
        let shown = size::clip(stdout, stdout_room);
        let stderr_room = STREAMS - size::of_text(shown.as_bytes());
        Self {
            call,
            step: None,
            ending,
            stdout: shown,
            stderr: size::clip(stderr, stderr_room),
            truncated: !size::fits(stdout, stdout_room) || !size::fits(stderr, stderr_room),
            next_offset: None,
            changes: Vec::new(),
            denials: Vec::new(),
            job: (ending.outcome == Outcome::Running).then_some(call),
            budget_left: serde_json::Value::Null,
            approvals: Vec::new(),
        }
    }

    /// A command that only fails is a result. One that Pinfold stood in the way of is an error.
    pub fn result(mut self) -> ToolResult {
        let was_stopped = !matches!(self.ending.outcome, Outcome::Exited | Outcome::Signaled | Outcome::Running);
        let is_error = was_stopped || (self.ending.failed() && !self.denials.is_empty());
        self.denials.dedup();
        ToolResult { is_error, hints: self.hints(), ..ToolResult::new(self.text(), &self) }
    }

    /// A file call that fails is an error.
    pub fn file_result(self) -> ToolResult {
        let has_failed = self.ending.failed();
        ToolResult { is_error: has_failed, ..self.result() }
    }

    fn hints(&self) -> Vec<String> {
        let mut hints = Vec::new();
        if let Some(Asked { id, subject, .. }) = self.approvals.first() {
            let subject = size::clip(one_line(subject).as_bytes(), LONGEST_SUBJECT);
            hints.push(format!("it waits for a person to run `pinfold approve {id}`, for: {subject}"));
        }
        if self.approvals.len() > 1 {
            hints.push(format!("{} requests wait in all; `pinfold approvals` lists them", self.approvals.len()));
        }
        if let Some(job) = self.job {
            hints.push(format!("job {job} goes on: use job_output or kill_job"));
        }
        if let Some(offset) = self.next_offset {
            hints.push(more_from(offset));
        } else if self.truncated {
            hints.push(format!("job_output with job {} and offset 0 pages through the output", self.call));
        }
        hints
    }

    fn text(&self) -> String {
        let mut lines = Vec::new();
        if !self.stdout.is_empty() {
            lines.push(self.stdout.clone());
        }
        if !self.stderr.is_empty() {
            lines.push(format!("[stderr]\n{}", self.stderr));
        }
        for denial in self.denials.iter().take(MOST_DENIALS) {
            lines.push(size::clip(denial.to_string().as_bytes(), LONGEST_FACT));
        }
        let mut facts = vec![self.ending.to_string()];
        facts.extend(self.step.map(|step| format!("step {step}")));
        if self.denials.len() > MOST_DENIALS {
            facts.push(format!("{} denials", self.denials.len()));
        }
        if !self.changes.is_empty() {
            let paths: Vec<_> = self.changes.iter().map(|change| &change.path).collect();
            facts.push(format!("changed {}", size::clip(some_of(&paths).as_bytes(), LONGEST_FACT)));
        }
        if let Some(left @ ..=RUNNING_LOW) = self.budget_left["calls"].as_u64() {
            facts.push(format!("{left} calls left"));
        }
        let lines: String = lines.iter().map(|line| format!("{}\n", line.strip_suffix('\n').unwrap_or(line))).collect();
        format!("{lines}[{}]", facts.join("; "))
    }
}
