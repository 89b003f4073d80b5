//! A ceiling's bound on how many sessions run at once.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use crate::error::{Context, Error, Result};
use crate::policy::Ceiling;
use crate::store::Id;
use crate::sys::fs;
use crate::text::Text;

/// How long to wait for another start to finish counting.
const COUNTING: Duration = Duration::from_secs(10);

/// Counts this session under every ceiling, or refuses it if one is full. A slot is an abstract socket:
/// those are seen by every user and state folder, and the kernel frees them after a crash.
pub fn take_slots(ceilings: &[Ceiling]) -> Result<Vec<UnixDatagram>> {
    let bind = |name: String| UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?);
    let paths: Vec<_> = ceilings.iter().map(|ceiling| ceiling.path.clone()).collect();
    let take = |path: std::path::PathBuf| {
        let prefix =
            format!("pinfold/{:.16}", Id::of(&Text::from(path.canonicalize().unwrap_or_else(|_| path.clone()))));
        let most = ceilings.iter().find(|ceiling| ceiling.path.as_path() == path).and_then(|ceiling| ceiling.sessions);
        let slot = || bind(format!("{prefix}/slot/{}", fs::random_hex(8)?));
        let Some(most) = most else { return slot().context("cannot count the session") };
        let began = Instant::now();
        let _counting = loop {
            match bind(format!("{prefix}/counting")) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && began.elapsed() < COUNTING => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                bound => break bound.context("cannot count the running sessions")?,
            }
        };
        let sockets = std::fs::read("/proc/net/unix").context("cannot count the running sessions")?;
        if memchr::memmem::find_iter(&sockets, &format!("@{prefix}/slot/")).count() as u64 >= most {
            return Err(Error::new(format!(
                "the ceiling {} lets {most} sessions run at once, and that many are running",
                Text::from(path.as_path())
            ))
            .hint("wait for one to stop; `pinfold ls` lists yours"));
        }
        slot().context("cannot count the session")
    };
    Ceiling::paths(&paths).map(take).collect()
}
