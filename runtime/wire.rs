//! Frames on a Unix socket: a JSON message, raw bytes after it, and descriptors beside it.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Two little-endian `u32`: the lengths of the message and of the bytes.
const HEADER: usize = 8;
const MOST_DESCRIPTORS: usize = 8;
/// The most descriptors that a peer can leave waiting, so a hostile one can't use up ours.
const MOST_WAITING_DESCRIPTORS: usize = 256;
/// How much of a stream travels in one frame.
pub const CHUNK: usize = 64 << 10;
/// A buffer that one large frame has grown past this is given back. A stream of input frames stays within it.
const LARGEST_KEPT: usize = 2 << 20;

pub fn encode(message: &impl Serialize, bytes: &[u8]) -> Vec<u8> {
    let mut frame = Vec::with_capacity(256 + bytes.len());
    frame.resize(HEADER, 0);
    serde_json::to_writer(&mut frame, message).expect("messages have string keys");
    let message_length = (frame.len() - HEADER) as u32;
    frame[..4].copy_from_slice(&message_length.to_le_bytes());
    frame[4..HEADER].copy_from_slice(&(bytes.len() as u32).to_le_bytes());
    frame.extend_from_slice(bytes);
    frame
}

/// Sends one frame on a blocking socket.
pub fn send(socket: impl AsFd, message: &impl Serialize, bytes: &[u8], fds: &[BorrowedFd]) -> io::Result<()> {
    send_frames(socket, &encode(message, bytes), fds)
}

pub fn send_frames(socket: impl AsFd, mut rest: &[u8], mut fds: &[BorrowedFd]) -> io::Result<()> {
    const MOST_RETRIES: u32 = 1000;
    let mut retries = 0;
    while !rest.is_empty() {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        let data = [IoSlice::new(rest)];
        match retry_on_intr(|| rustix::net::sendmsg(&socket, &data, &mut control, SendFlags::NOSIGNAL)) {
            // The user's descriptors in flight, in all sessions, count against this process's limit until they arrive.
            Err(rustix::io::Errno::TOOMANYREFS) if retries < MOST_RETRIES => {
                retries += 1;
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
            sent => (rest, fds) = (&rest[sent?..], &[]),
        }
    }
    Ok(())
}

/// Reassembles the frames that arrive on one socket.
pub struct Inbox {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    fds: VecDeque<OwnedFd>,
    longest_frame: usize,
}

impl Default for Inbox {
    fn default() -> Self {
        Self::limited_to(usize::MAX)
    }
}

impl Inbox {
    pub fn limited_to(longest_frame: usize) -> Self {
        Self { buffer: Vec::new(), start: 0, end: 0, fds: VecDeque::new(), longest_frame }
    }

    /// Reads once. Returns false when the peer has gone.
    pub fn fill(&mut self, socket: impl AsFd) -> io::Result<bool> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        if self.end == 0 && self.buffer.len() > LARGEST_KEPT {
            self.buffer = Vec::new();
        }
        if self.end == self.buffer.len() {
            self.buffer.resize((2 * self.end).max(4096), 0);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut data = [IoSliceMut::new(&mut self.buffer[self.end..])];
        let read =
            match retry_on_intr(|| rustix::net::recvmsg(&socket, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC)) {
                Err(rustix::io::Errno::CONNRESET) => 0,
                result => result?.bytes,
            };
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                self.fds.extend(fds);
            }
        }
        if self.fds.len() > MOST_WAITING_DESCRIPTORS {
            return Err(io::Error::other("too many descriptors were sent"));
        }
        self.end += read;
        Ok(read > 0)
    }

    /// The next frame, if all of it has arrived.
    pub fn take<T: DeserializeOwned>(&mut self) -> io::Result<Option<(T, Vec<u8>)>> {
        let Some((header, body)) = self.buffer[self.start..self.end].split_first_chunk::<HEADER>() else {
            return Ok(None);
        };
        let lengths = u64::from_le_bytes(*header);
        let (message_length, bytes_length) = (lengths as u32 as usize, (lengths >> 32) as usize);
        if message_length + bytes_length > self.longest_frame {
            return Err(io::Error::other("a message is too long"));
        }
        let Some(frame) = body.get(..message_length + bytes_length) else { return Ok(None) };
        let (message, bytes) = frame.split_at(message_length);
        let taken = (serde_json::from_slice(message)?, bytes.to_vec());
        self.start += HEADER + frame.len();
        Ok(Some(taken))
    }

    /// The next descriptor that came with the frames taken so far.
    pub fn take_fd(&mut self) -> io::Result<OwnedFd> {
        self.fds.pop_front().ok_or_else(|| io::Error::other("a message came without its descriptor"))
    }

    /// Waits for the next frame on a blocking socket. `None` means that the peer has gone.
    pub fn receive<T: DeserializeOwned>(&mut self, socket: impl AsFd) -> io::Result<Option<(T, Vec<u8>)>> {
        loop {
            if let Some(frame) = self.take()? {
                return Ok(Some(frame));
            }
            if !self.fill(&socket)? {
                return Ok(None);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_frame_split_anywhere_arrives_whole() {
        let frame = encode(&"hello", b"\0\xff");
        for cut in 1..frame.len() {
            let (mut near, far) = UnixStream::pair().unwrap();
            let mut inbox = Inbox::default();
            near.write_all(&frame[..cut]).unwrap();
            inbox.fill(&far).unwrap();
            assert!(inbox.take::<String>().unwrap().is_none());
            near.write_all(&frame[cut..]).unwrap();
            assert_eq!(inbox.receive(&far).unwrap(), Some(("hello".to_owned(), b"\0\xff".to_vec())));
        }
    }

    #[test]
    fn an_overlong_frame_is_refused_before_it_is_read() {
        let (mut near, far) = UnixStream::pair().unwrap();
        near.write_all(&[0xff; HEADER]).unwrap();
        assert!(Inbox::limited_to(1024).receive::<String>(&far).is_err());
    }
}
