//! The guest's end of its socket to the supervisor.

use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

use super::protocol::Report;
use crate::sys::process;
use crate::wire;

pub struct Uplink(pub UnixStream);

impl Uplink {
    pub fn send(&self, report: &Report) {
        self.send_with(report, &[], &[]);
    }

    /// Nothing may run unrecorded, so without a supervisor the guest ends, and the kernel ends the rest.
    pub fn send_with(&self, report: &Report, bytes: &[u8], fds: &[BorrowedFd]) {
        if wire::send(&self.0, report, bytes, fds).is_err() {
            process::exit(1);
        }
    }
}
