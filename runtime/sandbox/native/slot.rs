//! A container of a pod that runs guests, one after another.
//!
//! A pod's `/proc` is masked, so no new one can be mounted, and a guest can't have a PID namespace of its own
//! making. It gets a whole container's instead, with that container's limits. All else is as on any host.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use super::inside;
use crate::error::{Context, Error, Result};
use crate::sandbox::Plan;
use crate::sandbox::cgroup::Cgroups;
use crate::sandbox::container::{Guest, hear};
use crate::sys::process::{self, CloneFlags};
use crate::wire::{self, Inbox};

/// The argument that makes the `pinfold` binary a slot.
pub const SLOT: &str = "__slot";
/// For the slot's container to start.
const PATIENCE: Duration = Duration::from_secs(120);

/// The slot ends every process when this connection is shut, and then closes it.
struct Tenancy(UnixStream);

impl Guest for Tenancy {
    fn backend(&self) -> &'static str {
        "kubernetes"
    }

    fn kill(&self) {
        let _ = self.0.shutdown(std::net::Shutdown::Write);
    }

    fn end(&self) {
        self.kill();
        let _ = (&self.0).read(&mut [0]);
    }
}

/// A slot lives for as long as its first connection does.
pub fn connect(slot: &Path) -> Result<UnixStream> {
    let began = Instant::now();
    loop {
        match UnixStream::connect(slot) {
            Err(_) if began.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(10)),
            connected => return connected.context("cannot reach the pod's container for the guest"),
        }
    }
}

/// Has the slot start a guest, which speaks on `far`.
pub(super) fn enter(
    slot: &Path,
    plan: &Plan,
    network: BorrowedFd,
    far: &UnixStream,
) -> Result<(Cgroups, Box<dyn Guest>)> {
    let (control, mut inbox) = (connect(slot)?, Inbox::default());
    File::open("/proc/self/ns/user")
        .and_then(|user| wire::send(&control, plan, &[], &[user.as_fd(), network, far.as_fd()]))
        .context("cannot reach the pod's container for the guest")?;
    let cgroups = Cgroups::reported(hear(&mut inbox, &control)?, &mut inbox, &plan.limits)?;
    Ok((cgroups, Box::new(Tenancy(control))))
}

/// The whole of a slot's container.
pub fn keep(slot: &Path) -> Result<()> {
    if !rustix::process::getpid().is_init() {
        return Err(Error::new(
            "a slot must be the first process of a container that shares its processes with no other",
        ));
    }
    set_dumpable_behavior(DumpableBehavior::NotDumpable).context("cannot hide the slot")?;
    let listener = UnixListener::bind(slot).context("cannot listen for guests")?;
    let (keeper, _) = listener.accept().context("cannot hear from the worker")?;
    while !is_first_ready(keeper.as_fd(), listener.as_fd()).context("cannot wait for a guest")? {
        let (control, _) = listener.accept().context("cannot hear from a supervisor")?;
        host(&control).unwrap_or_else(|error| tracing::warn!("{error}"));
        while process::signal(-1, libc::SIGKILL).is_ok() {
            process::wait(-1, libc::__WALL);
        }
    }
    Ok(())
}

/// Waits until either can be read.
fn is_first_ready(first: BorrowedFd, second: BorrowedFd) -> io::Result<bool> {
    let mut polled = [first, second].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, None))?;
    Ok(!polled[0].revents().is_empty())
}

/// Returns when the guest has ended, or its supervisor wants it to.
fn host(control: &UnixStream) -> io::Result<()> {
    let mut inbox = Inbox::default();
    let Some((mut plan, _)) = inbox.receive::<Plan>(control)? else { return Ok(()) };
    let (user, network, socket) = (inbox.take_fd()?, inbox.take_fd()?, UnixStream::from(inbox.take_fd()?));
    Cgroups::report(control)?;
    let host_mounts = crate::sys::mount::table()?;
    // The cluster's, and no part of the image. A session has files of its own in place of these three.
    let is_added = |point: &&Path| {
        ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"].iter().all(|own| *point != Path::new(own))
            && plan.image.read_only.iter().any(|shown| point.starts_with(shown.as_path()) && *point != shown.as_path())
    };
    let added: Vec<_> =
        host_mounts.iter().map(|mount| mount.point.as_path()).filter(is_added).map(Into::into).collect();
    plan.image.masked.extend(added);
    plan.image.read_only.retain(|shown| host_mounts.iter().all(|mount| mount.point != shown.as_path()));
    let guest = process::fork(CloneFlags::empty(), &[user.as_fd(), network.as_fd(), socket.as_fd()], || {
        let entered = (|| {
            // Or it could not write its id maps. No command is running yet.
            set_dumpable_behavior(DumpableBehavior::Dumpable)?;
            rustix::process::setsid()?;
            rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
            nix::sched::setns(&user, CloneFlags::CLONE_NEWUSER)?;
            Ok::<_, io::Error>(nix::sched::unshare(inside::NAMESPACES)?)
        })();
        match entered.context("cannot enter the session's namespaces") {
            Ok(()) => inside::become_guest(&plan, &host_mounts, network.as_fd(), &socket),
            Err(error) => crate::sandbox::container::serve_as_guest(&socket, Err(error)),
        }
    })?;
    drop(socket);
    is_first_ready(process::handle(guest.as_raw_pid())?.as_fd(), control.as_fd()).map(drop)
}
