//! Runs an admitted call in the container, and looks after what it leaves running.

use std::os::fd::OwnedFd;
use std::rc::Rc;

use tokio::sync::Notify;

use super::capture::Capture;
use super::channel::Channel;
use super::descriptors::Share;
use super::inlet::Inlet;
use super::job::{Job, JobState};
use super::outlet::Outlet;
use super::state::Supervisor;
use crate::error::{Context, Error, Result};
use crate::guest::protocol::{Order, Spawn};
use crate::policy::{Denial, Span};
use crate::session::protocol::Reply;
use crate::session::protocol::{CallRequest, Input, Output, Request};
use crate::trace::{Call, Ending, Enforcer, JobEnd, Outcome, Record, Usage};

/// What is kept of a stream when the session has no disk left.
const LEAST_OUTPUT: u64 = 4096;

const STRAGGLING: std::time::Duration = std::time::Duration::from_millis(50);

pub struct Ran {
    pub ending: Ending,
    pub usage: Usage,
    pub input: Capture,
    pub input_read: u64,
    pub output: [Capture; 2],
    pub denials: Vec<Denial>,
    /// Set if Pinfold itself could not run it.
    pub failure: Option<Error>,
}

impl Ran {
    pub fn refused(outcome: Outcome, denial: Denial) -> Self {
        Self { denials: vec![denial], ..Self::nothing(outcome) }
    }

    pub fn nothing(outcome: Outcome) -> Self {
        let (ending, input, output) = (Ending::imposed(outcome), Capture::new(0), [Capture::new(0), Capture::new(0)]);
        Self { ending, usage: Usage::default(), input, input_read: 0, output, denials: Vec::new(), failure: None }
    }
}

impl Supervisor {
    pub async fn run(self: &Rc<Self>, call: &Call, request: &CallRequest, client: &Rc<Channel>, share: Share) -> Ran {
        self.until_resumed().await;
        // A stop that began after the call was admitted has ended the jobs already, and would miss this one.
        if !self.is_running() {
            return Ran::nothing(Outcome::Interrupted);
        }
        let most_output = self.policy().limits.output.0;
        let most_output = if self.disk.is_overrun() { most_output.min(LEAST_OUTPUT) } else { most_output } as usize;
        let job = Rc::new(Job::new(call, most_output, self.pressure()));
        self.jobs.send_modify(|jobs| drop(jobs.insert(call.call, job.clone())));
        job.client.replace(Rc::downgrade(client));
        self.order(&Order::Spawn(Spawn {
            call: call.call,
            action: request.action.clone(),
            cwd: call.cwd.clone(),
            env: call.env.clone(),
            terminal: request.terminal,
            merge_output: request.merge_output,
            agent: request.agent(),
            largest_file: self.disk.largest_file(),
            process_limit: self.is_held_by("processes", Enforcer::Rlimit).then(|| self.policy().limits.processes),
        }));

        let inlet = Inlet::new(request.terminal.is_some(), Capture::new(most_output));
        let attended = self.attend(&job, call, request, client, &inlet).await;
        job.client.take();
        if attended.is_err() {
            self.cut(&job, Outcome::Interrupted, None);
        }
        if job.state.borrow().cut.is_some() {
            self.until_finished(&job).await;
        }
        let ending = self.judge_limits(&job).await;
        let usage = job.usage();
        let (input, input_read) = inlet.finish();
        let mut ran = Ran { ending, usage, input, input_read, ..Ran::nothing(Outcome::Interrupted) };
        let mut outlets =
            attended.map_err(|error| ran.failure = Some(error).filter(|_| ending.outcome != Outcome::OverLimit)).ok();
        for (outlet, capture) in
            outlets.iter_mut().flatten().zip(&job.output).filter(|_| ending.outcome != Outcome::Running)
        {
            outlet.drain(capture, Some(&**client).filter(|_| request.stream));
        }
        if ran.failure.is_some() {
            ran.ending = Ending::imposed(Outcome::Interrupted);
        }
        if ending.outcome != Outcome::Running {
            ran.output = job.output.each_ref().map(|capture| capture.borrow_mut().take());
        }
        ran.denials = job.denials.take();
        match outlets.filter(|_| !job.is_finished() || ending.outcome == Outcome::Running) {
            Some(outlets) => drop(tokio::task::spawn_local(self.clone().linger(
                job,
                outlets,
                share.into_background(),
                call.timeout.filter(|_| call.background),
            ))),
            None => self.jobs.send_modify(|jobs| drop(jobs.remove(&call.call))),
        }
        ran
    }

    /// Carries streams and signals until the command has ended, or for a background call, started.
    async fn attend(
        &self,
        job: &Job,
        call: &Call,
        request: &CallRequest,
        client: &Channel,
        inlet: &Inlet,
    ) -> Result<[Outlet; 2]> {
        self.wait_for_guest(job.until(|state| state.streams.is_some() || state.finished)).await;
        let mut streams = None;
        job.state.send_modify(|state| streams = state.streams.take());
        let Some([stdin, stdout, stderr]) = streams else {
            return Err(job
                .state
                .borrow()
                .not_started
                .clone()
                .or_else(|| self.failure())
                .unwrap_or_else(|| Error::new("the container has ended")));
        };
        let terminal = request.terminal.map(|_| stdin.try_clone()).transpose().context("cannot keep the terminal")?;
        let outlet = |stream, fd| Outlet::new(stream, fd).context("cannot read the command's output");
        let mut outlets = [outlet(Output::Stdout, stdout)?, outlet(Output::Stderr, stderr)?];
        if call.background {
            drop(stdin);
            // It may wait for a person, so the bound is that of a call in the foreground.
            let timeout = Some(self.policy().limits.timeout);
            tokio::select! {
                () = job.until(|state| state.launched == Some(Ok(())) || state.exit.is_some() || state.finished) => {}
                () = job.expiry(timeout) => self.cut(job, Outcome::TimedOut, timeout.map(|timeout| self.timed_out(timeout))),
            }
            return Ok(outlets);
        }

        let (unwanted, watcher) = ([Notify::new(), Notify::new()], Some(client).filter(|_| request.stream));
        let [out, err] = &mut outlets;
        let stdin = Some(stdin).filter(|_| request.has_input);
        let carry = async {
            tokio::join!(
                out.pump(&job.output[0], watcher, &unwanted[0]),
                err.pump(&job.output[1], watcher, &unwanted[1]),
                async {
                    if let Some(stdin) = stdin {
                        let _ = inlet.feed(stdin, client).await;
                    }
                },
                self.listen(job, client, inlet, terminal.as_ref(), &unwanted),
            );
            std::future::pending().await
        };
        let mut carry = Box::pin(carry);
        let has_ended = |state: &JobState| state.exit.is_some() || state.finished;
        tokio::select! {
            biased;
            () = job.until(|state| has_ended(state) || state.cut.is_some()) => {}
            () = job.expiry(call.timeout) => self.cut(job, Outcome::TimedOut, call.timeout.map(|timeout| self.timed_out(timeout))),
            () = &mut carry => {}
        }
        // A `tee` or a process substitution outlives its shell by a moment, and its output belongs to the call.
        if !job.is_finished() && job.state.borrow().cut.is_none() {
            tokio::select! {
                _ = tokio::time::timeout(STRAGGLING, job.until(|state| state.finished)) => {}
                () = &mut carry => {}
            }
        }
        // Its input stays open until it is dead, so that it can't take a cut for the end of the input.
        if job.state.borrow().cut.is_some() {
            tokio::select! {
                () = self.until_finished(job) => {}
                () = &mut carry => {}
            }
        }
        drop(carry);
        Ok(outlets)
    }

    /// Acts on what the client says during a call. A client that goes away takes its call with it.
    async fn listen(
        &self,
        job: &Job,
        client: &Channel,
        inlet: &Inlet,
        terminal: Option<&OwnedFd>,
        unwanted: &[Notify; 2],
    ) {
        while let Ok(Some((Request::Input(input), bytes))) = client.receive().await {
            match input {
                Input::Data { secret } => inlet.offer(bytes, secret),
                Input::End => inlet.end(),
                Input::Identify => client.send(&Reply::Identified(job.call), &[]),
                Input::Signal(signal) => self.order(&Order::Signal { call: job.call, signal }),
                Input::Resize(size) => {
                    let _ = terminal.map(|terminal| rustix::termios::tcsetwinsize(terminal, size.size()));
                }
                Input::Close(stream) => unwanted[stream as usize].notify_one(),
            }
        }
        self.cut(job, Outcome::Interrupted, None);
    }

    pub fn timed_out(&self, timeout: Span) -> Denial {
        let denial = Denial::limit("timeout", format!("the call ran for its timeout of {timeout}"));
        if timeout < self.policy().limits.timeout {
            denial.rule("--timeout").hint("give a longer --timeout, or use --background")
        } else {
            denial
        }
    }

    /// Keeps the output of a call's leftover processes, and records their end.
    async fn linger(self: Rc<Self>, job: Rc<Job>, mut outlets: [Outlet; 2], _share: Share, timeout: Option<Span>) {
        let ([out, err], never) = (&mut outlets, Notify::new());
        let carry = async {
            tokio::join!(out.pump(&job.output[0], None, &never), err.pump(&job.output[1], None, &never), async {
                job.expiry(timeout).await;
                self.cut(&job, Outcome::TimedOut, None);
                self.until_finished(&job).await;
            });
            std::future::pending().await
        };
        tokio::select! {
            () = job.until(|state| state.finished) => {}
            () = carry => {}
        }
        outlets.iter_mut().zip(&job.output).for_each(|(outlet, capture)| outlet.drain(capture, None));
        // Its end comes after its call's step in the trace.
        let _ = self.open.subscribe().wait_for(|open| !open.contains(job.call)).await;
        let [stdout, stderr] = job.output.each_ref().map(|capture| capture.borrow().kept());
        if let Ok((streams, _pin)) = self.store_streams([None, stdout, stderr]).await {
            let (argv, denials) = (job.argv.clone(), job.denials.take());
            self.record(Record::JobEnd(JobEnd { call: job.call, argv, ending: job.ending(), streams, denials }));
            let _ = self.flush().await;
        }
        self.jobs.send_modify(|jobs| drop(jobs.remove(&job.call)));
    }
}
