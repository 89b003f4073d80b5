//! Descriptors that the event loop watches.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Makes a descriptor non-blocking, and registers it with the current runtime.
pub fn watch(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    // SAFETY: an `OwnedFd` stays open, and stays the same, for as long as it is owned.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// Sets whether the kernel sends this process SIGIO whenever the other end of a non-blocking pipe is used. It must have a handler.
pub fn signal_on_io(pipe: &OwnedFd, is_wanted: bool) -> io::Result<()> {
    if !is_wanted {
        return Ok(rustix::fs::fcntl_setfl(pipe, rustix::fs::OFlags::NONBLOCK)?);
    }
    // Whoever started this process may have blocked it.
    nix::sys::signal::SigSet::from(nix::sys::signal::Signal::SIGIO).thread_unblock()?;
    // SAFETY: this request takes a process id by value.
    super::check(unsafe { libc::fcntl(pipe.as_raw_fd(), libc::F_SETOWN, std::process::id() as libc::pid_t) })?;
    Ok(rustix::fs::fcntl_setfl(pipe, rustix::fs::OFlags::NONBLOCK | rustix::fs::OFlags::ASYNC)?)
}

/// Runs async work to its end, on a thread and an event loop of its own.
pub fn run_apart<T: Send>(work: impl AsyncFnOnce() -> T + Send) -> std::io::Result<T> {
    let run = || Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work()));
    std::thread::scope(|scope| scope.spawn(run).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}
