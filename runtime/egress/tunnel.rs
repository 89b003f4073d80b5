//! Carries bytes both ways between two sockets, without copying them through this process.

use std::io;

use rustix::pipe::{PipeFlags, SpliceFlags, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::Inside;
use super::dial::Tab;

/// The default size of a pipe.
const PIECE: usize = 64 << 10;

/// `sent` is what goes from `inner` to `outer`.
pub async fn tunnel<I: Inside>(inner: &TcpStream, outer: &TcpStream, tab: Option<&Tab<I>>) {
    let _ = tokio::try_join!(
        carry(inner, outer, |bytes| tab.iter().for_each(|tab| tab.connection.borrow_mut().sent += bytes)),
        carry(outer, inner, |bytes| tab.iter().for_each(|tab| tab.connection.borrow_mut().received += bytes)),
    );
}

async fn carry(from: &TcpStream, to: &TcpStream, count: impl Fn(u64)) -> io::Result<()> {
    let (pipe_out, pipe_in) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    let (mut size, flags) = (PIECE, SpliceFlags::MOVE | SpliceFlags::NONBLOCK);
    loop {
        let mut waiting =
            from.async_io(Interest::READABLE, || Ok(splice(from, None, &pipe_in, None, size, flags)?)).await?;
        if waiting == 0 {
            return Ok(rustix::net::shutdown(to, rustix::net::Shutdown::Write)?);
        }
        count(waiting as u64);
        // Only a download gets a large pipe, since a user may have only so much in pipes.
        if size == PIECE && waiting == PIECE {
            size = rustix::pipe::fcntl_setpipe_size(&pipe_in, 16 * PIECE).unwrap_or(PIECE + 1);
        }
        while waiting > 0 {
            waiting -=
                to.async_io(Interest::WRITABLE, || Ok(splice(&pipe_out, None, to, None, waiting, flags)?)).await?;
        }
    }
}
