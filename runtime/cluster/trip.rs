//! One pod's part in a task: from the making of its Job until the session has come back.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::batch::v1::Job;

use super::Cluster;
use super::api::{Failure, PATIENCE, nap};
use super::phase::{Phase, Running};
use super::worker::{Ending, GIVE, Parcel, TAKE, VERSION, WATCH};
use crate::error::{Context, Error, Result};
use crate::session::away::{Absence, Luggage};
use crate::store::Id;
use serde_json::json;

/// A registry that is only busy answers within this.
const FOR_A_PULL: Duration = Duration::from_secs(20);
const CEILINGS_EVERY: Duration = Duration::from_millis(500);
/// A stream to a node that has gone down may never break.
const LOOK_EVERY: Duration = Duration::from_secs(15);

pub enum End {
    Returned(Ending),
    Lost(String),
    /// No pod like it can start.
    Unfit(Error),
    Refused(Error),
    /// What an earlier run left is not for the session as it is now.
    Stale,
}

pub struct Trip<'a> {
    pub cluster: &'a Cluster,
    pub absence: &'a Absence<'a>,
    pub luggage: Luggage,
    pub job: Job,
    /// Of the pod's description.
    pub kind: Id,
    pub tell: &'a dyn Fn(&str),
}

/// Counts a pod as running until it is dropped.
struct Counted<'a>(&'a AtomicUsize);

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Trip<'_> {
    /// After an error the Job may still hold the work, and is left for the next run.
    pub async fn follow(&self) -> Result<End> {
        let running = match self.until_running().await? {
            Ok(running) => running,
            Err(end) => return Ok(end),
        };
        self.cluster.fitness().insert(self.kind, Ok(()));
        self.cluster.running.fetch_add(1, Relaxed);
        let _counted = Counted(&self.cluster.running);
        let (mut is_sent, mut inbox, mut broken) = (false, self.absence.inbox()?, None);
        loop {
            let began = Instant::now();
            let talk = async {
                if !is_sent {
                    self.send(&running).await?;
                    is_sent = true;
                }
                self.watch(&running.pod).await?;
                inbox.set_len(0).and_then(|()| inbox.rewind()).map_err(|error| Failure::Broken(error.to_string()))?;
                self.cluster.api.exec(&running.pod, GIVE, stream::empty(), |piece| inbox.write_all(piece)).await
            };
            let talked = tokio::select! {
                talked = talk => talked,
                () = self.until_not_running() => Err(Failure::Broken("the pod has stopped".into())),
            };
            // Whatever a pod says as it is being taken away is not the task's result.
            let mishap = match self.cluster.api.phase(&self.job).await? {
                Phase::Lost(reason) => return Ok(End::Lost(reason)),
                Phase::Refused(reason) => return Ok(End::Refused(Error::new(reason))),
                Phase::Running(now) => now.mishap,
                _ => None,
            };
            match talked {
                Ok(()) => return self.arrive(inbox, mishap).map(End::Returned),
                Err(Failure::Refused(error)) => return Ok(End::Refused(error)),
                Err(Failure::Own(error)) => return Err(error),
                Err(Failure::Broken(cause)) => {
                    let since = broken.filter(|_| began.elapsed() < LOOK_EVERY * 4).unwrap_or_else(Instant::now);
                    if since.elapsed() > PATIENCE {
                        return Err(Error::new(format!("cannot reach the pod {}: {cause}", running.pod)));
                    }
                    broken = Some(since);
                    nap(since).await;
                }
            }
        }
    }

    async fn until_running(&self) -> Result<Result<Running, End>> {
        let (began, patience) = (Instant::now(), self.cluster.start_within);
        let (mut since, mut unpullable, mut told) = (began, None, String::new());
        loop {
            let unfit = |reason| Ok(Err(End::Unfit(Error::new(format!("its pod did not start: {reason}")))));
            let reason = match self.cluster.api.phase(&self.job).await? {
                Phase::Running(running) => return Ok(Ok(running)),
                Phase::Lost(reason) => return Ok(Err(End::Lost(reason))),
                Phase::Refused(reason) => return unfit(reason),
                Phase::Unpullable(reason) if unpullable.get_or_insert_with(Instant::now).elapsed() > FOR_A_PULL => {
                    return unfit(reason);
                }
                Phase::Crowded(reason) if self.cluster.running.load(Relaxed) > 0 => {
                    since = Instant::now();
                    reason
                }
                Phase::Crowded(reason) | Phase::Unpullable(reason) | Phase::Pending(Some(reason)) => reason,
                Phase::Pending(None) => "Pending".into(),
            };
            if since.elapsed() > patience {
                return unfit(reason);
            }
            if std::mem::replace(&mut told, reason.clone()) != reason {
                (self.tell)(&format!("waiting for its pod: {}", reason.split(':').next().unwrap_or_default()));
            }
            nap(began).await;
        }
    }

    async fn until_not_running(&self) {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            if let Ok(Phase::Lost(_) | Phase::Refused(_)) = self.cluster.api.phase(&self.job).await {
                return;
            }
        }
    }

    /// A pod that has its task already takes no notice.
    async fn send(&self, running: &Running) -> Result<(), Failure> {
        (self.tell)("sending the source");
        let packed = self.absence.pack().and_then(|bundle| {
            let bundle_bytes = bundle.metadata().context("cannot read the bundle")?.len();
            let parcel = serde_json::to_string(&Parcel {
                luggage: self.luggage.clone(),
                place: running.place.clone(),
                injected: running.injected.clone(),
                bundle_bytes,
            });
            Ok(io::Cursor::new(format!("{VERSION}\n{}\n", parcel.context("cannot describe the task")?)).chain(bundle))
        });
        let input = crate::engine::pieces(packed.map_err(Failure::Own)?);
        self.cluster.api.exec(&running.pod, TAKE, input, |_| Ok(())).await
    }

    /// While a ceiling can't be read, the pod gets none that it can read either, and lets nothing run.
    async fn watch(&self, pod: &str) -> Result<(), Failure> {
        let ceilings = stream::unfold(Vec::new(), async |sent| {
            loop {
                let now = serde_json::to_vec(
                    &self.absence.ceilings().map_or_else(|error| json!(error.message), |now| json!(now)),
                );
                match now {
                    Ok(now) if now == sent => tokio::time::sleep(CEILINGS_EVERY).await,
                    Ok(now) => return Some((Ok([&now[..], b"\n"].concat().into()), now)),
                    Err(error) => return Some((Err(error.into()), sent)),
                }
            }
        });
        let tell = |piece: &[u8]| {
            String::from_utf8_lossy(piece)
                .lines()
                .for_each(|line| (self.tell)(&crate::text::Text::from(line).to_string()));
            Ok(())
        };
        self.cluster.api.exec(pod, WATCH, ceilings.fuse(), tell).await
    }

    fn arrive(&self, mut inbox: std::fs::File, mishap: Option<String>) -> Result<Ending> {
        let (mut line, step) = (Vec::new(), "cannot read what the pod sent");
        let has_bundle = inbox
            .rewind()
            .and_then(|()| BufReader::new((&inbox).take(16 << 20)).read_until(b'\n', &mut line))
            .and_then(|length| Ok(inbox.seek(SeekFrom::Start(length as u64))? < inbox.metadata()?.len()))
            .context(step)?;
        let ending: Ending = serde_json::from_slice(&line).context(step)?;
        if has_bundle {
            self.absence.arrive(inbox)?;
        }
        Ok(match ending {
            Ok(reasons) if reasons.is_empty() => Ok(reasons),
            Ok(reasons) => Ok(reasons.into_iter().chain(mishap).collect()),
            Err(error) => Err(Error::new([error.message].into_iter().chain(mishap).collect::<Vec<_>>().join("; "))),
        })
    }
}
