//! Copies a tar archive that can be read only once into a file. It is read as an archive on the way, so that what is
//! no archive, or has no end, is refused before it fills the disk.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};

use super::layer::LARGEST_IMAGE;
use super::rationed::{Ration, Rationed};
use crate::policy::Size;

/// Of what may follow the last entry. `tar` pads an archive to a whole record, which is usually 10 KiB.
const LONGEST_PADDING: Size = Size(16 << 20);

/// Writes all that is read through it to a file.
struct Copying<'a, R> {
    from: R,
    to: &'a File,
}

pub fn spool(from: impl Read, to: &File) -> io::Result<()> {
    let ration = Ration::default();
    let copying = BufReader::with_capacity(128 << 10, Copying { from, to });
    let mut archive = tar::Archive::new(Rationed(copying, &ration));
    let (mut entries, mut is_empty) = (archive.entries()?, true);
    while let Some(mut entry) = ration.next(&mut entries).map_err(damaged)? {
        check_size(entry.raw_file_position().saturating_add(entry.size()))?;
        io::copy(&mut entry, &mut io::sink()).map_err(damaged)?;
        is_empty = false;
    }
    if is_empty {
        return Err(not_an_archive());
    }
    // The digest of a root file system covers its padding too.
    let mut padding = archive.into_inner().take(LONGEST_PADDING.0 + 1);
    if io::copy(&mut padding, &mut io::sink()).map_err(damaged)? > LONGEST_PADDING.0 {
        return Err(io::Error::other(format!("it goes on for more than {LONGEST_PADDING} after the archive's end")));
    }
    Ok(())
}

pub fn check_size(bytes: u64) -> io::Result<()> {
    if bytes > LARGEST_IMAGE.0 {
        return Err(io::Error::other(format!("it is larger than {LARGEST_IMAGE}")));
    }
    Ok(())
}

pub fn not_an_archive() -> io::Error {
    io::Error::other("it is not a whole tar archive, plain or packed with gzip or zstd")
}

/// An error of the system, such as a full disk, is not the archive's fault.
fn damaged(error: io::Error) -> io::Error {
    if error.raw_os_error().is_some() { error } else { not_an_archive() }
}

impl<R: Read> Read for Copying<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.from.read(buffer)?;
        self.to.write_all(&buffer[..length])?;
        Ok(length)
    }
}
