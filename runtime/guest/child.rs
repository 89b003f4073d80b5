//! A call's first process, from the fork to its command.

use std::ffi::CString;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::fs::Access;
use rustix::process::{DumpableBehavior, Resource, Rlimit};
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::file_calls;
use super::file_locks::FileLocks;
use super::protocol::{Action, Setup, Spawn};
use crate::error::{Context, Result};
use crate::sys::process::{self, CloneFlags, Event};
use crate::sys::{bpf, seccomp};
use crate::text::Text;
use crate::wire;

/// The part of becoming a call's first process that is the same for every call. `handover` carries the
/// filter's listener back to the guest.
pub fn prepare(filter: &bpf::Program, handover: &UnixStream) -> Result<()> {
    rustix::process::setsid().context("cannot leave the guest's process group")?;
    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .context("cannot drop capabilities")?;
    process::reset_signals();
    // The fork closed the guest's descriptors. The listener must go too, before others can look in.
    let listener = seccomp::install(filter).context("cannot install the syscall filter")?;
    wire::send(handover, &(), &[], &[listener.as_fd()]).context("cannot reach the guest")
}

pub struct Child<'a> {
    pub setup: &'a Setup,
    pub locks: &'a FileLocks,
    pub spawn: &'a Spawn,
    /// Standard input, output and error.
    pub streams: &'a [OwnedFd; 3],
}

impl Child<'_> {
    /// Returns an exit status if the command did not take over. `prepare` must leave it marked and filtered.
    pub fn run(&self, prepare: impl FnOnce() -> Result<()>) -> i32 {
        if let Err(error) = self.connect().and_then(|()| prepare()).and_then(|()| self.restrict()) {
            return fail(125, error);
        }
        if let Err(error) = std::env::set_current_dir(self.spawn.cwd.as_path()) {
            return fail(125, format!("cannot start in {}: {error}", self.spawn.cwd));
        }
        let (verb, path, result) = match &self.spawn.action {
            Action::Exec(argv) if self.spawn.terminal.is_some() => return lead_terminal(|| self.exec(argv)),
            Action::Exec(argv) => return self.exec(argv),
            Action::Read(path) => ("read", path, file_calls::read(self.locks, path.as_path())),
            Action::Write(path) => ("write", path, file_calls::write(self.locks, path.as_path())),
            Action::Edit { path, old, new, all } => {
                ("edit", path, file_calls::edit(self.locks, path.as_path(), old, new, *all))
            }
        };
        result.map_or_else(|error| fail(1, format!("cannot {verb} {path}: {error}")), |()| 0)
    }

    fn connect(&self) -> Result<()> {
        let [stdin, stdout, stderr] = self.streams;
        rustix::stdio::dup2_stdin(stdin)
            .and_then(|()| rustix::stdio::dup2_stdout(stdout))
            .and_then(|()| rustix::stdio::dup2_stderr(stderr))
            .context("cannot connect the standard streams")
    }

    fn restrict(&self) -> Result<()> {
        if self.spawn.terminal.is_some() {
            rustix::process::ioctl_tiocsctty(&self.streams[0]).context("cannot take the terminal")?;
        }
        // The guest is one of the user's processes too.
        let limits = [
            (Resource::Fsize, Some(self.spawn.largest_file)),
            (Resource::Core, Some(0)),
            (Resource::Nproc, self.spawn.process_limit.map(|limit| limit + 1)),
        ];
        for (resource, limit) in limits.into_iter().filter_map(|(resource, limit)| Some((resource, limit?))) {
            let limit = Some(limit.min(rustix::process::getrlimit(resource).maximum.unwrap_or(u64::MAX)));
            rustix::process::setrlimit(resource, Rlimit { current: limit, maximum: limit })
                .context("cannot set a limit")?;
        }
        rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable).context("cannot open up to the gate")
    }

    fn exec(&self, argv: &[Text]) -> i32 {
        let name_of = |variable: &Text| variable.split(|&byte| byte == b'=').next().map(Text::from);
        let pwd = Text([b"PWD=", &self.spawn.cwd[..]].concat());
        let all = self.setup.env.iter().chain([&pwd]).chain(&self.spawn.env);
        let env: std::collections::BTreeMap<_, _> = all.map(|variable| (name_of(variable), variable)).collect();
        let search_path = env.get(&Some("PATH".into())).and_then(|path| path.get(5..)).unwrap_or_default();
        let path = match find_program(&argv[0], search_path) {
            Ok(path) => Text::from(path),
            Err((status, why)) => return fail(status, why),
        };
        let c_string = |text: &Text| CString::new(text.0.clone()).unwrap_or_default();
        let env: Vec<_> = env.into_values().map(c_string).collect();
        let mut args: Vec<_> = argv.iter().map(c_string).collect();
        let mut error = process::exec(&c_string(&path), &args, &env);
        // As with a shell, a script without `#!` is a shell script.
        if error.raw_os_error() == Some(libc::ENOEXEC) {
            args.splice(..1, [c"sh".into(), c_string(&path)]);
            error = process::exec(c"/bin/sh", &args, &env);
        }
        match error.kind() {
            // The gate has said why.
            io::ErrorKind::PermissionDenied => 126,
            io::ErrorKind::NotFound => fail(127, format!("{path}: its interpreter was not found in the session")),
            _ => fail(126, format!("cannot run {path}: {error}")),
        }
    }
}

/// Looks a program up as a shell would. A failure has an exit status and a message.
pub fn find_program(program: &Text, search_path: &[u8]) -> Result<PathBuf, (i32, String)> {
    let candidates: Vec<PathBuf> = if program.contains(&b'/') {
        vec![program.as_path().into()]
    } else {
        let folders =
            search_path.split(|&byte| byte == b':').map(|folder| if folder.is_empty() { b"." } else { folder });
        folders.map(|folder| Text::from(folder).as_path().join(program.as_path())).collect()
    };
    let runnable = candidates.iter().find(|path| rustix::fs::access(*path, Access::EXEC_OK).is_ok() && path.is_file());
    runnable.cloned().ok_or_else(|| {
        if candidates.iter().any(|path| path.is_file() || (program.contains(&b'/') && path.exists())) {
            return (126, format!("{program} {}", super::protocol::NOT_EXECUTABLE));
        }
        let dangling = candidates.iter().find_map(|path| path.read_link().ok()).map(Text::from);
        let why =
            dangling.map(|target| format!(": it is a link to {target}, which `read` under [filesystem] can show"));
        (127, format!("{program}: command not found in the session{}", why.unwrap_or_default()))
    })
}

/// Runs `command` as the terminal's foreground job. When a session's leader ends, the kernel hangs
/// up the foreground group, so the leader takes the terminal back first and the servers that the
/// command started live on.
fn lead_terminal(command: impl FnOnce() -> i32) -> i32 {
    use nix::sys::signal::{SigSet, Signal};
    let take_terminal = || rustix::termios::tcsetpgrp(rustix::stdio::stdin(), rustix::process::getpid());
    let _ = SigSet::from(Signal::SIGTTOU).thread_block();
    let started = process::fork(CloneFlags::empty(), &[], || {
        let _ = rustix::process::setpgid(None, None).and_then(|()| take_terminal());
        process::reset_signals();
        command()
    });
    let pid = match started {
        Ok(pid) => pid.as_raw_pid(),
        Err(error) => return fail(125, format!("cannot start the command: {error}")),
    };
    let _ = SigSet::all().thread_block();
    loop {
        let Some(waited) = process::wait(pid, libc::WUNTRACED) else { return 125 };
        if !matches!(waited.event, Event::Stopped { .. }) {
            let _ = take_terminal();
        }
        match waited.event {
            // There is no shell to bring a suspended command back.
            Event::Stopped { .. } => drop(process::signal(-pid, libc::SIGCONT)),
            Event::Exited(status) => return status,
            Event::Killed(signal) => {
                let _ = process::signal(rustix::process::getpid().as_raw_pid(), signal);
                process::reset_signals();
                return 128 + signal;
            }
        }
    }
}

fn fail(status: i32, message: impl std::fmt::Display) -> i32 {
    let _ = io::stderr().write_all(format!("pinfold: {message}\n").as_bytes());
    status
}
