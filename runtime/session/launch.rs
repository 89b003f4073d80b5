//! Starting and resuming a session, from the caller's side.

use std::path::Path;

use super::bounds;
use super::protocol::{Launch, Private};
use super::spawn::Supervisor;
use super::stopped::Access;
use super::{Client, Home, Session, SessionName, StartOptions};
use crate::egress;
use crate::error::{Context, Error, Result};
use crate::policy::{Ceiling, Policy};
use crate::sandbox::{self, HomeSeed, User};
use crate::store::{Base, Id, Pin};
use crate::sys::fs;
use crate::sys::lock::Lock;
use crate::text::Text;
use crate::trace::Backend;
use crate::trace::{self, Caller, Header, LeftOut, Writer};
pub(super) use crate::workspace::users_home;
use crate::workspace::{self, Source, git};

/// The argument that makes the `pinfold` binary a supervisor.
pub const SUPERVISE: &str = "__supervise";

/// The argument with which a supervisor has the binary answer a request from inside.
pub const ASKED: &str = "__asked";
/// The variable that tells the binary that it is inside a task's session.
pub const INSIDE: &str = "PINFOLD_INSIDE";

pub struct Started {
    pub session: Session,
    pub header: Header,
    pub client: Client,
}

impl Started {
    pub(super) fn made_last(self) -> Result<Self> {
        self.session.home.set_last(&self.session.name).context("cannot note the last session").map(|()| self)
    }
}

impl Home {
    /// Makes a session and its container, without a task's set-up.
    pub(crate) fn launch(&self, options: &StartOptions) -> Result<Started> {
        // First, while this process has no threads.
        let supervisor = Supervisor::spawn(options, Backend::Native)?;
        let (claim, header, _pin) = self.begin(options)?;
        let ceilings = header.policy.ceilings.clone();
        claim.launch(supervisor, header, ceilings, User::current()?, options)?.made_last()
    }

    /// Makes a session, and leaves its first start to a resume.
    pub(crate) fn register(&self, options: &StartOptions) -> Result<Session> {
        let (claim, header, _pin) = self.begin(options)?;
        claim.record(Header { backend: options.backend.unwrap_or_default(), ..header })
    }

    /// Takes a name and imports the source. The base is safe from `gc` while the pin is held.
    pub(super) fn begin(&self, options: &StartOptions) -> Result<(Claim, Header, Pin)> {
        let mut policy = options.load_policy(None)?;
        let stored = self.choose_image(options, None)?;
        let (source, files) = match (&options.image_dir, &stored) {
            (None, _) => {
                let Source { root, cwd } = Source::of(options.dir.as_deref().unwrap_or(".".as_ref()))?;
                let root = options.source.clone().unwrap_or(root);
                if !cwd.starts_with(&root) {
                    return Err(Error::new(format!("{} is not in the source", Text::from(cwd))));
                }
                (Source { root: root.clone(), cwd }, root)
            }
            (Some(path), Some(stored)) => {
                stored.folder_at(path).map(|(root, files)| (Source { cwd: root.clone(), root }, files))?
            }
            (Some(_), None) => return Err(Error::new("--image-dir needs an --image other than the host's")),
        };
        bounds::hide_secret_files(&mut policy, &source.root);
        let claim = self.claim(options.name.clone(), &source.root.file_name().unwrap_or_default().to_string_lossy())?;
        let (store, user) = (self.store(), User::current()?);
        let pin = store.pin().context("cannot lock the store")?;
        let (base, left_out) = self.import(&files, &policy, &user, options)?;
        let cwd = Text::from(source.cwd.strip_prefix(&source.root).unwrap_or(&source.cwd));
        if store
            .root_of(base.tree)
            .and_then(|root| store.lookup(&root, &cwd))
            .context("cannot read the base")?
            .is_none()
        {
            return Err(Error::new(format!("the policy hides or excludes {cwd}, where commands would start")));
        }
        let header = Header {
            version: trace::VERSION,
            pinfold: env!("CARGO_PKG_VERSION").into(),
            session: claim.name().to_string(),
            created: trace::now(),
            user: user.login.clone(),
            host: sandbox::host::name(),
            commit: git::Repository::at(&files).and_then(|repository| repository.commit()),
            labels: options.labels.clone(),
            image: self.describe_image(stored.as_ref(), &source.root, &policy)?,
            backend: Backend::Native,
            tree: self.combined(&base, &source.root, &options.after, true)?,
            after: options.after.iter().map(|need| need.name.to_string()).collect(),
            task: options.task.clone(),
            source: source.root.into(),
            cwd: source.cwd.into(),
            policy,
            base,
            left_out,
            publish: options.publish.clone(),
            from: None,
            foreign: options.image_dir.is_some(),
        };
        Ok((claim, header, pin))
    }

    pub(super) fn import(
        &self,
        source: &Path,
        policy: &Policy,
        user: &User,
        options: &StartOptions,
    ) -> Result<(Base, LeftOut)> {
        let import = || {
            let owner = (user.owner(), (user.uid, user.gid));
            workspace::import(&self.store(), source, &users_home()?, &policy.workspace, owner, &options.progress)
        };
        let Some(imports) = &options.imports else { return import() };
        match imports
            .lock()
            .expect("no panic while locked")
            .entry(Id::of_value(&(Text::from(source), policy.workspace.kept_out())))
        {
            std::collections::hash_map::Entry::Occupied(known) => Ok(known.get().clone()),
            std::collections::hash_map::Entry::Vacant(place) => Ok(place.insert(import()?).clone()),
        }
    }

    /// Takes a name, or makes one up from `stem`.
    pub(super) fn claim(&self, name: Option<SessionName>, stem: &str) -> Result<Claim> {
        self.check_not_unpacked()?;
        loop {
            let made_up = || Ok(SessionName::after(stem, &fs::random_hex(2)?));
            let session = self.session_named(
                name.clone().map_or_else(made_up, Ok::<_, std::io::Error>).context("cannot make up a name")?,
            );
            let step = || format!("cannot make {}", Text::from(session.folder()));
            std::fs::create_dir_all(session.folder()).with_context(step)?;
            if let Some(lock) = Lock::try_take(&session.trace_path()).with_context(step)?.filter(|_| !session.exists())
            {
                session.mark_running().with_context(step)?;
                return Ok(Claim { session, lock: Some(lock) });
            }
            if let Some(name) = name {
                return Err(Error::new(format!("there is already a session named {name}")).hint(format!(
                    "go on with it (`pinfold resume {name}`), remove it (`pinfold rm {name}`), or choose another name"
                )));
            }
        }
    }
}

impl Session {
    /// Gives a stopped session a new container, without a task's services. Also says whether it was running already.
    pub(crate) fn relaunch(&self, options: &StartOptions) -> Result<(bool, Client)> {
        // First, before anything of the caller's environment is read into memory that the guest will inherit.
        let supervisor = Supervisor::spawn_on(options.program.as_deref(), self.header()?.backend)?;
        let stopped = match self.access()? {
            Access::Running(client) => return Ok((true, client)),
            Access::Stopped(stopped) => stopped,
        };
        let (header, standing) = (self.header()?, stopped.standing()?);
        let ceilings = bounds::ceilings(Some(&standing))?;
        if !options.only_saves {
            self.check_kept_out(&header, standing.tree, &header.policy.clone().under(ceilings.clone()))?;
        }
        let (launch, private, leases) = self.launch(header, ceilings, User::current()?, options)?;
        self.mark_running().context("cannot mark the session as running")?;
        supervisor.launch(self, &launch, &private, stopped.lock(), &leases).map(|client| (false, client))
    }

    /// Makes a step of what a crash left in the working copy, which would otherwise be lost.
    pub fn save(&self, options: &StartOptions) -> Result<()> {
        self.check_here()?;
        let (program, via) = (options.program.clone(), options.via.clone());
        let options = StartOptions {
            program,
            via,
            borrowed: Some(Vec::new()),
            only_saves: true,
            tied: true,
            ..StartOptions::new("")
        };
        if self.look(false)?.0.unsaved { self.relaunch(&options)?.1.stop(false).map(drop) } else { Ok(()) }
    }

    fn launch(
        &self,
        header: Header,
        ceilings: Vec<Ceiling>,
        user: User,
        options: &StartOptions,
    ) -> Result<(Launch, Private, Vec<Lock>)> {
        let policy = header.policy.clone().under(ceilings);
        if options.labels.contains_key(super::fork::SCRATCH) {
            return Err(Error::new(format!("the label {} is Pinfold's own", super::fork::SCRATCH)));
        }
        if policy.network.unpublished && !options.publish.is_empty() {
            return Err(Error::new(
                "no port may be published: the policy or a ceiling has `publish = false` under [network]",
            ));
        }
        let is_docker = header.backend == Backend::Docker;
        if is_docker && !user.is_root && header.is_planning(&Default::default()) {
            return Err(Error::new(
                "only root can hold a Docker container's workspace read-only until a plan is approved",
            )
            .hint("use the native backend, or plan = \"optional\""));
        }
        let (user, image) = (
            if is_docker { user.unmapped() } else { user },
            self.home.image_of(&header.image, false, options.telling)?,
        );
        self.features(&header)?;
        let egress = if options.only_saves { Default::default() } else { egress::Settings::gather(&policy)? };
        let wanted = header.task.as_ref().filter(|_| options.borrowed.is_none()).map_or(&[][..], |task| &task.leases);
        let (leases, mut locks): (Vec<_>, Vec<_>) = self
            .home
            .lease(&policy, wanted, &|pool| (options.telling)(&format!("waiting for the pool {pool}")))?
            .into_iter()
            .unzip();
        options.borrowed.iter().flatten().try_for_each(|lease| self.home.borrow(lease).map(|lock| locks.push(lock)))?;
        // A hook can come with a later ceiling.
        let may_notify = header.task.is_some() || policy.notify.is_some() || !policy.ceilings.is_empty();
        let environment =
            std::env::vars_os().filter(|_| may_notify).map(|(name, value)| (name.into(), value.into())).collect();
        let home = &*users_home()?;
        let own_identity = || git::config::identity(home, header.source.as_path());
        let git_identity = options.git_identity.clone().unwrap_or_else(own_identity);
        let launch = Launch {
            state: self.home.root().into(),
            user,
            caller: caller(&options.via),
            passed: passed_variables(&policy, image.is_none()),
            image_root: image.map(|image| image.files()),
            real_home: home.into(),
            seed: HomeSeed::gather(home, git_identity.clone()),
            git_identity,
            view: options.view,
            tied: options.tied,
            ceilings: policy.ceilings.clone(),
            has_trust: egress::Settings::need_trust(&policy),
            publish: if policy.network.unpublished || options.only_saves { Vec::new() } else { header.publish.clone() },
            only_saves: options.only_saves,
            leases: options.borrowed.clone().unwrap_or(leases),
            lease_locks: locks.len(),
            header,
        };
        Ok((launch, Private { egress, environment }, locks))
    }
}

/// What chooses among the host's toolchains means nothing in another image.
pub(super) fn passed_variables(policy: &Policy, is_host_image: bool) -> Vec<(String, Text)> {
    const TOOLCHAINS: [&str; 9] =
        ["_HOME", "_ROOT", "_DIR", "_PREFIX", "_TOOLCHAIN", "PYENV_VERSION", "VIRTUAL_ENV", "GOROOT", "GOPATH"];
    let built_in = std::cell::LazyCell::new(|| Policy::load("minimal").unwrap_or_default());
    let is_of_host = |name: &str| TOOLCHAINS.iter().any(|end| name.ends_with(end)) && built_in.passes(name);
    let named = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, Text::from(value))));
    named.filter(|(name, _)| policy.passes(name) && (is_host_image || !is_of_host(name))).collect()
}

/// This process, as a trace names it.
pub(super) fn caller(via: &str) -> Caller {
    Caller { uid: rustix::process::geteuid().as_raw(), pid: rustix::process::getpid().as_raw_pid(), via: via.into() }
}

/// A new session's folder, which is removed again unless the session starts.
pub(super) struct Claim {
    session: Session,
    lock: Option<Lock>,
}

impl Claim {
    pub fn name(&self) -> &SessionName {
        &self.session.name
    }

    /// For a trace that does not start empty.
    pub fn writer(&self) -> Result<Writer> {
        self.session.writer(Lock(self.lock().0.try_clone().context("cannot open the trace")?))
    }

    pub fn launch(
        mut self,
        supervisor: Supervisor,
        header: Header,
        ceilings: Vec<Ceiling>,
        user: User,
        options: &StartOptions,
    ) -> Result<Started> {
        let header = Header { backend: supervisor.1, ..header };
        let (launch, private, leases) = self.session.launch(header, ceilings, user, options)?;
        let client = supervisor.launch(&self.session, &launch, &private, self.lock(), &leases)?;
        self.lock = None;
        Ok(Started { session: self.session.clone(), header: launch.header, client })
    }

    /// Makes a session that is stopped at step 0, and has never had a container.
    pub fn record(mut self, header: Header) -> Result<Session> {
        self.writer()?.amend([trace::Record::Session(Box::new(header))])?;
        fs::remove_path(&self.session.marker()).context("cannot mark the session as stopped")?;
        self.lock = None;
        Ok(self.session.clone())
    }

    fn lock(&self) -> &Lock {
        self.lock.as_ref().expect("a claim holds its lock until it is launched")
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.lock.is_some() {
            let _ = self.session.erase();
        }
    }
}
