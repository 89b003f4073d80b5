//! The guest's side of a container that an engine has made.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use super::mounts::{DOOR, PINS};
use crate::error::{Context, Error, Result};
use crate::guest::protocol::Setup;
use crate::sandbox::Plan;
use crate::sandbox::cgroup::Cgroups;
use crate::sandbox::container::{send_listeners, serve_as_guest};
use crate::sys::{mount, process};
use crate::wire::{self, Inbox};

/// The argument that makes the `pinfold` binary such a guest.
pub const GUEST: &str = "__guest";
pub const SOCKET: &str = "socket";

pub fn become_guest() -> i32 {
    UnixStream::connect(format!("{DOOR}/{SOCKET}")).map_or(1, |socket| serve_as_guest(&socket, set_up(&socket)))
}

fn set_up(socket: &UnixStream) -> Result<(Setup, Option<File>)> {
    let plan = Inbox::default().receive::<Plan>(socket).context("cannot hear from the supervisor")?;
    let (plan, _) = plan.ok_or_else(|| Error::new("the supervisor has gone"))?;
    let capabilities = rustix::thread::capabilities(None).context("cannot read the capabilities")?;
    if !rustix::process::getpid().is_init()
        || rustix::process::geteuid().is_root()
        || !capabilities.permitted.is_empty()
    {
        return Err(Error::new(
            "the engine did not start the guest as the first process, without root and capabilities",
        ));
    }
    rustix::process::umask(0o022.into());
    Cgroups::report(socket)
        .and_then(|()| Ok((process::handle(1)?, File::open("/proc/self/ns/mnt")?)))
        .and_then(|(own, mounts)| wire::send(socket, &Ok::<_, Error>(()), &[], &[own.as_fd(), mounts.as_fd()]))
        .context("cannot reach the supervisor")?;
    send_listeners(&plan, socket)?;
    let mounts = mount::table().context("cannot list the container's mounts")?;
    let is_workspace = |mount: &&mount::Mounted| {
        mount.point.starts_with(plan.setup.workspace.as_path()) || mount.point.starts_with(PINS)
    };
    let workspace_mounts = mounts.iter().filter(is_workspace).map(|mount| mount.id).collect();
    // Opened now: it belongs to root once the guest is no longer dumpable.
    let oom_score = File::options().write(true).open("/proc/self/oom_score_adj").ok();
    Ok((Setup { workspace_mounts, ..plan.setup }, oom_score))
}
