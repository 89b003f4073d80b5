//! A supervisor's life, from its launch message to its exit.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinSet, spawn_local};

use super::channel::Channel;
use super::disk::Disk;
use super::state::{Clocks, Phase, Supervisor};
use crate::error::{Context, Result};
use crate::guest::protocol::{LONGEST_REPORT, Order, Setup};
use crate::sandbox::{self, Container, Groundwork, Plan};
use crate::session::protocol::{Launch, Reply};
use crate::session::{Home, Session};
use crate::store::Contents;
use crate::sys::lock::Lock;
use crate::sys::{self, fs, process};
use crate::text::Text;
use crate::trace::{Record, Standing, Start, View, Writer};
use crate::wire::{self, Inbox};
use crate::workspace::{Restorer, Workspace};

/// How long a stopped supervisor waits for clients to take their last answers.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// A session that has been quiet for this long gives back its memory, and then never wakes by itself.
const IDLE_AFTER: Duration = Duration::from_millis(200);
/// Enough for a checkpoint of the deepest folder.
const STACK: usize = 32 << 20;

/// The whole of a supervisor process. `launcher` is a socket to whoever started it.
pub fn supervise(launcher: BorrowedFd) -> Result<()> {
    let socket = UnixStream::from(launcher.try_clone_to_owned().context("cannot keep the launcher's socket")?);
    process::close_inherited().context("cannot close inherited descriptors")?;
    let null = std::fs::File::options().read(true).write(true).open("/dev/null").context("cannot open /dev/null")?;
    rustix::stdio::dup2_stdin(&null)
        .and_then(|()| rustix::stdio::dup2_stdout(&null))
        .and_then(|()| rustix::stdio::dup2_stderr(null))
        .and_then(|()| rustix::process::setsid())
        .context("cannot leave the caller's terminal")?;
    let level = std::env::var("PINFOLD_LOG").ok().and_then(|level| level.parse().ok());
    let _ = tracing_subscriber::fmt()
        .with_max_level(level.unwrap_or(tracing::Level::WARN))
        .with_writer(std::io::stderr)
        .try_init();
    let runtime_folder = std::env::var_os("XDG_RUNTIME_DIR").map(Text::from);
    // The guest is a copy of this process, so the caller's environment must not be in it.
    process::forget_invocation(c"pinfold supervisor").context("cannot erase the caller's environment")?;
    std::env::set_current_dir("/").context("cannot leave the caller's folder")?;
    // A write past the caller's limit on file size then fails, with a message, instead of killing.
    let _ = nix::sys::signal::SigSet::from(nix::sys::signal::Signal::SIGXFSZ).thread_block();
    // Both are done while the launcher scans the source. The guest inherits them.
    let groundwork = Groundwork::lay(runtime_folder.as_ref());
    crate::policy::Programs::known();
    let mut inbox = Inbox::default();
    let Some((launch, _)) = inbox.receive::<Launch>(&socket).context("cannot read the launch message")? else {
        return Ok(());
    };
    let lock = Lock(inbox.take_fd().context("cannot take the session's lock")?.into());
    let (tied, report) = (launch.tied, |error| {
        wire::send(&socket, &Reply::Failed(error), &[], &[]).context("cannot reach the launcher")
    });

    let parts = match groundwork.and_then(|groundwork| Parts::build(groundwork, launch, lock)) {
        Ok(parts) => parts,
        Err(error) => return report(error),
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_keep_alive(IDLE_AFTER / 2)
        .thread_stack_size(STACK)
        .build();
    tokio::task::LocalSet::new().block_on(&runtime.context("cannot start the event loop")?, async {
        match parts.start().await {
            Ok((supervisor, listener)) => {
                serve(supervisor, listener, socket.try_clone().context("cannot keep the launcher's socket")?, tied)
                    .await
            }
            Err(error) => report(error),
        }
    })
}

/// What is made before the process has threads.
struct Parts {
    session: Session,
    launch: Launch,
    trace: Writer,
    container: Container,
    guest: UnixStream,
    view: OwnedFd,
    /// Whether the working copy is the one that a crash left.
    is_reused: bool,
}

impl Parts {
    fn build(groundwork: Groundwork, launch: Launch, lock: Lock) -> Result<Self> {
        let header = &launch.header;
        let session = Home::already_open(launch.state.as_path().into()).session_named(header.session.parse()?);
        log_to(&session);
        let mut trace = Writer::open(&session.trace_path(), lock)?;
        let (standing, folders, owner) = (trace.progress().standing.clone(), session.folders(), launch.user.owner());
        let is_same_boot = |start: &&Start| sys::boot_id().is_ok_and(|boot| boot == start.boot);
        let reused = standing
            .start
            .as_ref()
            .filter(|_| standing.unsaved && folders.files().exists() && !folders.unsound().exists())
            .filter(is_same_boot);
        if reused.is_none() {
            fs::remove_path(&folders.view).context("cannot remove the old working copy")?;
        }
        folders.prepare(&header.image, owner).context("cannot make the session's folders")?;
        let seed = Some(&launch.seed).filter(|_| standing.start.is_none());
        sandbox::plant_home(&folders.home, seed, header.image.home.as_path(), &header.policy.filesystem.home, owner)?;

        let store = session.home.store();
        let plan = Plan {
            hostname: &header.session,
            user: &launch.user,
            image: &header.image,
            limits: &header.policy.limits,
            folders: &folders,
            layers: header.base.layers.iter().map(|layer| store.layer_files(layer)).collect(),
            view: reused.map(|start| start.view).or(launch.view),
            readonly: header.policy.workspace.readonly,
            meters_cpu: header.policy.budget.0.contains_key(&crate::policy::Account::Cpu),
            setup: Setup {
                workspace: header.source.clone(),
                home: header.image.home.clone(),
                path: header.image.path.clone(),
                env: environment(&launch),
                commands: header.policy.commands.clone(),
                counted: header.policy.budget.counted_commands(),
                agent_calls: header.policy.agent.calls.clone(),
                process_limit: None,
                pinned: false,
                trap_renames: false,
                last_process: trace.progress().last_process,
            },
        };
        let (container, guest, view) = Container::start(groundwork, &plan, |cgroups| {
            session.note_cgroups(cgroups).context("cannot note the cgroups")?;
            if trace.length() == 0 { trace.append(&Record::Session(Box::new(header.clone()))) } else { Ok(()) }
        })?;
        // After the guest has been made, so that commands get the caller's own limit.
        let most = rustix::process::getrlimit(Resource::Nofile).maximum;
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
        let is_reused = reused.is_some();
        Ok(Self { session, launch, trace, container, guest, view, is_reused })
    }

    async fn start(self) -> Result<(Rc<Supervisor>, UnixListener)> {
        let Self {
            session,
            launch: Launch { header, user, caller, passed, .. },
            mut trace,
            container,
            guest,
            view,
            is_reused,
        } = self;
        let Standing { tree, meters, .. } = trace.progress().standing;
        let (store, folders, is_plain) = (session.home.store(), session.folders(), container.view == View::Folder);
        let mut workspace = Contents::new(store.clone(), &header.base)
            .and_then(|contents| {
                if !is_reused {
                    let present = Some(&contents.base).filter(|_| !is_plain);
                    Restorer::new(&contents, user.owner()).folder(
                        view.as_fd(),
                        &Text::default(),
                        present,
                        &store.root_of(tree)?,
                    )?;
                }
                Workspace::new(view, contents, tree, user.owner())
            })
            .context("cannot prepare the workspace")?;
        if is_reused {
            workspace.distrust();
        }

        let layers = header
            .base
            .layers
            .iter()
            .filter(|_| is_plain)
            .filter_map(|layer| fs::open_trusted_folder(&store.layer_files(layer)).ok());
        let counted = vec![folders.files(), folders.home, folders.tmp, folders.caches, session.trace_path()];
        let disk = fs::open_trusted_folder(&session.folder())
            .and_then(|folder| {
                Disk::new(
                    header.policy.limits.disk.0,
                    folder,
                    counted,
                    layers.map(fs::disk_use).sum(),
                    store.clone(),
                    meters.stored_bytes,
                )
            })
            .context("cannot measure the disk")?;
        if trace.progress().standing.start.is_some() {
            disk.check(0);
        }
        let weakened = header
            .policy
            .commands
            .debug
            .then(|| "debug: a debugger can change a command's arguments after they are checked".into());
        trace.append(&Record::Start(Start {
            caller,
            backend: "native".into(),
            view: container.view,
            kernel: sandbox::host::kernel(),
            boot: sys::boot_id().context("cannot read the boot id")?,
            enforcement: container.enforcement.clone(),
            env_passed: passed.into_iter().map(|(name, _)| name).collect(),
            weakened: weakened.into_iter().collect(),
        }))?;

        let supervisor = Rc::new(Supervisor {
            guest: Channel::new(guest, Inbox::limited_to(LONGEST_REPORT)).context("cannot listen to the guest")?,
            session,
            header,
            store,
            trace: trace.into(),
            container,
            workspace: Arc::new(workspace.into()),
            disk: Arc::new(disk),
            jobs: Default::default(),
            open: Default::default(),
            between_calls: Default::default(),
            surveyors: Default::default(),
            pausers: Default::default(),
            inner_uid: user.uid,
            linked: Default::default(),
            clocks: Clocks { before: meters, began: Instant::now(), cpu_ms: 0.into() },
            crowded: 0.into(),
            activity: Default::default(),
            phase: tokio::sync::watch::Sender::new(Phase::Running),
        });
        if is_reused {
            supervisor.settle().await?;
        }
        let listener = supervisor.session.at_socket(UnixListener::bind).context("cannot make the session's socket")?;
        Ok((supervisor, listener))
    }
}

async fn serve(supervisor: Rc<Supervisor>, listener: UnixListener, launcher: UnixStream, tied: bool) -> Result<()> {
    let listener = listener
        .set_nonblocking(true)
        .and_then(|()| tokio::net::UnixListener::from_std(listener))
        .context("cannot listen for clients")?;
    let mut terminate = signal(SignalKind::terminate()).context("cannot catch signals")?;
    let helpers = [
        spawn_local(supervisor.clone().hear_guest()),
        spawn_local(supervisor.clone().watch_processes()),
        spawn_local(supervisor.clone().watch_disk()),
        spawn_local(rest_when_idle(supervisor.clone())),
    ];
    let mut clients = JoinSet::new();
    let (this, launcher) =
        (supervisor.clone(), Channel::new(launcher, Inbox::default()).context("cannot listen to the launcher")?);
    launcher.send(&Reply::Done, &[]);
    supervisor.activity.notify_one();
    clients.spawn_local(async move {
        this.converse(launcher).await;
        if tied {
            this.request_stop("the process that started it has gone", false);
        }
    });

    let mut phase = supervisor.phase.subscribe();
    loop {
        tokio::select! {
            _ = phase.wait_for(|phase| !matches!(phase, Phase::Running)) => break,
            _ = terminate.recv() => supervisor.request_stop("terminated", true),
            Some(_) = clients.join_next() => {}
            accepted = listener.accept() => {
                let this = supervisor.clone();
                match accepted.and_then(|(socket, _)| Channel::new(socket.into_std()?, Inbox::default())) {
                    Ok(client) => drop(clients.spawn_local(async move { this.converse(client).await })),
                    // Out of descriptors. Those who are waiting keep their place.
                    Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
                }
            }
        }
    }
    drop(listener);
    let _ = std::fs::remove_file(supervisor.session.folder().join("socket"));
    let stopped = supervisor.shut_down().await;
    helpers.iter().for_each(tokio::task::JoinHandle::abort);
    supervisor.phase.send_replace(Phase::Stopped(stopped.clone()));
    let _ = tokio::time::timeout(LAST_WORDS, clients.join_all()).await;
    supervisor.tidy_up(&*stopped?).context("cannot tidy up")?;
    // Before the exit, which waits for the kernel to take the watches and mounts apart.
    supervisor.trace.borrow().unlock().context("cannot unlock the trace")
}

async fn rest_when_idle(supervisor: Rc<Supervisor>) {
    // Without its base, no step of a session would survive a power cut.
    tokio::time::sleep(IDLE_AFTER).await;
    let (store, base) = (supervisor.store.clone(), supervisor.header.base.clone());
    if let Err(error) = super::state::blocking(move || store.sync_base(&base)).await {
        tracing::warn!("cannot sync the base: {error}");
    }
    loop {
        supervisor.activity.notified().await;
        while tokio::time::timeout(IDLE_AFTER, supervisor.activity.notified()).await.is_ok() {}
        if supervisor.jobs.borrow().is_empty() {
            supervisor.order(&Order::Rest);
            process::release_memory();
        }
    }
}

fn environment(launch: &Launch) -> Vec<Text> {
    let (header, user) = (&launch.header, Text::from(launch.user.name()));
    let mut variables: BTreeMap<&str, Text> =
        launch.passed.iter().map(|(name, value)| (name.as_str(), value.clone())).collect();
    variables.extend([
        ("HOME", header.image.home.clone()),
        ("PATH", header.image.path.clone()),
        ("USER", user.clone()),
        ("LOGNAME", user),
    ]);
    variables.insert("PINFOLD_SESSION", header.session.as_str().into());
    variables.extend(header.policy.env.set.iter().map(|(name, value)| (name.as_str(), value.as_str().into())));
    variables.into_iter().map(|(name, value)| Text([name.as_bytes(), b"=", &value].concat())).collect()
}

/// Sends warnings and panics, the guest's too, to a file in the session's folder.
fn log_to(session: &Session) {
    if let Ok(log) = std::fs::File::options().append(true).create(true).open(session.folder().join("supervisor.log")) {
        let _ = rustix::stdio::dup2_stderr(log);
    }
}
