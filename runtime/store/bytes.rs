//! Reading, hashing and copying a file's bytes, wherever they are.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::{Id, Pieces, Store};

/// Files up to this size are read in one piece.
const BUFFER: usize = 256 << 10;

pub trait ReadAt {
    fn read_from(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
    /// If one file has all of the bytes.
    fn file(&self) -> Option<&File>;
}

impl ReadAt for File {
    fn read_from(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read_at(buffer, offset)
    }

    fn file(&self) -> Option<&File> {
        Some(self)
    }
}

/// The stored content of a file.
pub enum Blob {
    Whole(File),
    Small(io::Cursor<Vec<u8>>),
    /// With how much has been read.
    Split(Box<Store>, Pieces, u64),
}

impl Blob {
    pub fn size(&self) -> io::Result<u64> {
        match self {
            Self::Whole(file) => Ok(file.metadata()?.len()),
            Self::Small(bytes) => Ok(bytes.get_ref().len() as u64),
            Self::Split(_, pieces, _) => Ok(pieces.size()),
        }
    }
}

impl ReadAt for Blob {
    fn read_from(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        match self {
            Self::Whole(file) => file.read_at(buffer, offset),
            Self::Small(bytes) => {
                io::Read::read(&mut bytes.get_ref().get(offset as usize..).unwrap_or_default(), buffer)
            }
            Self::Split(store, pieces, _) => pieces.read_at(store, buffer, offset),
        }
    }

    fn file(&self) -> Option<&File> {
        if let Self::Whole(file) = self { Some(file) } else { None }
    }
}

impl io::Read for Blob {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Whole(file) => file.read(buffer),
            Self::Small(bytes) => bytes.read(buffer),
            Self::Split(store, pieces, offset) => {
                pieces.read_at(store, buffer, *offset).inspect(|&read| *offset += read as u64)
            }
        }
    }
}

/// Hashes the first `size` bytes of a file, or as many as it has.
pub fn hash_file(file: &impl ReadAt, size: u64) -> io::Result<(Id, u64)> {
    stream(file, size, |_, _| Ok(()))
}

/// Copies the first `size` bytes into an empty file, by reflink where it can, and hashes the copy.
pub fn copy_and_hash(from: &impl ReadAt, size: u64, to: &File) -> io::Result<(Id, u64)> {
    if size <= BUFFER as u64 {
        return stream(from, size, |offset, piece| to.write_all_at(piece, offset));
    }
    if from.file().is_some_and(|from| rustix::fs::ioctl_ficlone(to, from).is_ok()) {
        return hash_file(to, to.metadata()?.len());
    }
    // Runs of zeroes become holes, so a sparse file stays sparse.
    let is_hole = |piece: &[u8]| piece.chunks(4096).all(|page| page == &[0; 4096][..page.len()]);
    let (id, size) =
        stream(from, size, |offset, piece| if is_hole(piece) { Ok(()) } else { to.write_all_at(piece, offset) })?;
    to.set_len(size)?;
    Ok((id, size))
}

fn stream(file: &impl ReadAt, size: u64, mut each: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<(Id, u64)> {
    let mut buffer = vec![0; size.min(BUFFER as u64) as usize];
    let mut hasher = blake3::Hasher::new();
    let mut offset = 0;
    while offset < size {
        let wanted = (size - offset).min(BUFFER as u64) as usize;
        let read = file.read_from(&mut buffer[..wanted], offset)?;
        if read == 0 {
            break;
        }
        hasher.update(&buffer[..read]);
        each(offset, &buffer[..read])?;
        offset += read as u64;
    }
    Ok((hasher.finalize().into(), offset))
}
