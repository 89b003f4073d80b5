//! A socket that carries frames, for the supervisor's one thread. Sending never waits.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::net::SendFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

use crate::wire::{self, Inbox};

pub struct Channel {
    socket: AsyncFd<OwnedFd>,
    inbox: RefCell<Inbox>,
    unsent: RefCell<VecDeque<u8>>,
    backed_up: Notify,
}

impl Channel {
    pub fn new(socket: UnixStream, inbox: Inbox) -> io::Result<Self> {
        let socket = crate::sys::reactor::watch(socket.into(), Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self { socket, inbox: inbox.into(), unsent: RefCell::default(), backed_up: Notify::new() })
    }

    pub fn socket(&self) -> &OwnedFd {
        self.socket.get_ref()
    }

    /// What can't go at once goes during a [`Self::flush`] or a [`Self::receive`].
    pub fn send(&self, message: &impl Serialize, bytes: &[u8]) {
        let frame = wire::encode(message, bytes);
        {
            let mut unsent = self.unsent.borrow_mut();
            if unsent.is_empty() { *unsent = frame.into() } else { unsent.extend(&frame) }
        }
        if self.write().is_err() {
            self.backed_up.notify_one();
        }
    }

    pub async fn flush(&self) {
        if !self.unsent.borrow().is_empty() {
            let _ = self.socket.async_io(Interest::WRITABLE, |_| self.write()).await;
        }
    }

    /// The next frame, or `None` when the peer has gone. Nothing is lost if this is cancelled.
    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Vec<u8>)>> {
        let keep_flushing = async {
            loop {
                self.flush().await;
                self.backed_up.notified().await;
            }
        };
        let read = async {
            loop {
                if let Some(frame) = self.inbox.borrow_mut().take()? {
                    return Ok(Some(frame));
                }
                if !self.socket.async_io(Interest::READABLE, |socket| self.inbox.borrow_mut().fill(socket)).await? {
                    return Ok(None);
                }
            }
        };
        tokio::select! {
            biased;
            never = keep_flushing => never,
            frame = read => frame,
        }
    }

    /// Waits until the peer has gone, and leaves what it sent unread.
    pub async fn until_closed(&self) {
        while let Ok(mut ready) = self.socket.ready(Interest::WRITABLE).await {
            if ready.ready().is_write_closed() {
                return;
            }
            ready.clear_ready();
        }
    }

    /// What has arrived can still be received, and then the peer seems to have gone.
    pub fn close(&self) {
        let _ = rustix::net::shutdown(self.socket(), rustix::net::Shutdown::Both);
    }

    pub fn take_fd(&self) -> io::Result<OwnedFd> {
        self.inbox.borrow_mut().take_fd()
    }

    /// Fails only with `WouldBlock`. A peer that has gone shows when it is read from.
    fn write(&self) -> io::Result<()> {
        let mut unsent = self.unsent.borrow_mut();
        while !unsent.is_empty() {
            match rustix::net::send(self.socket(), unsent.as_slices().0, SendFlags::NOSIGNAL) {
                Ok(sent) => drop(unsent.drain(..sent)),
                Err(rustix::io::Errno::AGAIN) => return Err(io::ErrorKind::WouldBlock.into()),
                Err(_) => break,
            }
        }
        *unsent = VecDeque::new();
        Ok(())
    }
}
