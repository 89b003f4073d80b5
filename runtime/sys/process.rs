//! Making, replacing and reaping processes.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

pub use nix::sched::CloneFlags;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};

use super::check;

/// Runs `child` in a copy of this process, in the given new namespaces. The copy keeps only the
/// standard streams and `keep` open, and exits with what `child` returns.
pub fn fork(namespaces: CloneFlags, keep: &[BorrowedFd], child: impl FnOnce() -> i32) -> io::Result<Pid> {
    // A lock that another thread holds would stay locked for ever in the copy.
    if !has_one_thread()? {
        return Err(io::Error::other("cannot fork a process that has threads"));
    }
    let flags = namespaces.bits() as libc::c_long | libc::SIGCHLD as libc::c_long;
    // SAFETY: without CLONE_VM or a stack this is `fork`, and there is one thread.
    let pid = check(unsafe { libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) })?;
    if let Some(pid) = Pid::from_raw(pid as i32) {
        return Ok(pid);
    }
    let mut kept: Vec<u32> = keep.iter().map(|fd| fd.as_raw_fd() as u32).chain([u32::MAX]).collect();
    kept.sort_unstable();
    let mut first = 3;
    for fd in kept {
        // SAFETY: the copy never returns to the frames that own these descriptors.
        if first < fd && unsafe { libc::syscall(libc::SYS_close_range, first, fd - 1, 0) } != 0 {
            exit(125);
        }
        first = first.max(fd.saturating_add(1));
    }
    exit(std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).unwrap_or(125))
}

/// A process that only sleeps, until it is dropped. It shares this one's memory, so it is quick to make.
pub struct Idler {
    pub pid: i32,
    _stack: Box<[u128]>,
}

impl Idler {
    pub fn spawn(namespaces: CloneFlags) -> io::Result<Self> {
        extern "C" fn sleep(_: *mut libc::c_void) -> libc::c_int {
            // SAFETY: with no descriptors and no timeout, this touches no memory, and only SIGKILL ends it.
            unsafe { libc::syscall(libc::SYS_ppoll, 0usize, 0usize, 0usize, 0usize, 0usize) as libc::c_int }
        }
        let mut stack: Box<[u128]> = vec![0; 256].into();
        let flags = namespaces.bits() | libc::CLONE_VM | libc::CLONE_FILES | libc::SIGCHLD;
        // SAFETY: the stack is aligned, is large enough for `sleep`, and outlives the process.
        let pid =
            check(unsafe { libc::clone(sleep, stack.as_mut_ptr_range().end.cast(), flags, std::ptr::null_mut()) })?;
        Ok(Self { pid: pid as i32, _stack: stack })
    }
}

impl Drop for Idler {
    fn drop(&mut self) {
        let _ = signal(self.pid, libc::SIGKILL);
        wait(self.pid, 0);
    }
}

/// Moves a new child off this CPU, where the scheduler tends to leave it waiting for its parent.
pub fn spread(child: Pid) {
    use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut others = allowed;
    others.unset(sched_getcpu());
    if sched_setaffinity(Some(child), &others).is_ok() {
        let _ = sched_setaffinity(Some(child), &allowed);
    }
}

/// Ends the process at once, with no exit handlers.
pub fn exit(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Closes the descriptors that were inherited, past the standard streams.
pub fn close_inherited() -> io::Result<()> {
    let names = super::fs::list(super::fs::open_trusted_folder("/proc/self/fd".as_ref())?)?;
    for fd in names.iter().filter_map(|name| name.lossy().parse().ok()).filter(|&fd| fd > 2) {
        // SAFETY: all that this program opens is close-on-exec, so nothing in it owns one that is not.
        unsafe {
            if libc::fcntl(fd, libc::F_GETFD) == 0 {
                libc::close(fd);
            }
        }
    }
    Ok(())
}

/// Replaces this process, or says why it could not.
pub fn exec(path: &CStr, argv: &[CString], env: &[CString]) -> io::Error {
    let Err(errno) = nix::unistd::execve(path, argv, env);
    errno.into()
}

/// Gives every signal its default action and unblocks it: both are inherited across exec.
pub fn reset_signals() {
    for signal in 1..32 {
        // SAFETY: the default action runs none of our code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    let _ = nix::sys::signal::SigSet::empty().thread_set_mask();
}

/// Sends any signal by number. A negative `pid` names a process group.
pub fn signal(pid: i32, number: i32) -> io::Result<()> {
    // SAFETY: `kill` touches no memory.
    check(unsafe { libc::kill(pid, number) }).map(drop)
}

/// A descriptor for a process, which stays good when its id is used again.
pub fn handle(pid: i32) -> io::Result<std::os::fd::OwnedFd> {
    let pid = Pid::from_raw(pid).ok_or(rustix::io::Errno::SRCH)?;
    Ok(rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty())?)
}

/// How many descriptors this process may have.
pub fn open_file_limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// Raises that as far as it goes, and returns what it was.
pub fn raise_open_file_limit() -> Rlimit {
    let before = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: before.maximum, ..before });
    before
}

/// Whether two tasks have the same address space.
pub fn share_memory(one: i32, other: i32) -> bool {
    const KCMP_VM: libc::c_int = 1;
    // SAFETY: this kind of comparison reads no memory.
    unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0usize, 0usize) == 0 }
}

/// Reads another process's soft and hard `RLIMIT_LOCKS`.
pub fn lock_limit(pid: i32) -> io::Result<(u64, u64)> {
    let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid for the write, and no new limit is passed.
    check(unsafe { libc::prlimit64(pid, libc::RLIMIT_LOCKS, std::ptr::null(), &mut limit) })?;
    Ok((limit.rlim_cur, limit.rlim_max))
}

pub fn set_lock_limit(pid: i32, soft: u64, hard: u64) -> io::Result<()> {
    let limit = libc::rlimit64 { rlim_cur: soft, rlim_max: hard };
    // SAFETY: `limit` is valid for the read, and the old limit is not asked for.
    check(unsafe { libc::prlimit64(pid, libc::RLIMIT_LOCKS, &limit, std::ptr::null_mut()) }).map(drop)
}

/// A change in a child or a traced task.
pub struct Waited {
    pub pid: i32,
    pub event: Event,
    /// What it and the children that it waited for have used, once it has ended.
    pub cpu: Duration,
    pub peak_memory: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Exited(i32),
    Killed(i32),
    /// `ptrace_event` is 0 when a signal is being delivered.
    Stopped {
        signal: i32,
        ptrace_event: i32,
    },
}

impl Event {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Stopped { .. })
    }

    pub fn from_status(status: i32) -> Self {
        if libc::WIFEXITED(status) {
            Self::Exited(libc::WEXITSTATUS(status))
        } else if libc::WIFSIGNALED(status) {
            Self::Killed(libc::WTERMSIG(status))
        } else {
            Self::Stopped { signal: libc::WSTOPSIG(status), ptrace_event: status >> 16 }
        }
    }
}

/// `wait4`. `None` means that there is nothing to report, or nobody to wait for.
pub fn wait(pid: i32, options: i32) -> Option<Waited> {
    let mut status = 0;
    // SAFETY: `rusage` is plain integers.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    loop {
        // SAFETY: both pointers are valid for the writes.
        match check(unsafe { libc::wait4(pid, &mut status, options, &mut usage) }) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(_) | Ok(0) => return None,
            Ok(pid) => {
                let (event, peak_memory) = (Event::from_status(status), usage.ru_maxrss as u64 * 1024);
                return Some(Waited { pid: pid as i32, event, cpu: cpu_time(&usage), peak_memory });
            }
        }
    }
}

/// The CPU time of every descendant that has ended and been waited for.
pub fn cpu_of_ended_children() -> Duration {
    use nix::sys::resource::{UsageWho, getrusage};
    getrusage(UsageWho::RUSAGE_CHILDREN).map_or(Duration::ZERO, |usage| cpu_time(usage.as_ref()))
}

/// The bytes that those have written to disk.
pub fn written_by_ended_children() -> u64 {
    use nix::sys::resource::{UsageWho, getrusage};
    getrusage(UsageWho::RUSAGE_CHILDREN).map_or(0, |usage| usage.block_writes() as u64 * 512)
}

fn cpu_time(usage: &libc::rusage) -> Duration {
    let duration = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    duration(usage.ru_utime) + duration(usage.ru_stime)
}

/// Erases the arguments and the environment that this process was started with, from its memory
/// and so from `/proc`. It must have one thread.
/// `$HOME` is then `home`.
pub fn forget_invocation(name: &CStr, home: Option<std::path::PathBuf>) -> io::Result<()> {
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let fields: Vec<usize> =
        stat.rsplit(')').next().unwrap_or_default().split(' ').filter_map(|field| field.trim().parse().ok()).collect();
    let [.., arguments, arguments_end, environment, environment_end, _] = fields[..] else {
        return Err(io::Error::other("no addresses"));
    };
    if !has_one_thread()? || arguments == 0 || arguments_end != environment {
        return Err(io::Error::other("the process is not laid out as expected"));
    }
    // SAFETY: the kernel says that this range holds those strings, and no other thread can be reading them.
    let strings = unsafe {
        libc::clearenv();
        std::slice::from_raw_parts_mut(arguments as *mut u8, environment_end - arguments)
    };
    strings.fill(0);
    // SAFETY: there is no other thread.
    home.into_iter().for_each(|home| unsafe { std::env::set_var("HOME", home) });
    let shown = name.count_bytes().min(arguments_end - arguments - 1);
    strings[..shown].copy_from_slice(&name.to_bytes()[..shown]);
    Ok(nix::sys::prctl::set_name(c"pinfold")?)
}

/// Hands freed heap pages back to the kernel, and unmaps the program's code. What is needed again
/// comes back from the page cache, so an idle process holds only what its event loop touches.
pub fn release_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` touches only free chunks.
    unsafe {
        libc::malloc_trim(0);
    }
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    // A mapping from the start of a file, or an executable one. The loader writes to neither.
    let is_pristine = |fields: &[&str]| matches!(fields, [_, mode, offset, _, inode, ..] if *inode != "0" && (*mode == "r-xp" || (*mode == "r--p" && *offset == "00000000")));
    for fields in maps.lines().map(|line| line.split(' ').collect::<Vec<_>>()).filter(|fields| is_pristine(fields)) {
        let bound = |digits| usize::from_str_radix(digits, 16).ok();
        if let Some((Some(start), Some(end))) = fields[0].split_once('-').map(|(start, end)| (bound(start), bound(end)))
        {
            // SAFETY: the pages are unchanged copies of the file, so they read the same afterwards.
            unsafe { libc::madvise(start as *mut _, end - start, libc::MADV_DONTNEED) };
        }
    }
}

pub fn has_one_thread() -> io::Result<bool> {
    Ok(rustix::fs::stat("/proc/self/task")?.st_nlink == 3)
}
