//! The tasks that the guest is attached to. Most are let go at their first stop.

use std::collections::HashSet;

use crate::sys::ptrace;

#[derive(Default)]
pub struct Tracer {
    attached: HashSet<i32>,
    /// These stay attached, so that they stop as they exit.
    followed: HashSet<i32>,
}

impl Tracer {
    /// Returns whether the task is now attached.
    pub fn attach(&mut self, tid: i32) -> bool {
        self.attached.contains(&tid) || (ptrace::seize(tid).is_ok() && self.attached.insert(tid))
    }

    pub fn follow(&mut self, pid: i32) -> bool {
        self.attach(pid) && self.followed.insert(pid)
    }

    /// Lets a task go on from a stop, as if it had not been traced.
    pub fn resume(&mut self, tid: i32, signal: i32, event: i32) {
        let delivered = if event == 0 { signal } else { 0 };
        if event == ptrace::EVENT_EXIT || !self.followed.contains(&tid) {
            self.forget(tid);
            let _ = ptrace::detach(tid, delivered);
        } else if event == ptrace::EVENT_STOP && signal != libc::SIGTRAP {
            let _ = ptrace::stay_stopped(tid);
        } else {
            let _ = ptrace::proceed(tid, delivered);
        }
    }

    pub fn forget(&mut self, tid: i32) {
        self.attached.remove(&tid);
        self.followed.remove(&tid);
    }
}
