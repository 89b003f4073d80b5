//! The `tar` crate reads an entry's long name and extensions into memory whatever their size, so its reader is rationed.

use std::cell::Cell;
use std::io::{self, Read, Seek, SeekFrom};

const LONGEST_HEADER: u64 = 64 << 10;

/// How many bytes may still be read. `None` is any number.
#[derive(Default)]
pub struct Ration(Cell<Option<u64>>);

pub struct Rationed<'a, R>(pub R, pub &'a Ration);

impl Ration {
    /// The last entry must have been read to its end, unless the reader can seek.
    pub fn next<T>(&self, entries: &mut impl Iterator<Item = io::Result<T>>) -> io::Result<Option<T>> {
        self.0.set(Some(LONGEST_HEADER));
        let entry = entries.next().transpose();
        self.0.set(None);
        entry
    }
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.0.get().map(|left| left.checked_sub(length as u64));
        self.1
            .0
            .set(left.map(|left| left.ok_or_else(|| io::Error::other("an entry's header is too long"))).transpose()?);
        Ok(length)
    }
}

impl<R: Seek> Seek for Rationed<'_, R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}
