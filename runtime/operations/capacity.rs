//! How much a server may do at once, so that it never runs out of file descriptors.

use crate::error::{Context, Result};

/// A request holds its client's connection, and one to the supervisor or else an open trace.
const DESCRIPTORS_PER_REQUEST: u64 = 2;
/// Work on another thread opens traces, locks, sockets and blobs, a few at a time.
const DESCRIPTORS_PER_THREAD: u64 = 8;

/// Three quarters of the process's limit go to requests, and the rest to threads. The limit is not raised, since the
/// commands of the sessions that the server starts would inherit that.
pub struct Capacity {
    pub requests: usize,
    threads: usize,
}

impl Capacity {
    pub fn of_process() -> Self {
        let descriptors = crate::sys::process::open_file_limit() as u64;
        Self {
            requests: (descriptors / 4 * 3 / DESCRIPTORS_PER_REQUEST).clamp(1, 1 << 16) as usize,
            // Standard input, standard output and two rounds of checks can each keep a thread for long.
            threads: (descriptors / 4 / DESCRIPTORS_PER_THREAD).clamp(6, 512) as usize,
        }
    }

    /// One thread answers soonest. What takes long waits its turn on the others.
    pub fn event_loop(&self) -> Result<tokio::runtime::Runtime> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_all().max_blocking_threads(self.threads).build().context("cannot start the event loop")
    }
}
