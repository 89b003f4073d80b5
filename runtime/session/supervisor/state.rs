//! What the tasks of a supervisor share.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{Mutex, Notify, watch};

use super::approvals::Approvals;
use super::channel::Channel;
use super::descriptors::Descriptors;
use super::disk::Disk;
use super::guest::GuestState;
use super::job::{Denials, Job};
use super::network::Connections;
use super::notify::Notifier;
use super::open::OpenCalls;
use super::recorder::Recorder;
use crate::error::{Error, Result};
use crate::policy::{Denial, Ledger, Policy};
use crate::sandbox::Container;
use crate::session::Session;
pub use crate::session::blocking;
use crate::session::protocol::Live;
use crate::session::stored::stopped;
use crate::store::Store;
use crate::text::Text;
use crate::trace::{CallId, Header, Meters, Standing};
use crate::workspace::Workspace;

pub struct Supervisor {
    pub session: Session,
    pub header: Header,
    /// The header's, under the ceilings as they are now.
    pub policy: RefCell<Rc<Policy>>,
    /// Its slots under the ceilings, and its leases. They are given up at the stop.
    pub holdings: RefCell<Vec<std::os::fd::OwnedFd>>,
    /// Whether the workspace is read-only for want of an approved plan.
    pub is_held: Cell<bool>,
    pub only_saves: bool,
    pub approvals: Approvals,
    pub connections: Connections,
    pub notifier: Notifier,
    /// The paths that are read-only mounts.
    pub protected: Vec<Text>,
    pub store: Arc<Store>,
    pub recorder: Recorder,
    pub descriptors: Descriptors,
    pub container: Container,
    pub guest: Channel,
    /// Held from a checkpoint until its step is recorded, so that steps and trees stay in order.
    pub workspace: Arc<Mutex<Workspace>>,
    pub disk: Arc<Disk>,
    /// The calls that have processes.
    pub jobs: watch::Sender<BTreeMap<CallId, Rc<Job>>>,
    pub open: watch::Sender<OpenCalls>,
    pub between_calls: BetweenCalls,
    pub guest_state: GuestState,
    /// The uid that commands see.
    pub inner_uid: u32,
    /// Files that were given another name since the last checkpoint.
    pub linked: RefCell<HashSet<Text>>,
    pub clocks: Clocks,
    /// How often the session was seen at its process limit, where no cgroup counts that.
    pub crowded: Cell<u64>,
    /// Told whenever a client has been served.
    pub activity: Notify,
    /// Told whenever the trace grows.
    pub recorded: Notify,
    pub phase: watch::Sender<Phase>,
}

/// What jobs have done since their calls ended.
#[derive(Default)]
pub struct BetweenCalls {
    pub has_processes: Cell<bool>,
    pub denials: Denials,
}

#[derive(Clone)]
pub enum Phase {
    Running,
    Stopping {
        reason: String,
        durably: bool,
    },
    /// Something that the promises rest on has failed, so nothing more may run.
    Failing(Error),
    Stopped(Result<Box<Standing>>),
}

pub struct Clocks {
    pub before: Meters,
    pub began: Instant,
    /// The guest's latest figure for this container.
    pub cpu_ms: Cell<u64>,
}

impl Supervisor {
    pub fn policy(&self) -> Rc<Policy> {
        self.policy.borrow().clone()
    }

    /// Makes sure that what a call's process has done ends up in some step.
    pub fn note_activity(&self, call: Option<CallId>) {
        if !self.is_open(call) {
            self.between_calls.has_processes.set(true);
        }
    }

    pub fn note_denial(&self, call: Option<CallId>, pid: i32, denial: Denial) {
        match call.and_then(|call| self.job(call)).filter(|_| self.is_open(call)) {
            Some(job) => job.denials.add(pid.max(1), denial),
            None => self.between_calls.denials.add(pid.max(1), denial),
        }
    }

    fn is_open(&self, call: Option<CallId>) -> bool {
        call.is_some_and(|call| self.recorder.progress().open.contains_key(&call))
    }

    /// Ends every process at once and stops the session. Returns the error for its caller to report.
    pub fn fail(&self, error: Error) -> Error {
        self.container.kill();
        // A frozen guest dies only when it is thawed, and nothing may wait for that.
        self.guest.close();
        let name = &self.session.name;
        let error =
            error.hint(format!("the session has stopped, and its steps are kept; `pinfold resume {name}` goes on"));
        self.phase.send_if_modified(|phase| {
            let is_first = matches!(phase, Phase::Running | Phase::Stopping { .. });
            if is_first {
                tracing::error!("{error}");
                *phase = Phase::Failing(error.clone());
            }
            is_first
        });
        error
    }

    pub fn failure(&self) -> Option<Error> {
        match &*self.phase.borrow() {
            Phase::Failing(error) => Some(error.clone()),
            _ => None,
        }
    }

    pub fn request_stop(&self, reason: &str, durably: bool) {
        self.phase.send_modify(|phase| match phase {
            Phase::Running => *phase = Phase::Stopping { reason: reason.into(), durably },
            Phase::Stopping { durably: already, .. } => *already |= durably,
            _ => {}
        });
    }

    pub fn is_running(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Running)
    }

    pub fn check_running(&self) -> Result<()> {
        match &*self.phase.borrow() {
            Phase::Running if !self.only_saves => Ok(()),
            Phase::Failing(error) => Err(error.clone()),
            Phase::Stopping { reason, .. } => Err(stopped(&self.session.name, Some(reason))),
            _ => Err(stopped(&self.session.name, None)),
        }
    }

    pub fn meters(&self) -> Meters {
        let Clocks { before, began, cpu_ms } = &self.clocks;
        let cpu_ms = self.container.cgroups.cpu_time().map_or(cpu_ms.get(), |time| time.as_millis() as u64);
        Meters {
            wall_ms: before.wall_ms + began.elapsed().as_millis() as u64,
            cpu_ms: before.cpu_ms.saturating_add(cpu_ms),
            stored_bytes: self.disk.stored(),
        }
    }

    /// The ledger, with its clocks read now.
    pub fn ledger<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        self.recorder.advance(self.meters());
        read(&self.recorder.progress().standing.ledger)
    }

    pub fn standing(&self) -> Standing {
        self.ledger(|_| ());
        self.recorder.progress().standing.clone()
    }

    pub fn live(&self, standing: Standing) -> Live {
        let notified = self.workspace.try_lock().map_or(true, |workspace| workspace.is_notified());
        Live {
            standing,
            limits: self.policy().limits,
            pid: std::process::id(),
            jobs: self.jobs.borrow().len(),
            notified,
        }
    }

    pub fn job(&self, call: CallId) -> Option<Rc<Job>> {
        self.jobs.borrow().get(&call).cloned()
    }

    pub fn has_processes(&self) -> bool {
        self.jobs.borrow().values().any(|job| !job.is_finished())
    }

    pub fn all_jobs(&self) -> Vec<Rc<Job>> {
        self.jobs.borrow().values().cloned().collect()
    }
}
