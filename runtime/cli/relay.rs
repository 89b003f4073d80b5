//! Connects this process's streams, terminal and signals to a call.

use std::collections::VecDeque;
use std::io::IsTerminal;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};

use super::input::StandardInput;
use super::prompt::Prompt;
use crate::error::{Context, Result};
use crate::session::{Answer, Call, CallRequest, Client, Event, Home, Input, Output, Terminal};
use crate::sys::fs;

const FORWARDED: [Signal; 7] = [
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGWINCH,
];
/// A command that has shrugged off this many interrupts is killed at the next.
const MOST_INTERRUPTS: u32 = 2;
/// How many pieces of output are held back while a question is on the screen.
const MOST_HELD: usize = 256;

/// The terminal on standard input, if this process is in its foreground.
pub fn own_terminal() -> Option<Terminal> {
    let is_background = termios::tcgetpgrp(stdin()).is_ok_and(|group| group != rustix::process::getpgrp());
    let size = termios::tcgetwinsize(stdin()).ok().filter(|_| !is_background)?;
    Some(Terminal { rows: size.ws_row, columns: size.ws_col, with_stderr: stderr().is_terminal() })
}

/// With `--json` nobody would see a prompt, and in the background a read would stop this process.
pub fn has_input(json: bool) -> bool {
    !stdin().is_terminal() || (!json && own_terminal().is_some())
}

/// Whether standard output and error lead to one place, where their order shows.
pub fn has_one_output() -> bool {
    let (Ok(out), Ok(err)) = (rustix::fs::fstat(stdout()), rustix::fs::fstat(stderr())) else { return false };
    // No order shows in /dev/null, so the trace may as well keep the two apart.
    let is_discarded = fs::file_type(&out) == FileType::CharacterDevice && !stdout().is_terminal();
    (out.st_dev, out.st_ino) == (err.st_dev, err.st_ino) && !is_discarded
}

/// Also returns the output that was not streamed.
pub fn relay(home: &Home, client: &mut Client, request: CallRequest) -> Result<(Answer, [Vec<u8>; 2])> {
    let forwarded: SigSet = FORWARDED.into_iter().collect();
    let signals = forwarded
        .thread_block()
        .and_then(|()| SignalFd::with_flags(&forwarded, SfdFlags::SFD_CLOEXEC))
        .context("cannot catch signals")?;
    let mut prompt = Prompt::new(home, request.stream && stderr().is_terminal());
    let raw_mode = request.terminal.map(|_| RawMode::enter()).transpose().context("cannot take over the terminal")?;
    let (mut wants_input, streams) = (request.has_input, request.stream);
    let mut call = client.begin(request)?;
    let mut input = StandardInput::default();
    let (mut kept, mut sinks, mut interrupts, mut answer) = ([Vec::new(), Vec::new()], Sinks::default(), 0, None);
    loop {
        let is_asking = prompt.descriptor().is_some();
        let stalled = if is_asking { None } else { sinks.write(&call) };
        if let Some(answer) = answer.take_if(|_| stalled.is_none() || interrupts > 0) {
            return match sinks.failure {
                Some(errno) => Err(errno).context("cannot write the output"),
                None => Ok((answer, kept)),
            };
        }
        // Output that can't be written yet holds the call back, unless it has been told to end.
        let wants_events = answer.is_none()
            && (sinks.queue.is_empty() || ((is_asking || interrupts > 0) && sinks.queue.len() < MOST_HELD));
        let wanted = [
            wants_events.then(|| (call.as_fd(), PollFlags::IN)),
            Some((signals.as_fd(), PollFlags::IN)),
            prompt.descriptor().or(wants_input.then(stdin)).map(|fd| (fd, PollFlags::IN)),
            stalled.map(|stream| (sinks.descriptor(stream), PollFlags::OUT)),
        ];
        let [has_events, has_signal, has_input, _] = wait(wanted).context("cannot wait for the call")?;

        if has_signal && let Ok(Some(signal)) = signals.read_signal() {
            let signal = signal.ssi_signo as i32;
            interrupts += u32::from(![libc::SIGWINCH, libc::SIGUSR1, libc::SIGUSR2].contains(&signal));
            let input = match signal {
                libc::SIGWINCH => own_terminal().map(Input::Resize),
                libc::SIGINT if interrupts > MOST_INTERRUPTS => Some(Input::Signal(libc::SIGKILL)),
                signal => Some(Input::Signal(signal)),
            };
            input.into_iter().for_each(|input| call.send(input, &[]));
        }
        if has_input && is_asking {
            prompt.read();
        } else if has_input {
            wants_input = pass_input(&call, &mut input, raw_mode.is_some());
        }
        for event in if has_events { call.read()? } else { Vec::new() } {
            match event {
                Event::Output(stream, bytes) if streams => sinks.queue.push_back((stream, bytes)),
                Event::Output(stream, bytes) => kept[stream as usize].extend(bytes),
                Event::InputTaken => {
                    input.take_all();
                    wants_input = true;
                }
                Event::Identified(_) => {}
                Event::Asking(asked) => {
                    // What came before the question is shown before it.
                    if prompt.descriptor().is_none() {
                        sinks.write(&call);
                    }
                    prompt.ask(*asked);
                }
                Event::Asked(request) => prompt.withdraw(request),
                Event::Ended(ended) => {
                    input.take_up_to(ended.input_read);
                    wants_input = false;
                    answer = Some(*ended);
                }
            }
        }
    }
}

/// Which of the descriptors are ready.
fn wait<const N: usize>(wanted: [Option<(BorrowedFd, PollFlags)>; N]) -> rustix::io::Result<[bool; N]> {
    let mut polled: Vec<_> = wanted.iter().flatten().map(|&(fd, flags)| PollFd::from_borrowed_fd(fd, flags)).collect();
    retry_on_intr(|| rustix::event::poll(&mut polled, None))?;
    let mut ready = polled.iter().map(|fd| !fd.revents().is_empty());
    Ok(wanted.map(|one| one.is_some() && ready.next() == Some(true)))
}

/// Returns whether to read again before the supervisor has asked for more.
fn pass_input(call: &Call, input: &mut StandardInput, is_raw: bool) -> bool {
    match input.peek() {
        Err(Errno::AGAIN | Errno::INTR) => return true,
        Err(_) => call.send(Input::End, &[]),
        Ok(bytes) if bytes.is_empty() => call.send(Input::End, &[]),
        Ok(bytes) => {
            // In raw mode, it is the session's own terminal that says whether echo is on.
            let secret =
                !is_raw && termios::tcgetattr(stdin()).is_ok_and(|modes| !modes.local_modes.contains(LocalModes::ECHO));
            call.send(Input::Data { secret }, &bytes);
        }
    }
    false
}

/// Standard output and error, and what is waiting to be written to them.
#[derive(Default)]
struct Sinks {
    queue: VecDeque<(Output, Vec<u8>)>,
    /// Why output was lost, other than that its reader had gone.
    failure: Option<Errno>,
    /// A pipe is opened again as non-blocking, so that signals get through while it is full.
    reopened: [std::cell::OnceCell<Option<OwnedFd>>; 2],
}

impl Sinks {
    fn descriptor(&self, stream: Output) -> BorrowedFd<'_> {
        let own = if stream == Output::Stdout { stdout() } else { stderr() };
        let reopen = || {
            rustix::fs::fstat(own).ok().filter(|stat| fs::file_type(stat) == FileType::Fifo)?;
            rustix::fs::open(fs::fd_path(own), OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok()
        };
        self.reopened[stream as usize].get_or_init(reopen).as_ref().map_or(own, AsFd::as_fd)
    }

    /// Writes what it can. Returns the stream that is full, if one is.
    fn write(&mut self, call: &Call) -> Option<Output> {
        while let Some((stream, mut bytes)) = self.queue.pop_front() {
            let written = rustix::io::write(self.descriptor(stream), &bytes);
            match written {
                Ok(written) => drop(bytes.drain(..written)),
                Err(Errno::AGAIN | Errno::INTR) => {}
                // The command meets the closed pipe, as it would have outside.
                Err(errno) => {
                    if ![Errno::PIPE, Errno::CONNRESET].contains(&errno) {
                        self.failure = Some(errno);
                    }
                    call.send(Input::Close(stream), &[]);
                    continue;
                }
            }
            if !bytes.is_empty() {
                self.queue.push_front((stream, bytes));
                return Some(stream);
            }
        }
        None
    }
}

/// Passes every key to the session's terminal, until it is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> rustix::io::Result<Self> {
        let before = termios::tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw).map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}
