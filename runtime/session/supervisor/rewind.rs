//! Rollback and undo in a running session.

use tokio::time::Instant;

use super::state::{Supervisor, blocking};
use super::steps::{Locked, Pinned};
use crate::error::{Context, Error, Result};
use crate::session::rewind::{Rewind, Rewound};
use crate::store::TreeId;
use crate::trace::{Caller, Outcome};
use crate::workspace::Undone;

impl Supervisor {
    pub async fn rewind(&self, rewind: Rewind, caller: Caller) -> Result<Rewound> {
        let (began, _pin) = (Instant::now(), self.pin().await?);
        let mut workspace = self.workspace.clone().lock_owned().await;
        self.check_running()?;
        let jobs: Vec<_> = self.all_jobs().iter().filter(|job| job.agent.is_none()).map(|job| job.call).collect();
        // What has been written up to now is a step too, so that it can be returned to.
        let mut pause = Some(self.pause().await).filter(|pause| pause.is_complete);
        if pause.is_some() {
            workspace = self.take_background_step(workspace).await?;
        }
        // Jobs are ended if they can't be held still, as under a debugger, or if their leases keep work out of that step.
        if pause.is_none() || workspace.is_incomplete() {
            pause = None;
            self.end_jobs(Outcome::Interrupted, None).await;
            workspace = self.take_background_step(workspace).await?;
        }
        let (header, contents, current) = (self.header.clone(), workspace.contents().clone(), workspace.tree());
        let Undone { tree: target, kept } = blocking(move || rewind.target(&contents, &header, current)).await?;
        let (workspace, checkpoint) = self.move_to(workspace, target).await?;
        let mut step = rewind.step(caller, began.elapsed(), kept);
        if let Some(what) = &mut step.rewind {
            *if pause.is_some() { &mut what.paused } else { &mut what.ended } = jobs;
        }
        let step = self.record_step(&workspace, checkpoint, step).await?;
        let marker = self.session.folders().unsound();
        self.on_disk(move || std::fs::remove_file(marker)).await.context("cannot finish the rollback")?;
        Ok(Rewound::from(step))
    }

    async fn move_to(&self, mut workspace: Locked, target: TreeId) -> Result<(Locked, Pinned)> {
        // Until the step is recorded, a crash leaves a working copy that is neither tree.
        let marker = self.session.folders().unsound();
        self.on_disk(move || std::fs::write(marker, "")).await.context("cannot begin the rollback")?;
        let disk = self.disk.clone();
        let (workspace, moved) = blocking(move || {
            let moved = crate::sys::rights::borrowing(|| workspace.move_to(target, &*disk));
            (workspace, moved)
        })
        .await;
        let checkpoint =
            moved.map_err(|cause| self.fail(Error::new(format!("cannot rewrite the workspace: {cause}"))))?;
        // The rollback holds the pin.
        Ok((workspace, Pinned { checkpoint, pin: None }))
    }
}
