//! All that Pinfold asks of a cluster, in one namespace.

use std::io;
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt};
use hyper::StatusCode;
use hyper::body::Bytes;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::{AttachParams, DeleteParams, ListParams, PostParams};
use kube::client::UpgradeConnectionError;
use kube::config::KubeConfigOptions;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::job::{OWNER, SUPERVISOR};
use super::phase::{Loss, Phase, said};
use super::worker::WORKER;
use crate::error::{Context, Error, Result};

/// For an API server that does not answer, and for a pod to go.
pub const PATIENCE: Duration = Duration::from_secs(120);
const FOR_AN_ANSWER: Duration = Duration::from_secs(30);
/// At the start, a server that can't be reached is more likely a mistake in the kubeconfig than an outage.
const FOR_A_FIRST_CONNECTION: Duration = Duration::from_secs(2);
const JOB_NAME: &str = "batch.kubernetes.io/job-name";
const BUFFER: usize = 256 << 10;

pub struct Api {
    /// The namespace and the server, in words.
    pub name: String,
    jobs: kube::Api<Job>,
    pods: kube::Api<Pod>,
    events: kube::Api<Event>,
}

pub enum Creation {
    Made(Box<Job>),
    /// With the cluster's reason. It may take the Job later.
    NoRoom(String),
}

/// Why an `exec` failed.
pub enum Failure {
    /// The stream broke, which says nothing of the task.
    Broken(String),
    /// The worker said no.
    Refused(Error),
    /// On this side, which is no reason to give up the pod's work.
    Own(Error),
}

impl Api {
    /// Also returns the names of `owner`'s Jobs, with those of which only a pod is left.
    pub async fn connect(
        context: Option<String>,
        namespace: Option<String>,
        owner: &str,
    ) -> Result<(Self, Vec<String>)> {
        // It fails only if there is one already.
        let _ = crate::sys::net::tls_provider().install_default();
        let config = match context {
            None if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() => {
                kube::Config::infer().await.context("cannot read your kubeconfig")
            }
            context => kube::Config::from_kubeconfig(&KubeConfigOptions { context, ..Default::default() })
                .await
                .context("cannot read your kubeconfig"),
        }?;
        let namespace = namespace.unwrap_or(config.default_namespace.clone());
        let name = format!("the namespace {namespace} at {}", config.cluster_url);
        let client = kube::Client::try_from(config).context("cannot use your kubeconfig")?;
        let api = Self {
            name,
            jobs: kube::Api::namespaced(client.clone(), &namespace),
            pods: kube::Api::namespaced(client.clone(), &namespace),
            events: kube::Api::namespaced(client, &namespace),
        };
        let own = ListParams::default().labels(&format!("{OWNER}={owner}"));
        let jobs = api.ask("list Jobs", FOR_A_FIRST_CONNECTION, || api.jobs.list_metadata(&own)).await?;
        let pods = api.ask("list pods", FOR_A_FIRST_CONNECTION, || api.pods.list_metadata(&own)).await?;
        let of_pods = pods.into_iter().filter_map(|pod| pod.metadata.labels?.remove(JOB_NAME));
        Ok((api, jobs.into_iter().filter_map(|job| job.metadata.name).chain(of_pods).collect()))
    }

    pub async fn job(&self, name: &str) -> Result<Option<Job>> {
        self.ask("read a Job", PATIENCE, || self.jobs.get_opt(name)).await
    }

    pub async fn create(&self, name: &str, job: &Job) -> Result<Creation> {
        self.ask("make a Job", PATIENCE, || async {
            match self.jobs.create(&PostParams::default(), job).await {
                Ok(made) => Ok(Creation::Made(made.into())),
                // The answer to an earlier try was lost, or an earlier Job of that name has not gone yet.
                Err(kube::Error::Api(status)) if status.is_already_exists() => match self.jobs.get_opt(name).await? {
                    Some(made) if made.metadata.deletion_timestamp.is_none() => Ok(Creation::Made(made.into())),
                    _ => Ok(Creation::NoRoom(status.message)),
                },
                Err(kube::Error::Api(status)) if is_short_of_quota(&status.message) => {
                    Ok(Creation::NoRoom(status.message))
                }
                Err(error) => Err(error),
            }
        })
        .await
    }

    /// With `wait`, it returns once the Job's pod has gone.
    pub async fn delete(&self, name: &str, wait: bool) -> Result<()> {
        let how = if wait { DeleteParams::foreground() } else { DeleteParams::background() };
        self.ask("remove a Job", PATIENCE, || async {
            match self.jobs.delete(name, &how).await {
                Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
                deleted => deleted.map(drop),
            }
        })
        .await?;
        let began = Instant::now();
        // A Job that someone has deleted goes before its pod does.
        let own = ListParams::default().labels(&format!("{JOB_NAME}={name}"));
        let has_pod = async || {
            Ok::<_, Error>(!self.ask("list pods", PATIENCE, || self.pods.list_metadata(&own)).await?.items.is_empty())
        };
        while wait && (self.job(name).await?.is_some() || has_pod().await?) {
            if began.elapsed() > PATIENCE {
                return Err(Error::new(format!("the pod of the Job {name} has not gone; its node may be down")));
            }
            nap(began).await;
        }
        Ok(())
    }

    pub async fn phase(&self, job: &Job) -> Result<Phase> {
        let (name, uid) =
            (job.metadata.name.as_deref().unwrap_or_default(), job.metadata.uid.as_deref().unwrap_or_default());
        let own = ListParams::default().labels(&format!("batch.kubernetes.io/controller-uid={uid}"));
        if let Some(pod) = self.ask("list pods", PATIENCE, || self.pods.list(&own)).await?.into_iter().next() {
            return Ok(Phase::of(pod));
        }
        let now = self
            .job(name)
            .await?
            .filter(|now| now.metadata.uid == job.metadata.uid && now.metadata.deletion_timestamp.is_none());
        let Some(now) = now else { return Ok(Phase::Lost(Loss::gone(format!("the Job {name} was deleted")))) };
        if now.status.is_some_and(|status| status.failed.or(status.succeeded).is_some_and(|pods| pods > 0)) {
            return Ok(Phase::Lost(Loss::gone(format!("the pod of the Job {name} was deleted"))));
        }
        let refusals = ListParams::default().fields(&format!("involvedObject.uid={uid},reason=FailedCreate"));
        let last = self.ask("list events", PATIENCE, || self.events.list(&refusals)).await?.into_iter().next_back();
        Ok(match last.map(|event| said(&event.reason, &event.message)) {
            Some(reason) if is_short_of_quota(&reason) => Phase::Crowded(reason),
            Some(reason) if reason.contains("forbidden") || reason.contains("denied") => Phase::Refused(reason),
            reason => Phase::Pending(reason),
        })
    }

    /// Runs one of the worker's verbs to its end.
    pub async fn exec(
        &self,
        pod: &str,
        verb: &str,
        input: impl Stream<Item = io::Result<Bytes>>,
        mut output: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<(), Failure> {
        let how = AttachParams::default().container(SUPERVISOR).stdin(true);
        let how = how.max_stdin_buf_size(BUFFER).max_stdout_buf_size(BUFFER);
        let started = tokio::time::timeout(FOR_AN_ANSWER, self.pods.exec(pod, ["pinfold", WORKER, verb], &how)).await;
        let mut process = started.map_err(broken)?.map_err(|error| match error {
            kube::Error::UpgradeConnection(UpgradeConnectionError::ProtocolSwitch(StatusCode::FORBIDDEN)) => {
                Failure::Own(self.refusal("exec in a pod", &error.to_string()))
            }
            error => broken(error),
        })?;
        let streams = process.stdin().zip(process.stdout()).zip(process.stderr().zip(process.take_status()));
        let ((mut stdin, mut stdout), (stderr, status)) = streams.ok_or_else(|| broken("there are no streams"))?;
        let own = |error: io::Error| Failure::Own(Error::new(error));
        let feed = async {
            let mut input = std::pin::pin!(input);
            while let Some(piece) = input.next().await {
                if stdin.write_all(&piece.map_err(own)?).await.is_err() {
                    break;
                }
            }
            std::future::pending().await
        };
        let hear = async {
            let mut piece = vec![0; BUFFER];
            loop {
                // A worker is never silent for long, so a proxy has dropped the stream without closing it.
                let read = tokio::time::timeout(FOR_AN_ANSWER, stdout.read(&mut piece)).await;
                match read.map_err(|_| broken("the stream went silent"))?.map_err(broken)? {
                    0 => return Ok(()),
                    length => output(&piece[..length]).map_err(own)?,
                }
            }
        };
        let (mut errors, mut stderr) = (Vec::new(), stderr.take(BUFFER as u64));
        let hear_errors = async { stderr.read_to_end(&mut errors).await.map_err(broken) };
        tokio::select! {
            fed = feed => fed,
            heard = async { tokio::try_join!(hear, hear_errors) } => heard.map(drop),
        }?;
        let status = status.await.ok_or_else(|| broken("the stream ended early"))?;
        match String::from_utf8_lossy(&errors).trim().strip_prefix("pinfold: ") {
            _ if status.status.as_deref() == Some("Success") => Ok(()),
            Some(message) => Err(Failure::Refused(Error::new(message))),
            None => Err(broken(status.message.unwrap_or_default())),
        }
    }

    /// Tries again unless the answer is a plain no: for `to_connect` while the server can't be reached, and for
    /// [`PATIENCE`] while it is busy or failing.
    async fn ask<T, F: Future<Output = kube::Result<T>>>(
        &self,
        act: &str,
        to_connect: Duration,
        request: impl Fn() -> F,
    ) -> Result<T> {
        let began = Instant::now();
        loop {
            let (cause, patience) = match tokio::time::timeout(FOR_AN_ANSWER, request()).await {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(kube::Error::Api(status))) if is_temporary(status.code) => (status.message, PATIENCE),
                Ok(Err(kube::Error::Api(status))) => return Err(self.refusal(act, &status.message)),
                Ok(Err(error)) => (crate::error::with_cause(&error), to_connect),
                // The client library waits out a `Retry-After` by itself, which can take this long.
                Err(_) => ("there was no answer".into(), PATIENCE),
            };
            if began.elapsed() >= patience {
                return Err(Error::new(format!("cannot {act} in {}: {cause}", self.name)));
            }
            nap(began).await;
        }
    }

    fn refusal(&self, act: &str, message: &str) -> Error {
        Error::new(format!("cannot {act} in {}: {message}", self.name))
    }
}

/// A conflict is a race with another request, such as for a quota's count, which the server leaves its client to retry.
fn is_temporary(code: u16) -> bool {
    matches!(code, 408 | 409 | 429 | 500..)
}

/// Whether a quota is full, or too new to have been counted. Only the message tells these from a lack of rights.
fn is_short_of_quota(message: &str) -> bool {
    message.contains("exceeded quota") || message.contains("status unknown for quota")
}

fn broken(cause: impl ToString) -> Failure {
    Failure::Broken(cause.to_string())
}

/// Longer as a wait goes on, so that many waiting tasks don't flood the server.
pub async fn nap(began: Instant) {
    tokio::time::sleep((began.elapsed() / 8).clamp(Duration::from_millis(100), Duration::from_secs(5))).await;
}
