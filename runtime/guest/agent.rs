//! The calls that an agent makes by launching commands.
//!
//! A call's first process is the agent's child, not the guest's, so it is traced until it exits. It is
//! held there until its step is recorded, and only then does the agent learn that it has ended.

use std::collections::{BTreeMap, HashSet};

use super::census::{self, Member, Status};
use super::gate::Tracer;
use super::protocol::Report;
use crate::sys::process::{self, Event};
use crate::sys::ptrace;
use crate::trace::{CallId, Ending, Usage};

#[derive(Default)]
pub struct AgentCalls(BTreeMap<CallId, AgentCall>);

struct AgentCall {
    job: CallId,
    /// The process group of a shell's pipeline.
    pipeline: Option<i32>,
    running: HashSet<i32>,
    /// The process that is held at its exit.
    held: Option<i32>,
}

impl AgentCalls {
    /// Makes `pid` the first process of `call`, along with the rest of `pipeline`, a process group.
    /// Returns whether that worked.
    pub fn begin(&mut self, tracer: &mut Tracer, job: CallId, call: CallId, pid: i32, pipeline: Option<i32>) -> bool {
        let mut join = |pid: i32| census::mark(pid, job, call).is_ok() && tracer.follow(pid);
        if !join(pid) {
            return false;
        }
        let is_beside = |member: &Member| {
            member.call == job && Status::of(member.pid).is_some_and(|status| Some(status.group) == pipeline)
        };
        let others = pipeline
            .iter()
            .flat_map(|_| census::members())
            .filter(is_beside)
            .map(|member| member.pid)
            .filter(|&other| join(other));
        self.0.insert(call, AgentCall { job, pipeline, running: others.chain([pid]).collect(), held: None });
        true
    }

    /// Adds a process to the open call of its pipeline, if there is one. A shell can still be forking the last commands
    /// when the first have begun the call.
    pub fn join(&mut self, tracer: &mut Tracer, job: CallId, pid: i32, pipeline: i32) -> Option<CallId> {
        let is_open = |call: &AgentCall| call.job == job && call.pipeline == Some(pipeline) && !call.running.is_empty();
        let (&id, call) = self.0.iter_mut().find(|(_, call)| is_open(call))?;
        if census::mark(pid, job, id).is_err() || !tracer.follow(pid) {
            return None;
        }
        call.running.insert(pid);
        Some(id)
    }

    pub fn is_held(&self, pid: i32) -> bool {
        self.0.values().any(|call| call.held == Some(pid))
    }

    /// The report to send, if this event ends a call. The process stays stopped if [`Self::is_held`] then says so.
    pub fn observe(&mut self, pid: i32, event: Event, may_hold: impl Fn(CallId) -> bool) -> Option<Report> {
        let is_leaving = matches!(event, Event::Stopped { ptrace_event: ptrace::EVENT_EXIT, .. });
        let (&id, call) = self.0.iter_mut().find(|(_, call)| call.running.contains(&pid))?;
        let ending = ending(if is_leaving {
            Event::from_status(ptrace::event_message(pid).unwrap_or(libc::SIGKILL))
        } else {
            event
        })?;
        call.running.remove(&pid);
        if !call.running.is_empty() {
            return None;
        }
        call.held = Some(pid).filter(|_| is_leaving && may_hold(call.job));
        let usage = Usage {
            cpu_ms: Status::of(pid).map_or(0, |status| census::ticks_to_millis(status.cpu_ticks)) as f64,
            peak_memory: 0,
        };
        Some(ended(id, ending, usage))
    }

    pub fn release(&mut self, tracer: &mut Tracer, call: CallId) {
        if let Some(pid) = self.0.remove(&call).and_then(|call| call.held) {
            tracer.resume(pid, 0, ptrace::EVENT_EXIT);
        }
    }

    /// Lets go of everything that is held for a job that is being ended.
    pub fn release_job(&mut self, tracer: &mut Tracer, job: CallId) {
        for pid in self.0.values_mut().filter(|call| call.job == job).filter_map(|call| call.held.take()) {
            tracer.resume(pid, 0, ptrace::EVENT_EXIT);
        }
    }

    pub fn warn(call: CallId) {
        census::members()
            .filter(|member| member.call == call)
            .for_each(|member| drop(process::signal(member.pid, libc::SIGTERM)));
    }

    /// Kills every process of a call, going round until none is new.
    pub fn kill(call: CallId) {
        const MOST_ROUNDS: usize = 1000;
        let mut killed = HashSet::new();
        for _ in 0..MOST_ROUNDS {
            let new = census::members().filter(|member| member.call == call && killed.insert(member.pid));
            if new.inspect(|member| drop(process::signal(member.pid, libc::SIGKILL))).count() == 0 {
                break;
            }
        }
    }
}

/// What an agent's call leaves running is part of the agent's own job.
pub fn ended(call: CallId, ending: Ending, usage: Usage) -> Report {
    Report::Exited { call, ending, usage, leftovers: false, all_cpu_ms: 0 }
}

/// `None` for a stop.
pub fn ending(event: Event) -> Option<Ending> {
    match event {
        Event::Exited(status) => Some(Ending::exited(status)),
        Event::Killed(signal) => Some(Ending::signaled(signal)),
        Event::Stopped { .. } => None,
    }
}
