//! What a Job holds after the process that made it has gone: a session, and its leases. Each has a file that names the Job.

use std::io;

use super::stopped::Access;
use super::{Home, Session};
use crate::error::{Context, Error, Result};
use crate::policy::Policy;
use crate::sys::fs;
use crate::sys::lock::Lock;
use crate::trace::Lease;

impl Session {
    /// Takes the session back from a Job that has gone, and charges it what the Job's pod spent. Returns the note
    /// that says so, if there was anything to charge.
    pub(crate) fn take_back_from(&self, holder: &str) -> Result<Option<String>> {
        if self.away().as_deref() != Some(holder) {
            return Ok(None);
        }
        let Access::Stopped(stopped) = self.access_for(Some(holder))? else {
            return Err(Error::new(format!("{} is running on this machine", self.name)));
        };
        // Another batch may have been first to the lock.
        if self.away().is_none() {
            return Ok(None);
        }
        let mut note = None;
        if let Some(report) = self.last_report()?
            && let Some(charges) = report.charges(self, &stopped.standing()?, self.header()?.policy.limits.cpus)
        {
            stopped.amend(charges.records)?;
            note = Some(format!("{}: {}", self.name, charges.note));
        }
        fs::remove_path(&self.away_path()).context("cannot take a session back")?;
        Ok(note)
    }
}

impl Home {
    /// The items that `holder` has already, or else new ones. They stay its own until [`Self::take_back`].
    pub(super) fn lend_away(
        &self,
        policy: &Policy,
        names: &[String],
        holder: &str,
        waiting: &dyn Fn(&str),
    ) -> Result<Vec<(Lease, Lock)>> {
        let own = self.loans().into_iter().filter(|(_, other)| other == holder);
        let own: Vec<_> = own.map(|(lease, _)| lease).collect();
        if !own.is_empty() {
            let hold = |lease| Lock::take(&self.item_path(&lease, "")).map(|lock| (lease, lock));
            return own.into_iter().map(hold).collect::<io::Result<_>>().context("cannot take a lease again");
        }
        let leases = self.lease(policy, names, waiting)?;
        let noted = leases.iter().try_for_each(|(lease, _)| std::fs::write(self.item_path(lease, "away"), holder));
        noted.context("cannot note a lease").map(|()| leases)
    }

    pub(crate) fn has_loans(&self, holder: &str) -> bool {
        self.loans().iter().any(|(_, other)| other == holder)
    }

    /// Frees what the holders that have gone had, but for what a running batch has locked.
    pub(crate) fn take_back(&self, has_gone: impl Fn(&str) -> bool, tell: fn(&str)) -> Result<()> {
        for session in self.names_in("away").into_iter().map(|name| self.session_named(name)) {
            if let Some(holder) = session.away()
                && has_gone(&holder)
                && !session.is_in_use()
            {
                if !session.exists() {
                    // Its folder was deleted by hand.
                    fs::remove_path(&session.away_path()).context("cannot take a session back")?;
                } else if let Some(note) = session.take_back_from(&holder)? {
                    tell(&note);
                }
            }
        }
        for (lease, holder) in self.loans().into_iter().filter(|(_, holder)| has_gone(holder)) {
            let (lock, path) = (Lock::try_take(&self.item_path(&lease, "")), self.item_path(&lease, "away"));
            if matches!(lock, Ok(Some(_))) && std::fs::read_to_string(&path).is_ok_and(|now| now == holder) {
                fs::remove_path(&path).context("cannot return a lease")?;
            }
        }
        Ok(())
    }

    /// Each item that is away, by pool, with its holder.
    fn loans(&self) -> Vec<(Lease, String)> {
        let paths = |folder: std::path::PathBuf| {
            std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
        };
        let loan = |path: std::path::PathBuf| {
            let item = path.file_name()?.to_str()?.strip_suffix(".away")?.parse().ok()?;
            let pool = path.parent()?.file_name()?.to_str()?.into();
            Some((Lease { pool, item }, std::fs::read_to_string(&path).ok()?))
        };
        let mut loans: Vec<_> = paths(self.root().join("pools")).flat_map(paths).filter_map(loan).collect();
        loans.sort_by(|(a, _), (b, _)| a.pool.cmp(&b.pool));
        loans
    }

    fn item_path(&self, lease: &Lease, extension: &str) -> std::path::PathBuf {
        self.root().join(format!("pools/{}/{}", lease.pool, lease.item)).with_extension(extension)
    }
}
