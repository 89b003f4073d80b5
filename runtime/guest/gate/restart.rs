//! Keeps signals from failing a held syscall.
//!
//! Until the guest has received a held syscall, a signal interrupts it, and a handler without `SA_RESTART` then gets
//! `EINTR` from a call that never gives that outside. A tracer sees the signal first, and can have the call restarted.
//! Tracing every process would slow every fork, so a process is traced from when it is known that signals will come:
//! it sets a short timer, another is about to signal it, or it handles SIGCHLD in that way.

use super::lineage::Place;
use crate::guest::census::{self, Status};
use crate::guest::task::Task;
use crate::sys::seccomp::Notification;

/// Shells whose SIGCHLD handler does not restart calls, as `/proc` names them. They start most commands, and mostly just
/// wait for them, so they are traced only once they have a background job.
const INTERRUPTED_SHELLS: [&[u8]; 3] = [b"sh", b"dash", b"ash"];

/// The process that a `setitimer` or a `timer_settime` will signal soon, or again and again. `setting` is the position
/// of its new setting.
pub fn timer_target(held: &Notification, setting: usize) -> Option<i32> {
    // Both kinds of setting are an interval and then a first delay, each as seconds and a fraction.
    let [interval, interval_fraction, delay, delay_fraction] = Task::new(held.tid).words(held.args[setting]).ok()?;
    let repeats = interval != 0 || interval_fraction != 0;
    let is_soon = delay == 0 && delay_fraction != 0;
    (repeats || is_soon).then_some(held.tid)
}

/// The processes that a `kill` or its like is for, and that have a handler. `signal` is the position of the signal.
pub fn signal_targets(held: &Notification, signal: usize) -> Vec<i32> {
    let group_of = |pid| Status::of(pid).map(|status| status.group);
    let in_group = |group| census::members().map(|member| member.pid).filter(|&pid| group_of(pid) == group).collect();
    let mut targets: Vec<_> = match held.args[0] as i32 {
        0 => in_group(group_of(held.tid)),
        -1 => census::members().map(|member| member.pid).collect(),
        group @ ..0 => in_group(Some(group.saturating_neg())),
        pid => census::member(pid).map(|member| member.pid).into_iter().collect(),
    };
    targets.retain(|&pid| census::catches(pid, held.args[signal] as i32));
    targets
}

/// The process whose `rt_sigaction` for SIGCHLD sets a handler that does not restart calls.
pub fn handler_target(held: &Notification) -> Option<i32> {
    let [handler, flags] = Task::new(held.tid).words(held.args[1]).ok()?;
    let interrupts = handler > libc::SIG_IGN as u64 && flags & libc::SA_RESTART as u64 == 0;
    (interrupts && !is_interrupted_shell(held.tid)).then_some(held.tid)
}

/// The shell that will get SIGCHLD from this exec's process while it goes on with its script.
pub fn background_shell(place: &Place) -> Option<i32> {
    (place.is_background && is_interrupted_shell(place.ppid)).then_some(place.ppid)
}

fn is_interrupted_shell(pid: i32) -> bool {
    let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    INTERRUPTED_SHELLS.contains(&name.trim_ascii_end())
}
