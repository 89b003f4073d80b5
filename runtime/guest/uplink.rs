//! The guest's end of its socket to the supervisor.

use std::cell::RefCell;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::protocol::Report;
use crate::sys::process;
use crate::wire;

/// The longest that a report waits in the queue.
const DELAY: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

pub struct Uplink {
    pub socket: UnixStream,
    /// Readable when it is time for [`Self::flush`].
    pub timer: OwnedFd,
    queued: RefCell<Vec<u8>>,
}

impl Uplink {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        let timer =
            rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        Ok(Self { socket, timer, queued: RefCell::default() })
    }

    pub fn send(&self, report: &Report) {
        self.send_with(report, &[]);
    }

    pub fn send_with(&self, report: &Report, fds: &[BorrowedFd]) {
        self.flush();
        or_exit(wire::send(&self.socket, report, &[], fds));
    }

    /// Sends a report soon, and before any later one. Waking the supervisor for each exec would slow every build.
    pub fn queue(&self, report: &Report, bytes: &[u8]) {
        if self.queued.borrow().is_empty() {
            self.set_timer(DELAY);
        }
        self.queued.borrow_mut().extend(wire::encode(report, bytes));
        if self.queued.borrow().len() >= wire::CHUNK {
            self.flush();
        }
    }

    pub fn flush(&self) {
        let queued = self.queued.take();
        if !queued.is_empty() {
            self.set_timer(Timespec::default());
            or_exit(wire::send_frames(&self.socket, &queued, &[]));
        }
    }

    fn set_timer(&self, it_value: Timespec) {
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        or_exit(
            rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
                .map(drop)
                .map_err(Into::into),
        );
    }
}

/// Nothing may run unrecorded, so without a supervisor the guest ends, and the kernel ends the rest.
fn or_exit(result: io::Result<()>) {
    if result.is_err() {
        process::exit(1);
    }
}
