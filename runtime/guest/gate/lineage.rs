//! Which exec started which.

use std::collections::HashMap;

use super::locate::FileId;
use crate::guest::census::Status;
use crate::text::Text;
use crate::trace::CallId;

/// Past this many, the execs of processes that have ended are forgotten.
const PRUNE_AT: usize = 1024;

/// A process's latest exec.
pub struct Exec {
    pub id: u64,
    /// When the process began, which tells it from an earlier one with its pid.
    pub started: u64,
    pub command: String,
    /// The counted rules that this process has paid for, and with which file.
    pub paid: Vec<(String, FileId)>,
}

#[derive(Default)]
pub struct Lineage {
    by_pid: HashMap<i32, Exec>,
    /// Each call's first exec, which stands in for the ancestors of an orphan.
    firsts: HashMap<CallId, u64>,
    next_prune: usize,
}

pub struct Place {
    pub ppid: i32,
    pub started: u64,
    pub parent: Option<u64>,
    pub parent_command: Option<String>,
    pub paid: Vec<(String, FileId)>,
}

impl Lineage {
    pub fn place(&self, call: CallId, tid: i32) -> Place {
        let status = Status::of(tid);
        let (ppid, started) = status.as_ref().map_or((0, 0), |status| (status.ppid, status.started));
        let latest = |pid: i32, started: u64| self.by_pid.get(&pid).filter(|exec| exec.started == started);
        let own = latest(tid, started);
        let ancestor = |pid: i32| (pid > 1).then(|| Status::of(pid)).flatten().map(|status| (pid, status));
        let parent = own.or_else(|| {
            std::iter::successors(ancestor(ppid), |(_, status)| ancestor(status.ppid))
                .find_map(|(pid, status)| latest(pid, status.started))
        });
        Place {
            ppid,
            started,
            parent: parent.map(|exec| exec.id).or(self.firsts.get(&call).copied()),
            parent_command: parent.map(|exec| exec.command.clone()),
            paid: own.map(|exec| exec.paid.clone()).unwrap_or_default(),
        }
    }

    pub fn add(&mut self, call: CallId, pid: i32, id: u64, argv: &[Text], place: Place) {
        if self.by_pid.len() >= self.next_prune.max(PRUNE_AT) {
            self.by_pid.retain(|&pid, _| crate::sys::process::signal(pid, 0).is_ok());
            self.next_prune = 2 * self.by_pid.len();
        }
        self.firsts.entry(call).or_insert(id);
        self.by_pid.insert(
            pid,
            Exec { id, started: place.started, command: crate::text::command_line(argv), paid: place.paid },
        );
    }

    pub fn forget(&mut self, call: CallId) {
        self.firsts.remove(&call);
        if self.firsts.is_empty() {
            self.by_pid = HashMap::new();
        }
    }
}
