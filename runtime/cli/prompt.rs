//! Asks the person at the terminal about an `ask` rule.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::termios::{self, OptionalActions, QueueSelector, Termios};

use super::approvals::describe;
use super::output::note;
use crate::session::Home;
use crate::trace::Asked;

/// Ends any control string and undoes any colour or character set that the command left behind.
const RESET: &str = "\x1b\\\x1b[0m\x1b(B\x0f";
const QUESTION: &str = "  Type y to allow it once, s to allow this rule for the session, or n, then Enter: ";

pub struct Prompt<'a> {
    home: &'a Home,
    /// The terminal, with its modes from before the call. `None` if nobody is there.
    terminal: Option<(File, Termios)>,
    /// The modes to go back to, while a question is on the screen.
    interrupted: Option<Termios>,
    waiting: VecDeque<Asked>,
}

impl<'a> Prompt<'a> {
    pub fn new(home: &'a Home, may_ask: bool) -> Self {
        let open = || {
            let terminal = File::options().read(true).write(true).open("/dev/tty").ok()?;
            (termios::tcgetpgrp(&terminal).ok()? == rustix::process::getpgrp()).then_some(())?;
            termios::tcgetattr(&terminal).ok().map(|modes| (terminal, modes))
        };
        Self { home, terminal: may_ask.then(open).flatten(), interrupted: None, waiting: VecDeque::new() }
    }

    /// What to poll while a question is on the screen. Meanwhile nothing else may read or write there.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.terminal.as_ref().filter(|_| self.interrupted.is_some()).map(|(terminal, _)| terminal.as_fd())
    }

    pub fn ask(&mut self, asked: Asked) {
        if self.terminal.is_none() {
            return note(format_args!(
                "{}\n  waiting for `pinfold approve {1}` or `pinfold deny {1}`",
                describe(&asked),
                asked.id
            ));
        }
        self.waiting.push_back(asked);
        if self.waiting.len() == 1 {
            self.show();
        }
    }

    /// Takes a request off the screen, or out of the queue.
    pub fn withdraw(&mut self, request: u64) {
        let was_shown = self.waiting.front().is_some_and(|asked| asked.request == request);
        self.waiting.retain(|asked| asked.request != request);
        if was_shown {
            self.print("\n");
            self.show();
        }
    }

    /// Reads a line. Only one of the offered letters counts, so that a terminal's own reply to an
    /// escape sequence can't be taken for a yes.
    pub fn read(&mut self) {
        let (Some((terminal, _)), Some(asked)) = (&mut self.terminal, self.waiting.front()) else { return };
        let mut line = [0; 256];
        let length = terminal.read(&mut line).unwrap_or(0);
        let (approved, for_session) = match line[..length].trim_ascii().to_ascii_lowercase().as_slice() {
            b"y" | b"yes" => (true, false),
            b"s" => (true, true),
            b"n" | b"no" => (false, false),
            _ if length == 0 => (false, false),
            _ => return self.print(QUESTION),
        };
        // It fails only if someone else has just answered.
        let _ = self.home.answer(&asked.id, approved, for_session, None, "terminal");
        self.waiting.pop_front();
        self.show();
    }

    /// Shows the next question, or gives the terminal back.
    fn show(&mut self) {
        let Some((terminal, usual)) = &self.terminal else { return };
        let Some(asked) = self.waiting.front() else {
            return self
                .interrupted
                .take()
                .iter()
                .for_each(|modes| _ = termios::tcsetattr(terminal, OptionalActions::Drain, modes));
        };
        self.interrupted = self.interrupted.take().or(termios::tcgetattr(terminal).ok());
        // What was typed before the question was no answer to it.
        let _ = termios::tcsetattr(terminal, OptionalActions::Drain, usual)
            .and_then(|()| termios::tcflush(terminal, QueueSelector::IFlush));
        self.print(&format!("{RESET}\npinfold: {}\n{QUESTION}", describe(asked)));
    }

    fn print(&self, text: &str) {
        let _ = self.terminal.as_ref().map(|(terminal, _)| (&*terminal).write_all(text.as_bytes()));
    }
}
