//! The supervisor's ends of a command's standard output and error.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;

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
