//! The path of every call: admit, record, run, checkpoint, record, answer.

use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use tokio::time::Instant;

use super::capture::Capture;
use super::channel::Channel;
use super::descriptors::Share;
use super::run::Ran;
use super::state::Supervisor;
use crate::error::{Error, Result};
use crate::guest::protocol::Action;
use crate::policy::{Account, Denial, DenialKind, Tool};
use crate::session::protocol::{Answer, CallRequest, Dropped, Output, Reply};
use crate::store::Id;
use crate::trace::{Call, Caller, Outcome, Record, Step};
use crate::workspace::Patterns;

/// Bytes of the arguments, and of the variables, of a call that the budget has no room for.
const KEPT_OF_A_REFUSAL: usize = 8 << 10;

impl Supervisor {
    pub async fn perform(
        self: &Rc<Self>,
        mut request: CallRequest,
        caller: Caller,
        client: &Rc<Channel>,
    ) -> Result<Answer> {
        request.check()?;
        if let Action::Read(path) | Action::Write(path) | Action::Edit { path, .. } = &mut request.action
            && let Some(rest) = path.strip_prefix(b"~/")
        {
            *path = self.header.image.home.join(rest);
        }
        let share = self.wait_for_room(&request, client).await?;
        let (call, spent) = self.admit(self.draft(&request, caller)).await?;
        let began = Instant::now();
        let ran = match (spent, self.escape(&request, &call).or_else(|| self.trespass(&call))) {
            (Some((_, denial)), _) => Ran::refused(Outcome::OverBudget, denial),
            (_, Some(denial)) => Ran::refused(Outcome::Denied, denial),
            (None, None) => self.run(&call, &request, client, share).await,
        };
        let step = self.conclude(&call, &ran, began).await?;

        for (stream, capture) in [Output::Stdout, Output::Stderr].into_iter().zip(&ran.output) {
            if let Some(shown) = (!request.stream).then(|| capture.shown()).filter(|shown| !shown.is_empty()) {
                client.send(&Reply::Output(stream), &shown);
            }
        }
        ran.failure.or_else(|| self.failure()).map_or(Ok(()), Err)?;
        Ok(Answer {
            step: step.step,
            call: call.call,
            ending: step.ending,
            dropped: Dropped { stdout: ran.output[0].dropped(), stderr: ran.output[1].dropped() },
            input_read: ran.input_read,
            duration_ms: step.duration_ms,
            changes: step.changes,
            denials: step.denials,
            overlaps: step.overlaps,
            has_job: step.has_job,
            budget_left: self.ledger(|ledger| ledger.left()),
        })
    }

    /// Waits until there are descriptors for another call, for no longer than the call itself could run.
    async fn wait_for_room(&self, request: &CallRequest, client: &Channel) -> Result<Share> {
        let limit = self.policy().limits.timeout;
        let timeout = request.timeout.map_or(limit, |asked| asked.min(limit));
        let share = tokio::select! {
            biased;
            share = self.descriptors.for_call() => share,
            () = client.until_closed() => None,
            () = tokio::time::sleep(timeout.0) => None,
        };
        share.ok_or_else(|| {
            let limit = crate::sys::process::open_file_limit();
            Error::new(format!(
                "the call did not run: the session has all the calls and jobs that {limit} open files allow"
            ))
            .hint("make fewer calls at once, end some jobs, or raise `ulimit -Hn` and then stop and resume the session")
        })
    }

    /// Numbers a call, and records it whether or not the budget has room for it. If not, also returns why.
    pub async fn admit(&self, mut call: Call) -> Result<(Call, Option<(Account, Denial)>)> {
        let mut workspace = self.settle().await?;
        self.check_running()?;
        self.heed_ceilings(&mut workspace).await?;
        // Nothing waits from here to the record, so no caller can come between the look at the budget and its spending.
        self.check_running()?;
        if let Some(reason) = &self.recorder.progress().standing.task.blocked {
            return Err(Error::new(format!("the task is blocked: {reason}")));
        }
        self.bound(&mut call);
        call.call = self.recorder.progress().last_call + 1;
        call.attempt =
            format!("{:.32}", Id::of_value(&(call.tool, &call.argv, &call.cwd, &call.env, workspace.content())));
        let spent = self.ledger(|ledger| {
            let account = ledger.exhausted_for(call.tool, &call.attempt)?;
            Some((account.clone(), ledger.denial(account, call.subject(), self.session.name.as_str())))
        });
        // An agent is not a call itself. Its commands are.
        call.counted = spent.is_none() && call.tool != Tool::Agent;
        // Refusals cost no budget, so they must not be a way to fill the disk.
        for words in [&mut call.argv, &mut call.env].into_iter().filter(|_| spent.is_some()) {
            let mut left = KEPT_OF_A_REFUSAL;
            words.retain_mut(|word| {
                word.0.truncate(left);
                let is_kept = left > 0;
                left = left.saturating_sub(word.len() + 1);
                is_kept
            });
        }
        self.record(Record::Call(call.clone()));
        self.open.send_modify(|open| open.add(&call));
        drop(workspace);
        if let Err(error) = self.flush().await {
            self.open.send_modify(|open| open.remove(call.call));
            return Err(error);
        }
        Ok((call, spent))
    }

    /// Takes the checkpoint, and records the call's step.
    pub async fn conclude(&self, call: &Call, ran: &Ran, began: Instant) -> Result<Step> {
        let duration_ms = began.elapsed().as_micros() as f64 / 1000.0;
        if self.job(call.call).is_none_or(|job| job.is_finished()) {
            self.until_disconnected(call.call).await;
        }
        let step = async {
            let (streams, _pin) =
                self.store_streams([&ran.input, &ran.output[0], &ran.output[1]].map(Capture::kept)).await?;
            let (workspace, checkpoint) = self.checkpoint(self.workspace.clone().lock_owned().await).await?;
            let job = self.job(call.call);
            let step = Step {
                call: Some(call.call),
                duration_ms,
                usage: ran.usage,
                streams,
                // A job can be refused something while the checkpoint is taken.
                denials: ran.denials.iter().cloned().chain(job.iter().flat_map(|job| job.denials.take())).collect(),
                overlaps: self.open.borrow().overlaps(call.call).to_vec(),
                has_job: job.is_some(),
                ..Step::new(call.tool, ran.ending)
            };
            self.record_step(&workspace, checkpoint, step).await
        };
        let step = step.await;
        self.open.send_modify(|open| open.remove(call.call));
        step
    }

    fn draft(&self, request: &CallRequest, caller: Caller) -> Call {
        let ((tool, argv), start) = (request.describe(), self.header.cwd.as_path());
        let cwd = request.cwd.as_ref().map_or(start.into(), |cwd| tidy(&start.join(cwd.as_path())));
        Call {
            env: request.env.clone(),
            timeout: request.timeout,
            background: request.background,
            terminal: request.terminal.is_some(),
            merged_output: request.merge_output,
            ..Call::new(tool, caller, argv, cwd.into())
        }
    }

    /// Brings what a call asks for within the policy.
    fn bound(&self, call: &mut Call) {
        let policy = self.policy();
        // A background job or an agent is bound by the budget, and by a timeout only if it asks for one.
        if !call.background && call.tool != Tool::Agent {
            call.timeout = Some(call.timeout.map_or(policy.limits.timeout, |asked| asked.min(policy.limits.timeout)));
        }
        let fixed: Vec<_> = policy
            .ceilings
            .iter()
            .flat_map(|ceiling| ceiling.policy.env.set.keys())
            .map(|name| format!("{name}="))
            .collect();
        call.env.retain(|variable| !fixed.iter().any(|start| variable.starts_with(start.as_bytes())));
    }

    /// Refuses a write to a protected path before it is tried, for a clearer answer than a mount gives.
    fn trespass(&self, call: &Call) -> Option<Denial> {
        let path = tidy(
            &call
                .cwd
                .as_path()
                .join(call.argv.first().filter(|_| matches!(call.tool, Tool::Write | Tool::Edit))?.as_path()),
        );
        let source = self.header.source.as_path();
        let patterns = Patterns::new(&self.policy().workspace.protect, source).ok()?;
        let pattern = patterns.covering(&path.strip_prefix(source).ok()?.into(), false)?;
        Some(
            Denial::new(DenialKind::Protect, call.subject(), format!("the pattern {pattern} protects it"))
                .rule("workspace.protect"),
        )
    }

    /// Refuses a path that climbs out of the workspace. This only catches mistakes: the call runs
    /// inside the container, where no path leads to the host.
    fn escape(&self, request: &CallRequest, call: &Call) -> Option<Denial> {
        let file = call.argv.first().filter(|_| !matches!(call.tool, Tool::Exec | Tool::Agent));
        let mut paths =
            request.cwd.iter().map(|path| (&self.header.cwd, path)).chain(file.map(|path| (&call.cwd, path)));
        let (_, path) = paths.find(|(from, path)| {
            path.components().any(|part| part == b"..")
                && !tidy(&from.as_path().join(path.as_path())).starts_with(self.header.source.as_path())
        })?;
        let denial = Denial::new(DenialKind::Path, call.subject(), format!("{path} leads out of the workspace"));
        Some(denial.hint("give a path inside the workspace, or an absolute path as the session sees it"))
    }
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
