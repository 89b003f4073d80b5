//! The supervisor's end of a command's standard input.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::termios::LocalModes;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use super::capture::Capture;
use super::channel::Channel;
use crate::session::protocol::Reply;
use crate::sys::reactor;

/// The client sends one piece at a time, so signals never queue behind input. It hears of a piece once the command has
/// read it, and so can leave what is never read to the next reader.
pub struct Inlet {
    is_terminal: bool,
    next: RefCell<Option<Piece>>,
    has_ended: Cell<bool>,
    arrived: Notify,
    /// What is on its way through the pipe.
    current: RefCell<Option<InPipe>>,
    read: Cell<u64>,
    capture: RefCell<Capture>,
}

#[derive(Default)]
struct Piece {
    bytes: Vec<u8>,
    is_secret: bool,
}

struct InPipe {
    pipe: Rc<AsyncFd<OwnedFd>>,
    piece: Rc<Piece>,
    written: usize,
}

impl Inlet {
    pub fn new(is_terminal: bool, capture: Capture) -> Self {
        Self {
            is_terminal,
            next: RefCell::default(),
            has_ended: Cell::new(false),
            arrived: Notify::new(),
            current: RefCell::default(),
            read: Cell::new(0),
            capture: capture.into(),
        }
    }

    pub fn offer(&self, bytes: Vec<u8>, is_secret: bool) {
        let mut next = self.next.borrow_mut();
        let piece = next.get_or_insert_default();
        if piece.bytes.is_empty() {
            piece.bytes = bytes;
        } else {
            piece.bytes.extend(bytes);
        }
        piece.is_secret |= is_secret;
        self.arrived.notify_one();
    }

    pub fn end(&self) {
        self.has_ended.set(true);
        self.arrived.notify_one();
    }

    /// Passes input on until it ends or the command stops reading.
    pub async fn feed(&self, fd: OwnedFd, client: &Channel) -> io::Result<()> {
        let fd = Rc::new(reactor::watch(fd, Interest::WRITABLE)?);
        while let Some(piece) = self.next_piece().await {
            if self.is_terminal {
                self.type_in(&fd, &piece).await?;
            } else {
                self.pipe_in(&fd, Rc::new(piece)).await?;
            }
            client.send(&Reply::InputTaken, &[]);
        }
        Ok(())
    }

    /// What is to be recorded, and how many bytes the command read.
    pub fn finish(self) -> (Capture, u64) {
        self.close_piece();
        (self.capture.into_inner(), self.read.get())
    }

    async fn next_piece(&self) -> Option<Piece> {
        loop {
            let piece = self.next.take();
            if piece.is_some() || self.has_ended.get() {
                return piece;
            }
            self.arrived.notified().await;
        }
    }

    async fn type_in(&self, terminal: &AsyncFd<OwnedFd>, piece: &Piece) -> io::Result<()> {
        let mut rest = &piece.bytes[..];
        while !rest.is_empty() {
            // What is typed with echo off is a password until proved otherwise.
            let write = |fd: &OwnedFd| {
                let has_echo =
                    rustix::termios::tcgetattr(fd).is_ok_and(|modes| modes.local_modes.contains(LocalModes::ECHO));
                Ok((has_echo, rustix::io::write(fd, rest)?))
            };
            let (had_echo, written) = terminal.async_io(Interest::WRITABLE, write).await?;
            if had_echo && !piece.is_secret {
                self.capture.borrow_mut().push(&rest[..written]);
            }
            self.read.set(self.read.get() + written as u64);
            rest = &rest[written..];
        }
        Ok(())
    }

    /// Returns once the command has read all of `piece`.
    async fn pipe_in(&self, pipe: &Rc<AsyncFd<OwnedFd>>, piece: Rc<Piece>) -> io::Result<()> {
        let mut written = 0;
        while written < piece.bytes.len() {
            let write = |fd: &OwnedFd| Ok(rustix::io::write(fd, &piece.bytes[written..])?);
            written += pipe.async_io(Interest::WRITABLE, write).await?;
            self.current.replace(Some(InPipe { pipe: pipe.clone(), piece: piece.clone(), written }));
        }
        // `poll` tells when a pipe has room, and never when it is empty. SIGIO comes after each read.
        let mut reads = signal(SignalKind::io())?;
        reactor::signal_on_io(pipe.get_ref(), true)?;
        while rustix::io::ioctl_fionread(pipe.get_ref())? > 0 {
            reads.recv().await;
        }
        reactor::signal_on_io(pipe.get_ref(), false)?;
        self.close_piece();
        Ok(())
    }

    /// Counts and records as much of the current piece as has been read.
    fn close_piece(&self) {
        let Some(InPipe { pipe, piece, written }) = self.current.take() else { return };
        let unread = rustix::io::ioctl_fionread(pipe.get_ref()).unwrap_or(0);
        let read = written.saturating_sub(unread as usize);
        self.read.set(self.read.get() + read as u64);
        // A process that outlives the call may yet read the rest, and nothing may get in unrecorded.
        let recorded = if unread > 0 && has_reader(pipe.get_ref()) { written } else { read };
        if !piece.is_secret {
            self.capture.borrow_mut().push(&piece.bytes[..recorded]);
        }
    }
}

fn has_reader(pipe: &OwnedFd) -> bool {
    let mut polled = [PollFd::new(pipe, PollFlags::OUT)];
    let _ = rustix::event::poll(&mut polled, Some(&Timespec::default()));
    !polled[0].revents().contains(PollFlags::ERR)
}
