//! One page of a file's lines, picked out as the file streams by.

use std::ops::Range;

use super::results::PAGE;
use super::size;
use crate::store::patch::is_binary;

const LINE_GOES_ON: &str = "\n[this line goes on; see the rest with exec]\n";

pub struct Lines {
    /// Counted from 1.
    wanted: Range<usize>,
    /// The line that the next byte belongs to.
    line: usize,
    /// The last line that has had a byte.
    last: usize,
    /// The start of the wanted lines, up to one byte more than a page can hold.
    kept: Vec<u8>,
}

impl Lines {
    pub fn new(offset: Option<usize>, limit: Option<usize>) -> Self {
        let first = offset.unwrap_or(1).max(1);
        let wanted = first..first.saturating_add(limit.unwrap_or(usize::MAX).max(1));
        Self { wanted, line: 1, last: 0, kept: Vec::new() }
    }

    pub fn take(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            // By now the page is settled, and is known to have a line after it.
            if self.last >= self.wanted.end || self.last > self.wanted.start.saturating_add(PAGE) {
                return;
            }
            if self.wanted.contains(&self.line) {
                self.kept.extend(&piece[..piece.len().min(PAGE + 1 - self.kept.len())]);
            }
            self.last = self.line;
            self.line += usize::from(piece.ends_with(b"\n"));
        }
    }

    /// The whole lines that fit, and the number of the line after them if there is one.
    pub fn page(self) -> (String, Option<usize>) {
        if is_binary(&self.kept) {
            return ("[a binary file; look at it with exec]".into(), None);
        }
        let mut shown = &self.kept[..size::head(&self.kept, PAGE - LINE_GOES_ON.len())];
        let mut notice = "";
        if shown.len() < self.kept.len() {
            match memchr::memrchr(b'\n', shown) {
                Some(end) => shown = &shown[..=end],
                None => notice = LINE_GOES_ON,
            }
        }
        let next = self.wanted.start.saturating_add(shown.split_inclusive(|&byte| byte == b'\n').count());
        (String::from_utf8_lossy(shown).into_owned() + notice, (next <= self.last).then_some(next))
    }
}
