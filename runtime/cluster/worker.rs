//! What runs in the supervisor's container of a pod. The client reaches it with `exec`, one verb at a time.

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

use crate::error::{Context, Error, Result};
use crate::session::away::Luggage;
use crate::session::{Home, StartOptions};
use crate::sys::lock::Lock;
use crate::sys::pod::{self, Given};
use crate::text::Text;

/// The argument that makes the `pinfold` binary a worker.
pub const WORKER: &str = "__worker";
/// Reads a line with [`VERSION`], one with a [`Parcel`], and then a bundle.
pub const TAKE: &str = "take";
/// Prints a line for each thing that the task does, until it has ended. Each line that it reads has new ceilings.
pub const WATCH: &str = "watch";
/// Prints a line with the [`Ending`], and then the bundle if there is one.
pub const GIVE: &str = "give";
const RUN: &str = "run";

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const FOR_A_TASK: Duration = Duration::from_secs(60 * 60);
const FOR_A_CLIENT: Duration = Duration::from_secs(24 * 60 * 60);
const NAP: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
pub struct Parcel {
    pub luggage: Luggage,
    pub place: String,
    pub injected: Option<Vec<String>>,
    pub bundle_bytes: u64,
}

/// Why the task has not passed, or what kept it from running.
pub type Ending = Result<Vec<String>>;

/// The session's name, and the variables that it is passed.
type Order = (String, Vec<(String, Text)>);

fn private(name: &str) -> PathBuf {
    Path::new(pod::PRIVATE).join(name)
}

fn put(name: &str, value: &impl Serialize) -> Result<()> {
    let written = serde_json::to_vec(value).map_err(io::Error::from).and_then(|line| {
        std::fs::write(private("draft"), [&line[..], b"\n"].concat())?;
        std::fs::rename(private("draft"), private(name))
    });
    written.with_context(|| format!("cannot write the {name}"))
}

fn order() -> Result<Order> {
    serde_json::from_slice(&std::fs::read(private("order")).context("there is no task")?)
        .context("cannot read the task")
}

pub fn work(verb: &str) -> Result<()> {
    match verb {
        TAKE => take(),
        WATCH => watch().context("cannot follow the task"),
        GIVE => give(&Home::from_env()?).context("cannot send the result"),
        RUN => put("ending", &run(&Home::from_env()?)),
        _ => crate::sys::reactor::run_apart(keep).context("cannot start an event loop")?,
    }
}

/// The container's first process. When it ends, so do the slots, and with them the pod.
async fn keep() -> Result<()> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot catch signals")?;
    let _slots = [false, true].map(|is_for_checks| crate::sandbox::slot::connect(&pod::slot(is_for_checks)));
    let life = async {
        let began = Instant::now();
        while !private("order").exists() {
            if began.elapsed() > FOR_A_TASK {
                return Ok(());
            }
            tokio::time::sleep(NAP).await;
        }
        // A process of its own, so that it and all that it starts have the variables.
        let variables = order()?.1.into_iter().filter(|(name, _)| name != "PATH" && !name.starts_with("PINFOLD_"));
        let mut command = Command::new(std::env::current_exe().context("cannot find the pinfold binary")?);
        command.args([WORKER, RUN]).envs(variables.map(|(name, value)| (name, PathBuf::from(value.as_path()))));
        command.env("HOME", private("home")).env("USER", "agent");
        let status = tokio::task::spawn_blocking(move || command.status()).await.map_err(io::Error::from).flatten();
        let status = status.context("cannot run the task")?;
        if !private("ending").exists() {
            put("ending", &Ending::Err(Error::new(format!("the worker in its pod failed ({status})"))))?;
        }
        tokio::time::sleep(FOR_A_CLIENT).await;
        Ok(())
    };
    tokio::select! {
        // The event loop would wait for the task.
        _ = terminate.recv() => std::process::exit(128 + libc::SIGTERM),
        lived = life => lived,
    }
}

fn take() -> Result<()> {
    let (mut input, _only) = (io::stdin().lock(), Lock::take(&private("taking")).context("cannot lock the pod")?);
    let mut line =
        || (&mut input).lines().next().transpose().map(Option::unwrap_or_default).context("cannot read the task");
    let version = line()?;
    if version != VERSION {
        return Err(Error::new(format!("the worker's image has Pinfold {VERSION}, and this is {version}")));
    }
    let Parcel { luggage, place, injected, bundle_bytes } =
        serde_json::from_str(&line()?).context("cannot read the task")?;
    let mut bundle = input.take(bundle_bytes);
    if private("order").exists() {
        return io::copy(&mut bundle, &mut io::sink()).map(drop).context("cannot read the task");
    }
    Given::Place.write(&place).context("cannot note the pod's name")?;
    let session = Home::from_env()?.receive(&luggage, bundle, &private("home"), injected.as_deref())?;
    put("order", &(session.name().as_str(), luggage.variables))
}

fn run(home: &Home) -> Ending {
    let (session, program) = (home.session(&order()?.0)?, std::env::current_exe().unwrap_or_default());
    let options = StartOptions { tied: true, via: "kubernetes".into(), ..StartOptions::new(program) };
    let log = File::create(private("progress")).context("cannot write the progress")?;
    let judgement = crate::task::attempts::go_on(&session, &options, &|doing| drop(writeln!(&log, "{doing}")));
    let packed = tempfile::NamedTempFile::new_in(home.root()).context("cannot write the bundle").and_then(|draft| {
        session.stop().map(|()| drop(session.save(&options)))?;
        session.send_back(draft.as_file())?;
        draft.persist(home.root().join("bundle")).context("cannot write the bundle")
    });
    judgement.and_then(|judgement| packed.map(|_| judgement.reasons))
}

fn watch() -> io::Result<()> {
    std::thread::spawn(|| {
        for line in io::stdin().lines().map_while(Result::ok) {
            let given = serde_json::from_str::<serde_json::Value>(&line).map_err(io::Error::from);
            if given.and_then(|ceilings| Given::Ceilings.write(&ceilings)).is_err() {
                break;
            }
        }
        // The client has gone, or must send them again.
        std::process::exit(1)
    });
    let mut log = None;
    while !private("ending").exists() {
        log = log.or_else(|| File::open(private("progress")).ok());
        log.iter_mut().try_for_each(|log| io::copy(log, &mut io::stdout()).map(drop))?;
        std::thread::sleep(NAP);
    }
    Ok(())
}

fn give(home: &Home) -> io::Result<()> {
    for mut part in [File::open(private("ending"))?].into_iter().chain(File::open(home.root().join("bundle"))) {
        io::copy(&mut part, &mut io::stdout())?;
    }
    io::stdout().flush()
}
