//! `pinfold start`, and the options that it shares with `run`.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::Context;
use super::output::{Out, note};
use crate::error::Result;
use crate::session::{Session, SessionName, StartOptions, Started};
use crate::task;
use crate::text::{count, some_of};
use crate::trace::{Published, View};

/// How often the progress of an import is redrawn, and how long it waits before it first appears.
const REDRAW_MILLIS: u64 = 250;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The session's name [default: made from the folder's]
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    /// Where commands start. The source is the git repository that holds it, or the folder itself [default: .]
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
    /// Begin with this session's workspace instead of the source
    #[arg(long, value_name = "SESSION")]
    from: Option<String>,
    /// A policy file, or a built-in policy: default, minimal, readonly, claude or codex [default: the task's, or default]
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<String>,
    /// A file with one task, whose id, folder and policy are the defaults
    #[arg(long, value_name = "FILE")]
    task: Option<PathBuf>,
    /// Allow a command on top of the policy, such as 'terraform plan'
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// Allow a host on top of the policy, such as example.com or '*.example.com:8443'
    #[arg(long, value_name = "HOST")]
    allow_host: Vec<String>,
    /// Bring a port of the session to the host's loopback [default host port: a free one]
    #[arg(long, value_name = "[HOST_PORT:]PORT", value_parser = published)]
    publish: Vec<Published>,
    /// A label for the trace and for `ls`
    #[arg(long, value_name = "KEY=VALUE", value_parser = super::pair)]
    label: Vec<(String, String)>,
    /// Take the source from this folder of the image, in place of --dir
    #[arg(long, value_name = "PATH", requires = "image", conflicts_with_all = ["dir", "from"])]
    image_dir: Option<PathBuf>,
    #[command(flatten)]
    place: PlaceArgs,
}

#[derive(clap::Args)]
pub struct PlaceArgs {
    /// The files that a session sees besides its workspace: the host's, or an OCI image [default: host]
    #[arg(long, value_name = "host|REF")]
    image: Option<String>,
    #[command(flatten)]
    container: ContainerArgs,
}

#[derive(clap::Args)]
pub struct ContainerArgs {
    /// What makes the container [default: native, or that of the session that it begins from]
    #[arg(long, env = "PINFOLD_BACKEND")]
    backend: Option<crate::trace::Backend>,
    /// How the workspace is mounted. `auto` is an overlay where the file system can hold one
    #[arg(long, env = "PINFOLD_VIEW", default_value = "auto", value_parser = ["auto", "overlay", "folder"])]
    view: String,
}

impl PlaceArgs {
    pub fn options(&self, options: StartOptions) -> StartOptions {
        StartOptions { image: self.image.clone(), ..self.container.options(options) }
    }
}

impl ContainerArgs {
    pub fn options(&self, options: StartOptions) -> StartOptions {
        let view = match self.view.as_str() {
            "overlay" => Some(View::Overlay),
            "folder" => Some(View::Folder),
            _ => None,
        };
        StartOptions { view, backend: self.backend, ..options }
    }
}

fn published(text: &str) -> Result<Published, &'static str> {
    let (host_port, port) = text.split_once(':').unwrap_or(("0", text));
    let ports = host_port.parse().ok().zip(port.parse().ok().filter(|&port| port != 0));
    ports.map(|(host_port, port)| Published { port, host_port }).ok_or("expected PORT or HOST_PORT:PORT")
}

/// Options for a session whose supervisor is a fork of this process.
pub fn own_options() -> StartOptions {
    StartOptions { program: None, ..spawning_options() }
}

/// For a process that starts several sessions, or has threads.
pub fn spawning_options() -> StartOptions {
    StartOptions {
        via: "cli".into(),
        telling: |line| note(line),
        ..StartOptions::new(std::env::current_exe().unwrap_or_default())
    }
}

pub fn start(context: &Context, args: Args) -> Result<()> {
    announce(context, &args.start(context, false)?.session)
}

pub fn announce(context: &Context, session: &Session) -> Result<()> {
    if context.json {
        Out::new().json(&session.status()?)
    } else {
        Out::new().line(session.name())
    }
    Ok(())
}

impl Args {
    /// The name that it asks for, itself or through its task.
    pub fn name(&self) -> Result<Option<SessionName>> {
        let id = || self.task.as_deref().map(|path| Ok(task::load_one(path)?.id)).transpose();
        self.name.clone().map_or_else(id, |name| Ok(Some(name)))?.map(|name| name.parse()).transpose()
    }

    /// `None` if the workspace is to come from a session or an image.
    pub fn source(&self) -> Result<Option<PathBuf>> {
        let of_task = self.task.as_deref().map(task::load_one).transpose()?.map(|task| task.dir.into());
        let dir = self.dir.clone().or(of_task).unwrap_or(".".into());
        (self.from.is_none() && self.image_dir.is_none())
            .then(|| Ok(crate::workspace::Source::of(&dir)?.root))
            .transpose()
    }

    pub fn start(self, context: &Context, tied: bool) -> Result<Started> {
        let (began, drawn_at) = (Instant::now(), Arc::new(AtomicU64::new(0)));
        let (is_watched, last_drawn) = (std::io::stderr().is_terminal(), drawn_at.clone());
        let progress = move |done, total| {
            let now = began.elapsed().as_millis() as u64;
            if is_watched
                && last_drawn
                    .fetch_update(Relaxed, Relaxed, |last| (now >= last + REDRAW_MILLIS).then_some(now))
                    .is_ok()
            {
                let _ = write!(std::io::stderr(), "\rpinfold: copying the source: {done} of {total} files");
            }
        };
        let mut task = self.task.as_deref().map(task::load_one).transpose()?;
        if let Some((task, dir)) = task.as_mut().zip(self.dir.as_ref()) {
            task.dir = dir.canonicalize().unwrap_or_else(|_| dir.clone()).to_string_lossy().into_owned();
        }
        let options = StartOptions {
            name: self.name()?,
            dir: self.dir.or(task.as_ref().map(|task| task.dir.clone().into())),
            policy: self.policy.or(task.as_ref().map(|task| task.policy.clone())).unwrap_or_else(|| "default".into()),
            task,
            image_dir: self.image_dir,
            allow: self.allow,
            allow_hosts: self.allow_host,
            publish: self.publish,
            labels: self.label.into_iter().collect(),
            tied,
            progress: Box::new(progress),
            ..self.place.options(own_options())
        };
        let started = match &self.from {
            Some(other) => context.home.session(other)?.launch_from(&options),
            None => context.home.launch(&options),
        };
        if drawn_at.load(Relaxed) > 0 {
            let _ = write!(std::io::stderr(), "\r\x1b[K");
        }
        let started = started?;
        note_ports(&started)?;
        let (credentials, skipped) = (&started.header.left_out.credentials, &started.header.left_out.skipped);
        if !credentials.is_empty() {
            note(format_args!(
                "hid {} named like credentials: {}\n  hint: list one in a policy's [workspace] show to let the session see it",
                count(credentials.len(), "untracked file"),
                some_of(credentials)
            ));
        }
        if !skipped.is_empty() {
            note(format_args!(
                "left out {} (unreadable, or a socket, FIFO or device): {}",
                count(skipped.len(), "file"),
                some_of(skipped)
            ));
        }
        let unsent: Vec<_> = started.header.policy.withheld.keys().collect();
        if started.header.policy.secrets.is_empty() && !unsent.is_empty() {
            note(format_args!("no secret is sent; unset, or kept back by a ceiling: {}", some_of(&unsent)));
        }
        // After the notes, which may explain why the set-up fails.
        started.prepared()
    }
}

pub fn note_ports(started: &Started) -> Result<()> {
    if !started.header.publish.is_empty() {
        let published = started.session.status()?.published;
        published.iter().for_each(|published| {
            note(format_args!("port {} is at 127.0.0.1:{}", published.port, published.host_port))
        });
    }
    Ok(())
}
