//! Starting a supervisor's process, and handing it its session.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use super::protocol::{Launch, Private};
use super::{Client, SUPERVISE, Session, StartOptions};
use crate::error::{Context, Result};
use crate::sys::lock::Lock;
use crate::sys::process::{self, CloneFlags};
use crate::text::Text;
use crate::trace::{self, Backend};
use crate::wire;

/// A supervisor that is waiting to be told what to run. It ends if it never is.
pub(super) struct Supervisor(UnixStream, pub Backend);

impl Supervisor {
    pub(super) fn spawn(options: &StartOptions, usual: Backend) -> Result<Self> {
        Self::spawn_on(options.program.as_deref(), options.backend.unwrap_or(usual))
    }

    pub(super) fn spawn_on(program: Option<&Path>, backend: Backend) -> Result<Self> {
        let (socket, far) = UnixStream::pair().context("cannot make a socket for the supervisor")?;
        // The guest is a copy of the supervisor, and must not have the signing key in its memory.
        let own = (program.is_none() && (trace::Key::was_loaded() || !process::has_one_thread().unwrap_or(false)))
            .then(std::env::current_exe);
        let own = own.transpose().context("cannot find the pinfold binary")?;
        let pid = match program.or(own.as_deref()) {
            None => process::fork(CloneFlags::empty(), &[far.as_fd()], || {
                i32::from(super::supervise(far.as_fd(), backend).is_err())
            })
            .inspect(|&pid| process::spread(pid))
            .context("cannot start the supervisor")?
            .as_raw_pid(),
            Some(program) => {
                let mut command = Command::new(program);
                command.args([SUPERVISE, &crate::text::name_of(backend)]).stdin(OwnedFd::from(far));
                command.spawn().with_context(|| format!("cannot start {}", Text::from(program)))?.id() as i32
            }
        };
        // A caller that lives on must not collect zombies.
        static SPAWNED: Mutex<Vec<i32>> = Mutex::new(Vec::new());
        let mut spawned = SPAWNED.lock().expect("no panic while locked");
        spawned
            .retain(|&earlier| process::wait(earlier, libc::WNOHANG).is_none() && process::signal(earlier, 0).is_ok());
        spawned.push(pid);
        Ok(Self(socket, backend))
    }

    pub(super) fn launch(
        self,
        session: &Session,
        launch: &Launch,
        private: &Private,
        lock: &Lock,
        leases: &[Lock],
    ) -> Result<Client> {
        wire::send(&self.0, launch, &[], &[lock.0.as_fd()])
            .and_then(|()| leases.iter().try_for_each(|lease| wire::send(&self.0, &(), &[], &[lease.0.as_fd()])))
            .context("cannot reach the supervisor")?;
        let mut client = Client::new(session.name.clone(), self.0);
        client.receive()?;
        client.send(private, &[]);
        client.receive()?;
        Ok(client)
    }
}
