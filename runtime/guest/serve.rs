//! The guest's event loop.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::agent::{self, AgentCalls};
use super::gate::{Exec, Gate, Waiting};
use super::held::{self, Course};
use super::job::Job;
use super::pause::Pause;
use super::protocol::{Agent, Order, Question, Report, Ruling, Setup, Spawn};
use super::spawner::Spawner;
use super::syscalls::{self, Held};
use super::uplink::Uplink;
use super::{census, sockets};
use crate::error::Error;
use crate::policy::{Denial, DenialKind};
use crate::sys::fs;
use crate::sys::process::{self, Event};
use crate::sys::seccomp::Notification;
use crate::trace::{CallId, Ending, Usage};
use crate::wire::Inbox;

/// How long processes are given to come to a stop.
const PAUSING: Duration = Duration::from_secs(5);
const MOST_REAPED_AT_ONCE: usize = 256;

/// Serves the supervisor until it hangs up. `oom_score` is this process's `oom_score_adj`.
pub fn serve(socket: UnixStream, setup: &Setup, oom_score: Option<File>) -> io::Result<()> {
    let children = SigSet::from(Signal::SIGCHLD);
    children.thread_block()?;
    let signals = SignalFd::with_flags(&children, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let (uplink, mut inbox) = (Uplink::new(socket)?, Inbox::default());
    let workspace = fs::open_trusted_folder(setup.workspace.as_path())?;
    let mut guest = Guest {
        uplink: &uplink,
        gate: Gate::new(setup, &uplink),
        workspace,
        spawner: Spawner::new(setup, oom_score)?,
        jobs: BTreeMap::new(),
        asked: HashMap::new(),
        last_question: 0,
        behind_siblings: Vec::new(),
        behind_openings: Vec::new(),
        agent_calls: AgentCalls::default(),
        pause: None,
        postponed: Vec::new(),
    };
    guest.spawner.make_spare();
    loop {
        let (calls, job_fds): (Vec<_>, Vec<_>) =
            guest.jobs.iter().filter_map(|(&call, job)| Some((call, job.descriptor()?))).unzip();
        let fds = [signals.as_fd(), uplink.socket.as_fd(), uplink.timer.as_fd()].into_iter().chain(job_fds);
        let mut polled: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let next_kill = guest.jobs.values().filter_map(|job| job.kill_at).min();
        let timeout = next_kill.and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, timeout.as_ref()))?;
        let events: Vec<_> = polled.iter().map(PollFd::revents).collect();

        if !events[0].is_empty() {
            signals.read_signal()?;
            guest.reap();
        }
        for (call, &events) in calls.into_iter().zip(&events[3..]).filter(|(_, events)| !events.is_empty()) {
            guest.attend(call, events);
        }
        if !events[2].is_empty() {
            uplink.flush();
        }
        if !events[1].is_empty() {
            if !inbox.fill(&uplink.socket)? {
                return Ok(());
            }
            while let Some((order, _)) = inbox.take()? {
                guest.obey(order);
            }
        }
        for job in guest.jobs.values_mut().filter(|job| job.kill_at.is_some_and(|at| at <= Instant::now())) {
            job.end(false);
        }
    }
}

struct Guest<'a> {
    uplink: &'a Uplink,
    gate: Gate<'a>,
    workspace: OwnedFd,
    spawner: Spawner<'a>,
    jobs: BTreeMap<CallId, Job>,
    asked: HashMap<u64, Asked>,
    last_question: u64,
    behind_siblings: Vec<Exec>,
    /// Later commands of a pipeline whose first is being admitted.
    behind_openings: Vec<Exec>,
    agent_calls: AgentCalls,
    pause: Option<Pause>,
    /// Answers that came during the pause.
    postponed: Vec<(u64, Ruling)>,
}

/// A syscall that waits for the supervisor's answer.
enum Asked {
    Exec(Exec),
    /// One that would begin an agent's call.
    Opening(Exec),
    Other(CallId, Notification),
}

impl Asked {
    fn held(&self) -> (CallId, Notification) {
        match self {
            Self::Exec(exec) | Self::Opening(exec) => (exec.job, exec.held),
            Self::Other(job, held) => (*job, *held),
        }
    }
}

impl Guest<'_> {
    fn obey(&mut self, order: Order) {
        match order {
            Order::Spawn(spawn) => self.spawn(&spawn),
            Order::Signal { call, signal } => self.jobs.get(&call).into_iter().for_each(|job| job.signal(signal)),
            Order::End { call, gently } => match self.jobs.get_mut(&call) {
                Some(job) => {
                    job.end(gently);
                    self.agent_calls.release_job(&mut self.gate.tracer, call);
                }
                None if gently => AgentCalls::warn(call),
                None => AgentCalls::kill(call),
            },
            // An answer could let a stopped task go.
            Order::Answer { question, ruling } if self.pause.is_some() => self.postponed.push((question, ruling)),
            Order::Answer { question, ruling } => self.answer(question, ruling),
            Order::Release(call) => self.agent_calls.release(&mut self.gate.tracer, call),
            Order::Pause => {
                let are_still = self.pause();
                self.uplink.send(&Report::Paused(are_still));
            }
            Order::Resume => {
                self.pause.take().into_iter().flat_map(Pause::end).for_each(|(tid, event)| self.observe(tid, event));
                std::mem::take(&mut self.postponed)
                    .into_iter()
                    .for_each(|(question, ruling)| self.answer(question, ruling));
            }
            Order::Rules(rules) => self.gate.judge.set_rules(*rules),
            Order::Owner(port) => self.uplink.send(&Report::Owner(sockets::owner(port))),
            Order::Socket { is_v6 } => {
                let socket = sockets::socket(is_v6).ok();
                self.uplink.send_with(&Report::Socket(socket.is_some()), socket.as_ref().map(AsFd::as_fd).as_slice());
            }
            Order::Ping => self.uplink.send(&Report::Alive),
            Order::Rest => process::release_memory(),
            Order::Survey(wanted) => {
                let workspace = fs::path_of(&self.workspace).unwrap_or_default();
                self.uplink.send(&Report::Survey(census::survey(wanted, &workspace)));
            }
        }
    }

    fn spawn(&mut self, spawn: &Spawn) {
        let call = spawn.call;
        match Job::start(&mut self.spawner, spawn) {
            Ok((job, streams)) => {
                self.jobs.insert(call, job);
                self.uplink.send_with(&Report::Started { call }, &streams.each_ref().map(AsFd::as_fd));
            }
            Err(cause) => {
                let (error, out_of_processes) =
                    (Error::new(format!("cannot start a process: {cause}")), cause.kind() == io::ErrorKind::WouldBlock);
                self.uplink.send(&Report::NotStarted { call, error, out_of_processes });
            }
        }
    }

    fn reap(&mut self) {
        for count in 1.. {
            // Traced tasks can stop as fast as they are let go, and orders must still get their turn.
            if count > MOST_REAPED_AT_ONCE {
                let _ = nix::sys::signal::raise(Signal::SIGCHLD);
                break;
            }
            let Some(waited) = process::wait(-1, libc::WNOHANG | libc::__WALL) else { break };
            if self.pause.as_mut().is_some_and(|pause| pause.keeps(waited.pid, waited.event)) {
                continue;
            }
            self.observe(waited.pid, waited.event);
            let Some(ending) = agent::ending(waited.event) else { continue };
            self.spawner.forget(waited.pid);
            let Some((&call, job)) = self.jobs.iter_mut().find(|(_, job)| job.leader == Some(waited.pid)) else {
                continue;
            };
            job.leader = None;
            let usage = Usage { cpu_ms: waited.cpu.as_micros() as f64 / 1000.0, peak_memory: waited.peak_memory };
            let leftovers = !job.is_over();
            let all_cpu_ms = process::cpu_of_ended_children().as_millis() as u64;
            self.uplink.send(&Report::Exited { call, ending, usage, leftovers, all_cpu_ms });
            if !leftovers {
                self.forget(call);
            }
        }
        for exec in std::mem::take(&mut self.behind_siblings) {
            self.release(exec);
        }
    }

    fn observe(&mut self, pid: i32, event: Event) {
        let may_hold = |job| self.jobs.get(&job).is_some_and(|job| job.kill_at.is_none());
        if let Some(ended) = self.agent_calls.observe(pid, event, may_hold) {
            self.uplink.send(&ended);
        }
        if (event.has_ended() || !self.agent_calls.is_held(pid))
            && let Some(changed) = self.gate.observe(pid, event)
        {
            self.judge(changed);
        }
    }

    fn pause(&mut self) -> bool {
        let began = Instant::now();
        while began.elapsed() < PAUSING {
            self.reap();
            // Execs that are under way finish first, since seizing would wait for them.
            if self.pause.is_some() || !self.gate.is_busy() {
                let asked = self.asked.values().map(|asked| asked.held().1.tid);
                let waiting: Vec<_> = asked
                    .chain(self.behind_siblings.iter().chain(&self.behind_openings).map(|exec| exec.held.tid))
                    .collect();
                let is_held = |tid| waiting.contains(&tid) || self.agent_calls.is_held(tid);
                let pause = self.pause.get_or_insert_default();
                if pause.tighten(&mut self.gate.tracer, is_held) {
                    return !pause.has_debugger;
                }
            }
            std::thread::sleep(Duration::from_micros(100).max(began.elapsed() / 8));
        }
        false
    }

    fn attend(&mut self, call: CallId, events: PollFlags) {
        let Some(job) = self.jobs.get_mut(&call) else { return };
        if job.advance(events) {
            if let Some(held) = job.listener().and_then(|listener| listener.receive().ok()) {
                self.hold(call, held);
            }
        } else if job.is_over() {
            self.uplink.send(&Report::Finished { call });
            self.forget(call);
        }
    }

    fn forget(&mut self, call: CallId) {
        self.jobs.remove(&call);
        self.asked.retain(|_, asked| asked.held().0 != call);
        self.gate.forget(call);
        // The first call is often the only one, and then a fork would only delay the stop.
        if self.jobs.is_empty() && call > 1 {
            self.spawner.make_spare();
        }
    }

    fn hold(&mut self, call: CallId, held: Notification) {
        let Some(listener) = self.jobs.get(&call).and_then(Job::listener) else { return };
        let course = match syscalls::held(held.syscall) {
            Some(&Held::Exec { at }) => {
                return self.gate.look(call, listener, held, at).into_iter().for_each(|exec| self.assign(exec));
            }
            Some(kind) => held::course(
                kind,
                &held,
                census::member(held.tid).map_or(call, |member| member.call),
                self.workspace.as_fd(),
            ),
            None => Course::Proceed(None),
        };
        match course {
            Course::Ask(about) => self.ask(call, about, Asked::Other(call, held)),
            Course::Proceed(report) => {
                report.iter().for_each(|report| self.uplink.send(report));
                let _ = listener.proceed(&held);
            }
            Course::Signals(pids) => {
                pids.into_iter().for_each(|pid| self.gate.restart_calls_of(pid));
                let _ = listener.proceed(&held);
            }
            Course::Refuse(report) => {
                self.uplink.send(&report);
                let _ = listener.fail(&held, libc::EPERM);
            }
        }
    }

    fn ask(&mut self, call: CallId, about: Question, asked: Asked) {
        self.last_question += 1;
        self.asked.insert(self.last_question, asked);
        self.uplink.send(&Report::Ask { question: self.last_question, call, about });
    }

    /// Works out which call an exec belongs to, which in an agent may be a new one.
    fn assign(&mut self, mut exec: Exec) {
        let Some(agent) = self.jobs.get(&exec.job).and_then(|job| job.agent) else { return self.judge(exec) };
        let pid = exec.held.tid;
        exec.is_told = true;
        exec.call = census::member(pid).map_or(exec.job, |member| member.call);
        if exec.call != exec.job || !self.gate.opens_call(&exec, agent) {
            return self.judge(exec);
        }
        if let Some(group) = exec.group()
            && let Some(call) = self.agent_calls.join(&mut self.gate.tracer, exec.job, pid, group)
        {
            exec.call = call;
            return self.judge(exec);
        }
        let is_same_pipeline = |asked: &Asked| matches!(asked, Asked::Opening(other) if other.group().is_some() && other.group() == exec.group());
        if agent == Agent::Shell && self.asked.values().any(is_same_pipeline) {
            return self.behind_openings.push(exec);
        }
        let cwd = std::fs::read_link(format!("/proc/{pid}/cwd")).unwrap_or_default().into();
        self.ask(exec.job, Question::Open { pid, argv: exec.argv.clone(), cwd }, Asked::Opening(exec));
    }

    fn begin_call(&mut self, mut exec: Exec, call: CallId) {
        let pipeline =
            exec.group().filter(|_| self.jobs.get(&exec.job).is_some_and(|job| job.agent == Some(Agent::Shell)));
        if self.agent_calls.begin(&mut self.gate.tracer, exec.job, call, exec.held.tid, pipeline) {
            exec.call = call;
            return self.judge(exec);
        }
        self.refuse(exec, Denial::new(DenialKind::Command, "", "the process could not be followed to its end"));
        self.uplink.send(&agent::ended(call, Ending::exited(126), Usage::default()));
    }

    fn answer(&mut self, question: u64, ruling: Ruling) {
        match (self.asked.remove(&question), ruling) {
            (Some(Asked::Exec(exec) | Asked::Opening(exec)), Ruling::Refuse(denial)) => self.refuse(exec, denial),
            (Some(Asked::Opening(exec)), Ruling::Open(call)) => self.begin_call(exec, call),
            (Some(Asked::Opening(exec)), Ruling::Allow) => self.judge(exec),
            (Some(Asked::Exec(mut exec)), Ruling::Approved(request)) => {
                exec.approval = Some(request);
                self.judge(exec);
            }
            (Some(Asked::Exec(mut exec)), Ruling::Unapproved(request, denial)) => {
                exec.approval = Some(request);
                self.refuse(exec, denial);
            }
            (Some(Asked::Exec(exec)), Ruling::Allow) => self.release(exec),
            (Some(Asked::Exec(exec) | Asked::Opening(exec)), _) => {
                self.refuse(exec, Denial::new(DenialKind::Command, "", "the answer did not fit the question"))
            }
            (Some(Asked::Other(call, held)), ruling) => {
                if let Some(listener) = self.jobs.get(&call).and_then(Job::listener) {
                    let _ = if matches!(ruling, Ruling::Allow) {
                        listener.proceed(&held)
                    } else {
                        listener.fail(&held, libc::ENOSPC)
                    };
                }
            }
            // The agent has gone meanwhile.
            (None, Ruling::Open(call)) => {
                self.uplink.send(&agent::ended(call, Ending::signaled(libc::SIGKILL), Usage::default()))
            }
            (None, _) => {}
        }
        std::mem::take(&mut self.behind_openings).into_iter().for_each(|exec| self.assign(exec));
    }

    fn judge(&mut self, exec: Exec) {
        let waiting =
            self.jobs.get(&exec.job).and_then(Job::listener).and_then(|listener| self.gate.decide(listener, exec));
        self.park(waiting);
    }

    fn release(&mut self, exec: Exec) {
        let waiting =
            self.jobs.get(&exec.job).and_then(Job::listener).and_then(|listener| self.gate.release(listener, exec));
        self.park(waiting);
    }

    fn refuse(&mut self, exec: Exec, denial: Denial) {
        if let Some(listener) = self.jobs.get(&exec.job).and_then(Job::listener) {
            self.gate.refuse(listener, exec, denial);
        }
    }

    fn park(&mut self, waiting: Option<Waiting>) {
        match waiting {
            Some(Waiting::ForSupervisor(exec, about)) => self.ask(exec.call, about, Asked::Exec(exec)),
            Some(Waiting::ForSibling(exec)) => self.behind_siblings.push(exec),
            None => {}
        }
    }
}
