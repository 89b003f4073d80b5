//! Taking a step: a checkpoint of the workspace, and its record.

use tokio::sync::OwnedMutexGuard;

use super::capture::Kept;
use super::state::{Supervisor, blocking};
use crate::error::{Context, Result};
use crate::guest::protocol::{Survey, Wanted};
use crate::policy::{Denial, DenialKind, Tool};
use crate::store::Pin;
use crate::text::{Text, some_of};
use crate::trace::{Ending, FileChange, Outcome, Record, Step, Streams};
use crate::workspace::{Checkpoint, Workspace};

pub type Locked = OwnedMutexGuard<Workspace>;

/// A checkpoint, and if it stored anything, the pin that keeps that in the store until its step is recorded.
#[derive(Default)]
pub struct Pinned {
    pub checkpoint: Checkpoint,
    pub pin: Option<Pin>,
}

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
        let (workspace, pinned) = self.checkpoint(workspace).await?;
        let has_changed = workspace.tree() != self.recorder.progress().standing.tree
            || !pinned.checkpoint.discarded.is_empty()
            || !pinned.checkpoint.reverted.is_empty();
        if self.between_calls.has_processes.take() || has_changed {
            let (denials, overlaps) = (self.between_calls.denials.take(), self.open.borrow().calls().collect());
            self.record_step(
                &workspace,
                pinned,
                Step { denials, overlaps, ..Step::new(Tool::Background, Ending::SUCCESS) },
            )
            .await?;
        }
        Ok(workspace)
    }

    pub async fn checkpoint(&self, mut workspace: Locked) -> Result<(Locked, Pinned)> {
        let Survey { mapped, processes, .. } =
            self.survey(Wanted { files: true, mappings: true, ..Wanted::default() }).await;
        let linked = self.linked.take();
        if linked.len() > super::reports::MOST_LINKED {
            workspace.distrust();
        }
        linked.iter().for_each(|path| workspace.touch(path));
        if !workspace.prepare(mapped.into_iter().filter(Text::is_plain_relative).collect(), !processes.is_empty()) {
            return Ok((workspace, Pinned::default()));
        }
        let pin = Some(self.pin().await?);
        let disk = self.disk.clone();
        let (workspace, checkpoint) = blocking(move || {
            disk.poll();
            let checkpoint = crate::sys::rights::borrowing(|| workspace.checkpoint(&*disk));
            (workspace, checkpoint)
        })
        .await;
        let checkpoint = checkpoint.context("cannot checkpoint the workspace").map_err(|error| self.fail(error))?;
        Ok((workspace, Pinned { checkpoint, pin }))
    }

    /// Stores standard input, output and error. Keep the pin until they have been recorded.
    pub async fn store_streams(&self, kept: [Option<Kept>; 3]) -> Result<(Streams, Option<Pin>)> {
        if kept.iter().all(Option::is_none) {
            return Ok((Streams::default(), None));
        }
        let (pin, store) = (self.pin().await?, self.store.clone());
        let put = move || {
            let [stdin, stdout, stderr] = kept.map(|kept| kept.map(|kept| kept.store(&store)).transpose());
            Ok::<_, std::io::Error>(Streams { stdin: stdin?, stdout: stdout?, stderr: stderr? })
        };
        let streams = self.on_disk(put).await.context("cannot store a call's output");
        Ok((streams.map_err(|error| self.fail(error))?, Some(pin)))
    }

    /// Numbers `step`, gives it the workspace's state, and records it.
    pub async fn record_step(&self, workspace: &Workspace, pinned: Pinned, mut step: Step) -> Result<Step> {
        let Pinned { checkpoint, pin: _pin } = pinned;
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
        if !checkpoint.leased.is_empty() {
            let reason = "a job would not give up its lease, so changes to these files are left for a later step";
            step.denials.push(Denial::new(DenialKind::Path, some_of(&checkpoint.leased), reason));
        }
        step.denials = step.denials.into_iter().map(|denial| self.policy().blame_ceiling(denial)).collect();
        step.step = self.recorder.progress().standing.step + 1;
        step.changes = checkpoint.changes.iter().map(FileChange::from).collect();
        (step.tree, step.content, step.meters) = (workspace.tree(), workspace.content(), self.meters());
        self.record(Record::Step(Box::new(step.clone())));
        self.flush().await?;
        Ok(step)
    }
}
