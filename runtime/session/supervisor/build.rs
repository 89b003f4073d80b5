//! Puts a session together: its container, its workspace, and then its supervisor.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::channel::Channel;
use super::descriptors::Descriptors;
use super::disk::Disk;
use super::recorder::Recorder;
use super::state::{Clocks, Phase, Supervisor};
use crate::egress;
use crate::error::{Context, Error, Result};
use crate::guest::protocol::{LONGEST_REPORT, Setup};
use crate::policy::{Account, PROXY_PORT, Policy, TASK_PORT};
use crate::sandbox::{self, Container, Groundwork, Plan, Ready};
use crate::session::protocol::{Launch, Private, Reply};
use crate::session::slots::take_slots;
use crate::session::{Home, Session};
use crate::store::Contents;
use crate::sys::lock::Lock;
use crate::sys::{self, fs};
use crate::text::Text;
use crate::trace::{Header, Image, Published, Record, Standing, Start, View, Writer};
use crate::wire::{self, Inbox};
use crate::workspace::{Patterns, Restorer, Workspace, protect};

/// Where a task's session sees this binary.
const TASK_PROGRAM: &str = "/run/task/pinfold";

/// What is made before there is an event loop.
pub struct Parts {
    session: Session,
    launch: Launch,
    policy: Policy,
    trace: Writer,
    holdings: Vec<OwnedFd>,
    container: Container,
    guest: UnixStream,
    /// The proxy's, a task's, and then one for each forwarded port.
    listeners: Vec<TcpListener>,
    workspace: Workspace,
    protected: Vec<Text>,
    /// Whether the working copy is the one that a crash left.
    is_reused: bool,
    private: Private,
}

impl Parts {
    pub fn build(
        groundwork: Groundwork,
        launch: Launch,
        lock: Lock,
        mut holdings: Vec<OwnedFd>,
        launcher: &UnixStream,
    ) -> Result<Self> {
        let header = &launch.header;
        let session = Home::already_open(launch.state.as_path().into()).session_named(header.session.parse()?);
        log_to(&session);
        let policy = header.policy.clone().under(launch.ceilings.clone());
        holdings.extend(take_slots(&policy.ceilings)?.into_iter().map(OwnedFd::from));
        let mut trace = session.writer(lock)?;
        let (standing, folders, owner) = (trace.progress().standing.clone(), session.folders(), launch.user.owner());
        let reused = reusable_view(&session, &standing);
        if reused.is_none() {
            fs::remove_path(&folders.view).context("cannot remove the old working copy")?;
        }
        let image = image_within(header, &policy);
        let seed = Some(&launch.seed).filter(|_| standing.start.is_none() || !session.has_home());
        folders.prepare(&image, owner, launch.has_trust).context("cannot make the session's folders")?;
        sandbox::plant_home(&folders.home, seed, launch.real_home.as_path(), &policy, owner)?;

        let store = session.home.store();
        let program =
            header.task.as_ref().map(|_| sandbox::own_program(&folders, launch.image_root.is_none(), TASK_PROGRAM));
        let mut extras = program.transpose().context("cannot find the pinfold binary")?.unwrap_or_default();
        extras.extend(launch.has_trust.then(|| (folders.trust.clone(), egress::TRUST_FOLDER.into())));
        let forwarded = policy.network.forward.iter().map(|forward| forward.port);
        let slot = crate::sys::pod::slot(header.labels.contains_key(crate::session::fork::SCRATCH));
        let plan = Plan {
            user: launch.user.clone(),
            image: image.clone(),
            image_root: launch.image_root.clone(),
            limits: policy.limits,
            folders,
            layers: header.base.layers.iter().map(|layer| store.layer_files(layer)).collect(),
            view: reused.or(launch.view),
            readonly: policy.workspace.readonly,
            protects: !policy.workspace.protect.is_empty(),
            extras,
            etc: policy.filesystem.files_in("/etc/"),
            ports: [PROXY_PORT].into_iter().chain(header.task.as_ref().map(|_| TASK_PORT)).chain(forwarded).collect(),
            meters_cpu: policy.budget.capped(&policy.budget_cap()).0.contains_key(&Account::Cpu),
            slot: crate::sys::pod::is_here().then_some(slot),
            setup: Setup {
                session: header.session.clone(),
                workspace: header.source.clone(),
                home: image.home.clone(),
                caches: image.caches.clone(),
                path: image.path.clone(),
                env: environment(&launch, &policy),
                rules: policy.command_rules(),
                last_process: trace.progress().last_process,
                ..Setup::default()
            },
        };
        let mounted = groundwork.mount(&plan, |remains| {
            // Only now, since the guest is a copy of this process's memory.
            wire::send(launcher, &Reply::SendPrivate, &[], &[]).context("cannot reach the launcher")?;
            session.note_remains(remains).context("cannot note the container")?;
            if trace.length() == 0 { trace.append(&Record::Session(Box::new(header.clone()))) } else { Ok(()) }
        })?;
        // After the guest has been made, so that commands get the caller's own limit.
        sys::process::raise_open_file_limit();

        let (tree, is_reused) = (trace.progress().standing.tree, reused.is_some());
        let prepared = sys::rights::borrowing(|| {
            let contents = Contents::new(store.clone(), &header.base)?;
            let (root, view) = (store.root_of(tree)?, mounted.root.try_clone()?);
            if !is_reused {
                let present = Some(&contents.base).filter(|_| mounted.view == View::Overlay);
                Restorer::new(&contents, owner).folder(view.as_fd(), &Text::default(), present, &root)?;
            }
            let patterns = Patterns::new(&policy.workspace.protect, header.source.as_path())?;
            let mut protected = protect::existing(&contents, &root, &patterns)?;
            // A crash may have come between the removal of one and its return.
            protected.retain(|path| fs::open_beneath(&view, path, rustix::fs::OFlags::PATH).is_ok());
            Ok::<_, std::io::Error>((Workspace::new(view, contents, tree, owner, patterns)?, protected))
        });
        let (mut workspace, protected) = prepared.context("cannot prepare the workspace")?;
        if is_reused {
            workspace.distrust();
        }
        let Ready { container, guest, listeners } = (mounted.finish)(&protected)?;
        let private = Inbox::default().receive(launcher).context("cannot hear from the launcher")?;
        let (private, _) = private.ok_or_else(|| Error::new("the launcher has gone"))?;
        Ok(Self {
            session,
            launch,
            policy,
            trace,
            holdings,
            container,
            guest,
            listeners,
            workspace,
            protected,
            is_reused,
            private,
        })
    }

    pub async fn start(self) -> Result<(Rc<Supervisor>, Rc<egress::Egress<Supervisor>>)> {
        let Self {
            session,
            launch,
            policy,
            trace,
            holdings,
            container,
            guest,
            listeners,
            workspace,
            protected,
            is_reused,
            private,
        } = self;
        let Launch { header, user, caller, passed, publish, leases, only_saves, git_identity, .. } = launch;
        let (standing, store) = (trace.progress().standing.clone(), workspace.contents().store.clone());
        let disk =
            disk(&session, &header, &policy, container.view, &store, &standing).context("cannot measure the disk")?;
        let published = publish.iter().map(bind_published).collect::<Result<Vec<_>>>()?;
        let weakened = policy
            .commands
            .debug
            .then(|| "debug: a debugger can change a command's arguments after they are checked".into());
        let start = Start {
            caller,
            backend: container.backend().into(),
            pod: sys::pod::Given::Place.read().context("cannot read the pod's name")?,
            view: container.view,
            kernel: sandbox::host::kernel(),
            boot: sys::boot_id().context("cannot read the boot id")?,
            enforcement: container.enforcement.clone(),
            settings: passed.iter().filter(|(name, _)| is_setting(name)).cloned().collect(),
            git_identity,
            env_passed: passed.into_iter().map(|(name, _)| name).collect(),
            published: published.iter().map(|(_, published)| *published).collect(),
            leases,
            weakened: weakened.into_iter().collect(),
        };
        let last_connection = trace.progress().last_connection;
        let supervisor = Rc::new(Supervisor {
            guest: Channel::new(guest, Inbox::limited_to(LONGEST_REPORT)).context("cannot listen to the guest")?,
            holdings: holdings.into(),
            is_held: false.into(),
            only_saves,
            notifier: super::notify::Notifier::new(private.environment, &standing.ledger),
            policy: Rc::new(policy).into(),
            session,
            header,
            store,
            recorder: Recorder::new(trace),
            descriptors: Descriptors::new(sys::process::open_file_limit()),
            container,
            workspace: Arc::new(workspace.into()),
            protected,
            disk: Arc::new(disk),
            inner_uid: user.uid,
            clocks: Clocks { before: standing.meters, began: Instant::now(), cpu_ms: 0.into() },
            phase: tokio::sync::watch::Sender::new(Phase::Running),
            jobs: Default::default(),
            open: Default::default(),
            between_calls: Default::default(),
            guest_state: Default::default(),
            approvals: Default::default(),
            connections: Default::default(),
            linked: Default::default(),
            crowded: Default::default(),
            activity: Default::default(),
            recorded: Default::default(),
        });
        // Before the record of the start, which says that nothing is unsaved any more.
        if is_reused {
            supervisor.settle().await?;
        }
        supervisor.record(Record::Start(start));
        supervisor.record_ceilings();
        supervisor.flush().await?;
        supervisor.hold_for_plan()?;
        supervisor.send_head().await?;

        let egress = egress::Egress::new(
            supervisor.clone(),
            private.egress,
            &supervisor.session.folders().trust,
            last_connection,
        )?;
        let mut listeners = listeners.into_iter();
        listeners.next().map(|listener| egress.serve_proxy(listener)).transpose()?;
        if let Some(listener) = supervisor.header.task.as_ref().and_then(|_| listeners.next()) {
            let listener = listener.set_nonblocking(true).and_then(|()| tokio::net::TcpListener::from_std(listener));
            tokio::task::spawn_local(supervisor.clone().serve_agent(listener.context("cannot listen to the agent")?));
        }
        listeners
            .zip(supervisor.policy().network.forward.clone())
            .try_for_each(|(listener, forward)| egress.serve_forward(listener, forward))?;
        published.into_iter().try_for_each(|(listener, published)| egress.serve_published(listener, published.port))?;
        Ok((supervisor, egress))
    }
}

/// Whether a variable's value is safe to record. A replay needs these.
fn is_setting(name: &str) -> bool {
    ["LANG", "LANGUAGE", "TZ", "TERM", "COLORTERM", "NO_COLOR"].contains(&name)
        || ["ALL", "COLLATE", "CTYPE", "MESSAGES", "NUMERIC", "TIME"]
            .iter()
            .any(|end| name.strip_prefix("LC_") == Some(end))
        || ["GIT_AUTHOR_", "GIT_COMMITTER_"]
            .iter()
            .any(|start| matches!(name.strip_prefix(start), Some("NAME" | "EMAIL")))
}

/// The kind of the working copy that a crash left, if it can be used again.
fn reusable_view(session: &Session, standing: &Standing) -> Option<View> {
    let (start, folders) = (standing.start.as_ref().filter(|_| standing.unsaved)?, session.folders());
    (folders.files().exists() && !folders.unsound().exists() && sys::boot_id().is_ok_and(|boot| boot == start.boot))
        .then_some(start.view)
}

/// The image, without what a ceiling has taken away since the session began.
fn image_within(header: &Header, policy: &Policy) -> Image {
    let withdrawn = header.policy.filesystem.read.iter().filter(|path| !policy.filesystem.read.contains(path));
    let withdrawn: Vec<_> =
        withdrawn.flat_map(|path| [path.clone(), path.as_path().canonicalize().unwrap_or_default().into()]).collect();
    let mut image = header.image.clone();
    image.masked.extend(policy.secret_files().map(Text::from));
    image.read_only.retain(|path| !withdrawn.contains(path));
    image
}

fn disk(
    session: &Session,
    header: &Header,
    policy: &Policy,
    view: View,
    store: &Arc<crate::store::Store>,
    standing: &Standing,
) -> std::io::Result<Disk> {
    let folders = session.folders();
    let layers = header
        .base
        .layers
        .iter()
        .filter(|_| view == View::Folder)
        .filter_map(|layer| fs::open_trusted_folder(&store.layer_files(layer)).ok());
    let counted = vec![folders.files(), folders.home, folders.tmp, folders.caches, session.trace_path()];
    let folder = fs::open_trusted_folder(&session.folder())?;
    let disk = Disk::new(
        policy.limits.disk.0,
        folder,
        counted,
        layers.map(fs::disk_use).sum(),
        store.clone(),
        standing.meters.stored_bytes,
    )?;
    if standing.step > 0 || header.from.is_some() {
        disk.check(0, 0);
    }
    Ok(disk)
}

fn bind_published(wanted: &Published) -> Result<(TcpListener, Published)> {
    let bound = TcpListener::bind((Ipv4Addr::LOCALHOST, wanted.host_port))
        .and_then(|listener| Ok((listener.local_addr()?.port(), listener)));
    let (host_port, listener) = bound
        .with_context(|| format!("cannot publish port {} on the host's port {}", wanted.port, wanted.host_port))?;
    Ok((listener, Published { host_port, ..*wanted }))
}

fn environment(launch: &Launch, policy: &Policy) -> Vec<Text> {
    let (header, user) = (&launch.header, Text::from(launch.user.name()));
    let of_image = header.image.env.iter().map(|(name, value)| (name.clone(), value.as_str().into()));
    let mut variables: BTreeMap<String, Text> = of_image.chain(launch.passed.iter().cloned()).collect();
    let own = [
        ("HOME", header.image.home.clone()),
        ("PATH", header.image.path.clone()),
        ("USER", user.clone()),
        ("LOGNAME", user),
        ("PINFOLD_SESSION", header.session.as_str().into()),
    ];
    variables.extend(own.map(|(name, value)| (name.into(), value)));
    if let Some(task) = &header.task {
        let path = Text([&Text::from(TASK_PROGRAM).parent()[..], b":", &header.image.path].concat());
        variables.extend([("PATH".into(), path), (crate::session::INSIDE.into(), "1".into())]);
        let items =
            launch.leases.iter().filter_map(|lease| policy.pools.get(&lease.pool)?.items.get(lease.item)).flatten();
        let told = [("PINFOLD_TASK", &task.id), ("PINFOLD_GOAL", &task.goal)]
            .into_iter()
            .chain(items.map(|(name, value)| (name.as_str(), value)));
        variables.extend(told.map(|(name, value)| (name.into(), value.as_str().into())));
    }
    variables.extend(
        egress::environment(policy, launch.has_trust)
            .into_iter()
            .chain(policy.env.set.clone())
            .map(|(name, value)| (name, Text(value.into()))),
    );
    variables.into_iter().map(|(name, value)| Text([name.as_bytes(), b"=", &value].concat())).collect()
}

/// Sends warnings and panics, the guest's too, to a file in the session's folder.
fn log_to(session: &Session) {
    if let Ok(log) = std::fs::File::options().append(true).create(true).open(session.folder().join("supervisor.log")) {
        let _ = rustix::stdio::dup2_stderr(log);
    }
}
