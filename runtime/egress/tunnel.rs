//! Carries bytes both ways between two sockets, without copying them through this process.

use std::cell::Cell;
use std::io;
use std::pin::{Pin, pin};
use std::time::Duration;

use rustix::pipe::{PipeFlags, SpliceFlags, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::Inside;
use super::dial::Tab;

/// The default size of a pipe.
const PIECE: usize = 64 << 10;
/// How long one side may be silent once the other has closed.
const HALF_CLOSED: Duration = Duration::from_secs(15);

/// `sent` is what goes from `inner` to `outer`.
pub async fn tunnel<I: Inside>(inner: &TcpStream, outer: &TcpStream, tab: Option<&Tab<I>>) {
    let has_moved = Cell::new(false);
    let count = |sent, received| {
        has_moved.set(true);
        tab.map_or(Ok(()), |tab| tab.count(sent, received))
    };
    let (mut up, mut down) =
        (pin!(carry(inner, outer, |bytes| count(bytes, 0))), pin!(carry(outer, inner, |bytes| count(0, bytes))));
    let (first, mut rest): (_, Pin<&mut dyn Future<Output = _>>) = tokio::select! {
        ended = &mut up => (ended, down),
        ended = &mut down => (ended, up),
    };
    // A side that has gone looks like one that has only finished sending.
    while first.is_ok() && tokio::time::timeout(HALF_CLOSED, &mut rest).await.is_err() && has_moved.take() {}
}

async fn carry(from: &TcpStream, to: &TcpStream, count: impl Fn(usize) -> io::Result<()>) -> io::Result<()> {
    let (pipe_out, pipe_in) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    let (mut size, flags) = (PIECE, SpliceFlags::MOVE | SpliceFlags::NONBLOCK);
    loop {
        let mut waiting =
            from.async_io(Interest::READABLE, || Ok(splice(from, None, &pipe_in, None, size, flags)?)).await?;
        if waiting == 0 {
            return Ok(rustix::net::shutdown(to, rustix::net::Shutdown::Write)?);
        }
        count(waiting)?;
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
