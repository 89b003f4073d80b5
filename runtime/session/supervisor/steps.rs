//! Taking a step: a checkpoint of the workspace, and its record.

use tokio::sync::OwnedMutexGuard;

use super::state::{Supervisor, blocking};
use crate::error::{Context, Result};
use crate::guest::protocol::{Survey, Wanted};
use crate::policy::{Denial, DenialKind, Tool};
use crate::text::{Text, some_of};
use crate::trace::{Ending, FileChange, Outcome, Record, Step};
use crate::workspace::{Checkpoint, Workspace};

pub type Locked = OwnedMutexGuard<Workspace>;

impl Supervisor {
    /// Locks the workspace. If no call is open, what has happened since the last one becomes a step
    /// of its own, so that the next call is not blamed for it.
    pub async fn settle(&self) -> Result<Locked> {
        let workspace = self.workspace.clone().lock_owned().await;
        if self.open.borrow().calls().next().is_some() {
            Ok(workspace)
        } else {
            self.take_background_step(workspace).await
        }
    }

    /// Takes a step if anything has changed, or a job has started anything.
    pub async fn take_background_step(&self, workspace: Locked) -> Result<Locked> {
        let _pin = self.pin()?;
        let (workspace, checkpoint) = self.checkpoint(workspace).await?;
        let has_changed = workspace.tree() != self.trace.borrow().progress().standing.tree
            || !checkpoint.discarded.is_empty()
            || !checkpoint.reverted.is_empty();
        if self.between_calls.has_processes.take() || has_changed {
            let (denials, overlaps) = (self.between_calls.denials.take(), self.open.borrow().calls().collect());
            self.record_step(
                &workspace,
                checkpoint,
                Step { denials, overlaps, ..Step::new(Tool::Background, Ending::SUCCESS) },
            )?;
        }
        Ok(workspace)
    }

    pub async fn checkpoint(&self, mut workspace: Locked) -> Result<(Locked, Checkpoint)> {
        let Survey { mapped, processes, .. } =
            self.survey(Wanted { files: true, mappings: true, ..Wanted::default() }).await;
        let linked = self.linked.take();
        if linked.len() > super::reports::MOST_LINKED {
            workspace.distrust();
        }
        linked.iter().for_each(|path| workspace.touch(path));
        if !workspace.prepare(mapped.into_iter().filter(Text::is_plain_relative).collect(), !processes.is_empty()) {
            return Ok((workspace, Checkpoint::default()));
        }
        let disk = self.disk.clone();
        let (workspace, checkpoint) = blocking(move || {
            disk.poll();
            let checkpoint = crate::sys::rights::borrowing(|| workspace.checkpoint(&*disk));
            (workspace, checkpoint)
        })
        .await;
        Ok((workspace, checkpoint.context("cannot checkpoint the workspace").map_err(|error| self.fail(error))?))
    }

    /// Numbers `step`, gives it the workspace's state, and records it.
    pub fn record_step(&self, workspace: &Workspace, checkpoint: Checkpoint, mut step: Step) -> Result<Step> {
        if !checkpoint.discarded.is_empty() {
            let limit = self.policy().limits.disk;
            let reason = format!(
                "too large for the disk limit of {limit}, or nested too deeply, so put back as before: {}",
                some_of(&checkpoint.discarded)
            );
            step.denials.push(Denial::limit("disk", reason));
            step.ending = Ending::imposed(Outcome::OverLimit);
        }
        if !checkpoint.reverted.is_empty() {
            let denial = Denial::new(
                DenialKind::Protect,
                some_of(&checkpoint.reverted),
                "the policy protects these paths, so they were put back as before",
            );
            step.denials.push(denial.rule("workspace.protect"));
        }
        step.denials = step.denials.into_iter().map(|denial| self.policy().blame_ceiling(denial)).collect();
        step.step = self.trace.borrow().progress().standing.step + 1;
        step.changes = checkpoint.changes.iter().map(FileChange::from).collect();
        (step.tree, step.content, step.meters) = (workspace.tree(), workspace.content(), self.meters());
        let record = Record::Step(Box::new(step));
        self.record(&record)?;
        let Record::Step(step) = record else { unreachable!("it was made a step above") };
        Ok(*step)
    }
}
