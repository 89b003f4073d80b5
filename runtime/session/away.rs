//! Sends a stopped session to run on another machine, and takes in what comes back.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::launch::{passed_variables, users_home};
use super::spending::{Report, Spending};
use super::stopped::{Access, StoppedSession};
use super::{Session, bounds};
use crate::error::{Context, Error, Result};
use crate::policy::{Ceiling, Policy};
use crate::sandbox::{self, HomeSeed};
use crate::store::{Contents, Id, Object, Walk};
use crate::sys::fs::Owner;
use crate::sys::lock::Lock;
use crate::text::Text;
use crate::trace::{Chain, Head, Header, Lease, Record, Standing, TaskEvent, Writer};
use crate::workspace::git;

/// What a session takes from this machine besides its bundle. It holds secrets, so it never goes to a disk.
#[derive(Clone, Serialize, Deserialize)]
pub struct Luggage {
    pub(super) state: PathBuf,
    pub(super) ceilings: Vec<Ceiling>,
    pub(super) leases: Vec<Lease>,
    pub(super) secrets: BTreeMap<String, Text>,
    pub variables: Vec<(String, Text)>,
    /// A tar archive of what a session's `$HOME` starts with.
    pub(super) home: Text,
}

/// While it is held, nothing here can start or change the session, and the session counts as running under its ceilings.
pub struct Absence<'a> {
    session: &'a Session,
    holder: String,
    report: RefCell<Option<Report>>,
    header: Header,
    standing: Standing,
    head: Head,
    /// Under the ceilings as they were when it left.
    pub policy: Policy,
    /// They are an earlier run's, and have not been reset.
    pub has_old_leases: bool,
    leases: Vec<(Lease, Lock)>,
    _slots: Vec<UnixDatagram>,
    _stopped: StoppedSession<'a>,
}

impl Session {
    /// `holder` names where it goes. Its leases stay out until [`super::Home::take_back`].
    pub(crate) fn depart(&self, holder: &str, waiting: &dyn Fn(&str)) -> Result<Absence<'_>> {
        self.check_no_other_job(Some(holder))?;
        let (header, standing) = (self.header()?, self.standing()?);
        let policy = self.bounded(&header, &standing)?.policy;
        self.check_kept_out(&header, standing.tree, &policy)?;
        let has_old_leases = self.home.has_loans(holder);
        let leases = self.home.lend_away(&policy, &header.contract()?.leases, holder, waiting)?;
        let Access::Stopped(stopped) = self.access_for(Some(holder))? else {
            return Err(Error::new(format!("{} is running on this machine", self.name)));
        };
        let trace = stopped.writer()?;
        let (standing, head) = (trace.progress().standing.clone(), trace.signed_head()?);
        self.send_head(&self.sinks(&standing)?, &head)?;
        let _slots = super::slots::take_slots(&policy.ceilings)?;
        // Before the Job is made, so that there is never a pod that this machine does not know of.
        if self.away().is_none() {
            self.note_job(holder, None)?;
        }
        Ok(Absence {
            session: self,
            holder: holder.into(),
            report: self.last_report()?.into(),
            header,
            standing,
            head: Head::parse(&head)?,
            policy,
            has_old_leases,
            leases,
            _slots,
            _stopped: stopped,
        })
    }
}

impl Absence<'_> {
    /// The same for the same trace, limits and leases.
    pub fn identity(&self) -> Id {
        let leases: Vec<_> = self.leases.iter().map(|(lease, _)| lease).collect();
        Id::of_value(&(self.head.hash, self.policy.limits, leases))
    }

    /// Whether a pod has been told to begin, in this run or an earlier one.
    pub fn has_begun(&self) -> bool {
        self.report.borrow().is_some()
    }

    /// Whether a pod has begun, and has yet to say what it spent in all.
    pub fn awaits_report(&self) -> bool {
        self.report.borrow().as_ref().is_some_and(|report| !report.spending.is_final)
    }

    /// Comes before a pod is told to begin. From then on, it may have spent something.
    pub fn note_beginning(&self) -> Result<()> {
        if self.has_begun() {
            return Ok(());
        }
        self.note_spending(Spending::default())?;
        let path = self.session.away_path();
        let sync = |path: &Path| File::open(path)?.sync_all();
        sync(&path).and_then(|()| sync(&path.with_file_name(""))).context("cannot note the Job")
    }

    /// Keeps a pod's report, unless its final one is here already.
    pub fn note_spending(&self, spending: Spending) -> Result<()> {
        if self.has_begun() && !self.awaits_report() {
            return Ok(());
        }
        let report = Report { spending, heard: SystemTime::now() };
        self.session.note_job(&self.holder, Some(&report))?;
        self.report.replace(Some(report));
        Ok(())
    }

    /// The size of its workspace at the start.
    pub fn source_bytes(&self) -> Result<u64> {
        Ok(self.session.contents(&self.header)?.base.bytes())
    }

    /// As they are now.
    pub fn ceilings(&self) -> Result<Vec<Ceiling>> {
        bounds::ceilings(Some(&self.standing))
    }

    pub fn pack(&self) -> Result<File> {
        let mut bundle = self.session.scratch_file()?;
        self.session.write_bundle(&bundle, true)?;
        bundle.rewind().context("cannot read the bundle").map(|()| bundle)
    }

    pub fn luggage(&self) -> Result<Luggage> {
        let home = self.session.home();
        let (real, private) = (users_home()?, home.scratch_folder()?);
        let seed = HomeSeed::gather(&real, git::config::identity(&real, self.header.source.as_path()));
        sandbox::plant_home(private.path(), Some(&seed), &real, &self.policy, Owner(None))?;
        let mut archive = tar::Builder::new(Vec::new());
        let archived = archive.append_dir_all("", private.path()).and_then(|()| archive.into_inner());
        Ok(Luggage {
            state: home.root().into(),
            ceilings: self.ceilings()?,
            leases: self.leases.iter().map(|(lease, _)| lease.clone()).collect(),
            secrets: crate::egress::Settings::secrets(&self.policy)?,
            variables: passed_variables(&self.policy, false),
            home: Text(archived.context("cannot pack the files for $HOME")?),
        })
    }

    /// A file for [`Self::arrive`].
    pub fn inbox(&self) -> Result<File> {
        self.session.scratch_file()
    }

    /// Makes the bundle's trace the session's, once it is known to go on from the one that left, and signs it.
    pub fn arrive(&self, packed: File) -> Result<()> {
        let (session, home) = (self.session, self.session.home());
        let (bundle, store) = (home.unpack(packed, true)?, home.store());
        let _pin = store.pin().context("cannot lock the store")?;
        store.adopt(&bundle.session.home.store()).context("cannot store the session's files")?;
        let (returned, contents) = (bundle.session.trace_path(), session.contents(&self.header)?);
        let (mut walk, heads) = (Walk::new(&store), vec![self.head.clone(), bundle.manifest.head.clone()]);
        let chain = Chain::check(&returned, heads, |line| match line.seq < self.head.records {
            true => Ok(()),
            false => self.take_in(&line.record, &contents, &mut walk).map_err(|error| error.to_string()),
        })?;
        if let Some(fault) =
            chain.fault.map(|fault| fault.to_string()).or((!chain.is_sealed).then(|| "it has no seal".into()))
        {
            return Err(Error::new(format!("the trace that came back is not whole: {fault}")));
        }
        let lock = Lock::take(&returned).context("cannot lock the trace")?;
        let mut trace = Writer::open(&returned, lock, home.key_path())?;
        trace.amend([])?;
        let (path, head) = (session.trace_path(), |trace: &Path| trace.with_extension("head"));
        store
            .sync_file_system()
            .and_then(|()| store.sync_base(&self.header.base))
            .and_then(|()| std::fs::rename(&returned, &path))
            .and_then(|()| std::fs::rename(head(&returned), head(&path)))
            .and_then(|()| crate::sys::fs::remove_path(&session.away_path()))
            .and_then(|()| File::open(session.folder())?.sync_all())
            .context("cannot keep the trace that came back")?;
        session.hand_in_stopped(&trace)
    }

    /// This machine acts on a session's trace, so a record from elsewhere must not name any of its files.
    fn take_in(&self, record: &Record, contents: &Contents, walk: &mut Walk) -> io::Result<()> {
        let refuse = |what: &str| Err(io::Error::other(what.to_owned()));
        let (trees, blobs) = record.references();
        for tree in trees {
            walk.tree(tree, &mut |object| match object {
                Object::File { path, blob, size } if !contents.holds(path, blob, size)? => refuse("a file is missing"),
                _ => Ok(()),
            })?;
        }
        blobs.into_iter().try_for_each(|blob| contents.store.open(blob).map(drop))?;
        match record {
            Record::Session(_) | Record::Apply(_) | Record::Fork(_) => refuse("a pod can't write such a record"),
            Record::Ceilings { ceilings } => {
                let own: Vec<_> = self.policy.ceilings.iter().map(|ceiling| ceiling.path.clone()).collect();
                let is_own = |ceiling: &Ceiling| Ceiling::paths(&own).any(|path| path == ceiling.path.as_path());
                if ceilings.iter().all(is_own) { Ok(()) } else { refuse("it names a ceiling that was not sent") }
            }
            Record::Task(task) if let TaskEvent::Verified(verification) = &task.event => {
                let folder = self.session.folder().join("artifacts");
                for artifact in verification.checks.iter().flat_map(|check| &check.artifacts) {
                    let path = artifact.path.as_path();
                    if !path.strip_prefix(&folder).is_ok_and(|rest| Text::from(rest).is_plain_relative()) {
                        return refuse("it has an artifact outside the session's folder");
                    }
                    std::fs::create_dir_all(path.parent().unwrap_or(&folder))?;
                    io::copy(&mut contents.store.open(artifact.hash)?, &mut File::create(path)?)?;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
