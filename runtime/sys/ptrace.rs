//! Holding a task across its exec, and reading its memory.

use std::io::{self, IoSliceMut};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use super::check;

pub const EVENT_EXEC: i32 = libc::PTRACE_EVENT_EXEC;
pub const EVENT_EXIT: i32 = libc::PTRACE_EVENT_EXIT;
pub const EVENT_STOP: i32 = libc::PTRACE_EVENT_STOP;

fn request(request: impl Into<i64>, tid: i32, data: i32) -> io::Result<()> {
    // SAFETY: every request made through here takes a number as its data, not a pointer.
    check(unsafe { libc::syscall(libc::SYS_ptrace, request.into(), tid, 0, data as libc::c_long) }).map(drop)
}

/// A task stops after an exec and before it exits, and dies if we do.
const OPTIONS: i32 = libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACEEXIT | libc::PTRACE_O_EXITKILL;
/// One more option: the threads that it makes are attached too.
pub const NEW_THREADS: i32 = libc::PTRACE_O_TRACECLONE;

/// Attaches without stopping the task.
pub fn seize(tid: i32, more_options: i32) -> io::Result<()> {
    request(libc::PTRACE_SEIZE, tid, OPTIONS | more_options)
}

/// For a stopped task.
pub fn set_options(tid: i32, more_options: i32) -> io::Result<()> {
    request(libc::PTRACE_SETOPTIONS, tid, OPTIONS | more_options)
}

/// Other architectures decide on a restart from a value that a tracer can't change.
pub const CAN_RESTART: bool = cfg!(target_arch = "x86_64");

/// For a task that is stopped for a signal: if that interrupted a syscall that `wanted` picks, the syscall is made again
/// after the handler, whatever the handler's flags.
#[cfg(target_arch = "x86_64")]
pub fn restart_if_interrupted(tid: i32, wanted: impl Fn(libc::c_long) -> bool) -> io::Result<()> {
    // The kernel's own codes, which never reach a program.
    const ERESTARTSYS: i64 = 512;
    const ERESTARTNOINTR: i64 = 513;
    let mut registers = nix::sys::ptrace::getregs(Pid::from_raw(tid))?;
    if registers.rax as i64 == -ERESTARTSYS && wanted(registers.orig_rax as libc::c_long) {
        registers.rax = -ERESTARTNOINTR as u64;
        nix::sys::ptrace::setregs(Pid::from_raw(tid), registers)?;
    }
    Ok(())
}

#[cfg(not(target_arch = "x86_64"))]
pub fn restart_if_interrupted(_: i32, _: impl Fn(libc::c_long) -> bool) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Makes the task stop before it next returns to user space.
pub fn interrupt(tid: i32) -> io::Result<()> {
    request(libc::PTRACE_INTERRUPT, tid, 0)
}

/// Lets a stopped task go, delivering `signal` unless it is 0.
pub fn detach(tid: i32, signal: i32) -> io::Result<()> {
    request(libc::PTRACE_DETACH, tid, signal)
}

/// [`detach`], but it stays attached.
pub fn proceed(tid: i32, signal: i32) -> io::Result<()> {
    request(libc::PTRACE_CONT, tid, signal)
}

/// Leaves a task that job control has stopped to be continued by SIGCONT.
pub fn stay_stopped(tid: i32) -> io::Result<()> {
    request(libc::PTRACE_LISTEN, tid, 0)
}

/// At an exec stop, the id that the task had before the exec. At an exit stop, its wait status.
pub fn event_message(tid: i32) -> io::Result<i32> {
    Ok(nix::sys::ptrace::getevent(Pid::from_raw(tid))? as i32)
}

/// The stack pointer of a stopped task.
pub fn stack_pointer(tid: i32) -> io::Result<u64> {
    const GET_SYSCALL_INFO: libc::c_long = 0x420e;
    // The start of `ptrace_syscall_info`: a header, the instruction pointer and the stack pointer.
    let mut info = [0u64; 3];
    // SAFETY: the kernel writes at most the size that it is given.
    check(unsafe { libc::syscall(libc::SYS_ptrace, GET_SYSCALL_INFO, tid, size_of_val(&info), &mut info) })?;
    Ok(info[2])
}

/// Reads as much of `buffer` as is mapped at `address`.
pub fn read_memory(tid: i32, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let remote = [RemoteIoVec { base: address as usize, len: buffer.len() }];
    match process_vm_readv(Pid::from_raw(tid), &mut [IoSliceMut::new(buffer)], &remote) {
        // Some engines' syscall filters keep that call for those with a capability.
        Err(nix::errno::Errno::EPERM) => {
            let memory = std::fs::File::open(format!("/proc/{tid}/mem"))?;
            std::os::unix::fs::FileExt::read_at(&memory, buffer, address).map_err(|_| rustix::io::Errno::FAULT.into())
        }
        read => Ok(read?),
    }
}
