//! The Docker backend: an engine makes the container, and the same guest runs in it.

mod inside;
mod mounts;

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use bollard::models::{
    ContainerCreateBody, ContainerUpdateBody, HostConfig, HostConfigCgroupnsModeEnum, HostConfigLogConfig,
};
use bollard::query_parameters::CreateContainerOptionsBuilder;

pub use inside::{GUEST, become_guest};

use super::Plan;
use super::cgroup::Cgroups;
use super::container::{Container, Guest, Mounted, Ready, Remains, enforcement, hear, online_cpus, take_listeners};
use super::kit::Kit;
use crate::engine::{self, Engine};
use crate::error::{Context, Error, Result};
use crate::policy::Limits;
use crate::store::Id;
use crate::sys::{fs, rights};
use crate::text::Text;
use crate::trace::{Enforcer, View};
use crate::wire::{self, Inbox};

/// For a container that has been started to call, and for one that has been killed to end.
const PATIENCE: Duration = Duration::from_secs(30);

struct Engined {
    engine: Engine,
    name: String,
    /// A handle on the guest's process, once it has called.
    process: Option<OwnedFd>,
}

impl Guest for Engined {
    fn backend(&self) -> &'static str {
        "docker"
    }

    fn kill(&self) {
        let signalled =
            self.process.as_ref().map(|guest| rustix::process::pidfd_send_signal(guest, rustix::process::Signal::KILL));
        if !matches!(signalled, Some(Ok(()) | Err(rustix::io::Errno::SRCH))) {
            let _ = self.engine.remove_container(&self.name);
        }
    }

    fn end(&self) {
        self.kill();
        let has_ended = |timeout| self.process.as_ref().map(|guest| crate::sys::is_ready_within(guest, timeout));
        // A paused container takes the signal only once the engine has thawed it, which a removal does.
        has_ended(Duration::from_secs(1));
        let _ = self.engine.remove_container(&self.name);
        has_ended(PATIENCE);
    }

    fn limit(&self, limits: Limits) -> Option<Box<dyn FnOnce() -> bool + Send>> {
        let HostConfig { memory, memory_swap, nano_cpus, pids_limit, .. } = limited(&limits);
        let update = ContainerUpdateBody { memory, memory_swap, nano_cpus, pids_limit, ..Default::default() };
        let (engine, name) = (self.engine.clone(), self.name.clone());
        Some(Box::new(move || engine.update_container(&name, update).is_ok()))
    }
}

impl Drop for Engined {
    fn drop(&mut self) {
        self.kill();
    }
}

pub fn mount(engine: Engine, plan: &Plan, meanwhile: impl FnOnce(&Remains) -> Result<()>) -> Result<Mounted<'_>> {
    // Before the source is copied.
    let is_podman = engine.describe()?.contains("Podman");
    if !plan.user.is_root {
        rights::lack_override();
    }
    let name = format!("pinfold-{}-{}", plan.setup.session, fs::random_hex(4).context("cannot name the container")?);
    meanwhile(&Remains::Container { engine: engine.clone(), name: name.clone() })?;
    let root =
        rights::borrowing(|| fs::open_trusted_folder(&plan.folders.files())).context("cannot open the workspace")?;
    let finish =
        Box::new(move |protected: &[Text]| start(Engined { engine, name, process: None }, plan, protected, is_podman));
    Ok(Mounted { root, view: View::Folder, finish })
}

fn start(mut guest: Engined, plan: &Plan, protected: &[Text], is_podman: bool) -> Result<Ready> {
    let kit = Kit::own().context("cannot find the pinfold binary")?;
    let layout = rights::borrowing(|| mounts::lay_out(plan, protected, &kit))
        .context("cannot prepare the container's mounts")?;
    let address = fs::fd_path(&layout.door).join(inside::SOCKET);
    let listener = UnixListener::bind(&address)
        .and_then(|listener| plan.user.owner().give(&layout.door, inside::SOCKET.as_bytes()).map(|()| listener))
        .context("cannot listen for the guest")?;
    let (image, name) = (format!("pinfold-root:{:.16}", Id::of(&layout.root)), &guest.name);
    let body = ContainerCreateBody {
        image: Some(image.clone()),
        entrypoint: Some(kit.command),
        cmd: Some(vec![GUEST.into()]),
        hostname: Some(plan.setup.session.clone()),
        user: Some(format!("{}:{}", plan.user.uid, plan.user.gid)),
        labels: Some(HashMap::from([("pinfold.session".into(), plan.setup.session.clone())])),
        host_config: Some(HostConfig {
            auto_remove: Some(true),
            cap_drop: Some(vec!["ALL".into()]),
            security_opt: Some(
                ["no-new-privileges"].into_iter().chain(is_podman.then_some("label=disable")).map(Into::into).collect(),
            ),
            network_mode: Some("none".into()),
            ipc_mode: Some("private".into()),
            cgroupns_mode: Some(HostConfigCgroupnsModeEnum::PRIVATE),
            userns_mode: (is_podman && !plan.user.is_root).then(|| "keep-id".into()),
            readonly_rootfs: Some(true),
            // The guest must be the first process.
            init: Some(false),
            shm_size: Some(plan.limits.memory.0 as i64 / 2),
            log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
            mounts: Some(layout.mounts),
            ..limited(&plan.limits)
        }),
        ..Default::default()
    };
    guest.engine.run(async |docker| {
        if engine::image_id(docker, &image).await?.is_none() {
            engine::import(docker, &image, String::new(), std::io::Cursor::new(layout.root)).await?;
        }
        let options = CreateContainerOptionsBuilder::new().name(name).build();
        docker.create_container(Some(options), body).await.context("the engine did not make the container")?;
        docker.start_container(name, None).await.map(drop).context("the engine did not start the container")
    })?;
    let socket = accept(&listener)?;
    std::fs::remove_file(address).context("cannot remove the guest's socket")?;
    wire::send(&socket, plan, &[], &[]).context("cannot reach the guest")?;
    let mut inbox = Inbox::default();
    let cgroups = Cgroups::reported(hear(&mut inbox, &socket)?, &mut inbox, &plan.limits)?;
    hear::<()>(&mut inbox, &socket)?;
    let [process, mounts] = [(); 2].map(|()| inbox.take_fd().context("cannot hold the container"));
    guest.process = Some(process?);
    let enforcement = enforcement(&Limits { strict: false, ..plan.limits }, &cgroups)?;
    let is_loose =
        |limit: &&str| matches!(enforcement[*limit], Enforcer::Watchdog | Enforcer::Rlimit | Enforcer::Affinity);
    if let Some(limit) = ["memory", "cpus", "processes"].into_iter().find(is_loose) {
        return Err(Error::new(format!("the engine did not set the container's limit on {limit}"))
            .hint("it needs cgroups with the memory, cpu and pids controllers"));
    }
    let listeners = take_listeners(plan, &mut inbox, &socket)?;
    let container =
        Container { guest: Box::new(guest), cgroups, enforcement, view: View::Folder, namespaces: vec![mounts?] };
    hear(&mut inbox, &socket).map(|()| Ready { container, guest: socket, listeners })
}

fn accept(listener: &UnixListener) -> Result<UnixStream> {
    if !crate::sys::is_ready_within(listener.as_fd(), PATIENCE) {
        return Err(Error::new("the guest in the engine's container never called").hint(
            "the engine must see this machine's files, and run containers under your own uid: no virtual machine, rootless Docker or userns-remap",
        ));
    }
    Ok(listener.accept().context("cannot hear from the guest")?.0)
}

fn limited(limits: &Limits) -> HostConfig {
    let memory = Some(limits.memory.0 as i64);
    HostConfig {
        memory,
        // Memory and swap together, so none of the latter.
        memory_swap: memory,
        nano_cpus: (limits.cpus < online_cpus()).then_some((limits.cpus * 1e9) as i64),
        // One more, for the guest.
        pids_limit: Some(limits.processes as i64 + 1),
        ..Default::default()
    }
}
