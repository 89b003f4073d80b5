//! The syscalls that a session may not make, and the ones that the guest looks at first.

use libc::{EAFNOSUPPORT, ENOSYS, EPERM, c_long};

use super::protocol::Setup;
use crate::sys::bpf::Action::{self, Allow, Fail, Notify, Pretend};
use crate::sys::bpf::Test::{self, HasAnyOf, Is, IsNot, IsNull};
use crate::sys::bpf::{Program, Rule, compile};

/// A held syscall, by what the guest does about it.
pub enum Held {
    Exec {
        at: bool,
    },
    Link {
        at: bool,
    },
    Rename {
        at: bool,
    },
    Allocate,
    /// Held only so that its refusal can be explained.
    Trace,
    /// With the position of its new setting.
    Timer(u32),
    /// With the position of the signal.
    Signal(u32),
    /// A change of the handler for SIGCHLD.
    ChildHandler,
}

const HELD: &[(c_long, Held)] = &[
    (libc::SYS_execve, Held::Exec { at: false }),
    (libc::SYS_execveat, Held::Exec { at: true }),
    // A write through a new name sends no event for the old one.
    (libc::SYS_linkat, Held::Link { at: true }),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_link, Held::Link { at: false }),
    (libc::SYS_renameat2, Held::Rename { at: true }),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_renameat, Held::Rename { at: true }),
    // The libc crate has no name for it there.
    #[cfg(target_arch = "aarch64")]
    (38, Held::Rename { at: true }),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_rename, Held::Rename { at: false }),
    // It can fill a disk faster than a watchdog can look.
    (libc::SYS_fallocate, Held::Allocate),
    (libc::SYS_ptrace, Held::Trace),
    // These tell which processes signals will come to, so that those don't fail the calls above.
    (libc::SYS_setitimer, Held::Timer(1)),
    (libc::SYS_timer_settime, Held::Timer(2)),
    (libc::SYS_kill, Held::Signal(1)),
    (libc::SYS_tkill, Held::Signal(1)),
    (libc::SYS_tgkill, Held::Signal(2)),
    (libc::SYS_rt_sigqueueinfo, Held::Signal(1)),
    (libc::SYS_rt_sigaction, Held::ChildHandler),
];

/// Signals whose sending is not held: those that no handler gets, the one with which Go preempts its own threads, and
/// the C library's own two. The handlers of those restart calls.
const HARMLESS_SIGNALS: [i32; 7] = [0, libc::SIGKILL, libc::SIGSTOP, libc::SIGCONT, libc::SIGURG, 32, 33];

const REFUSED: &[c_long] = &[
    // Keyrings are not in any namespace, so these would reach the user's own.
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
    // The kernel's log is the host's.
    libc::SYS_syslog,
    // Large parts of the kernel that ordinary work does not need.
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    // These need a capability anyway.
    libc::SYS_mount,
    libc::SYS_fsopen,
    libc::SYS_open_tree,
    libc::SYS_setns,
    libc::SYS_open_by_handle_at,
];

/// With these, as with ptrace, one process could rewrite another after the gate has checked it.
const DEBUGGING: &[c_long] = &[libc::SYS_process_vm_writev, libc::SYS_pidfd_getfd];

/// Calls that take ids, with the positions of the users' and of the groups'.
const TAKING_IDS: &[(c_long, &[u32], &[u32])] = &[
    (libc::SYS_setuid, &[0], &[]),
    (libc::SYS_setreuid, &[0, 1], &[]),
    (libc::SYS_setresuid, &[0, 1, 2], &[]),
    (libc::SYS_setresgid, &[], &[0, 1, 2]),
    (libc::SYS_setgid, &[], &[0]),
    (libc::SYS_setregid, &[], &[0, 1]),
    (libc::SYS_fchown, &[1], &[2]),
    (libc::SYS_fchownat, &[2], &[3]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chown, &[1], &[2]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lchown, &[1], &[2]),
];

pub fn held(syscall: c_long) -> Option<&'static Held> {
    HELD.iter().find(|(number, _)| *number == syscall).map(|(_, held)| held)
}

/// A debugger could not attach to a process that the guest traces.
pub fn restarts_calls(setup: &Setup) -> bool {
    crate::sys::ptrace::CAN_RESTART && !setup.rules.own.debug
}

pub fn is_fork(syscall: c_long) -> bool {
    #[cfg(target_arch = "x86_64")]
    if syscall == libc::SYS_vfork {
        return true;
    }
    syscall == libc::SYS_clone
}

pub fn program(setup: &Setup) -> Program {
    let guest = std::process::id();
    let mut rules = Vec::new();
    let mut rule =
        |syscall, tests: &[Test], action: Action| rules.push(Rule { syscall, tests: tests.to_vec(), action });

    rule(libc::SYS_fallocate, &[HasAnyOf(1, libc::FALLOC_FL_PUNCH_HOLE as u32)], Allow);
    for (syscall, held) in HELD {
        let is_held = match held {
            Held::Rename { .. } => setup.trap_renames,
            Held::Trace => !setup.rules.own.debug,
            Held::Timer(_) => restarts_calls(setup),
            // Below, after the rules that protect the guest.
            Held::Signal(_) | Held::ChildHandler => false,
            _ => true,
        };
        if is_held {
            rule(*syscall, &[], Notify);
        }
    }
    for &syscall in REFUSED.iter().chain(if setup.rules.own.debug { &[] } else { DEBUGGING }) {
        rule(syscall, &[], Fail(EPERM));
    }
    // Its operations bypass this filter. Programs fall back when the kernel seems not to have it.
    rule(libc::SYS_io_uring_setup, &[], Fail(ENOSYS));
    // A user namespace would bring capabilities. The flags of clone3 are in memory, out of a filter's sight.
    rule(libc::SYS_clone3, &[], Fail(ENOSYS));
    for syscall in [libc::SYS_clone, libc::SYS_unshare] {
        rule(syscall, &[HasAnyOf(0, libc::CLONE_NEWUSER as u32)], Fail(EPERM));
    }
    // Other families, such as vsock, ignore the network namespace.
    for family in [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK] {
        rule(libc::SYS_socket, &[Is(0, family as u32)], Allow);
    }
    rule(libc::SYS_socket, &[], Fail(EAFNOSUPPORT));
    // For an id that its user namespace does not have, the kernel says EINVAL, where programs expect EPERM.
    let (uid, gid) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    for &(syscall, users, groups) in TAKING_IDS {
        for (&at, own) in users.iter().map(|at| (at, uid)).chain(groups.iter().map(|at| (at, gid))) {
            rule(syscall, &[IsNot(at, own), IsNot(at, u32::MAX)], Fail(EPERM));
        }
    }
    // Typing into another call's terminal.
    rule(libc::SYS_ioctl, &[Is(1, libc::TIOCSTI as u32)], Fail(EPERM));
    // Old names for fallocate (FS_IOC_RESVSP, FS_IOC_RESVSP64 and FS_IOC_ZERO_RANGE).
    for request in [0x4030_5828, 0x4030_582a, 0x4030_5839] {
        rule(libc::SYS_ioctl, &[Is(1, request)], Fail(libc::EOPNOTSUPP));
    }
    // The guest must be able to inspect every process.
    rule(libc::SYS_prctl, &[Is(0, libc::PR_SET_DUMPABLE as u32), Is(1, 0)], Pretend);
    // This limit, which the kernel ignores, says which call a process belongs to.
    rule(libc::SYS_prlimit64, &[IsNull(2)], Allow);
    rule(libc::SYS_prlimit64, &[Is(1, libc::RLIMIT_LOCKS as _)], Pretend);
    rule(libc::SYS_setrlimit, &[Is(0, libc::RLIMIT_LOCKS as _)], Pretend);
    // Starving the guest.
    for syscall in
        [libc::SYS_prlimit64, libc::SYS_sched_setaffinity, libc::SYS_sched_setscheduler, libc::SYS_sched_setattr]
    {
        rule(syscall, &[Is(0, guest)], Fail(EPERM));
    }
    rule(libc::SYS_setpriority, &[Is(1, guest)], Fail(EPERM));
    rule(libc::SYS_setpriority, &[Is(0, libc::PRIO_USER as _)], Fail(EPERM));
    // The kernel does this for PID 1. A guest that is signalled some other way takes its session with it.
    if guest != 1 {
        let calls =
            [libc::SYS_kill, libc::SYS_tkill, libc::SYS_tgkill, libc::SYS_rt_sigqueueinfo, libc::SYS_rt_tgsigqueueinfo];
        calls.into_iter().for_each(|syscall| rule(syscall, &[Is(0, guest)], Pretend));
        [-1, -(guest as i32)].into_iter().for_each(|all| rule(libc::SYS_kill, &[Is(0, all as u32)], Fail(EPERM)));
        rule(libc::SYS_pidfd_open, &[Is(0, guest)], Fail(EPERM));
    }
    if restarts_calls(setup) {
        for (syscall, held) in HELD {
            if let Held::Signal(at) = held {
                rule(*syscall, &HARMLESS_SIGNALS.map(|signal| IsNot(*at, signal as u32)), Notify);
            }
        }
        rule(libc::SYS_rt_sigaction, &[IsNull(1)], Allow);
        rule(libc::SYS_rt_sigaction, &[Is(0, libc::SIGCHLD as u32)], Notify);
    }
    if setup.pinned {
        rule(libc::SYS_sched_setaffinity, &[], Pretend);
    }
    compile(&rules)
}
