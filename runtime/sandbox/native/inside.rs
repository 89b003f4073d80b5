//! The guest's side of making a native container.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets, CpuSet};

use super::{Limiting, protect, rootfs};
use crate::error::{Context, Error, Result};
use crate::guest::protocol::Setup;
use crate::sandbox::container::{send_listeners, serve_as_guest};
use crate::sandbox::user::enter_user_namespace;
use crate::sandbox::{Plan, host};
use crate::sys::fs::Owner;
use crate::sys::mount;
use crate::sys::process::CloneFlags;
use crate::text::Text;
use crate::trace::{Enforcer, View};
use crate::wire::{self, Inbox};

/// Those that the guest must be in when it begins, besides one for its processes.
pub const NAMESPACES: CloneFlags =
    CloneFlags::CLONE_NEWNS.union(CloneFlags::CLONE_NEWIPC).union(CloneFlags::CLONE_NEWUTS);

pub fn become_guest(plan: &Plan, host_mounts: &[mount::Mounted], network: BorrowedFd, socket: &UnixStream) -> i32 {
    serve_as_guest(socket, set_up(plan, host_mounts, network, socket))
}

/// Runs in the guest, from the fork until it has no privilege left but ptrace over its own commands.
fn set_up(
    plan: &Plan,
    host_mounts: &[mount::Mounted],
    network: BorrowedFd,
    socket: &UnixStream,
) -> Result<(Setup, Option<File>)> {
    // Privileged: root, or every capability in the supervisor's user namespace.
    rustix::process::umask(0o022.into());
    nix::sched::setns(network, CloneFlags::CLONE_NEWNET)
        .context("cannot enter the network namespace")
        .map_err(host::explain_namespaces)?;
    crate::sys::net::bring_up_loopback()
        .context("cannot bring up the loopback interface")
        .map_err(host::explain_namespaces)?;
    rustix::system::sethostname(plan.setup.session.as_bytes()).context("cannot set the host name")?;
    let view = hand_over(plan, socket, rootfs::enter(plan, host_mounts)?)?;

    let mut inbox = Inbox::default();
    let limiting: Option<(Limiting, _)> = inbox.receive(socket).context("cannot hear from the supervisor")?;
    let (Limiting { cgroups, enforcement }, _) = limiting.ok_or_else(|| Error::new("the supervisor has gone"))?;
    let protected: Option<(Vec<Text>, _)> =
        plan.protects.then(|| inbox.receive(socket)).transpose().context("cannot hear from the supervisor")?.flatten();
    let protected = protected.map(|(paths, _)| paths).unwrap_or_default();
    let workspace_mounts =
        protect::protect(plan.setup.workspace.as_path(), &protected).context("cannot mount the protected paths")?;
    (0..cgroups)
        .try_for_each(|_| File::from(inbox.take_fd()?).write_all(b"0"))
        .context("cannot join the session's cgroups")?;
    nix::sched::unshare(CloneFlags::CLONE_NEWCGROUP).context("cannot make a cgroup namespace")?;
    let pinned = enforcement["cpus"] == Enforcer::Affinity;
    if pinned {
        pin(plan.limits.cpus.ceil() as usize).context("cannot pin the session to its CPUs")?;
    }
    if let Owner(Some(id)) = plan.user.owner() {
        leave_root(id).context("cannot leave the root user")?;
    }

    // A user namespace of its own owns none of the others, so nothing in it can change a mount.
    enter_user_namespace(plan.user.uid, plan.user.gid)?;
    // Opened now: it belongs to root once the guest is no longer dumpable.
    let oom_score = File::options().write(true).open("/proc/self/oom_score_adj").ok();
    keep_only(CapabilitySet::SYS_PTRACE).context("cannot drop capabilities")?;
    // Set last, since a change of user clears it.
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))
        .context("cannot tie the guest to the supervisor")?;
    let setup = Setup {
        workspace_mounts,
        pinned,
        trap_renames: view == View::Overlay && !plan.user.is_root,
        ..plan.setup.clone()
    };
    Ok((setup, oom_score))
}

/// Gives the supervisor its handles on the container.
fn hand_over(plan: &Plan, socket: &UnixStream, (view, root): (View, OwnedFd)) -> Result<View> {
    File::open("/proc/self/ns/mnt")
        .and_then(|mounts| wire::send(socket, &Ok::<_, Error>(view), &[], &[root.as_fd(), mounts.as_fd()]))
        .context("cannot reach the supervisor")?;
    send_listeners(plan, socket).map(|()| view)
}

/// Sessions start from different CPUs, so that they don't all crowd onto the first.
fn pin(wanted: usize) -> io::Result<()> {
    let allowed = rustix::thread::sched_getaffinity(None)?;
    let cpus: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let first = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()) as usize % cpus.len();
    let mut chosen = CpuSet::new();
    cpus.iter().cycle().skip(first).take(wanted.min(cpus.len())).for_each(|&cpu| chosen.set(cpu));
    Ok(rustix::thread::sched_setaffinity(None, &chosen)?)
}

/// Becomes an unused user with no groups. It keeps CAP_SYS_ADMIN for one more step, since some hosts
/// let nobody else make a user namespace.
fn leave_root(id: u32) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    rustix::thread::set_keep_capabilities(true)?;
    rustix::thread::set_thread_groups(&[])?;
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    rustix::thread::set_thread_res_uid(uid, uid, uid)?;
    set_capabilities(CapabilitySet::SYS_ADMIN)?;
    // Its files in /proc must be its own, or it can't write its id maps.
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

/// No program that is started can gain a capability, and this process keeps only `kept`.
fn keep_only(kept: CapabilitySet) -> io::Result<()> {
    // The first number that the kernel refuses is past its last capability.
    let drop_bound =
        |bit: u32| rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit));
    match (0..64).try_for_each(drop_bound) {
        Ok(()) | Err(rustix::io::Errno::INVAL) => set_capabilities(kept),
        Err(errno) => Err(errno.into()),
    }
}

fn set_capabilities(set: CapabilitySet) -> io::Result<()> {
    Ok(rustix::thread::set_capabilities(
        None,
        CapabilitySets { effective: set, permitted: set, inheritable: CapabilitySet::empty() },
    )?)
}
