//! The processes of one call, from their start until the last has ended.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::OpenptFlags;

use super::census;
use super::protocol::{Agent, GRACE, Spawn};
use super::spawner::Spawner;
use crate::sys::process::{self};
use crate::sys::seccomp::Listener;
use crate::trace::CallId;
use crate::wire::Inbox;

/// Between rounds of SIGKILL, while processes are still being born.
const KILL_AGAIN: Duration = Duration::from_millis(2);

pub struct Job {
    call: CallId,
    /// The first process, until it has been reaped.
    pub leader: Option<i32>,
    pub agent: Option<Agent>,
    stage: Stage,
    terminal: Option<OwnedFd>,
    pub kill_at: Option<Instant>,
}

enum Stage {
    /// The first process has yet to hand over its listener.
    Starting(UnixStream),
    Gated(Listener),
    /// No process is left under the filter.
    Empty,
}

impl Job {
    /// Also returns the far ends of its standard streams.
    pub fn start(spawner: &mut Spawner, spawn: &Spawn) -> io::Result<(Self, [OwnedFd; 3])> {
        let (near, far) = streams(spawn)?;
        let (pid, ours) = spawner.start(spawn, &near)?;
        let terminal = spawn.terminal.map(|_| far[0].try_clone()).transpose()?;
        let job = Self {
            call: spawn.call,
            agent: spawn.agent,
            leader: Some(pid),
            stage: Stage::Starting(ours),
            terminal,
            kill_at: None,
        };
        Ok((job, far))
    }

    /// What to poll for this job.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match &self.stage {
            Stage::Starting(handover) => Some(handover.as_fd()),
            Stage::Gated(listener) => Some(listener.as_fd()),
            Stage::Empty => None,
        }
    }

    pub fn listener(&self) -> Option<&Listener> {
        match &self.stage {
            Stage::Gated(listener) => Some(listener),
            _ => None,
        }
    }

    /// Acts on a poll's result. Returns whether a syscall is waiting.
    pub fn advance(&mut self, events: PollFlags) -> bool {
        match &self.stage {
            Stage::Starting(handover) if !events.is_empty() => {
                let mut inbox = Inbox::default();
                let listener = inbox.fill(handover).and_then(|_| inbox.take_fd());
                self.stage = listener.map_or(Stage::Empty, |fd| Stage::Gated(Listener::new(fd)));
            }
            Stage::Gated(_) if events.contains(PollFlags::IN) => return true,
            Stage::Gated(_) if events.contains(PollFlags::HUP) => self.stage = Stage::Empty,
            _ => {}
        }
        false
    }

    /// Whether every process has ended, as of now.
    pub fn is_over(&mut self) -> bool {
        // Twice, since a short call can end before its listener has been picked up.
        for _ in 0..2 {
            let Some(fd) = self.descriptor().filter(|_| self.leader.is_none()) else { break };
            let mut polled = [PollFd::new(&fd, PollFlags::IN)];
            let _ = rustix::event::poll(&mut polled, Some(&Timespec::default()));
            let events = polled[0].revents();
            self.advance(events);
        }
        self.leader.is_none() && matches!(self.stage, Stage::Empty)
    }

    pub fn signal(&self, signal: i32) {
        let foreground = self.terminal.as_ref().and_then(|terminal| rustix::termios::tcgetpgrp(terminal).ok());
        if let Some(group) = foreground.map(|group| group.as_raw_pid()).or(self.leader) {
            // Just after the fork, the leader has no group of its own yet.
            let _ = process::signal(-group, signal).or_else(|_| process::signal(group, signal));
        }
    }

    pub fn end(&mut self, gently: bool) {
        if gently && self.kill_at.is_none() {
            self.signal_all(libc::SIGTERM);
            self.kill_at = Some(Instant::now() + GRACE);
        } else if !gently {
            self.signal_all(libc::SIGKILL);
            self.kill_at = Some(Instant::now() + KILL_AGAIN);
        }
    }

    fn signal_all(&self, signal: i32) {
        let marked = census::members().filter(|member| member.job == self.call && Some(member.pid) != self.leader);
        // The leader is named too, since it may not have marked itself yet.
        for pid in self.leader.into_iter().chain(marked.map(|member| member.pid)) {
            let _ = process::signal(pid, signal);
        }
    }
}

/// The command's ends of its standard streams, and the supervisor's. They are made here so that they
/// belong to the session's user, who can then open `/dev/stdout`.
fn streams(spawn: &Spawn) -> io::Result<([OwnedFd; 3], [OwnedFd; 3])> {
    let (stderr_far, stderr) = pipe_with(PipeFlags::CLOEXEC)?;
    let Some(terminal) = spawn.terminal else {
        let ((stdin, stdin_far), (stdout_far, stdout)) =
            (pipe_with(PipeFlags::CLOEXEC)?, pipe_with(PipeFlags::CLOEXEC)?);
        let stderr = if spawn.merge_output { stdout.try_clone()? } else { stderr };
        return Ok(([stdin, stdout, stderr], [stdin_far, stdout_far, stderr_far]));
    };
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let far = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&far)?;
    rustix::termios::tcsetwinsize(&far, terminal.size())?;
    let near = rustix::pty::ioctl_tiocgptpeer(&far, flags)?;
    let stderr = if terminal.with_stderr { near.try_clone()? } else { stderr };
    Ok(([near.try_clone()?, near, stderr], [far.try_clone()?, far, stderr_far]))
}
