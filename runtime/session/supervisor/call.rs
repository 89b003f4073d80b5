//! The path of every call: admit, record, run, checkpoint, record, answer.

use std::path::{Component, Path, PathBuf};
use std::rc::Rc;
use std::time::Instant;

use super::channel::Channel;
use super::run::Ran;
use super::state::Supervisor;
use crate::error::{Context, Result};
use crate::policy::{Denial, DenialKind, Tool};
use crate::session::protocol::{Answer, CallRequest, Dropped, Output, Reply};
use crate::session::stored::stopped;
use crate::store::Id;
use crate::text::{Text, command_line};
use crate::trace::{Call, Caller, Outcome, Record, Step, Streams};

impl Supervisor {
    pub async fn perform(self: &Rc<Self>, request: CallRequest, caller: Caller, client: &Channel) -> Result<Answer> {
        request.check()?;
        let workspace = self.settle().await?;
        let (call, refusal) = self.admit(&request, caller, workspace.content())?;
        drop(workspace);

        let began = Instant::now();
        let ran = match refusal {
            Some((outcome, denial)) => Ran::refused(outcome, denial),
            None => self.run(&call, &request, client).await,
        };
        let duration_ms = began.elapsed().as_micros() as f64 / 1000.0;
        let step = self.conclude(&call, &ran, duration_ms).await;
        self.open.send_modify(|open| drop(open.remove(&call.call)));
        let step = step?;

        if !request.stream {
            for (stream, capture) in [Output::Stdout, Output::Stderr].into_iter().zip(&ran.output) {
                Some(capture.shown())
                    .filter(|shown| !shown.is_empty())
                    .into_iter()
                    .for_each(|shown| client.send(&Reply::Output(stream), &shown));
            }
        }
        ran.failure.or_else(|| self.failure()).map_or(Ok(()), Err)?;
        Ok(Answer {
            step: step.step,
            call: call.call,
            ending: step.ending,
            dropped: Dropped { stdout: ran.output[0].dropped(), stderr: ran.output[1].dropped() },
            duration_ms,
            changes: step.changes,
            denials: step.denials,
            overlaps: step.overlaps,
            has_job: self.job(call.call).is_some(),
            budget_left: self.ledger(|ledger| ledger.left()),
        })
    }

    /// Decides whether a call may run, and records it either way. Nothing here waits, so no other
    /// caller can come between the look at the budget and the spending of it.
    fn admit(&self, request: &CallRequest, caller: Caller, content: Id) -> Result<(Call, Option<(Outcome, Denial)>)> {
        if !self.is_running() {
            return Err(self.failure().unwrap_or_else(|| stopped(&self.session.name)));
        }
        let (tool, argv) = request.describe();
        let (source, start) = (self.header.source.as_path(), self.header.cwd.as_path());
        let cwd = request.cwd.as_ref().map_or(start.into(), |cwd| tidy(&start.join(cwd.as_path())));
        let attempt = format!("{:.32}", Id::of_value(&(tool, &argv, Text::from(cwd.as_path()), &request.env, content)));
        let subject = || if tool == Tool::Exec { command_line(&argv) } else { format!("{} {}", tool.name(), argv[0]) };

        let spent = self.ledger(|ledger| {
            Some(ledger.denial(ledger.exhausted_for(tool, &attempt)?, subject(), self.session.name.as_str()))
        });
        let paths = request
            .cwd
            .iter()
            .map(|path| (start, path))
            .chain(argv.first().filter(|_| tool != Tool::Exec).map(|path| (cwd.as_path(), path)));
        let escape = paths.into_iter().find(|(from, path)| leaves(source, from, path.as_path())).map(|(_, path)| {
            Denial::new(DenialKind::Path, subject(), format!("{path} leads out of the workspace"))
                .hint("give a path inside the workspace, or an absolute path as the session sees it")
        });
        let most = self.header.policy.limits.timeout;
        let call = Call {
            call: self.trace.borrow().progress().last_call + 1,
            tool,
            caller,
            cwd: cwd.into(),
            env: request.env.clone(),
            // A background job is bound by the budget, and by a timeout only if it asks for one.
            timeout: if request.background {
                request.timeout
            } else {
                Some(request.timeout.map_or(most, |asked| asked.min(most)))
            },
            background: request.background,
            terminal: request.terminal.is_some(),
            counted: spent.is_none(),
            attempt,
            argv,
        };
        self.record(&Record::Call(call.clone()))?;
        self.open.send_modify(|open| {
            let others = open.keys().copied().collect();
            open.values_mut().for_each(|overlaps| overlaps.push(call.call));
            open.insert(call.call, others);
        });
        Ok((call, spent.map(|denial| (Outcome::OverBudget, denial)).or(escape.map(|denial| (Outcome::Denied, denial)))))
    }

    async fn conclude(&self, call: &Call, ran: &Ran, duration_ms: f64) -> Result<Step> {
        let (workspace, checkpoint) = self.checkpoint(self.workspace.clone().lock_owned().await).await?;
        let [stdin, stdout, stderr] = [&ran.input, &ran.output[0], &ran.output[1]].map(|capture| {
            capture.store(&self.store).context("cannot store a call's output").map_err(|error| self.fail(error))
        });
        let step = Step {
            call: Some(call.call),
            duration_ms,
            usage: ran.usage,
            streams: Streams { stdin: stdin?, stdout: stdout?, stderr: stderr? },
            // A job can be refused something while the checkpoint is taken.
            denials: ran
                .denials
                .iter()
                .cloned()
                .chain(self.job(call.call).into_iter().flat_map(|job| job.denials.take()))
                .collect(),
            overlaps: self.open.borrow().get(&call.call).cloned().unwrap_or_default(),
            ..Step::new(call.tool, ran.ending)
        };
        self.record_step(&workspace, checkpoint, step)
    }
}

/// Whether a relative path climbs out of the workspace. This only catches mistakes: the call runs
/// inside the container, where no path leads to the host.
fn leaves(workspace: &Path, from: &Path, path: &Path) -> bool {
    path.components().any(|part| part == Component::ParentDir) && !tidy(&from.join(path)).starts_with(workspace)
}

fn tidy(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut tidied, part| {
        if part == Component::ParentDir {
            tidied.pop();
        } else {
            tidied.push(part);
        }
        tidied
    })
}
