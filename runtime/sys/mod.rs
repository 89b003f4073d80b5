//! Safe wrappers around the kernel. This is the only module with `unsafe` code.

#![allow(unsafe_code)]

pub mod bpf;
pub mod fs;
pub mod loaded;
pub mod lock;
pub mod mount;
pub mod net;
pub mod pod;
pub mod process;
pub mod ptrace;
pub mod reactor;
pub mod rights;
pub mod seccomp;

use std::io;

// The unwinder is linked in, which spares every start the loading of libgcc_s.
#[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle,+whole-archive")]
unsafe extern "C" {}

/// Turns the C convention of -1 and `errno` into a `Result`.
fn check(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// Names this boot. Files that were never synced can be trusted only within the boot that wrote them.
pub fn boot_id() -> io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

pub fn landlock_abi() -> Option<i64> {
    const VERSION: u32 = 1;
    // SAFETY: with this flag, the call reads no memory and makes nothing.
    check(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, VERSION) }).ok()
}

/// Waits for a descriptor to be readable. A process's handle is, once it has ended.
pub fn is_ready_within(handle: impl std::os::fd::AsFd, patience: std::time::Duration) -> bool {
    let mut polled = [rustix::event::PollFd::new(&handle, rustix::event::PollFlags::IN)];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, patience.try_into().ok().as_ref())) == Ok(1)
}
