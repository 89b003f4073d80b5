//! Installing a seccomp program, and answering the syscalls that it holds.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use super::bpf::Program;
use super::check;

/// Restricts this thread and its descendants, and returns the descriptor for a [`Listener`].
pub fn install(program: &Program) -> io::Result<OwnedFd> {
    let header = libc::sock_fprog { len: program.0.len() as u16, filter: program.0.as_ptr().cast_mut() };
    // Once a notification is received, only a fatal signal can make the task abandon it.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: `header` points at `len` instructions, which the kernel only reads.
    let fd = check(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &header) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// Readable while a syscall is held, and hung up once every process under the program has ended.
pub struct Listener(OwnedFd);

/// A held syscall.
#[derive(Clone, Copy)]
pub struct Notification {
    id: u64,
    pub tid: i32,
    pub syscall: libc::c_long,
    pub args: [u64; 6],
}

impl Listener {
    pub fn new(fd: OwnedFd) -> Self {
        const SYNC_WAKE_UP: libc::c_ulong = 1;
        // Hands the CPU straight to the other side. Kernels before 6.6 say no, and are only slower.
        // SAFETY: this request takes its flags by value.
        unsafe { libc::ioctl(fd.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Self(fd)
    }

    pub fn receive(&self) -> io::Result<Notification> {
        // SAFETY: the structure is plain integers, and the kernel wants it zeroed.
        let mut held: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: `held` is the structure that this request writes.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut held) })?;
        Ok(Notification { id: held.id, tid: held.pid as i32, syscall: held.data.nr.into(), args: held.data.args })
    }

    /// Whether the task is still waiting, and so still has its id.
    pub fn still_holds(&self, held: &Notification) -> bool {
        // SAFETY: this request reads one id.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &held.id) == 0 }
    }

    /// Lets the syscall run. Fails if the task has died meanwhile.
    pub fn proceed(&self, held: &Notification) -> io::Result<()> {
        self.respond(held, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32)
    }

    pub fn fail(&self, held: &Notification, errno: i32) -> io::Result<()> {
        self.respond(held, -errno, 0)
    }

    fn respond(&self, held: &Notification, error: i32, flags: u32) -> io::Result<()> {
        let response = libc::seccomp_notif_resp { id: held.id, val: 0, error, flags };
        // SAFETY: `response` is the structure that this request reads.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) }).map(drop)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
