//! Holds every process still, for a rollback or a count of the disk. SIGSTOP would do that too, but their parents would see
//! it, and a shell would lose its foreground job.

use std::collections::HashMap;

use super::census::{self, Status};
use super::gate::Tracer;
use crate::sys::process::Event;
use crate::sys::ptrace;

#[derive(Default)]
pub struct Pause {
    /// Each task that has been asked to stop, and its stop once that has come.
    stops: HashMap<i32, Option<Event>>,
    /// Whether some task is a debugger's, and so will never stop.
    pub has_debugger: bool,
}

impl Pause {
    /// Keeps a stop for later. Returns whether it did.
    pub fn keeps(&mut self, tid: i32, event: Event) -> bool {
        // A task that is leaving writes nothing more, and whoever killed it is waiting.
        let is_kept = !event.has_ended() && !matches!(event, Event::Stopped { ptrace_event: ptrace::EVENT_EXIT, .. });
        if is_kept {
            self.stops.insert(tid, Some(event));
        } else {
            self.stops.remove(&tid);
        }
        is_kept
    }

    /// Asks every new task to stop. Returns whether all that can be are still. `is_held` knows those that are
    /// waiting for the guest, and so can't stop and can't go on.
    pub fn tighten(&mut self, tracer: &mut Tracer, is_held: impl Fn(i32) -> bool) -> bool {
        let mut are_still = true;
        for tid in census::members().flat_map(|member| census::threads(member.pid)) {
            match self.stops.get(&tid) {
                Some(Some(_)) => {}
                _ if Status::of(tid).is_none_or(|status| status.state == b'Z') => {}
                Some(None) => are_still &= is_held(tid) || waits_for_vfork(tid),
                None if census::has_debugger(tid) => self.has_debugger = true,
                None => {
                    are_still = false;
                    if tracer.attach(tid) && ptrace::interrupt(tid).is_ok() {
                        self.stops.insert(tid, None);
                    }
                }
            }
        }
        are_still
    }

    /// The stops that were kept.
    pub fn end(self) -> impl Iterator<Item = (i32, Event)> {
        self.stops.into_iter().filter_map(|(tid, event)| Some((tid, event?)))
    }
}

/// Such a parent sleeps until its child, which has been stopped, goes on.
fn waits_for_vfork(tid: i32) -> bool {
    let syscall = std::fs::read_to_string(format!("/proc/{tid}/syscall")).unwrap_or_default();
    let is_fork =
        syscall.split(' ').next().and_then(|number| number.parse().ok()).is_some_and(super::syscalls::is_fork);
    is_fork && Status::of(tid).is_some_and(|status| status.state == b'D')
}
