//! This process's standard input, of which a call takes only what its command reads.
//!
//! Each piece is looked at without being taken, and sent. Once the command has read it, it is taken. So the rest is
//! still there for the next reader, such as the `while read` loop that runs `pinfold`.

use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::fs::{FileType, Mode, OFlags, SeekFrom};
use rustix::io::{Errno, Result};
use rustix::net::RecvFlags;
use rustix::pipe::{PipeFlags, SpliceFlags};
use rustix::stdio::stdin;

use crate::sys::fs;
use crate::wire::CHUNK;

/// The command waits for a round trip after each piece, so one that has read a [`CHUNK`] gets larger ones.
const LARGE_PIECE: usize = 1 << 20;

#[derive(Default)]
pub struct StandardInput {
    /// Found at the first look.
    source: Option<Source>,
    sent: u64,
    taken: u64,
}

enum Source {
    /// `tee(2)` copies from it into this pipe of our own.
    Pipe {
        reader: OwnedFd,
        writer: OwnedFd,
        is_enlarged: bool,
    },
    File,
    Socket,
    /// A terminal or a device, which can't be looked into. What is read from it is taken.
    Other,
}

impl Source {
    fn find() -> Result<Self> {
        Ok(match fs::file_type(&rustix::fs::fstat(stdin())?) {
            FileType::Fifo => {
                let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
                Self::Pipe { reader, writer, is_enlarged: false }
            }
            FileType::RegularFile if rustix::fs::tell(stdin()).is_ok() => Self::File,
            FileType::Socket => Self::Socket,
            _ => Self::Other,
        })
    }
}

impl StandardInput {
    /// The next piece, which is empty at the end. All earlier pieces must have been taken.
    pub fn peek(&mut self) -> Result<Vec<u8>> {
        let source = match &mut self.source {
            Some(source) => source,
            unknown => unknown.insert(Source::find()?),
        };
        let size = if self.taken < CHUNK as u64 { CHUNK } else { LARGE_PIECE };
        if let Source::Pipe { writer, is_enlarged: is_enlarged @ false, .. } = source
            && size == LARGE_PIECE
        {
            *is_enlarged = true;
            // If the user's allowance for pipes is spent, the pieces just stay small.
            let _ = rustix::pipe::fcntl_setpipe_size(writer, size).and_then(|_| enlarge(size));
        }
        let mut piece = Vec::with_capacity(size);
        let room = spare_capacity(&mut piece);
        match source {
            Source::Pipe { reader, writer, .. } => {
                match rustix::pipe::tee(stdin(), writer, size, SpliceFlags::NONBLOCK)? {
                    0 => 0,
                    _ => rustix::io::read(reader, room)?,
                }
            }
            Source::File => rustix::io::pread(stdin(), room, rustix::fs::tell(stdin())?)?,
            Source::Socket => rustix::net::recv(stdin(), room, RecvFlags::PEEK | RecvFlags::DONTWAIT)?.0,
            Source::Other => rustix::io::read(stdin(), room)?,
        };
        self.sent += piece.len() as u64;
        Ok(piece)
    }

    /// The command has read all that was sent.
    pub fn take_all(&mut self) {
        self.take_up_to(self.sent);
    }

    /// The command has read `total` bytes since it began.
    pub fn take_up_to(&mut self, total: u64) {
        let count = total.min(self.sent).saturating_sub(self.taken);
        self.taken += count;
        if count > 0 {
            // It fails only if another reader has taken the bytes meanwhile.
            let _ = self.discard(count as usize);
        }
    }

    fn discard(&self, count: usize) -> Result<()> {
        match self.source.as_ref().ok_or(Errno::BADF)? {
            Source::Pipe { .. } => {
                // Unlike a read, this copies nothing and never waits, whatever the mode of the descriptor.
                let null = rustix::fs::open("/dev/null", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
                rustix::pipe::splice(stdin(), None, null, None, count, SpliceFlags::NONBLOCK)?;
            }
            Source::File => drop(rustix::fs::seek(stdin(), SeekFrom::Current(count as i64))?),
            Source::Socket => drop(rustix::net::recv(stdin(), &mut vec![0; count][..], RecvFlags::DONTWAIT)?),
            Source::Other => {}
        }
        Ok(())
    }
}

fn enlarge(size: usize) -> Result<()> {
    if rustix::pipe::fcntl_getpipe_size(stdin())? < size {
        rustix::pipe::fcntl_setpipe_size(stdin(), size)?;
    }
    Ok(())
}
