//! The supervisor's ends of a command's standard streams.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::OwnedFd;

use rustix::termios::LocalModes;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

use super::capture::Capture;
use super::channel::Channel;
use crate::session::protocol::{Output, Reply};
use crate::sys::reactor;
use crate::wire::CHUNK;

/// The most that a pipe can hold, and so the most that a command can have left in one.
const LARGEST_PIPE: usize = 1 << 20;

/// Standard output or error.
pub struct Outlet {
    stream: Output,
    /// `None` once it has ended.
    fd: Option<AsyncFd<OwnedFd>>,
}

impl Outlet {
    pub fn new(stream: Output, fd: OwnedFd) -> io::Result<Self> {
        Ok(Self { stream, fd: Some(reactor::watch(fd, Interest::READABLE)?) })
    }

    /// Copies output until it ends, or until `unwanted`. A slow client slows the command, as a pipe
    /// would. Nothing is lost if this is cancelled.
    pub async fn pump(&mut self, capture: &RefCell<Capture>, client: Option<&Channel>, unwanted: &Notify) {
        while let Some(fd) = &self.fd {
            let read = async {
                if let Some(client) = client {
                    client.flush().await;
                }
                fd.async_io(Interest::READABLE, read).await
            };
            tokio::select! {
                biased;
                () = unwanted.notified() => self.fd = None,
                bytes = read => drop(self.deliver(bytes, capture, client)),
            }
            // A stream that never runs dry must not starve the rest.
            tokio::task::yield_now().await;
        }
    }

    /// Copies what has been written so far, without waiting for more.
    pub fn drain(&mut self, capture: &RefCell<Capture>, client: Option<&Channel>) {
        let mut drained = 0;
        while let Some(fd) = self.fd.as_ref().filter(|_| drained <= LARGEST_PIPE) {
            match read(fd.get_ref()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                bytes => drained += self.deliver(bytes, capture, client),
            }
        }
    }

    /// A terminal ends with an error, where a pipe ends with no bytes.
    fn deliver(&mut self, bytes: io::Result<Vec<u8>>, capture: &RefCell<Capture>, client: Option<&Channel>) -> usize {
        let bytes = bytes.unwrap_or_default();
        if bytes.is_empty() {
            self.fd = None;
        } else {
            capture.borrow_mut().push(&bytes);
            client.into_iter().for_each(|client| client.send(&Reply::Output(self.stream), &bytes));
        }
        bytes.len()
    }
}

fn read(fd: &OwnedFd) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(CHUNK);
    rustix::io::read(fd, rustix::buffer::spare_capacity(&mut bytes))?;
    Ok(bytes)
}

/// Standard input. The client sends one piece at a time, so signals never queue behind input.
pub struct Inlet {
    is_terminal: bool,
    next: RefCell<Option<(Vec<u8>, bool)>>,
    has_ended: Cell<bool>,
    arrived: Notify,
    pub capture: RefCell<Capture>,
}

impl Inlet {
    pub fn new(is_terminal: bool, capture: Capture) -> Self {
        Self {
            is_terminal,
            next: RefCell::default(),
            has_ended: Cell::new(false),
            arrived: Notify::new(),
            capture: capture.into(),
        }
    }

    pub fn offer(&self, bytes: Vec<u8>, secret: bool) {
        let mut next = self.next.borrow_mut();
        let (waiting, is_secret) = next.get_or_insert_default();
        waiting.extend(bytes);
        *is_secret |= secret;
        self.arrived.notify_one();
    }

    pub fn end(&self) {
        self.has_ended.set(true);
        self.arrived.notify_one();
    }

    /// Passes input on until it ends or the command stops reading.
    pub async fn feed(&self, fd: OwnedFd, client: &Channel) -> io::Result<()> {
        let fd = reactor::watch(fd, Interest::WRITABLE)?;
        loop {
            let Some((bytes, secret)) = self.next.take() else {
                if self.has_ended.get() {
                    return Ok(());
                }
                self.arrived.notified().await;
                continue;
            };
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                // What is typed with echo off is a password until proved otherwise.
                let is_hidden = || {
                    self.is_terminal
                        && !rustix::termios::tcgetattr(&fd)
                            .is_ok_and(|modes| modes.local_modes.contains(LocalModes::ECHO))
                };
                let write = |fd: &OwnedFd| Ok((is_hidden(), rustix::io::write(fd, rest)?));
                let (was_hidden, written) = fd.async_io(Interest::WRITABLE, write).await?;
                if !secret && !was_hidden {
                    self.capture.borrow_mut().push(&rest[..written]);
                }
                rest = &rest[written..];
            }
            client.send(&Reply::InputTaken, &[]);
        }
    }
}
