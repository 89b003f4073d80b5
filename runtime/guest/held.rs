//! Held syscalls other than execs.

use std::os::fd::BorrowedFd;

use rustix::fs::FileType;

use super::gate::restart;
use super::protocol::{Question, Report};
use super::syscalls::Held;
use super::task::{PathAt, Task};
use crate::policy::{Denial, DenialKind};
use crate::sys::fs;
use crate::sys::seccomp::Notification;
use crate::text::Text;
use crate::trace::CallId;

/// What becomes of one.
pub enum Course {
    Proceed(Option<Report>),
    /// It proceeds, and signals will then come to these processes.
    Signals(Vec<i32>),
    Ask(Question),
    Refuse(Report),
}

pub fn course(kind: &Held, held: &Notification, call: CallId, workspace: BorrowedFd) -> Course {
    let mut task = Task::new(held.tid);
    match *kind {
        Held::Link { at } => {
            let follows = at && held.args[4] as i32 & (libc::AT_SYMLINK_FOLLOW | libc::AT_EMPTY_PATH) != 0;
            let old = task.path(&held.args, at).ok();
            Course::Proceed(
                old.and_then(|(old, _)| within(workspace, &task, &old, follows, FileType::RegularFile))
                    .map(Report::Linking),
            )
        }
        Held::Rename { at } => {
            let Ok((old, rest)) = task.path(&held.args, at) else { return Course::Proceed(None) };
            let exchanges = held.syscall == libc::SYS_renameat2 && held.args[4] as u32 & libc::RENAME_EXCHANGE != 0;
            let new = exchanges.then(|| task.path(rest, at).ok()).flatten().map(|(new, _)| new);
            let folders: Vec<_> = [old]
                .into_iter()
                .chain(new)
                .filter_map(|path| within(workspace, &task, &path, false, FileType::Directory))
                .collect();
            if folders.is_empty() { Course::Proceed(None) } else { Course::Ask(Question::Rename(folders)) }
        }
        Held::Timer(at) => Course::Signals(Vec::from_iter(restart::timer_target(held, at as usize))),
        Held::Signal(at) => Course::Signals(restart::signal_targets(held, at as usize)),
        Held::ChildHandler => Course::Signals(Vec::from_iter(restart::handler_target(held))),
        Held::Allocate => Course::Ask(Question::Space(held.args[3])),
        Held::Trace | Held::Exec { .. } => {
            let denial = Denial::new(
                DenialKind::Command,
                "ptrace",
                "debuggers, strace and LeakSanitizer need it, and it would let one process rewrite another",
            );
            Course::Refuse(Report::Refused {
                call,
                denial: denial.rule("commands.debug").hint("set `debug = true` under [commands] in a policy"),
            })
        }
    }
}

/// Where in the workspace a path leads, if it leads to this type of file there.
fn within(workspace: BorrowedFd, task: &Task, at: &PathAt, follow: bool, wanted: FileType) -> Option<Text> {
    let file = task.locate(at, follow).ok()?;
    rustix::fs::fstat(&file).ok().filter(|stat| fs::file_type(stat) == wanted)?;
    Some(fs::path_of(&file).ok()?.strip_prefix(fs::path_of(workspace).ok()?).ok()?.into())
}
