//! The native backend: a container made of namespaces, with no daemon.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::process::{DumpableBehavior, Gid, Pid, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets, CpuSet};
use serde::{Deserialize, Serialize};

use super::cgroup::Cgroups;
use super::hierarchy::Hierarchy;
use super::user::{User, enter_user_namespace};
use super::{host, protect, rootfs};
use crate::error::{Context, Error, Result};
use crate::guest::{self, protocol::Setup};
use crate::policy::Limits;
use crate::sys::fs::{self, Owner};
use crate::sys::mount;
use crate::sys::process::{self, CloneFlags};
use crate::text::Text;
use crate::trace::{Enforcer, Image, View};
use crate::wire::{self, Inbox};

/// The host folders behind what a session can write.
pub struct Folders {
    pub home: PathBuf,
    pub tmp: PathBuf,
    /// Certificate authorities, which the session can only read.
    pub trust: PathBuf,
    /// Changes to package caches.
    pub caches: PathBuf,
    /// The working copy, and what overlays need while they are mounted.
    pub view: PathBuf,
    /// An empty folder, which each container mounts over in its own namespace.
    pub stage: PathBuf,
}

impl Folders {
    /// The overlay's upper layer, or the whole of a plain folder.
    pub fn files(&self) -> PathBuf {
        self.view.join("files")
    }

    /// Exists while the working copy is being rearranged, and can't be used again after a crash.
    pub fn unsound(&self) -> PathBuf {
        self.view.join("unsound")
    }

    pub(super) fn work(&self) -> PathBuf {
        self.view.join("work")
    }

    pub(super) fn cache(&self, index: usize) -> [PathBuf; 2] {
        [self.caches.join(index.to_string()), self.view.join(format!("work{index}"))]
    }

    /// Makes those that are missing.
    pub fn prepare(&self, image: &Image, owner: Owner, has_trust: bool) -> io::Result<()> {
        let caches: Vec<_> = (0..image.caches.len()).map(|index| self.cache(index)).collect();
        // A volatile overlay won't mount on a work folder that has been used.
        let works: Vec<_> = caches.iter().map(|[_, work]| work.clone()).chain([self.work()]).collect();
        if self.view.exists() {
            works.iter().try_for_each(|work| fs::remove_path(work))?;
        }
        let make = |path: &Path| std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
        for folder in [&self.home, &self.tmp, &self.files()].into_iter().chain(caches.iter().map(|[files, _]| files)) {
            make(folder)?;
            owner.give(rustix::fs::CWD, &Text::from(folder.as_path()))?;
        }
        if has_trust {
            make(&self.trust)?;
            rustix::fs::chmod(&self.trust, 0o755.into())?;
        }
        rustix::fs::chmod(&self.tmp, 0o1777.into())?;
        works.iter().try_for_each(|work| make(work))
    }
}

pub struct Plan<'a> {
    pub hostname: &'a str,
    pub user: &'a User,
    pub image: &'a Image,
    pub limits: &'a Limits,
    pub folders: &'a Folders,
    /// The base, newest layer first.
    pub layers: Vec<PathBuf>,
    /// `None` prefers an overlay.
    pub view: Option<View>,
    pub readonly: bool,
    /// Whether the guest is to wait for a list of protected paths.
    pub protects: bool,
    /// Where the session sees [`Folders::trust`].
    pub trust_folder: Option<&'a str>,
    /// This binary, and where the session is to see it.
    pub own_program: Option<(PathBuf, &'a str)>,
    /// Files to add to `/etc`, by their paths there.
    pub etc: Vec<(Text, String)>,
    /// To listen on, on the session's loopback.
    pub ports: Vec<u16>,
    /// Whether there is a budget for CPU time, which is worth a cgroup.
    pub meters_cpu: bool,
    /// The backend fills in the parts that depend on what the host can enforce.
    pub setup: Setup,
}

pub struct Container {
    guest: Guest,
    pub cgroups: Cgroups,
    pub enforcement: BTreeMap<String, Enforcer>,
    pub view: View,
    /// Of its mounts and its network. Kept until the supervisor exits, so that a stop does not wait for them to be taken apart.
    namespaces: [OwnedFd; 2],
}

/// PID 1. When it ends, the kernel ends every other process and drops every mount.
struct Guest(Cell<Option<Pid>>);

impl Guest {
    fn kill(&self) {
        self.0.get().map(|pid| process::signal(pid.as_raw_pid(), libc::SIGKILL));
    }

    fn end(&self) {
        self.kill();
        self.0.take().map(|pid| process::wait(pid.as_raw_pid(), 0));
    }
}

impl Drop for Guest {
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

/// The part of making a container that does not depend on the session, and so can be done while
/// the source is being scanned.
pub struct Groundwork {
    host_mounts: Vec<mount::Mounted>,
    cgroup_name: String,
    hierarchy: Hierarchy,
    network: OwnedFd,
}

impl Groundwork {
    /// The calling process becomes a supervisor, and must not have threads yet.
    pub fn lay(runtime_folder: Option<&Text>) -> Result<Self> {
        host::check()?;
        host::landlock()?;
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
}

/// A container whose root is mounted, and whose workspace can be filled.
pub struct Mounted {
    container: Container,
    socket: UnixStream,
    inbox: Inbox,
    /// A writable handle on the view.
    pub root: OwnedFd,
    /// One for each of the plan's ports.
    pub listeners: Vec<TcpListener>,
}

impl Mounted {
    /// Makes the container. `meanwhile` runs while the guest mounts its root. It hears of the cgroups
    /// before they are made, so that they can be reclaimed after a crash.
    pub fn start(
        groundwork: Groundwork,
        plan: &Plan,
        meanwhile: impl FnOnce(&[PathBuf]) -> Result<()>,
    ) -> Result<Self> {
        let limits_cpus = plan.limits.cpus < online_cpus();
        let mut cgroups =
            Cgroups::plan(&groundwork.hierarchy, &groundwork.cgroup_name, |controller| match controller {
                "cpu" => limits_cpus,
                "cpuacct" => plan.meters_cpu,
                _ => true,
            });

        let (socket, far) = UnixStream::pair().context("cannot make a socket for the guest")?;
        let namespaces =
            CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS;
        let guest = process::fork(namespaces, &[far.as_fd(), groundwork.network.as_fd()], || {
            become_guest(plan, &groundwork, &far)
        })
        .inspect(|&pid| process::spread(pid))
        .map(|pid| Guest(Some(pid).into()))
        .context("cannot make the container's namespaces")
        .map_err(host::explain_namespaces)?;
        drop(far);

        meanwhile(&cgroups.folders())?;
        let doors = cgroups.create(plan.limits).context("cannot set up the session's cgroups")?;
        let enforcement = enforcement(plan, &cgroups, limits_cpus)?;
        let limiting = Limiting { cgroups: doors.len(), enforcement };
        // If the guest has failed, its own message says more than this would.
        let _ = wire::send(&socket, &limiting, &[], &doors.iter().map(AsFd::as_fd).collect::<Vec<_>>());

        let mut inbox = Inbox::default();
        let view = hear(&mut inbox, &socket)?;
        let root = inbox.take_fd().context("cannot open the workspace")?;
        let namespaces = [inbox.take_fd().context("cannot keep the container's mounts")?, groundwork.network];
        let listener =
            |_| hear(&mut inbox, &socket).and_then(|()| Ok(inbox.take_fd().context("cannot take a listener")?.into()));
        let listeners = plan.ports.iter().map(listener).collect::<Result<_>>()?;
        let container = Container { guest, cgroups, enforcement: limiting.enforcement, view, namespaces };
        Ok(Self { container, socket, inbox, root, listeners })
    }

    pub fn view(&self) -> View {
        self.container.view
    }

    /// Waits until the guest has given up its privileges. Also returns the socket to it.
    pub fn finish(mut self, protected: Option<&Vec<Text>>) -> Result<(Container, UnixStream)> {
        let _ = protected.map(|paths| wire::send(&self.socket, paths, &[], &[]));
        hear(&mut self.inbox, &self.socket).map(|()| (self.container, self.socket))
    }
}

fn hear<T: serde::de::DeserializeOwned>(inbox: &mut Inbox, socket: &UnixStream) -> Result<T> {
    let said: Option<(Result<T>, _)> = inbox.receive(socket).context("cannot hear from the guest")?;
    said.ok_or_else(|| Error::new("the guest ended before it was ready"))?.0
}

impl Container {
    /// Changes the limits of the running container. Returns whether they are all held.
    pub fn limit(&self, old: &Limits, new: &Limits) -> bool {
        let is_held = |limit: &str, controller| match self.enforcement[limit] {
            Enforcer::CgroupV1 | Enforcer::CgroupV2 => self.cgroups.limit(controller, new),
            Enforcer::Hardware => new.cpus >= online_cpus(),
            Enforcer::Affinity => new.cpus >= old.cpus,
            _ => true,
        };
        (old.memory == new.memory || is_held("memory", "memory"))
            && (old.processes == new.processes || is_held("processes", "pids"))
            && (old.cpus == new.cpus || is_held("cpus", "cpu"))
    }

    pub fn set_read_only(&self, mount: &Path, read_only: bool) -> io::Result<()> {
        mount::set_read_only_in(self.namespaces[0].as_fd(), mount, read_only)
    }

    /// Ends every process, without waiting.
    pub fn kill(&self) {
        self.guest.kill();
    }

    /// Ends every process, and removes the cgroups.
    pub fn destroy(&self) -> io::Result<()> {
        self.guest.end();
        super::remove_cgroups(&self.cgroups.folders())
    }
}

fn online_cpus() -> f64 {
    nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).ok().flatten().map_or(f64::MAX, |cpus| cpus as f64)
}

fn enforcement(plan: &Plan, cgroups: &Cgroups, limits_cpus: bool) -> Result<BTreeMap<String, Enforcer>> {
    let memory = cgroups.enforcer("memory").unwrap_or(Enforcer::Watchdog);
    let cpus = if limits_cpus { cgroups.enforcer("cpu").unwrap_or(Enforcer::Affinity) } else { Enforcer::Hardware };
    let unenforced = [
        ("memory", memory == Enforcer::Watchdog),
        ("a fraction of a CPU", cpus == Enforcer::Affinity && plan.limits.cpus.fract() != 0.0),
    ];
    if let Some((what, _)) = unenforced.into_iter().find(|(_, is_unenforced)| plan.limits.strict && *is_unenforced) {
        return Err(Error::new(format!(
            "the policy is strict, and the kernel can't limit {what} here: there is no cgroup that you may use"
        ))
        .hint(
            "start it in a systemd login session on cgroups v2, or as root; or set `strict = false` under [limits]",
        ));
    }
    let held = [
        ("memory", memory),
        ("cpus", cpus),
        ("processes", cgroups.enforcer("pids").unwrap_or(Enforcer::Rlimit)),
        ("disk", Enforcer::Watchdog),
        ("timeout", Enforcer::Supervisor),
        ("output", Enforcer::Supervisor),
    ];
    Ok(held.into_iter().map(|(limit, enforcer)| (limit.to_owned(), enforcer)).collect())
}

fn become_guest(plan: &Plan, groundwork: &Groundwork, socket: &UnixStream) -> i32 {
    let served = match set_up(plan, groundwork, socket) {
        Ok((setup, oom_score)) => wire::send(socket, &Ok::<_, Error>(()), &[], &[])
            .and_then(|()| guest::serve(socket.try_clone()?, &setup, oom_score)),
        Err(error) => wire::send(socket, &Err::<View, _>(error), &[], &[]),
    };
    served.map_or_else(
        |error| {
            tracing::error!("the guest failed: {error}");
            1
        },
        |()| 0,
    )
}

/// Runs in the guest, from the fork until it has no privilege left but ptrace over its own commands.
fn set_up(plan: &Plan, groundwork: &Groundwork, socket: &UnixStream) -> Result<(Setup, Option<File>)> {
    // Privileged: root, or every capability in the supervisor's user namespace.
    rustix::process::umask(0o022.into());
    nix::sched::setns(&groundwork.network, CloneFlags::CLONE_NEWNET)
        .context("cannot enter the network namespace")
        .map_err(host::explain_namespaces)?;
    crate::sys::net::bring_up_loopback()
        .context("cannot bring up the loopback interface")
        .map_err(host::explain_namespaces)?;
    rustix::system::sethostname(plan.hostname.as_bytes()).context("cannot set the host name")?;
    let view = hand_over(plan, socket, rootfs::enter(plan, &groundwork.host_mounts)?)?;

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
    guest::confine(&setup)?;
    Ok((setup, oom_score))
}

/// Gives the supervisor its handles on the container.
fn hand_over(plan: &Plan, socket: &UnixStream, (view, root): (View, OwnedFd)) -> Result<View> {
    File::open("/proc/self/ns/mnt")
        .and_then(|mounts| wire::send(socket, &Ok::<_, Error>(view), &[], &[root.as_fd(), mounts.as_fd()]))
        .context("cannot reach the supervisor")?;
    for &port in &plan.ports {
        TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .and_then(|listener| wire::send(socket, &Ok::<_, Error>(()), &[], &[listener.as_fd()]))
            .with_context(|| format!("cannot listen on port {port} in the session"))?;
    }
    Ok(view)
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
