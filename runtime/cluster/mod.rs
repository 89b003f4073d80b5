//! Runs a batch's tasks as Kubernetes Jobs. A session is made here, goes to a pod for its attempts, and comes back.

mod api;
mod job;
mod phase;
mod trip;
mod worker;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use api::{Api, Creation};
use k8s_openapi::api::batch::v1::Job;
use trip::{End, Trip};
pub use worker::{WORKER, work};

use crate::contract::Contract;
use crate::error::{Context, Error, Result};
use crate::policy::Tool;
use crate::session::away::Absence;
use crate::session::{Home, Session};
use crate::store::Id;
use crate::task::Elsewhere;
use crate::trace::TaskEvent;

/// How many pods a task may lose.
const MOST_LOST: usize = 3;

pub struct ClusterOptions {
    pub image: String,
    pub context: Option<String>,
    pub namespace: Option<String>,
    pub start_within: Duration,
    pub telling: fn(&str),
}

pub struct Cluster {
    home: Home,
    api: Api,
    image: String,
    start_within: Duration,
    telling: fn(&str),
    /// Tells this state folder's Jobs from others.
    owner: String,
    /// The Jobs of an earlier run that no task has taken up yet.
    left: Mutex<HashSet<String>>,
    /// Whether each kind of pod has ever started, so that thousands of tasks need not each find out why not.
    fitness: Mutex<HashMap<Id, Result<()>>>,
    running: AtomicUsize,
    runtime: tokio::runtime::Runtime,
}

impl Cluster {
    pub fn connect(home: &Home, options: ClusterOptions) -> Result<Self> {
        let ClusterOptions { image, context, namespace, start_within, telling } = options;
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
        let runtime = runtime.context("cannot start an event loop")?;
        let owner = format!("{:.16}", Id::of_value(&(home.public_key()?, crate::text::Text::from(home.root()))));
        let (api, left) = runtime.block_on(Api::connect(context, namespace, &owner))?;
        let (left, suffix) = (HashSet::from_iter(left), format!(" in {}", api.name));
        home.take_back(|holder| holder.strip_suffix(&suffix).is_some_and(|job| !left.contains(job)), telling)?;
        telling(&format!(
            "Jobs in {} outlive this command, and running it again takes them up. To end them: kubectl delete jobs -l {}={owner}",
            api.name,
            job::OWNER
        ));
        let (home, left, fitness, running) = (home.clone(), left.into(), Default::default(), 0.into());
        Ok(Self { home, api, image, start_within, telling, owner, left, fitness, running, runtime })
    }

    /// The same in every run, which is how a later one finds it.
    fn job_name(&self, task: &Contract) -> String {
        let plain = task.id.to_lowercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
        format!("pinfold-{plain:.32}-{:.10}", Id::of_value(&(&self.owner, &task.dir, &task.id)))
    }

    fn fitness(&self) -> MutexGuard<'_, HashMap<Id, Result<()>>> {
        self.fitness.lock().expect("no panic while locked")
    }

    fn holder(&self, job: &str) -> String {
        format!("{job} in {}", self.api.name)
    }

    /// Takes up the task's Job if it was made for the session as it is now, and otherwise makes one.
    async fn send(&self, task: &Contract, absence: &Absence<'_>, tell: &dyn Fn(&str)) -> Result<End> {
        let (name, pod) = (self.job_name(task), job::pod(&self.image, &absence.policy.limits, absence.source_bytes()?));
        let (identity, kind) = (Id::of_value(&(absence.identity(), &pod)).to_string(), Id::of_value(&pod));
        let is_for_this =
            |job: &Job| job.metadata.annotations.as_ref().and_then(|notes| notes.get(job::IDENTITY)) == Some(&identity);
        let luggage = absence.luggage()?;
        let job = match self.api.job(&name).await? {
            Some(job) if is_for_this(&job) => job,
            None if !absence.has_old_leases && !absence.has_begun() => {
                self.fitness().get(&kind).cloned().transpose()?;
                self.create(&name, job::job(&name, &self.owner, &task.id, &identity, &pod), tell).await?
            }
            _ => return Ok(End::Stale),
        };
        let end = Trip { cluster: self, absence, luggage, job, kind, tell }.follow().await?;
        match &end {
            End::Unfit(error) => drop(self.fitness().entry(kind).or_insert(Err(error.clone()))),
            // Unlike the loss of a pod, that is someone's wish.
            End::Lost(_) if self.api.job(&name).await?.is_none_or(|job| job.metadata.deletion_timestamp.is_some()) => {
                return Ok(End::Refused(Error::new(format!("its Job {name} was deleted"))));
            }
            _ => {}
        }
        Ok(end)
    }

    /// Waits for room in the namespace's quota, as a pod does.
    async fn create(&self, name: &str, job: serde_json::Value, tell: &dyn Fn(&str)) -> Result<Job> {
        let job = serde_json::from_value(job).context("cannot describe the Job")?;
        let began = Instant::now();
        let (mut since, mut has_told) = (began, false);
        loop {
            let reason = match self.api.create(name, &job).await? {
                Creation::Made(job) => return Ok(*job),
                Creation::NoRoom(reason) => reason,
            };
            if self.running.load(Relaxed) > 0 {
                since = Instant::now();
            } else if since.elapsed() > self.start_within {
                return Err(Error::new(format!("there was no room for its Job: {reason}")));
            }
            if !has_told {
                tell("waiting for room in the quota");
                has_told = true;
            }
            api::nap(began).await;
        }
    }

    /// Its leases go back only when nothing in its pod can be using them.
    fn delete(&self, job: &str, end: &End) -> Result<()> {
        let must_wait = match end {
            End::Returned(_) => false,
            End::Stale => true,
            _ => self.home.has_loans(&self.holder(job)),
        };
        self.runtime.block_on(self.api.delete(job, must_wait))
    }

    fn take_back(&self, job: &str) -> Result<()> {
        let holder = self.holder(job);
        self.home.take_back(|other| other == holder, self.telling)
    }

    fn take_up(&self, job: &str) -> bool {
        self.left.lock().expect("no panic while locked").remove(job)
    }
}

impl Elsewhere for Cluster {
    fn image(&self) -> &str {
        &self.image
    }

    fn has_begun(&self, task: &Contract) -> bool {
        self.left.lock().expect("no panic while locked").contains(&self.job_name(task))
    }

    fn go_on(&self, task: &Contract, session: &Session, tell: &dyn Fn(&str)) -> Result<Vec<String>> {
        let job = self.job_name(task);
        self.take_up(&job);
        let mut lost = 0;
        loop {
            check_budget(session)?;
            let absence = session.depart(&self.holder(&job), &|pool| tell(&format!("waiting for the pool {pool}")));
            let end = match absence.and_then(|absence| self.runtime.block_on(self.send(task, &absence, tell))) {
                Ok(end) => end,
                Err(error) if matches!(self.runtime.block_on(self.api.job(&job)), Ok(None)) => End::Refused(error),
                Err(error) => return Err(Error::new(format!("{error}; the Job {job} is left for the next run"))),
            };
            self.delete(&job, &end)?;
            // Unlike the sweep after it, this waits for the session's lock, so that no new pod comes before the charge.
            if let Some(note) = session.take_back_from(&self.holder(&job))? {
                (self.telling)(&note);
            }
            self.take_back(&job)?;
            let reason = match end {
                End::Returned(ending) => return ending,
                End::Unfit(error) | End::Refused(error) => return Err(error),
                End::Stale => continue,
                End::Lost(reason) => reason,
            };
            (self.telling)(&format!("{}: {reason}", task.id));
            let text = format!("{reason}. Whatever it had done is not in this trace");
            session.record_task(TaskEvent::Note { kind: "attempt".into(), text }, "kubernetes")?;
            lost += 1;
            if lost > MOST_LOST {
                return Err(Error::new(format!("it has lost {lost} pods; {reason}")));
            }
        }
    }

    fn let_go(&self, task: &Contract) -> Result<()> {
        let job = self.job_name(task);
        if self.take_up(&job) {
            self.delete(&job, &End::Stale)?;
            self.take_back(&job)?;
        }
        Ok(())
    }
}

/// Refuses to start a pod for an agent whose budget earlier pods have spent.
fn check_budget(session: &Session) -> Result<()> {
    let (ledger, name) = (session.standing()?.ledger, session.name());
    match ledger.exhausted_for(Tool::Agent, "") {
        Some(account) if ledger.spent.of(account) > 0 && session.away().is_none() => Err(Error::declined(format!(
            "its budget for {account} is spent, so it gets no new pod; `pinfold handoff {name}` says how, and `pinfold extend` adds to it"
        ))),
        _ => Ok(()),
    }
}
