//! Holds the disk limit. A count of many files takes long, so a session that may be at its limit is paused for it.

use std::rc::Rc;

use tokio::time::sleep;

use super::state::{Supervisor, blocking};
use super::watchdog::{SHORTEST_SLEEP, sleep_for};
use crate::guest::protocol::Wanted;
use crate::policy::Denial;
use crate::trace::Outcome;

impl Supervisor {
    pub async fn watch_disk(self: Rc<Self>) {
        loop {
            self.until_busy().await;
            sleep(sleep_for(self.disk.poll())).await;
            if !self.jobs.borrow().is_empty() && (self.disk.poll() == 0 || self.disk.is_due()) {
                self.check_disk().await;
            }
        }
    }

    /// Counts the disk, and if the session has gone over, ends every job: there is no telling which one wrote it.
    pub async fn check_disk(&self) -> bool {
        if self.has_processes() && !self.may_be_over().await {
            return false;
        }
        // Only a count of files that stand still is exact. One that is moved during a count can be seen twice.
        let pause = self.pause().await;
        let survey = self.survey(Wanted { files: true, writes: true, ..Wanted::default() }).await;
        let disk = self.disk.clone();
        let is_over = blocking(move || disk.check(survey.unlinked_bytes, survey.written_bytes)).await;
        if !is_over {
            if pause.is_complete {
                self.disk.forget_growth();
            }
            return false;
        }
        let jobs = self.all_jobs();
        jobs.iter().for_each(|job| self.cut(job, Outcome::OverLimit, Some(self.out_of_disk())));
        drop(pause);
        for job in &jobs {
            self.until_finished(job).await;
        }
        let disk = self.disk.clone();
        blocking(move || disk.settle()).await;
        true
    }

    /// Counts while the processes go on, and gives up on that once they may have written all that was left.
    async fn may_be_over(&self) -> bool {
        let survey = self.survey(Wanted { files: true, writes: true, ..Wanted::default() }).await;
        // Without a figure for its writes, the growth is as likely another's, and a quick count tells without a pause.
        let is_worth_pausing = survey.written_bytes > 0 || self.disk.last_count_took() > SHORTEST_SLEEP;
        if is_worth_pausing && self.disk.may_be_filled_by(survey.written_bytes) {
            return true;
        }
        let disk = self.disk.clone();
        let count = blocking(move || disk.is_over(survey.unlinked_bytes, survey.written_bytes));
        let outrun = async {
            loop {
                sleep(SHORTEST_SLEEP).await;
                if self.disk.poll() == 0 {
                    let survey = self.survey(Wanted { writes: true, ..Wanted::default() }).await;
                    if self.disk.may_be_filled_by(survey.written_bytes) {
                        return true;
                    }
                }
            }
        };
        tokio::select! {
            biased;
            is_over = count => is_over,
            is_outrun = outrun => is_outrun,
        }
    }

    pub fn out_of_disk(&self) -> Denial {
        Denial::limit("disk", format!("the session went past its disk limit of {}", self.policy().limits.disk))
            .hint("delete files in the workspace, $HOME or /tmp, or raise `disk` under [limits] in a policy")
    }
}
