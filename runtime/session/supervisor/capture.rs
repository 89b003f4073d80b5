//! The head and the tail of a stream, in bounded memory.

use std::collections::VecDeque;
use std::io;

use crate::store::Store;
use crate::trace::Stream;

pub struct Capture {
    most: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    dropped: u64,
}

impl Capture {
    pub fn new(most: usize) -> Self {
        Self { most, head: Vec::new(), tail: VecDeque::new(), dropped: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let (head_size, tail_size) = (self.most / 2, self.most - self.most / 2);
        let (head, rest) = bytes.split_at(bytes.len().min(head_size - self.head.len()));
        self.head.extend_from_slice(head);
        let (skipped, rest) = rest.split_at(rest.len().saturating_sub(tail_size));
        let excess = (self.tail.len() + rest.len()).saturating_sub(tail_size);
        self.tail.drain(..excess);
        self.tail.extend(rest);
        self.dropped += (skipped.len() + excess) as u64;
    }

    /// Returns what has been captured, and starts again.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.most))
    }

    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// What was kept, with a line where bytes were dropped.
    pub fn shown(&self) -> Vec<u8> {
        Stream::mark_gap(self.head.len() as u64, self.dropped, self.bytes())
    }

    /// `None` if nothing came.
    pub fn kept(&self) -> Option<Kept> {
        if self.head.is_empty() && self.tail.is_empty() && self.dropped == 0 {
            return None;
        }
        Some(Kept { bytes: self.bytes(), head: self.head.len() as u64, dropped: self.dropped })
    }

    fn bytes(&self) -> Vec<u8> {
        let (first, second) = self.tail.as_slices();
        [&self.head, first, second].concat()
    }
}

/// A stream that has yet to be stored.
pub struct Kept {
    bytes: Vec<u8>,
    head: u64,
    dropped: u64,
}

impl Kept {
    pub fn store(self, store: &Store) -> io::Result<Stream> {
        Ok(Stream { blob: store.put(&self.bytes)?, head: self.head, dropped: self.dropped })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_head_and_the_tail_are_kept_however_the_bytes_arrive() {
        for piece in 1..=12 {
            let mut capture = Capture::new(4);
            b"0123456789".chunks(piece).for_each(|bytes| capture.push(bytes));
            assert_eq!(capture.shown(), b"01\n[pinfold: 6 bytes dropped]\n89");
        }
    }
}
