//! The one way to change a stopped session. The guard takes the session's lock, recovers it if it crashed, and refuses
//! a session that is in a pod, because the trace that the pod sends back must continue the one that is here.

use std::time::{Duration, Instant};

use super::{Client, Session};
use crate::error::{Context, Error, Result};
use crate::sys::lock::Lock;
use crate::text::Text;
use crate::trace::{Record, Standing, Writer};

/// How long to wait for a session that is between running and stopped.
const TRANSITION_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) enum Access<'a> {
    Running(Client),
    Stopped(StoppedSession<'a>),
}

/// Nobody else can start or change the session, or send it to a pod, while this is held.
pub(super) struct StoppedSession<'a> {
    session: &'a Session,
    lock: Lock,
}

impl Session {
    /// Waits until the session is either running or stopped.
    pub(super) fn access(&self) -> Result<Access<'_>> {
        self.access_for(None)
    }

    /// [`Self::access`], on behalf of a Job, which may have the session already.
    pub(super) fn access_for(&self, job: Option<&str>) -> Result<Access<'_>> {
        self.home.check_not_unpacked()?;
        let began = Instant::now();
        loop {
            if let Some(client) = self.try_connect() {
                return Ok(Access::Running(client));
            }
            let lock = Lock::try_take(&self.trace_path());
            let lock = lock.with_context(|| format!("cannot open the session {}", self.name))?;
            // A session is only sent away under the lock, so this comes after taking it. It also comes before any
            // wait, because a batch holds the lock for as long as its pod works.
            self.check_no_other_job(job)?;
            if let Some(lock) = lock {
                self.recover(&lock)?;
                return Ok(Access::Stopped(StoppedSession { session: self, lock }));
            }
            if began.elapsed() > TRANSITION_TIMEOUT {
                return Err(Error::new(format!("the session {} is still starting or stopping", self.name)));
            }
            std::thread::sleep((began.elapsed() / 4).clamp(Duration::from_micros(200), Duration::from_millis(50)));
        }
    }

    /// The Job that has it, if it is in a cluster.
    pub fn away(&self) -> Option<String> {
        self.read_job().ok()
    }

    fn read_job(&self) -> std::io::Result<String> {
        Ok(std::fs::read_to_string(self.away_path())?.lines().next().unwrap_or_default().into())
    }

    /// Refuses early, before work that [`Self::access`] would refuse to record.
    pub(super) fn check_here(&self) -> Result<()> {
        self.check_no_other_job(None)
    }

    pub(super) fn check_no_other_job(&self, own: Option<&str>) -> Result<()> {
        let job = match self.read_job() {
            Ok(job) => job,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(()),
            Err(error) => return Err(error).with_context(|| format!("cannot tell whether {} is in a pod", self.name)),
        };
        if own == Some(job.as_str()) {
            return Ok(());
        }
        let hint = if self.is_in_use() {
            "wait for its batch, which brings it back".into()
        } else {
            let marker = Text::from(self.away_path());
            format!("run its batch there again to fetch it. If that Job has gone for good, remove {marker}")
        };
        Err(Error::declined(format!("{} is with the Job {job}", self.name)).hint(hint))
    }
}

impl StoppedSession<'_> {
    /// For a supervisor to take over.
    pub fn lock(&self) -> &Lock {
        &self.lock
    }

    pub fn standing(&self) -> Result<Standing> {
        Standing::read(&self.session.trace_path())
    }

    /// Opens the trace, which checks that it is as it was signed.
    pub fn writer(&self) -> Result<Writer> {
        self.session.writer(Lock(self.lock.0.try_clone().context("cannot open the trace")?))
    }

    /// Adds records to the trace, durably, and tells the sinks.
    pub fn amend(&self, records: impl IntoIterator<Item = Record>) -> Result<Standing> {
        let mut trace = self.writer()?;
        trace.amend(records)?;
        self.session.hand_in_stopped(&trace)?;
        Ok(trace.progress().standing.clone())
    }
}
