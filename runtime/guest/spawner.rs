//! Makes the first process of each call. While the session has no process, the next is made ahead of
//! its call, since the fork and the syscall filter are a third of a short call's time.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use rustix::process::{Resource, Rlimit};

use super::census;
use super::child::{self, Child};
use super::file_locks::FileLocks;
use super::protocol::{Setup, Spawn};
use crate::error::Context;
use crate::sys::bpf;
use crate::sys::process::{self, CloneFlags};
use crate::wire::{self, Inbox};

pub struct Spawner<'a> {
    setup: &'a Setup,
    filter: bpf::Program,
    locks: FileLocks,
    /// What commands get, as they would outside. The guest itself needs a descriptor for each job.
    open_files: Rlimit,
    /// The guest's own `oom_score_adj`.
    oom_score: Option<File>,
    spare: Option<First>,
}

/// A process, and the socket on which it hands over its filter's listener.
pub type First = (i32, UnixStream);

impl<'a> Spawner<'a> {
    pub fn new(setup: &'a Setup, oom_score: Option<File>) -> io::Result<Self> {
        Ok(Self {
            setup,
            filter: super::syscalls::program(setup),
            locks: FileLocks::new()?,
            open_files: process::raise_open_file_limit(),
            oom_score,
            spare: None,
        })
    }

    pub fn start(&mut self, spawn: &Spawn, streams: &[OwnedFd; 3]) -> io::Result<First> {
        let fds = streams.each_ref().map(AsFd::as_fd);
        if let Some((pid, socket)) = self.spare.take() {
            if census::mark(pid, spawn.call, spawn.call).and_then(|()| wire::send(&socket, spawn, &[], &fds)).is_ok() {
                return Ok((pid, socket));
            }
            let _ = process::signal(pid, libc::SIGKILL);
        }
        self.fork(&fds, |handover| {
            let mark = || census::mark(0, spawn.call, spawn.call).context("cannot mark the call's processes");
            Child { setup: self.setup, locks: &self.locks, spawn, streams }
                .run(|| mark().and_then(|()| child::prepare(&self.filter, handover)))
        })
    }

    /// Only while no command is running, since one could stop it.
    pub fn make_spare(&mut self) {
        let wait = |handover: &UnixStream| {
            child::prepare(&self.filter, handover).ok()?;
            let mut inbox = Inbox::default();
            let (spawn, _) = inbox.receive(handover).ok()??;
            let streams = [inbox.take_fd().ok()?, inbox.take_fd().ok()?, inbox.take_fd().ok()?];
            Some(Child { setup: self.setup, locks: &self.locks, spawn: &spawn, streams: &streams }.run(|| Ok(())))
        };
        if self.spare.is_none() {
            self.spare = self.fork(&[], |handover| wait(handover).unwrap_or(125)).ok();
        }
    }

    /// For a process that has ended.
    pub fn forget(&mut self, pid: i32) {
        self.spare.take_if(|(spare, _)| *spare == pid);
    }

    fn fork(&self, keep: &[BorrowedFd], child: impl FnOnce(&UnixStream) -> i32) -> io::Result<First> {
        let (ours, handover) = UnixStream::pair()?;
        // The child inherits the highest score, so the OOM killer picks commands before the guest.
        let set_score = |score: &[u8]| self.oom_score.as_ref().map(|file| file.write_at(score, 0));
        set_score(b"1000");
        let pid = process::fork(CloneFlags::empty(), &[keep, &[handover.as_fd(), self.locks.as_fd()]].concat(), || {
            let _ = rustix::process::setrlimit(Resource::Nofile, self.open_files);
            child(&handover)
        });
        set_score(b"0");
        Ok((pid?.as_raw_pid(), ours))
    }
}
