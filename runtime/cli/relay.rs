//! Connects this process's streams, terminal and signals to a call.

use std::io::IsTerminal;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};

use crate::error::{Context, Result};
use crate::session::{Answer, Call, CallRequest, Client, Event, Input, Output, Terminal};
use crate::wire::CHUNK;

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

/// Also returns the output that was not streamed.
pub fn relay(client: &mut Client, request: CallRequest) -> Result<(Answer, [Vec<u8>; 2])> {
    let forwarded: SigSet = FORWARDED.into_iter().collect();
    let signals = forwarded
        .thread_block()
        .and_then(|()| SignalFd::with_flags(&forwarded, SfdFlags::SFD_CLOEXEC))
        .context("cannot catch signals")?;
    let raw_mode = request.terminal.map(|_| RawMode::enter()).transpose().context("cannot take over the terminal")?;
    let (mut wants_input, streams) = (request.has_input, request.stream);
    let mut call = client.begin(request)?;
    let (mut kept, mut interrupts) = ([Vec::new(), Vec::new()], 0);
    loop {
        let watched = [call.as_fd(), signals.as_fd(), stdin()];
        let mut polled = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        retry_on_intr(|| rustix::event::poll(&mut polled[..2 + usize::from(wants_input)], None))
            .context("cannot wait for the call")?;
        let [has_events, has_signal, has_input] = polled.map(|fd| !fd.revents().is_empty());

        if has_signal && let Ok(Some(signal)) = signals.read_signal() {
            interrupts += u32::from(signal.ssi_signo == libc::SIGINT as u32);
            let input = match signal.ssi_signo as i32 {
                libc::SIGWINCH => own_terminal().map(Input::Resize),
                libc::SIGINT if interrupts > MOST_INTERRUPTS => Some(Input::Signal(libc::SIGKILL)),
                signal => Some(Input::Signal(signal)),
            };
            input.into_iter().for_each(|input| call.send(input, &[]));
        }
        if has_input {
            wants_input = pass_input(&call, raw_mode.is_some());
        }
        for event in if has_events { call.read()? } else { Vec::new() } {
            match event {
                Event::Output(stream, bytes) if !streams => kept[stream as usize].extend(bytes),
                Event::Output(stream, bytes) => {
                    // The command meets the closed pipe, as it would have outside.
                    if write_all(if stream == Output::Stdout { stdout() } else { stderr() }, &bytes).is_err() {
                        call.send(Input::Close(stream), &[]);
                    }
                }
                Event::InputTaken => wants_input = true,
                Event::Ended(answer) => return Ok((*answer, kept)),
            }
        }
    }
}

/// Returns whether to read again before the supervisor has asked for more.
fn pass_input(call: &Call, is_raw: bool) -> bool {
    let mut bytes = Vec::with_capacity(CHUNK);
    match rustix::io::read(stdin(), rustix::buffer::spare_capacity(&mut bytes)) {
        Err(Errno::AGAIN | Errno::INTR) => return true,
        Ok(0) | Err(_) => call.send(Input::End, &[]),
        Ok(_) => {
            // In raw mode, it is the session's own terminal that says whether echo is on.
            let secret =
                !is_raw && termios::tcgetattr(stdin()).is_ok_and(|modes| !modes.local_modes.contains(LocalModes::ECHO));
            call.send(Input::Data { secret }, &bytes);
        }
    }
    false
}

/// The stream may have been left non-blocking by whoever shares it.
fn write_all(fd: BorrowedFd, mut bytes: &[u8]) -> rustix::io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Err(Errno::AGAIN | Errno::INTR) => drop(rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None)),
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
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
