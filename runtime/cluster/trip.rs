//! One pod's part in a task: from the making of its Job until the session has come back.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::batch::v1::Job;

use super::Cluster;
use super::api::{Failure, PATIENCE, nap};
use super::job::GRACE;
use super::phase::{Phase, Running};
use super::worker::{Ending, GIVE, News, Parcel, TAKE, VERSION, WATCH};
use crate::error::{Context, Error, Result};
use crate::session::away::{Absence, Luggage};
use crate::store::Id;
use serde_json::json;

/// A registry that is only busy answers within this.
const FOR_A_PULL: Duration = Duration::from_secs(20);
const CEILINGS_EVERY: Duration = Duration::from_millis(500);
/// A stream to a node that has gone down may never break.
const LOOK_EVERY: Duration = Duration::from_secs(15);
/// Of what a pod says in one line.
const LONGEST_LINE: usize = 16 << 20;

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

/// How far the exchange with a pod has got, so that a new stream goes on where the last one broke.
struct Exchange {
    is_sent: bool,
    has_ended: bool,
    /// What has come so far of the pod's result.
    inbox: std::fs::File,
    /// When the streams began to fail, unless one has brought something since.
    broken_since: Option<Instant>,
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
        let mut exchange =
            Exchange { is_sent: false, has_ended: false, inbox: self.absence.inbox()?, broken_since: None };
        loop {
            let talked = tokio::select! {
                talked = self.talk(&running, &mut exchange) => talked,
                () = self.until_not_running() => Err(Failure::Broken("the pod has stopped".into())),
            };
            // Whatever a pod says as it is being taken away is not the task's result.
            let mishap = match self.phase().await? {
                Phase::Lost(loss) => return Ok(End::Lost(loss.reason)),
                Phase::Refused(reason) => return Ok(End::Refused(Error::new(reason))),
                Phase::Running(now) => now.mishap,
                _ => None,
            };
            match talked {
                Ok(()) => return self.arrive(exchange.inbox, mishap).map(End::Returned),
                Err(Failure::Refused(error)) => return Ok(End::Refused(error)),
                Err(Failure::Own(error)) => return Err(error),
                Err(Failure::Broken(cause)) => {
                    let since = *exchange.broken_since.get_or_insert_with(Instant::now);
                    if since.elapsed() > PATIENCE {
                        return Err(Error::new(format!("cannot reach the pod {}: {cause}", running.pod)));
                    }
                    nap(since).await;
                }
            }
        }
    }

    async fn talk(&self, running: &Running, exchange: &mut Exchange) -> Result<(), Failure> {
        if !exchange.is_sent {
            self.send(running).await?;
            (exchange.is_sent, exchange.broken_since) = (true, None);
        }
        if !exchange.has_ended {
            self.absence.note_beginning().map_err(Failure::Own)?;
            self.watch(&running.pod, &mut exchange.broken_since).await?;
            exchange.has_ended = true;
        }
        let received =
            exchange.inbox.stream_position().context("cannot keep what the pod sent").map_err(Failure::Own)?;
        let keep = |piece: &[u8]| {
            exchange.broken_since = None;
            exchange.inbox.write_all(piece)
        };
        self.cluster.api.exec(&running.pod, GIVE, stream::iter([Ok(format!("{received}\n").into())]), keep).await
    }

    /// A pod that is being removed is given the time to say what it has spent.
    async fn phase(&self) -> Result<Phase> {
        let began = Instant::now();
        loop {
            let phase = self.cluster.api.phase(&self.job).await?;
            let Phase::Lost(loss) = &phase else { return Ok(phase) };
            if let Some(spending) = &loss.spending {
                self.absence.note_spending(spending.clone())?;
            }
            if !loss.is_stopping || !self.absence.awaits_report() || began.elapsed() > GRACE * 2 {
                return Ok(phase);
            }
            nap(began).await;
        }
    }

    async fn until_running(&self) -> Result<Result<Running, End>> {
        let (began, patience) = (Instant::now(), self.cluster.start_within);
        let (mut since, mut unpullable, mut told) = (began, None, String::new());
        loop {
            let unfit = |reason| Ok(Err(End::Unfit(Error::new(format!("its pod did not start: {reason}")))));
            let reason = match self.phase().await? {
                Phase::Running(running) => return Ok(Ok(running)),
                Phase::Lost(loss) => return Ok(Err(End::Lost(loss.reason))),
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
            if let Ok(Phase::Lost(_) | Phase::Refused(_)) = self.phase().await {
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
    async fn watch(&self, pod: &str, broken_since: &mut Option<Instant>) -> Result<(), Failure> {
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
        let mut pending = Vec::new();
        let hear = |piece: &[u8]| {
            *broken_since = None;
            pending.extend_from_slice(piece);
            while let Some(end) = memchr::memchr(b'\n', &pending) {
                self.hear(pending.drain(..=end).as_slice().trim_ascii())?;
            }
            if pending.len() > LONGEST_LINE {
                return Err(io::Error::other("the pod sent a line that is too long"));
            }
            Ok(())
        };
        self.cluster.api.exec(pod, WATCH, ceilings.fuse(), hear).await
    }

    fn hear(&self, line: &[u8]) -> io::Result<()> {
        // An empty line only keeps the stream open.
        if line.is_empty() {
            return Ok(());
        }
        match serde_json::from_slice(line)? {
            News::Doing(text) => (self.tell)(&crate::text::Text::from(text.as_str()).to_string()),
            News::Spent(spending) => self.absence.note_spending(spending).map_err(io::Error::other)?,
        }
        Ok(())
    }

    fn arrive(&self, mut inbox: std::fs::File, mishap: Option<String>) -> Result<Ending> {
        let (mut line, step) = (Vec::new(), "cannot read what the pod sent");
        let has_bundle = inbox
            .rewind()
            .and_then(|()| BufReader::new((&inbox).take(LONGEST_LINE as u64)).read_until(b'\n', &mut line))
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
