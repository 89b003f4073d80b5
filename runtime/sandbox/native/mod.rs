//! The native backend: a container made of namespaces, with no daemon.

mod inside;
mod mounts;
mod protect;
mod rootfs;
pub mod slot;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

use super::cgroup::Cgroups;
use super::container::{Container, Guest, Mounted, Ready, Remains, enforcement, hear, online_cpus, take_listeners};
use super::hierarchy::Hierarchy;
use super::user::{User, enter_user_namespace};
use super::{Plan, host};
use crate::error::{Context, Result};
use crate::sys::process::{self, CloneFlags};
use crate::sys::{fs, mount};
use crate::text::Text;
use crate::trace::Enforcer;
use crate::wire::{self, Inbox};

/// PID 1. When it ends, the kernel ends every other process and drops every mount.
struct Forked(Cell<Option<i32>>);

impl Guest for Forked {
    fn backend(&self) -> &'static str {
        "native"
    }

    fn kill(&self) {
        self.0.get().map(|pid| process::signal(pid, libc::SIGKILL));
    }

    fn end(&self) {
        self.kill();
        self.0.take().map(|pid| process::wait(pid, 0));
    }
}

impl Drop for Forked {
    fn drop(&mut self) {
        self.end();
    }
}

/// Sent to the guest once its cgroups exist, with one descriptor for each.
#[derive(Serialize, Deserialize)]
struct Limiting {
    cgroups: usize,
    enforcement: BTreeMap<String, Enforcer>,
}

pub struct Groundwork {
    host_mounts: Vec<mount::Mounted>,
    cgroup_name: String,
    hierarchy: Hierarchy,
    network: OwnedFd,
}

impl Groundwork {
    pub fn lay(runtime_folder: Option<&Text>) -> Result<Self> {
        let host_mounts = mount::table().context("cannot list the host's mounts")?;
        let cgroup_name = format!("pinfold-{}", fs::random_hex(8).context("cannot name a cgroup")?);
        let hierarchy = Hierarchy::find(&host_mounts, &cgroup_name, runtime_folder);
        let user = User::current()?;
        if !user.is_root {
            // From here on, the supervisor can read and remove what the session makes mode 000.
            enter_user_namespace(user.uid, user.gid)?;
        }
        let network = process::Idler::spawn(CloneFlags::CLONE_NEWNET)
            .and_then(|holder| File::open(format!("/proc/{}/ns/net", holder.pid)))
            .context("cannot make a network namespace")
            .map_err(host::explain_namespaces)?;
        Ok(Self { host_mounts, cgroup_name, hierarchy, network: network.into() })
    }

    /// The cgroups are only planned.
    fn fork(&self, plan: &Plan, socket: &UnixStream) -> Result<(Cgroups, Box<dyn Guest>)> {
        let cgroups = Cgroups::plan(&self.hierarchy, &self.cgroup_name, |controller| match controller {
            "cpu" => plan.limits.cpus < online_cpus(),
            "cpuacct" => plan.meters_cpu,
            _ => true,
        });
        let (namespaces, network) = (inside::NAMESPACES | CloneFlags::CLONE_NEWPID, self.network.as_fd());
        let pid = process::fork(namespaces, &[socket.as_fd(), network], || {
            inside::become_guest(plan, &self.host_mounts, network, socket)
        })
        .inspect(|&pid| process::spread(pid))
        .context("cannot make the container's namespaces")
        .map_err(host::explain_namespaces)?;
        Ok((cgroups, Box::new(Forked(Some(pid.as_raw_pid()).into()))))
    }
}

/// `meanwhile` runs while the guest mounts its root.
pub fn mount(
    groundwork: Groundwork,
    plan: &Plan,
    meanwhile: impl FnOnce(&Remains) -> Result<()>,
) -> Result<Mounted<'_>> {
    let (socket, far) = UnixStream::pair().context("cannot make a socket for the guest")?;
    let (mut cgroups, guest) = match &plan.slot {
        Some(slot) => slot::enter(slot, plan, groundwork.network.as_fd(), &far)?,
        None => groundwork.fork(plan, &far)?,
    };
    drop(far);
    meanwhile(&Remains::Cgroups(cgroups.folders().into_iter().map(Text::from).collect()))?;
    let doors = cgroups.create(&plan.limits).context("cannot set up the session's cgroups")?;
    let limiting = Limiting { cgroups: doors.len(), enforcement: enforcement(&plan.limits, &cgroups)? };
    // If the guest has failed, its own message says more than this would.
    let _ = wire::send(&socket, &limiting, &[], &doors.iter().map(AsFd::as_fd).collect::<Vec<_>>());
    let mut inbox = Inbox::default();
    let view = hear(&mut inbox, &socket)?;
    let root = inbox.take_fd().context("cannot open the workspace")?;
    let namespaces = vec![inbox.take_fd().context("cannot keep the container's mounts")?, groundwork.network];
    let listeners = take_listeners(plan, &mut inbox, &socket)?;
    let container = Container { guest, cgroups, enforcement: limiting.enforcement, view, namespaces };
    let finish = Box::new(move |protected: &[Text]| {
        let _ = plan.protects.then(|| wire::send(&socket, &protected, &[], &[]));
        hear(&mut inbox, &socket).map(|()| Ready { container, guest: socket, listeners })
    });
    Ok(Mounted { root, view, finish })
}
