//! What runs in the supervisor's container of a pod. The client reaches it with `exec`, one verb at a time.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::error::{Context, Error, Result};
use crate::session::away::Luggage;
use crate::session::spending::{REPORT_EVERY, Spending, SpendingReader};
use crate::session::{Home, StartOptions};
use crate::sys::lock::Lock;
use crate::sys::pod::{self, Given};
use crate::text::Text;

/// The argument that makes the `pinfold` binary a worker.
pub const WORKER: &str = "__worker";
/// Reads a line with [`VERSION`], one with a [`Parcel`], and then a bundle.
pub const TAKE: &str = "take";
/// Starts the task, and prints lines of [`News`] until it has ended. Each line that it reads has new ceilings.
pub const WATCH: &str = "watch";
/// Prints a line with the [`Ending`], and then the bundle if there is one. It reads a line with how many bytes of
/// those to skip.
pub const GIVE: &str = "give";
const RUN: &str = "run";

pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (worker protocol 2)");
const FOR_A_TASK: Duration = Duration::from_secs(60 * 60);
const FOR_A_CLIENT: Duration = Duration::from_secs(24 * 60 * 60);
const NAP: Duration = Duration::from_millis(20);
/// Proxies and load balancers cut a stream that is idle.
const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);
/// For `watch` to send the final report, when the pod is being removed.
const FOR_A_WATCHER: Duration = Duration::from_secs(3);
/// The kubelet copies it into the pod's status, where a client that was not watching can find it.
const TERMINATION_LOG: &str = "/dev/termination-log";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum News {
    Doing(String),
    Spent(Spending),
}

/// Why `keep` has no more to report.
#[derive(PartialEq, Serialize, Deserialize)]
enum Exit {
    TaskEnded,
    PodRemoved,
}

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
        let draft = private(name).with_extension("new");
        std::fs::write(&draft, [&line[..], b"\n"].concat())?;
        std::fs::rename(draft, private(name))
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
    let began = Instant::now();
    while !private("watching").exists() {
        if began.elapsed() > FOR_A_TASK {
            return Ok(());
        }
        if arrives_within(&mut terminate, NAP).await {
            let mut nothing = Spending::default();
            nothing.is_final = true;
            report_last(nothing, &Exit::PodRemoved)?;
            leave()
        }
    }
    if supervise(&mut terminate).await? == Exit::PodRemoved || arrives_within(&mut terminate, FOR_A_CLIENT).await {
        leave()
    }
    Ok(())
}

async fn arrives_within(signal: &mut Signal, time: Duration) -> bool {
    tokio::time::timeout(time, signal.recv()).await.is_ok()
}

/// Runs the task and reports what it spends, until it ends or the pod is being removed.
async fn supervise(terminate: &mut Signal) -> Result<Exit> {
    let (name, variables) = order()?;
    let session = Home::from_env()?.session(&name)?;
    let mut reader = SpendingReader::open(&session)?;
    // A process of its own, so that it and all that it starts have the variables.
    let variables = variables.into_iter().filter(|(name, _)| name != "PATH" && !name.starts_with("PINFOLD_"));
    let mut command = Command::new(std::env::current_exe().context("cannot find the pinfold binary")?);
    command.args([WORKER, RUN]).envs(variables.map(|(name, value)| (name, PathBuf::from(value.as_path()))));
    let mut task = command.env("HOME", private("home")).env("USER", "agent").spawn().context("cannot run the task")?;
    let mut reported = Instant::now();
    let exit = loop {
        if let Some(status) = task.try_wait().context("cannot wait for the task")? {
            if !private("ending").exists() {
                put("ending", &Ending::Err(Error::new(format!("the worker in its pod failed ({status})"))))?;
            }
            break Exit::TaskEnded;
        }
        if arrives_within(terminate, NAP).await {
            // First, or it would take the end of its session for a failed attempt.
            task.kill().and_then(|()| task.wait()).context("cannot end the task")?;
            break Exit::PodRemoved;
        }
        if reported.elapsed() >= REPORT_EVERY {
            reported = Instant::now();
            // A report that can't be made is no reason to end the work. Without one, the client assumes the most.
            if let Ok(spending) = reader.read() {
                put("spending", &News::Spent(spending))?;
            }
        }
    };
    match reader.finish() {
        Ok(spending) => report_last(spending, &exit)?,
        Err(_) => put("exit", &exit)?,
    }
    Ok(exit)
}

fn report_last(spending: Spending, exit: &Exit) -> Result<()> {
    // It is only the second way to the client.
    let _ = std::fs::write(TERMINATION_LOG, serde_json::to_vec(&spending).context("cannot describe the spending")?);
    put("spending", &News::Spent(spending))?;
    put("exit", exit)
}

/// Ends the pod, once each `watch` has sent the final report.
fn leave() -> ! {
    let began = Instant::now();
    if let Ok(watching) = File::open(private("watching")) {
        while watching.try_lock().is_err() && began.elapsed() < FOR_A_WATCHER {
            std::thread::sleep(NAP);
        }
    }
    std::process::exit(128 + libc::SIGTERM)
}

/// Prints an empty line every so often, and ends this process once its client has gone or it `is_replaced`.
fn start_heartbeat(is_replaced: impl Fn() -> bool + Send + 'static) {
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(HEARTBEAT_EVERY);
            if is_replaced() || io::stdout().write_all(b"\n").is_err() {
                std::process::exit(1);
            }
        }
    });
}

fn take() -> Result<()> {
    // An earlier `take` may never hear that its stream was cut, and would keep the lock.
    let pid = std::process::id().to_string();
    std::fs::write(private("taker"), &pid).context("cannot lock the pod")?;
    start_heartbeat(move || std::fs::read_to_string(private("taker")).is_ok_and(|newest| newest != pid));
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
    // The task begins when this file is there. By then the client has noted that it may have.
    let watching = File::options().append(true).create(true).open(private("watching"))?;
    watching.lock_shared()?;
    start_heartbeat(|| false);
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
    let (mut log, mut doing, mut sent) = (None, String::new(), Vec::new());
    loop {
        // Read first, so that the last pass sends all that came before it.
        let exit = std::fs::read(private("exit")).ok();
        if log.is_none() {
            log = File::open(private("progress")).ok().map(BufReader::new);
        }
        while let Some(log) = &mut log
            && log.read_line(&mut doing)? > 0
            && doing.ends_with('\n')
        {
            let line = serde_json::to_string(&News::Doing(doing.trim_end().into()))?;
            writeln!(io::stdout(), "{line}")?;
            doing.clear();
        }
        if let Ok(line) = std::fs::read(private("spending"))
            && line != sent
        {
            io::stdout().write_all(&line)?;
            sent = line;
        }
        match exit.map(|exit| serde_json::from_slice(&exit)).transpose()? {
            Some(Exit::TaskEnded) => return Ok(()),
            // With no message, so that the client takes it for a broken stream and looks at the pod.
            Some(Exit::PodRemoved) => std::process::exit(1),
            None => std::thread::sleep(NAP),
        }
    }
}

fn give(home: &Home) -> io::Result<()> {
    // Without the line, the client has gone.
    let Some(line) = io::stdin().lines().next() else { std::process::exit(1) };
    let mut skip: u64 = line?.parse().map_err(io::Error::other)?;
    for mut part in [File::open(private("ending"))?].into_iter().chain(File::open(home.root().join("bundle"))) {
        let skipped = skip.min(part.metadata()?.len());
        part.seek(SeekFrom::Start(skipped))?;
        skip -= skipped;
        io::copy(&mut part, &mut io::stdout())?;
    }
    io::stdout().flush()
}
