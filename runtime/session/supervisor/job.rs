//! The supervisor's picture of a call's processes.

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::rc::Weak;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::capture::Capture;
use super::channel::Channel;
use crate::error::Error;
use crate::policy::{Denial, DenialKind, Span, Tool};
use crate::text::Text;
use crate::trace::{Call, CallId, Ending, Outcome, Usage};

/// The trace has every refusal; an answer has this many.
const MOST_DENIALS: usize = 100;

pub struct Job {
    pub call: CallId,
    pub tool: Tool,
    /// The agent that launched it.
    pub agent: Option<CallId>,
    pub argv: Vec<Text>,
    pub state: watch::Sender<JobState>,
    /// Standard output and error.
    pub output: [RefCell<Capture>; 2],
    pub denials: Denials,
    /// Whoever is waiting for its answer.
    pub client: RefCell<Weak<Channel>>,
    /// As it was when the call began.
    pub before: Pressure,
    began: Instant,
}

/// How often the session has met its memory and process limits.
#[derive(Clone, Copy)]
pub struct Pressure {
    pub memory_kills: u64,
    pub refused_forks: u64,
}

#[derive(Default)]
pub struct JobState {
    /// The far ends of its standard streams, until they are taken.
    pub streams: Option<[OwnedFd; 3]>,
    pub not_started: Option<Error>,
    /// Whether the gate let the command itself start, or the outcome if not, once that is known.
    pub launched: Option<Result<(), Outcome>>,
    pub exit: Option<(Ending, Usage)>,
    /// No process is left.
    pub finished: bool,
    /// Why Pinfold ended it.
    pub cut: Option<Outcome>,
    /// How many of its processes wait for a person, and since when any has.
    waiting: Option<(usize, Instant)>,
    waited: Duration,
}

impl JobState {
    pub fn hold(&mut self) {
        self.waiting.get_or_insert((0, Instant::now())).0 += 1;
    }

    pub fn unhold(&mut self) {
        match self.waiting.take() {
            Some((1, since)) => self.waited += since.elapsed(),
            waiting => self.waiting = waiting.map(|(count, since)| (count - 1, since)),
        }
    }
}

impl Job {
    pub fn new(call: &Call, most_output: usize, before: Pressure) -> Self {
        let output = [(); 2].map(|()| RefCell::new(Capture::new(most_output)));
        Self {
            call: call.call,
            tool: call.tool,
            agent: call.agent,
            argv: call.argv.clone(),
            state: watch::Sender::default(),
            output,
            denials: Denials::default(),
            client: RefCell::default(),
            before,
            began: Instant::now(),
        }
    }

    pub async fn until(&self, condition: impl Fn(&JobState) -> bool) {
        let _ = self.state.subscribe().wait_for(condition).await;
    }

    /// Waits until it has run for `timeout`. The time that it waits for a person does not count.
    pub async fn expiry(&self, timeout: Option<Span>) {
        let Some(timeout) = timeout else { return std::future::pending().await };
        loop {
            self.until(|state| state.waiting.is_none()).await;
            let waited = self.state.borrow().waited;
            tokio::time::sleep((timeout.0 + waited).saturating_sub(self.began.elapsed())).await;
            if self.state.borrow().waiting.is_none() && self.state.borrow().waited == waited {
                return;
            }
        }
    }

    pub fn is_finished(&self) -> bool {
        self.state.borrow().finished
    }

    /// For a job whose container has gone, or no longer answers.
    pub fn give_up(&self) {
        self.state.send_if_modified(|state| {
            if !state.finished {
                state.cut = state.cut.or(Some(Outcome::Interrupted));
            }
            !std::mem::replace(&mut state.finished, true)
        });
    }

    pub fn usage(&self) -> Usage {
        self.state.borrow().exit.map(|(_, usage)| usage).unwrap_or_default()
    }

    /// How it has ended so far.
    pub fn ending(&self) -> Ending {
        let state = self.state.borrow();
        match (state.cut, state.exit) {
            (Some(outcome), _) => Ending::imposed(outcome),
            (_, Some(_)) if let Some(Err(outcome)) = state.launched => Ending::imposed(outcome),
            (_, Some((ending, _))) => ending,
            (_, None) => Ending::imposed(Outcome::Running),
        }
    }
}

/// Refusals that have yet to be reported.
#[derive(Default)]
pub struct Denials(RefCell<Vec<(i32, Denial)>>);

impl Denials {
    /// A shell that is refused tries the next folder on its PATH, so one process is listed once for a refusal.
    pub fn add(&self, pid: i32, denial: Denial) {
        let mut denials = self.0.borrow_mut();
        let entry = (pid, denial);
        if (denials.len() < MOST_DENIALS || pid == 0) && !denials.contains(&entry) {
            denials.push(entry);
        }
    }

    /// One that is about the call as a whole.
    pub fn add_own(&self, denial: Denial) {
        self.add(0, denial);
    }

    pub fn any(&self, kind: DenialKind, subject: &str) -> bool {
        self.0.borrow().iter().any(|(_, denial)| denial.kind == kind && denial.subject == subject)
    }

    pub fn take(&self) -> Vec<Denial> {
        self.0.take().into_iter().map(|(_, denial)| denial).collect()
    }
}
