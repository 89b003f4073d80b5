//! The exec gate. Every exec in the session is held, judged, and then checked again once it has happened.
//!
//! The second check is what closes the race: another thread can rewrite the arguments, or swap the
//! file, after the first. So the task is seized before it goes on, and stops before the new program's
//! first instruction. If it is not then exactly what was judged, what it has become is judged in its turn,
//! and killed if that is refused.

mod attempt;
mod catalog;
mod identify;
mod judge;
mod lineage;
mod locate;
pub mod restart;
mod tracer;

use std::collections::{HashMap, HashSet};
use std::io;

use attempt::{Attempt, Expected, Request};
pub use judge::{Explanation, Judge};
use lineage::{Lineage, Place};
use locate::Locator;
pub use tracer::Tracer;

use super::census;
use super::protocol::{Agent, Question, Report, Setup};
use super::task::{PathAt, Task};
use super::uplink::Uplink;
use crate::policy::{Decision, Denial, DenialKind, Ground, Program};
use crate::store::Id;
use crate::sys::process::{self, Event};
use crate::sys::ptrace;
use crate::sys::seccomp::{Listener, Notification};
use crate::text::{Text, command_line};
use crate::trace::Identity;
use crate::trace::{CallId, Process};

pub struct Gate<'a> {
    pub judge: Judge,
    pub tracer: Tracer,
    setup: &'a Setup,
    uplink: &'a Uplink,
    lineage: Lineage,
    /// Execs that are under way, by task.
    seized: HashMap<i32, Exec>,
    last_process: u64,
    scripts_sent: HashSet<Id>,
    /// The last refusal that a process was told of.
    last_told: Option<(i32, Denial)>,
}

/// An exec that is being judged.
pub struct Exec {
    pub job: CallId,
    pub call: CallId,
    pub held: Notification,
    pub argv: Vec<Text>,
    /// The request that a person has answered.
    pub approval: Option<u64>,
    /// Whether a refusal is explained on its standard error, for an agent, who gets no other answer.
    pub is_told: bool,
    /// The exec has happened, to something else than was judged, and the task is stopped before its first instruction.
    is_loaded: bool,
    /// Whether a person has been asked about what is now being judged.
    is_asked: bool,
    /// The counted rules that it has spent from.
    counted: Vec<String>,
    attempt: Attempt,
    place: Place,
    rule: Option<String>,
    needs: Vec<String>,
}

impl Exec {
    pub fn group(&self) -> Option<i32> {
        self.place.group
    }

    fn is_waiting(&self, listener: &Listener) -> bool {
        if self.is_loaded { ptrace::event_message(self.held.tid).is_ok() } else { listener.still_holds(&self.held) }
    }

    /// Whether its process has yet to pay for `key`. A shim and the program that it hands over to are
    /// one command, so a process pays again only when it runs the same file again.
    fn owes(&mut self, key: String) -> bool {
        let Some(file) = self.attempt.file else { return true };
        let (paid, payment) = (&mut self.place.paid, (key, file));
        let is_handover = !payment.0.starts_with('*')
            && paid.iter().any(|(other, _)| *other == payment.0)
            && !paid.contains(&payment);
        if !is_handover {
            paid.retain(|(other, _)| *other != payment.0);
        }
        paid.push(payment);
        !is_handover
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
    pub fn new(setup: &'a Setup, uplink: &'a Uplink) -> Self {
        Self {
            judge: Judge::new(setup.rules.clone(), Locator::new(&setup.workspace_mounts), &setup.path, &setup.home),
            tracer: Tracer::default(),
            setup,
            uplink,
            lineage: Lineage::default(),
            seized: HashMap::new(),
            last_process: setup.last_process,
            scripts_sent: HashSet::new(),
            last_told: None,
        }
    }

    /// Finds out what a held exec would run. One that would fail anyway is failed here.
    pub fn look(&mut self, job: CallId, listener: &Listener, held: Notification, at: bool) -> Option<Exec> {
        let (argv, attempt) = self
            .examine(&held, at)
            .inspect_err(|error| drop(listener.fail(&held, error.raw_os_error().unwrap_or(libc::EACCES))))
            .ok()?;
        let place = self.lineage.place(job, held.tid);
        if let Some(shell) = restart::background_shell(&place) {
            self.restart_calls_of(shell);
        }
        Some(Exec {
            job,
            call: job,
            held,
            argv,
            approval: None,
            is_told: false,
            is_loaded: false,
            is_asked: false,
            counted: Vec::new(),
            attempt,
            place,
            rule: None,
            needs: Vec::new(),
        })
    }

    /// Whether an exec that an agent makes outside any call begins one. The agent's own process may
    /// hand over to another program, and still be the agent.
    pub fn opens_call(&self, exec: &Exec, agent: Agent) -> bool {
        let is_named = || {
            self.judge
                .rules
                .agent_calls
                .iter()
                .any(|rule| exec.attempt.programs.first().is_some_and(|program| program.is_counted_by(rule)))
        };
        !exec.place.is_first && (agent == Agent::Shell || is_named())
    }

    /// From now until its next exec, no signal fails a held syscall of the process that has this task. See [`restart`].
    pub fn restart_calls_of(&mut self, tid: i32) {
        if self.tracer.restarts_calls_of(tid) || !super::syscalls::restarts_calls(self.setup) {
            return;
        }
        // Threads can be made meanwhile, but only by those that have yet to be attached.
        const MOST_ROUNDS: usize = 8;
        let mut seen = HashSet::new();
        for _ in 0..MOST_ROUNDS {
            let new: Vec<_> = census::threads(tid).filter(|&thread| seen.insert(thread)).collect();
            // Attaching would wait for the exec, as for `Waiting::ForSibling`.
            if new.is_empty() || new.iter().any(|thread| self.seized.contains_key(thread)) {
                return;
            }
            new.into_iter().for_each(|thread| self.tracer.restart_calls_of(thread));
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.seized.is_empty()
    }

    /// Refuses an exec, or takes it as far as it can go. After an approval it comes through here again.
    pub fn decide(&mut self, listener: &Listener, mut exec: Exec) -> Option<Waiting> {
        let Some((verdict, program)) = self.judge.verdict(&exec.attempt).filter(|_| exec.attempt.unknowable.is_none())
        else {
            let denial = unchecked(exec.attempt.unknowable.unwrap_or("it could not be identified"));
            self.refuse(listener, exec, denial);
            return None;
        };
        let (decision, denial, rule) = (verdict.decision(), verdict.denial(program), verdict.rule());
        let is_helper = |program: &Program| matches!(self.judge.rules.own.decide(program), Ground::Helper(_));
        exec.needs =
            exec.attempt.programs.iter().filter(|program| !is_helper(program)).map(Program::needed_rule).collect();
        exec.rule = rule;
        match denial {
            Some(denial) if decision == Decision::Deny => {
                self.refuse(listener, exec, denial);
                return None;
            }
            // Usually the kernel refuses it, and nothing is spent. If `binfmt_misc` runs it, it comes here again.
            _ if exec.attempt.expected.is_none() && !exec.is_loaded => return self.release(listener, exec),
            Some(denial) if !exec.is_asked => {
                exec.is_asked = true;
                let asked = self.judge.rules.questions(exec.attempt.everyone());
                let asked: Vec<_> = asked
                    .into_iter()
                    .map(|(rule, args)| (rule.text().to_owned(), format!("ask {} {args:?}", rule.text())))
                    .collect();
                let rules: Vec<_> =
                    asked.into_iter().filter(|(_, key)| exec.owes(key.clone())).map(|(rule, _)| rule).collect();
                if !rules.is_empty() {
                    let (pid, exe, argv, denial) = (
                        exec.held.tid,
                        exec.attempt.exe.clone(),
                        exec.argv.clone(),
                        Box::new(self.about(&exec, denial)),
                    );
                    return Some(Waiting::ForSupervisor(exec, Question::Approve { pid, exe, argv, rules, denial }));
                }
            }
            _ => {}
        }
        let counted: Vec<_> = self.judge.counted(&exec.attempt).filter(|rule| !exec.counted.contains(rule)).collect();
        let rules: Vec<_> = counted.into_iter().filter(|rule| exec.owes(rule.clone())).collect();
        exec.counted.extend(rules.iter().cloned());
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
        if !exec.is_waiting(listener) {
            // It died while it waited, and its id may be another's by now.
        } else if exec.is_loaded {
            self.tracer.resume(tid, 0, ptrace::EVENT_EXEC);
            self.record(exec, tid, None);
        } else if self.seized.keys().any(is_sibling) {
            return Some(Waiting::ForSibling(exec));
        } else if self.tracer.attach(tid) {
            let _ = listener.proceed(&exec.held);
            // If the exec fails there is no exec stop, and this one takes its place.
            let _ = ptrace::interrupt(tid);
            self.seized.insert(tid, exec);
        } else if self.setup.rules.own.debug {
            // A debugger has it already.
            let _ = listener.proceed(&exec.held);
            self.record(exec, tid, None);
        } else {
            self.refuse(listener, exec, unchecked("the process could not be held for checking"));
        }
        None
    }

    pub fn refuse(&mut self, listener: &Listener, exec: Exec, mut denial: Denial) {
        if !exec.is_waiting(listener) {
            return;
        }
        if exec.is_loaded {
            denial.reason += "; the program or its arguments changed while they were being checked";
        }
        let (tid, denial) = (exec.held.tid, self.about(&exec, denial));
        // A shell that is refused tries the next folder on its PATH.
        if exec.is_told && self.last_told.replace((tid, denial.clone())).as_ref() != Some(&(tid, denial.clone())) {
            Task::new(tid).tell(&format!("pinfold: {denial}\n"));
        }
        let _ =
            if exec.is_loaded { process::signal(tid, libc::SIGKILL) } else { listener.fail(&exec.held, libc::EACCES) };
        self.record(exec, tid, Some(denial));
    }

    /// Acts on a stop or an exit of any task. Returns an exec that must be decided again.
    pub fn observe(&mut self, pid: i32, event: Event) -> Option<Exec> {
        let Event::Stopped { signal, ptrace_event } = event else {
            self.seized.remove(&pid);
            self.tracer.forget(pid);
            return None;
        };
        if ptrace_event != ptrace::EVENT_EXEC {
            self.seized.remove(&pid);
            self.tracer.resume(pid, signal, ptrace_event);
            return None;
        }
        // A thread takes over its process's id in an exec.
        let exec = self.seized.remove(&pid).or_else(|| self.seized.remove(&ptrace::event_message(pid).ok()?));
        let Some(mut exec) = exec else {
            let _ = process::signal(pid, libc::SIGKILL);
            return None;
        };
        if exec.held.tid != pid {
            self.tracer.forget(exec.held.tid);
            exec.held.tid = pid;
        }
        if exec.attempt.expected.as_ref().is_some_and(|expected| self.became(pid, expected)) {
            self.tracer.resume(pid, signal, ptrace_event);
            self.record(exec, pid, None);
            return None;
        }
        (exec.is_loaded, exec.is_asked) = (true, false);
        match self.examine_loaded(pid) {
            Ok((argv, mut attempt)) => {
                // An interpreter from `binfmt_misc` runs the file that was named, so the rules on that file still count.
                if exec.attempt.expected.is_none() {
                    attempt.bystanders.append(&mut exec.attempt.programs);
                }
                // A script of the session's was replaced by one that begins with `#!/usr/bin/env`, which needs no rule.
                let is_env = attempt.programs.iter().flat_map(|program| &program.forms).any(|form| form.name == "env");
                if is_env && exec.attempt.programs.first().is_some_and(|named| named.writable) {
                    attempt.bystanders.append(&mut attempt.programs);
                    attempt.programs.push(exec.attempt.programs.remove(0));
                }
                (exec.argv, exec.attempt) = (argv, attempt);
            }
            Err(_) => exec.attempt.unknowable = Some("it could not be identified"),
        }
        Some(exec)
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
        self.judge.examine(&task, &request).map(|attempt| (request.argv, attempt))
    }

    /// What a task that is stopped after its exec has become. No other thread is left to change that.
    fn examine_loaded(&self, pid: i32) -> io::Result<(Vec<Text>, Attempt)> {
        let at = PathAt { folder: libc::AT_FDCWD, path: Text(format!("/proc/{pid}/exe").into()) };
        let request = Request { at, argv: loaded_argv(pid)? };
        self.judge.examine(&Task::new(pid), &request).map(|attempt| (request.argv, attempt))
    }

    fn became(&self, pid: i32, expected: &Expected) -> bool {
        let path = Text(format!("/proc/{pid}/exe").into());
        let Ok(exe) = locate::status(rustix::fs::CWD, &path, rustix::fs::AtFlags::empty()) else { return false };
        // A file that the session can write may have been rewritten since. From now on it can't be.
        let Judge { locator, catalog, .. } = &self.judge;
        let is_same_program = || {
            expected.original == Some(expected.exe)
                || locator
                    .locate_own(&path)
                    .is_ok_and(|file| catalog.original(locator, &file).map(|original| original.id) == expected.original)
        };
        let argv = loaded_argv(pid);
        locate::FileId::of(&exe) == expected.exe && argv.is_ok_and(|argv| argv == expected.argv) && is_same_program()
    }

    /// Says which exec a refusal is about.
    fn about(&self, exec: &Exec, denial: Denial) -> Denial {
        let reason = denial.reason.replace("{session}", &self.setup.session);
        Denial { subject: command_line(&exec.argv), started_by: exec.place.parent_command.clone(), reason, ..denial }
    }

    fn record(&mut self, exec: Exec, pid: i32, denial: Option<Denial>) {
        let Exec { job, call, argv, approval, attempt, place, rule, needs, .. } = exec;
        self.last_process += 1;
        let (script, content) = attempt.script.unzip();
        let is_new = script.as_ref().is_some_and(|script| self.scripts_sent.insert(script.blob));
        let (parent, ppid) = (place.parent, place.ppid);
        let (decision, rule) = match &denial {
            None => (Decision::Allow, rule),
            Some(denial) if approval.is_some() && denial.kind == DenialKind::Command => {
                (Decision::Ask, denial.rule.clone())
            }
            Some(denial) => (Decision::Deny, denial.rule.clone()),
        };
        if denial.is_none() {
            self.lineage.add(job, pid, self.last_process, &argv, place);
        }
        let (id, exe, interpreter) = (self.last_process, attempt.exe, attempt.interpreter);
        let is_urgent = parent.is_none() || denial.is_some();
        let programs = attempt.programs.into_iter().map(|program| Identity::of(program, &argv, false));
        let identity =
            programs.chain(attempt.bystanders.into_iter().map(|program| Identity::of(program, &argv, true))).collect();
        let process = Process {
            identity,
            call,
            id,
            parent,
            pid,
            ppid,
            exe,
            argv,
            interpreter,
            decision,
            rule,
            needs,
            approval,
            script,
            denial,
        };
        self.uplink.queue(&Report::Process(Box::new(process)), &content.filter(|_| is_new).unwrap_or_default());
        if is_urgent {
            self.uplink.flush();
        }
    }
}

/// A new program's stack begins with the count of its arguments, and then pointers to them.
fn loaded_argv(pid: i32) -> io::Result<Vec<Text>> {
    Task::new(pid).argv(ptrace::stack_pointer(pid)? + 8)
}

fn unchecked(reason: &str) -> Denial {
    Denial::new(DenialKind::Command, "", reason)
}
