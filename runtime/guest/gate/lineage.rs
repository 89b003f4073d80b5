//! Which exec started which.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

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
    /// Each call's first exec and its process. It stands in for the ancestors of an orphan.
    firsts: HashMap<CallId, (u64, i32)>,
    next_prune: usize,
    /// The last parent that was found, with a handle that tells whether it still has its pid.
    last_parent: Option<(i32, OwnedFd)>,
}

pub struct Place {
    pub ppid: i32,
    /// Its process group, unless that is the group of the call's first process.
    pub group: Option<i32>,
    /// Whether this is the process that the call began with.
    pub is_first: bool,
    /// Whether it ignores SIGINT and SIGQUIT, as a script makes a command that it starts with `&` do.
    pub is_background: bool,
    pub started: u64,
    pub parent: Option<u64>,
    pub parent_command: Option<String>,
    pub paid: Vec<(String, FileId)>,
}

impl Lineage {
    pub fn place(&mut self, call: CallId, tid: i32) -> Place {
        let status = Status::of(tid).unwrap_or_default();
        let Status { ppid, group, started, .. } = status;
        let own = self.by_pid.get(&tid).is_some_and(|exec| exec.started == started).then_some(tid);
        let parent = own.or_else(|| self.nearest_with_exec(ppid)).and_then(|pid| self.by_pid.get(&pid));
        let own = parent.filter(|_| own.is_some());
        Place {
            ppid,
            group: Some(group).filter(|&group| self.firsts.get(&call).is_some_and(|&(_, first)| first != group)),
            is_first: self.firsts.get(&call).is_none_or(|&(_, first)| first == tid),
            is_background: status.ignores(libc::SIGINT) && status.ignores(libc::SIGQUIT),
            started,
            parent: parent.map(|exec| exec.id).or(self.firsts.get(&call).map(|&(id, _)| id)),
            parent_command: parent.map(|exec| exec.command.clone()),
            paid: own.map(|exec| exec.paid.clone()).unwrap_or_default(),
        }
    }

    /// The first process from `pid` upwards that has made an exec.
    fn nearest_with_exec(&mut self, mut pid: i32) -> Option<i32> {
        // One shell starts most commands, and reading /proc for it each time is slow.
        let has_ended =
            |handle: &OwnedFd| poll(&mut [PollFd::new(handle, PollFlags::IN)], Some(&Timespec::default())) != Ok(0);
        if self.last_parent.as_ref().is_some_and(|(last, handle)| *last == pid && !has_ended(handle)) {
            return Some(pid);
        }
        while pid > 1 {
            let status = Status::of(pid)?;
            if self.by_pid.get(&pid).is_some_and(|exec| exec.started == status.started) {
                self.last_parent =
                    pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok().map(|handle| (pid, handle));
                return Some(pid);
            }
            pid = status.ppid;
        }
        None
    }

    pub fn add(&mut self, call: CallId, pid: i32, id: u64, argv: &[Text], place: Place) {
        if self.by_pid.len() >= self.next_prune.max(PRUNE_AT) {
            self.by_pid.retain(|&pid, _| crate::sys::process::signal(pid, 0).is_ok());
            self.next_prune = 2 * self.by_pid.len();
        }
        self.firsts.entry(call).or_insert((id, pid));
        self.by_pid.insert(
            pid,
            Exec { id, started: place.started, command: crate::text::command_line(argv), paid: place.paid },
        );
    }

    pub fn forget(&mut self, call: CallId) {
        self.firsts.remove(&call);
        if self.firsts.is_empty() {
            *self = Self::default();
        }
    }
}
