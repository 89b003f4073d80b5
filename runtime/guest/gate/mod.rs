//! The exec gate. Every exec in the session is held, judged, and then checked again once it has happened.
//!
//! The second check is what closes the race: another thread can rewrite the arguments, or swap the
//! file, after the first. So the task is seized before it goes on, and stops before the new program's
//! first instruction. If it is not then exactly what was judged, it is killed.

mod attempt;
mod catalog;
mod identify;
mod lineage;
mod locate;
mod tracer;

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::BorrowedFd;

use attempt::{Attempt, Expected, OpenedFiles, Request};
use catalog::Catalog;
use identify::Identifier;
use lineage::{Lineage, Place};
use locate::Locator;
pub use tracer::Tracer;

use super::protocol::{Agent, Question, Report, Setup};
use super::task::Task;
use super::uplink::Uplink;
use crate::policy::{Decision, Denial, DenialKind, Program, Verdict};
use crate::store::Id;
use crate::sys::process::{self, Event};
use crate::sys::ptrace;
use crate::sys::seccomp::{Listener, Notification};
use crate::text::{Text, command_line};
use crate::trace::{CallId, Process};

pub struct Gate<'a> {
    pub tracer: Tracer,
    setup: &'a Setup,
    uplink: &'a Uplink,
    locator: Locator,
    catalog: Catalog,
    opened: OpenedFiles,
    lineage: Lineage,
    /// Execs that are under way, by task.
    seized: HashMap<i32, Exec>,
    last_process: u64,
    scripts_sent: HashSet<Id>,
}

/// An exec that is being judged.
pub struct Exec {
    pub job: CallId,
    pub call: CallId,
    pub held: Notification,
    pub argv: Vec<Text>,
    attempt: Attempt,
    place: Place,
    rule: Option<String>,
}

impl Exec {
    pub fn group(&self) -> Option<i32> {
        self.place.group
    }
}

/// An exec that can't go on yet.
pub enum Waiting {
    ForSupervisor(Exec, Question),
    /// Another thread of its process is in the middle of an exec, which waits for every traced
    /// thread to be reaped while it holds the lock that seizing needs.
    ForSibling(Exec),
}

impl<'a> Gate<'a> {
    pub fn new(setup: &'a Setup, uplink: &'a Uplink, workspace: BorrowedFd) -> io::Result<Self> {
        let locator = Locator::new(workspace)?;
        Ok(Self {
            catalog: Catalog::new(setup, &locator),
            tracer: Tracer::default(),
            setup,
            uplink,
            locator,
            opened: OpenedFiles::default(),
            lineage: Lineage::default(),
            seized: HashMap::new(),
            last_process: setup.last_process,
            scripts_sent: HashSet::new(),
        })
    }

    /// Finds out what a held exec would run. One that would fail anyway is failed here.
    pub fn look(&mut self, job: CallId, listener: &Listener, held: Notification, at: bool) -> Option<Exec> {
        let (argv, attempt) = self
            .examine(&held, at)
            .inspect_err(|error| drop(listener.fail(&held, error.raw_os_error().unwrap_or(libc::EACCES))))
            .ok()?;
        Some(Exec { job, call: job, held, argv, attempt, place: self.lineage.place(job, held.tid), rule: None })
    }

    /// Whether an exec that an agent makes outside any call begins one. The agent's own process may
    /// hand over to another program, and still be the agent.
    pub fn opens_call(&self, exec: &Exec, agent: Agent) -> bool {
        let is_named = || {
            self.setup
                .agent_calls
                .iter()
                .any(|rule| exec.attempt.programs.first().is_some_and(|program| program.is_counted_by(rule)))
        };
        !exec.place.is_first && (agent == Agent::Shell || is_named())
    }

    pub fn is_busy(&self) -> bool {
        !self.seized.is_empty()
    }

    pub fn judge(&mut self, listener: &Listener, mut exec: Exec) -> Option<Waiting> {
        if let Some(reason) = exec.attempt.unknowable {
            self.refuse(listener, exec, Decision::Deny, unchecked(reason));
            return None;
        }
        if let Some((verdict, program)) = self.refusal(&exec.attempt) {
            let denial = verdict.denial(program, String::new())?;
            self.refuse(listener, exec, verdict.decision(), denial);
            return None;
        }
        if exec.attempt.expected.is_none() {
            let _ = listener.fail(&exec.held, libc::ENOEXEC);
            return None;
        }
        exec.rule = exec.attempt.programs.first().and_then(|program| self.setup.commands.decide(program).rule());
        let rules = self.unpaid_rules(&mut exec);
        if rules.is_empty() {
            return self.release(listener, exec);
        }
        let subject = command_line(&exec.argv);
        Some(Waiting::ForSupervisor(exec, Question::Count { rules, subject }))
    }

    /// Lets an allowed exec go on, under watch.
    pub fn release(&mut self, listener: &Listener, exec: Exec) -> Option<Waiting> {
        let tid = exec.held.tid;
        let is_sibling =
            |other: &i32| *other != tid && std::fs::exists(format!("/proc/{tid}/task/{other}")).unwrap_or(false);
        if self.seized.keys().any(is_sibling) {
            return Some(Waiting::ForSibling(exec));
        }
        if self.tracer.attach(tid) {
            let _ = listener.proceed(&exec.held);
            // If the exec fails there is no exec stop, and this one takes its place.
            let _ = ptrace::interrupt(tid);
            self.seized.insert(tid, exec);
        } else if self.setup.commands.debug {
            // A debugger has it already.
            let _ = listener.proceed(&exec.held);
            self.record(exec, tid, Decision::Allow, None);
        } else {
            self.refuse(listener, exec, Decision::Deny, unchecked("the process could not be held for checking"));
        }
        None
    }

    pub fn refuse(&mut self, listener: &Listener, exec: Exec, decision: Decision, denial: Denial) {
        if listener.fail(&exec.held, libc::EACCES).is_ok() {
            let tid = exec.held.tid;
            self.record(exec, tid, decision, Some(denial));
        }
    }

    /// Acts on a stop or an exit of any task.
    pub fn observe(&mut self, pid: i32, event: Event) {
        let Event::Stopped { signal, ptrace_event } = event else {
            self.seized.remove(&pid);
            return self.tracer.forget(pid);
        };
        if ptrace_event != ptrace::EVENT_EXEC {
            self.seized.remove(&pid);
            return self.tracer.resume(pid, signal, ptrace_event);
        }
        // A thread takes over its process's id in an exec.
        let exec = self.seized.remove(&pid).or_else(|| self.seized.remove(&ptrace::event_message(pid).ok()?));
        exec.iter().filter(|exec| exec.held.tid != pid).for_each(|exec| self.tracer.forget(exec.held.tid));
        match exec {
            Some(exec) if exec.attempt.expected.as_ref().is_some_and(|expected| self.became(pid, expected)) => {
                self.tracer.resume(pid, signal, ptrace_event);
                self.record(exec, pid, Decision::Allow, None);
            }
            exec => {
                // One that was killed meanwhile can't be looked at, and has not cheated.
                let is_alive = ptrace::event_message(pid).is_ok();
                let _ = process::signal(pid, libc::SIGKILL);
                if let Some(exec) = exec.filter(|_| is_alive) {
                    let denial = unchecked("the program or its arguments changed while they were being checked");
                    self.record(exec, pid, Decision::Deny, Some(denial));
                }
            }
        }
    }

    pub fn forget(&mut self, call: CallId) {
        self.lineage.forget(call);
    }

    fn examine(&self, held: &Notification, at: bool) -> io::Result<(Vec<Text>, Attempt)> {
        let mut task = Task::new(held.tid);
        let (at, rest) = task.path(&held.args, at)?;
        if at.path.is_empty() && at.folder == libc::AT_FDCWD {
            return Err(rustix::io::Errno::NOENT.into());
        }
        let request = Request { at, argv: task.argv(rest[0])? };
        let examine = |thorough| {
            Attempt::examine(
                &Identifier { locator: &self.locator, catalog: &self.catalog, thorough },
                &self.opened,
                &task,
                &request,
            )
        };
        let mut attempt = examine(false)?;
        // It may have another name, which a rule allows.
        if matches!(self.refusal(&attempt), Some((Verdict::Unlisted, _))) {
            attempt = examine(true)?;
        }
        Ok((request.argv, attempt))
    }

    /// A rule that objects explains more than the lack of one, so those come first.
    fn refusal<'p>(&self, attempt: &'p Attempt) -> Option<(Verdict<'a>, &'p Program)> {
        let commands = &self.setup.commands;
        let everyone = attempt.programs.iter().chain(&attempt.bystanders);
        let objections = everyone.filter_map(|program| Some((commands.objection(program)?, program)));
        let verdicts = attempt.programs.iter().map(|program| (commands.decide(program), program));
        objections
            .chain(verdicts)
            .filter(|(verdict, _)| verdict.decision() != Decision::Allow)
            .min_by_key(|(verdict, _)| verdict.decision() == Decision::Ask)
    }

    /// A shim and the program that it hands over to are one command, so a process pays for a rule
    /// again only when it runs the same file again.
    fn unpaid_rules(&self, exec: &mut Exec) -> Vec<String> {
        let Some(file) = exec.attempt.file else { return Vec::new() };
        let counted = self
            .setup
            .counted
            .iter()
            .filter(|rule| exec.attempt.programs.iter().any(|program| program.is_counted_by(rule)));
        let mut unpaid = Vec::new();
        for rule in counted.map(|rule| rule.text().to_owned()) {
            let (paid, payment) = (&mut exec.place.paid, (rule.clone(), file));
            let is_handover =
                !rule.starts_with('*') && paid.iter().any(|(other, _)| *other == rule) && !paid.contains(&payment);
            if !is_handover {
                paid.retain(|(other, _)| *other != rule);
                unpaid.push(rule);
            }
            paid.push(payment);
        }
        unpaid
    }

    fn became(&self, pid: i32, expected: &Expected) -> bool {
        let Ok(exe) =
            locate::status(rustix::fs::CWD, format!("/proc/{pid}/exe").as_bytes(), rustix::fs::AtFlags::empty())
        else {
            return false;
        };
        // A file that the session can write may have been rewritten since. From now on it can't be.
        let is_same_program = || {
            expected.original == Some(expected.exe)
                || self.locator.locate_own(&format!("/proc/{pid}/exe").as_str().into()).is_ok_and(|file| {
                    self.catalog.original(&self.locator, &file).map(|original| original.id) == expected.original
                })
        };
        // A new program's stack begins with the count of its arguments, and then pointers to them.
        let argv = ptrace::stack_pointer(pid).and_then(|stack| Task::new(pid).argv(stack + 8));
        locate::FileId::of(&exe) == expected.exe && argv.is_ok_and(|argv| argv == expected.argv) && is_same_program()
    }

    fn record(&mut self, exec: Exec, pid: i32, decision: Decision, denial: Option<Denial>) {
        let Exec { job, call, argv, attempt, place, rule, .. } = exec;
        self.last_process += 1;
        let denial = denial.map(|denial| Denial {
            subject: command_line(&argv),
            started_by: place.parent_command.clone(),
            ..denial
        });
        let (script, content) = attempt.script.unzip();
        let is_new = script.as_ref().is_some_and(|script| self.scripts_sent.insert(script.blob));
        let (parent, ppid) = (place.parent, place.ppid);
        if denial.is_none() {
            self.lineage.add(job, pid, self.last_process, &argv, place);
        }
        let rule = denial.as_ref().map_or(rule, |denial| denial.rule.clone());
        let (id, exe, interpreter) = (self.last_process, attempt.exe, attempt.interpreter);
        let process = Process { call, id, parent, pid, ppid, exe, argv, interpreter, decision, rule, script, denial };
        let is_urgent = process.parent.is_none() || process.denial.is_some();
        self.uplink.queue(&Report::Process(Box::new(process)), &content.filter(|_| is_new).unwrap_or_default());
        if is_urgent {
            self.uplink.flush();
        }
    }
}

fn unchecked(reason: &str) -> Denial {
    Denial::new(DenialKind::Command, "", reason)
}
