//! Holds every process still, for a rollback. SIGSTOP would do that too, but their parents would see
//! it, and a shell would lose its foreground job.

use std::collections::HashMap;

use super::census::{self, Status};
use super::gate::Tracer;
use crate::sys::process::Event;
use crate::sys::ptrace;

/// Each task that has been asked to stop, and its stop once that has come.
#[derive(Default)]
pub struct Pause(HashMap<i32, Option<Event>>);

impl Pause {
    /// Keeps a stop for later. Returns whether it did.
    pub fn keeps(&mut self, tid: i32, event: Event) -> bool {
        let is_stop = !event.has_ended();
        if is_stop {
            self.0.insert(tid, Some(event))
        } else {
            self.0.remove(&tid)
        };
        is_stop
    }

    /// Asks every new task to stop. Returns whether all are still. `is_held` knows those that are
    /// waiting for the guest, and so can't stop and can't go on.
    pub fn tighten(&mut self, tracer: &mut Tracer, is_held: impl Fn(i32) -> bool) -> bool {
        let mut are_still = true;
        for tid in census::members().flat_map(|member| census::threads(member.pid)) {
            match self.0.get(&tid) {
                Some(Some(_)) => {}
                _ if Status::of(tid).is_none_or(|status| status.state == b'Z') => {}
                Some(None) => are_still &= is_held(tid) || waits_for_vfork(tid),
                None => {
                    are_still = false;
                    if tracer.attach(tid) && ptrace::interrupt(tid).is_ok() {
                        self.0.insert(tid, None);
                    }
                }
            }
        }
        are_still
    }

    /// The stops that were kept.
    pub fn end(self) -> impl Iterator<Item = (i32, Event)> {
        self.0.into_iter().filter_map(|(tid, event)| Some((tid, event?)))
    }
}

/// Such a parent sleeps until its child, which has been stopped, goes on.
fn waits_for_vfork(tid: i32) -> bool {
    let syscall = std::fs::read_to_string(format!("/proc/{tid}/syscall")).unwrap_or_default();
    let is_fork =
        syscall.split(' ').next().and_then(|number| number.parse().ok()).is_some_and(super::syscalls::is_fork);
    is_fork && Status::of(tid).is_some_and(|status| status.state == b'D')
}
