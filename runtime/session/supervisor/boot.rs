//! A supervisor's life, from its launch message to its exit.

use std::os::fd::BorrowedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::rc::Rc;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use super::build::Parts;
use super::channel::Channel;
use super::state::{Phase, Supervisor};
use crate::egress::Egress;
use crate::error::{Context, Error, Result};
use crate::guest::protocol::Order;
use crate::sandbox::Groundwork;
use crate::session::protocol::{Launch, Reply};
use crate::sys::lock::Lock;
use crate::sys::process;
use crate::text::Text;
use crate::wire::{self, Inbox};

/// How long a stopped supervisor waits for clients to take their last answers.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// A session that has been quiet for this long gives back its memory, and then never wakes by itself.
const IDLE_AFTER: Duration = Duration::from_millis(200);
/// Enough for a checkpoint of the deepest folder.
const STACK: usize = 32 << 20;

/// The whole of a supervisor process. `launcher` is a socket to whoever started it.
pub fn supervise(launcher: BorrowedFd, backend: crate::trace::Backend) -> Result<()> {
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
    let (home, runtime_folder) = (std::env::home_dir(), std::env::var_os("XDG_RUNTIME_DIR").map(Text::from));
    let engine = crate::engine::Engine::find();
    // The guest is a copy of this process, so the caller's environment must not be in it.
    process::forget_invocation(c"pinfold supervisor", home).context("cannot erase the caller's environment")?;
    std::env::set_current_dir("/").context("cannot leave the caller's folder")?;
    // A write past the caller's limit on file size then fails, with a message, instead of killing.
    let _ = nix::sys::signal::SigSet::from(nix::sys::signal::Signal::SIGXFSZ).thread_block();
    // Both are done while the launcher scans the source. The guest inherits them.
    let groundwork = Groundwork::lay(backend, runtime_folder.as_ref(), engine);
    crate::policy::Programs::known();
    let mut inbox = Inbox::default();
    let Some((launch, _)) = inbox.receive::<Launch>(&socket).context("cannot read the launch message")? else {
        return Ok(());
    };
    let lock = Lock(inbox.take_fd().context("cannot take the session's lock")?.into());
    let lease = |_| inbox.receive::<()>(&socket).and_then(|_| inbox.take_fd());
    let leases = (0..launch.lease_locks).map(lease).collect::<std::io::Result<_>>().context("cannot take a lease")?;
    let (tied, report) = (launch.tied, |error| {
        wire::send(&socket, &Reply::Failed(error), &[], &[]).context("cannot reach the launcher")
    });

    let parts = match groundwork.and_then(|groundwork| Parts::build(groundwork, launch, lock, leases, &socket)) {
        Ok(parts) => parts,
        Err(error) => return report(error),
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_keep_alive(IDLE_AFTER / 2)
        .thread_stack_size(STACK)
        .build();
    tokio::task::LocalSet::new().block_on(&runtime.context("cannot start the event loop")?, async {
        let started = parts.start().await.and_then(|(supervisor, egress)| {
            let listener =
                supervisor.session.at_socket(UnixListener::bind).context("cannot make the session's socket")?;
            Ok((supervisor, egress, listener))
        });
        match started {
            Ok((supervisor, egress, listener)) => {
                serve(
                    supervisor,
                    &egress,
                    listener,
                    socket.try_clone().context("cannot keep the launcher's socket")?,
                    tied,
                )
                .await
            }
            Err(error) => report(error),
        }
    })
}

async fn serve(
    supervisor: Rc<Supervisor>,
    egress: &Egress<Supervisor>,
    listener: UnixListener,
    launcher: UnixStream,
    tied: bool,
) -> Result<()> {
    let listener = listener
        .set_nonblocking(true)
        .and_then(|()| tokio::net::UnixListener::from_std(listener))
        .context("cannot listen for clients")?;
    let mut terminate = signal(SignalKind::terminate()).context("cannot catch signals")?;
    let mut helpers = JoinSet::new();
    helpers.spawn_local(supervisor.clone().hear_guest());
    helpers.spawn_local(supervisor.clone().watch_processes());
    helpers.spawn_local(supervisor.clone().watch_disk());
    helpers.spawn_local(supervisor.clone().watch_ceilings());
    helpers.spawn_local(supervisor.clone().keep_writing());
    helpers.spawn_local(supervisor.clone().feed_sinks());
    helpers.spawn_local(rest_when_idle(supervisor.clone()));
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
            // Without one of these, some limit would no longer hold.
            Some(_) = helpers.join_next() => drop(supervisor.fail(Error::new("a part of the supervisor has failed"))),
            Some(_) = clients.join_next() => {}
            accepted = async { supervisor.descriptors.until_room_for_client().await; listener.accept().await } => {
                let this = supervisor.clone();
                match accepted.and_then(|(socket, _)| Channel::new(socket.into_std()?, Inbox::default())) {
                    Ok(client) => {
                        let share = this.descriptors.for_client();
                        clients.spawn_local(async move {
                            this.converse(client).await;
                            drop(share);
                        });
                    }
                    // Out of descriptors. Those who are waiting keep their place.
                    Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
                }
            }
        }
    }
    drop(listener);
    let _ = std::fs::remove_file(supervisor.session.folder().join("socket"));
    egress.close().await;
    let stopped = supervisor.shut_down().await;
    supervisor.holdings.take();
    helpers.abort_all();
    supervisor.phase.send_replace(Phase::Stopped(stopped.clone()));
    let _ = tokio::time::timeout(LAST_WORDS, clients.join_all()).await;
    supervisor.tidy_up(&*stopped?).await?;
    // Before the exit, which waits for the kernel to take the watches and mounts apart.
    supervisor.with_trace(|trace| trace.unlock().context("cannot unlock the trace")).await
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
