//! Orders to the guest, and waits for it. Each wait has a bound, past which the session stops.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::{MutexGuard, oneshot};

use super::job::Job;
use super::state::Supervisor;
use crate::error::Error;
use crate::guest::protocol::{Order, Survey, Wanted};
use crate::policy::Denial;
use crate::trace::{Backend, Outcome, Peer};

/// A guest that says nothing for this many seconds, though it is asked each second, can't hold the limits.
const MOST_SILENT_SECONDS: u32 = 15;
/// For a guest that does answer. Processes that are writing to a slow disk take a while to die.
const MOST_SECONDS: u32 = 120;

/// Who is waiting for the guest to answer, in the order that they asked.
pub type Askers<T> = RefCell<VecDeque<oneshot::Sender<T>>>;

#[derive(Default)]
pub struct GuestState {
    pub survey: Askers<Survey>,
    pub pause: Askers<bool>,
    pub peer: Askers<Peer>,
    pub socket: Askers<Option<std::os::fd::OwnedFd>>,
    pub reports: Cell<u64>,
    pub has_gone: Cell<bool>,
    /// Held during a pause.
    pausing: tokio::sync::Mutex<()>,
}

/// The session's processes go on when this is dropped.
pub struct Pause<'a> {
    supervisor: &'a Supervisor,
    /// False if some process could not be stopped, as when a debugger has it.
    pub is_complete: bool,
    _turn: MutexGuard<'a, ()>,
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.supervisor.order(&Order::Resume);
    }
}

impl Supervisor {
    pub fn order(&self, order: &Order) {
        self.guest.send(order, &[]);
    }

    /// Waits for something that the guest must bring about. `None` means that the session has failed.
    pub async fn wait_for_guest<T>(&self, event: impl Future<Output = T>) -> Option<T> {
        let (mut event, mut silent) = (std::pin::pin!(event), 0);
        // Seconds are counted and not read from the clock, so that a supervisor that was itself held up blames nobody.
        for _ in 0..MOST_SECONDS {
            if self.guest_state.has_gone.get() {
                return None;
            }
            let reports = self.guest_state.reports.get();
            if let Ok(happened) = tokio::time::timeout(Duration::from_secs(1), &mut event).await {
                return Some(happened);
            }
            silent = if self.guest_state.reports.get() == reports { silent + 1 } else { 0 };
            if silent == MOST_SILENT_SECONDS {
                let cause = if self.header.backend == Backend::Docker { "; it may have been paused" } else { "" };
                self.fail(Error::new(format!("the container has stopped answering{cause}")));
                return None;
            }
            self.order(&Order::Ping);
        }
        self.fail(Error::new("the container's processes are stuck, and can't be ended or examined"));
        None
    }

    pub async fn ask_guest<T: Default>(&self, askers: &Askers<T>, order: &Order) -> T {
        let (sender, answer) = oneshot::channel();
        askers.borrow_mut().push_back(sender);
        self.order(order);
        self.wait_for_guest(answer).await.and_then(Result::ok).unwrap_or_default()
    }

    /// Asks the guest about the processes. With none, or no guest, there is nothing to tell.
    pub async fn survey(&self, wanted: Wanted) -> Survey {
        if !self.has_processes() {
            return Survey::default();
        }
        self.ask_guest(&self.guest_state.survey, &Order::Survey(wanted)).await
    }

    /// Holds every process still, and keeps new calls from starting.
    pub async fn pause(&self) -> Pause<'_> {
        let turn = self.guest_state.pausing.lock().await;
        let mut pause = Pause { supervisor: self, is_complete: true, _turn: turn };
        if self.has_processes() {
            pause.is_complete = self.ask_guest(&self.guest_state.pause, &Order::Pause).await;
        }
        pause
    }

    pub async fn until_resumed(&self) {
        drop(self.guest_state.pausing.lock().await);
    }

    /// Ends every process of a job. A limit gives them no time to tidy up.
    pub fn cut(&self, job: &Job, outcome: Outcome, why: Option<Denial>) {
        if job.is_finished() {
            return;
        }
        job.state.send_modify(|state| state.cut = state.cut.or(Some(outcome)));
        if let Some(denial) = why {
            job.denials.add_own(denial);
        }
        let gently = !matches!(outcome, Outcome::OverLimit | Outcome::OverBudget);
        self.order(&Order::End { call: job.call, gently });
    }

    /// Waits for a job that has been cut.
    pub async fn until_finished(&self, job: &Job) {
        if self.wait_for_guest(job.until(|state| state.finished)).await.is_none() {
            job.give_up();
        }
    }

    /// Cuts every job, and waits for them.
    pub async fn end_jobs(&self, outcome: Outcome, why: Option<Denial>) {
        let jobs = self.all_jobs();
        jobs.iter().for_each(|job| self.cut(job, outcome, why.clone()));
        for job in &jobs {
            self.until_finished(job).await;
        }
    }
}
