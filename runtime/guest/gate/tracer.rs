//! The tasks that the guest is attached to. Most are let go at their first stop.

use std::collections::HashSet;

use crate::guest::{census, syscalls};
use crate::sys::ptrace;

#[derive(Default)]
pub struct Tracer {
    attached: HashSet<i32>,
    /// These stay attached, so that they stop as they exit.
    followed: HashSet<i32>,
    /// These stay attached until their next exec, as do the threads that they make. See [`super::restart`].
    restarted: HashSet<i32>,
}

impl Tracer {
    /// Returns whether the task is now attached.
    pub fn attach(&mut self, tid: i32) -> bool {
        self.attached.contains(&tid) || (ptrace::seize(tid, 0).is_ok() && self.attached.insert(tid))
    }

    pub fn follow(&mut self, pid: i32) -> bool {
        self.attach(pid) && self.followed.insert(pid)
    }

    pub fn restart_calls_of(&mut self, tid: i32) {
        if self.attached.contains(&tid) || ptrace::seize(tid, ptrace::NEW_THREADS).is_ok() {
            self.attached.insert(tid);
            self.restarted.insert(tid);
        }
    }

    pub fn restarts_calls_of(&self, tid: i32) -> bool {
        self.restarted.contains(&tid)
    }

    /// Lets a task go on from a stop, as if it had not been traced.
    pub fn resume(&mut self, tid: i32, signal: i32, event: i32) {
        let delivered = if event == 0 { signal } else { 0 };
        if event == ptrace::EVENT_EXEC {
            self.restarted.remove(&tid);
        } else if self.is_new_thread(tid) {
            self.attached.insert(tid);
            self.restarted.insert(tid);
        }
        if delivered != 0 && self.restarted.contains(&tid) {
            let _ = ptrace::restart_if_interrupted(tid, |syscall| syscalls::held(syscall).is_some());
            // It may have been attached for another reason, without this.
            let _ = ptrace::set_options(tid, ptrace::NEW_THREADS);
        }
        if event == ptrace::EVENT_EXIT || !(self.followed.contains(&tid) || self.restarted.contains(&tid)) {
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
        self.restarted.remove(&tid);
    }

    /// Whether the kernel has attached it, as a thread of a process whose calls are restarted.
    fn is_new_thread(&self, tid: i32) -> bool {
        !self.attached.contains(&tid) && census::process_of(tid).is_some_and(|pid| self.restarted.contains(&pid))
    }
}
