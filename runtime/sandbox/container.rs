//! A container, as its supervisor holds it, whichever backend made it.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::cgroup::{Cgroups, remove_cgroups};
use super::{Plan, docker, native};
use crate::engine::Engine;
use crate::error::{Context, Error, Result};
use crate::policy::Limits;
use crate::sys::mount;
use crate::text::Text;
use crate::trace::{Backend, Enforcer, View};
use crate::wire::{self, Inbox};

/// The part of making a container that does not depend on the session, and so can be done while
/// the source is being scanned.
pub enum Groundwork {
    Native(native::Groundwork),
    Docker(Engine),
}

impl Groundwork {
    /// The calling process becomes a supervisor, and must not have threads yet.
    pub fn lay(backend: Backend, runtime_folder: Option<&Text>, engine: Result<Engine>) -> Result<Self> {
        super::host::check()?;
        super::host::landlock()?;
        match backend {
            Backend::Native => native::Groundwork::lay(runtime_folder).map(Self::Native),
            Backend::Docker => engine.map(Self::Docker),
        }
    }

    /// `meanwhile` runs once the guest can no longer get this process's memory. It hears what a crash
    /// would leave, before that is made.
    pub fn mount(self, plan: &Plan, meanwhile: impl FnOnce(&Remains) -> Result<()>) -> Result<Mounted<'_>> {
        match self {
            Self::Native(groundwork) => native::mount(groundwork, plan, meanwhile),
            Self::Docker(engine) => docker::mount(engine, plan, meanwhile),
        }
    }
}

/// What does not go with a killed supervisor.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Remains {
    Cgroups(Vec<Text>),
    Container { engine: Engine, name: String },
}

impl Remains {
    pub fn remove(&self) -> io::Result<()> {
        match self {
            Self::Cgroups(paths) => remove_cgroups(&paths.iter().map(|path| path.as_path().into()).collect::<Vec<_>>()),
            // An engine that is down has ended the container, and removes it when it comes back.
            Self::Container { engine, name } => engine.remove_container(name).or(Ok(())),
        }
    }
}

/// A container whose workspace can be filled.
pub struct Mounted<'a> {
    /// A writable handle on the view.
    pub root: OwnedFd,
    pub view: View,
    pub finish: Finish<'a>,
}

/// Takes the protected paths, and waits until the guest has given up its privileges.
type Finish<'a> = Box<dyn FnOnce(&[Text]) -> Result<Ready> + 'a>;

pub struct Ready {
    pub container: Container,
    pub guest: UnixStream,
    /// One for each of the plan's ports.
    pub listeners: Vec<TcpListener>,
}

/// The guest's process. When it ends, so does every other in the container.
pub(super) trait Guest {
    /// What the trace calls its backend.
    fn backend(&self) -> &'static str;
    /// Without waiting.
    fn kill(&self);
    fn end(&self);
    /// For cgroups that are another program's: the work of changing them, which may be slow, and returns whether the
    /// limits are now these.
    fn limit(&self, _: Limits) -> Option<Box<dyn FnOnce() -> bool + Send>> {
        None
    }
}

pub struct Container {
    pub(super) guest: Box<dyn Guest>,
    pub cgroups: Cgroups,
    pub enforcement: BTreeMap<String, Enforcer>,
    pub view: View,
    /// That of its mounts first. Kept until the supervisor exits, so that a stop does not wait for them to be taken apart.
    pub(super) namespaces: Vec<OwnedFd>,
}

impl Container {
    pub fn backend(&self) -> &'static str {
        self.guest.backend()
    }

    /// Changes the limits of the running container. Returns whether they are all held.
    pub async fn limit(&self, old: &Limits, new: &Limits) -> bool {
        let limits = [
            ("memory", "memory", old.memory != new.memory),
            ("processes", "pids", old.processes != new.processes),
            ("cpus", "cpu", old.cpus != new.cpus),
        ];
        for (limit, controller, _) in limits.into_iter().filter(|&(.., has_changed)| has_changed) {
            let is_held = match self.enforcement[limit] {
                Enforcer::CgroupV1 | Enforcer::CgroupV2 => match self.guest.limit(*new) {
                    Some(change) => tokio::task::spawn_blocking(change).await.unwrap_or(false),
                    None => self.cgroups.limit(controller, new),
                },
                Enforcer::Hardware => new.cpus >= online_cpus(),
                Enforcer::Affinity => new.cpus >= old.cpus,
                _ => true,
            };
            if !is_held {
                return false;
            }
        }
        true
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
        remove_cgroups(&self.cgroups.folders())
    }
}

pub(super) fn online_cpus() -> f64 {
    nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).ok().flatten().map_or(f64::MAX, |cpus| cpus as f64)
}

pub(super) fn enforcement(limits: &Limits, cgroups: &Cgroups) -> Result<BTreeMap<String, Enforcer>> {
    let memory = cgroups.enforcer("memory").unwrap_or(Enforcer::Watchdog);
    let cpus = if limits.cpus < online_cpus() {
        cgroups.enforcer("cpu").unwrap_or(Enforcer::Affinity)
    } else {
        Enforcer::Hardware
    };
    let unenforced = [
        ("memory", memory == Enforcer::Watchdog),
        ("a fraction of a CPU", cpus == Enforcer::Affinity && limits.cpus.fract() != 0.0),
    ];
    if let Some((what, _)) = unenforced.into_iter().find(|(_, is_unenforced)| limits.strict && *is_unenforced) {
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

/// The next thing that a guest says while it sets up.
pub(super) fn hear<T: serde::de::DeserializeOwned>(inbox: &mut Inbox, socket: &UnixStream) -> Result<T> {
    let said: Option<(Result<T>, _)> = inbox.receive(socket).context("cannot hear from the guest")?;
    said.ok_or_else(|| Error::new("the guest ended before it was ready"))?.0
}

/// In the guest.
pub(super) fn send_listeners(plan: &Plan, socket: &UnixStream) -> Result<()> {
    plan.ports.iter().try_for_each(|&port| {
        TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .and_then(|listener| wire::send(socket, &Ok::<_, Error>(()), &[], &[listener.as_fd()]))
            .with_context(|| format!("cannot listen on port {port} in the session"))
    })
}

pub(super) fn take_listeners(plan: &Plan, inbox: &mut Inbox, socket: &UnixStream) -> Result<Vec<TcpListener>> {
    let listener = |_| hear(inbox, socket).and_then(|()| Ok(inbox.take_fd().context("cannot take a listener")?.into()));
    plan.ports.iter().map(listener).collect()
}

/// The rest of a guest's life, once it has its settings and its `oom_score_adj`, or has failed to. Returns its exit status.
pub(super) fn serve_as_guest(
    socket: &UnixStream,
    set_up: Result<(crate::guest::protocol::Setup, Option<std::fs::File>)>,
) -> i32 {
    let served = match set_up.and_then(|(setup, oom_score)| crate::guest::confine(&setup).map(|()| (setup, oom_score)))
    {
        Ok((setup, oom_score)) => wire::send(socket, &Ok::<_, Error>(()), &[], &[])
            .and_then(|()| crate::guest::serve(socket.try_clone()?, &setup, oom_score)),
        Err(error) => wire::send(socket, &Err::<(), _>(error), &[], &[]),
    };
    i32::from(served.inspect_err(|error| tracing::error!("the guest failed: {error}")).is_err())
}
