//! Stopping a session.

use super::state::{Phase, Supervisor};
use crate::error::{Context, Result};
use crate::sandbox;
use crate::sys::fs;
use crate::trace::{Outcome, Record, Standing, Stop};

impl Supervisor {
    /// Ends every call, takes a last step, and records the stop.
    pub async fn shut_down(&self) -> Result<Box<Standing>> {
        self.end_jobs(Outcome::Interrupted, None).await;
        let _ = self.open.subscribe().wait_for(|open| open.is_empty()).await;
        let _ = self.jobs.subscribe().wait_for(|jobs| jobs.is_empty()).await;
        // A working copy that is halfway through a rollback holds nothing that a step does not.
        let is_saved = self.session.folders().unsound().exists() || self.settle().await.is_ok();
        let (reason, durably) = match self.phase.borrow().clone() {
            Phase::Stopping { reason, durably } => (reason, durably),
            Phase::Failing(error) => (error.message, false),
            Phase::Running | Phase::Stopped(_) => unreachable!("a stop is asked for, and made once"),
        };
        self.flush().await?;
        // A call whose step could not be written is closed by the next command's recovery.
        if let Some(error) = self.failure().filter(|_| !self.recorder.progress().open.is_empty()) {
            return Err(error);
        }
        let standing = Standing { unsaved: !is_saved, ..self.standing() };
        self.container.destroy().context("cannot remove the session's cgroups")?;
        sandbox::remove_copied(&self.session.folders().home, &self.policy().filesystem.home)
            .context("cannot remove the files copied from the home folder")?;
        self.record(Record::Stop(Stop { reason, crashed: false, standing: standing.clone() }));
        self.flush().await?;
        if durably {
            self.sync().await?;
        }
        self.hand_in().await?;
        Ok(Box::new(standing))
    }

    /// What is left to do once clients have their answers. The store has everything, so the working copy goes.
    pub async fn tidy_up(&self, standing: &Standing) -> Result<()> {
        if !standing.unsaved {
            fs::remove_path(&self.session.folders().view).context("cannot remove the working copy")?;
        }
        self.sync().await?;
        fs::remove_path(&self.session.marker()).context("cannot mark the session as stopped")
    }

    /// Objects reach the disk before the trace that names them.
    async fn sync(&self) -> Result<()> {
        let step = "cannot sync the session";
        self.store.sync_base(&self.header.base).and_then(|()| self.store.sync()).context(step)?;
        self.with_trace(|trace| trace.sync().context(step)).await
    }
}
