//! A session, running or stopped, as its folder has it.

use std::os::unix::net::UnixStream;

use super::protocol::{Live, Postings};
use super::stopped::Access;
use super::{Client, Home, SessionName};
use crate::error::{Context, Error, Result};
use crate::store::{Contents, TreeId};
use crate::sys::lock::Lock;
use crate::sys::pod::Given;
use crate::trace::Steps;
use crate::trace::{self, Header, Posting, Reader, Record, Standing, StepView, Stream};
use crate::workspace::Delivery;

#[derive(Clone)]
pub struct Session {
    pub(super) home: Home,
    pub(super) name: SessionName,
}

impl Session {
    pub fn name(&self) -> &SessionName {
        &self.name
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    pub fn header(&self) -> Result<Header> {
        let mut header = trace::header(&self.trace_path())?;
        if self.home.is_unpacked() {
            (header.base.layers, header.foreign) = (Vec::new(), true);
        }
        if let Some(image) = Given::Image.read().context("cannot read what the pod's image has")? {
            (header.image, header.backend) = (image, trace::Backend::Native);
        }
        Ok(header)
    }

    /// Whether it has a `$HOME` here, which one that has only run in a pod does not.
    pub fn has_home(&self) -> bool {
        self.folders().home.exists()
    }

    /// Whether a pod has it, or it was charged for one whose trace never came back. A new session in its place would
    /// have the whole budget again.
    pub(crate) fn owes_to_a_pod(&self) -> bool {
        let was_charged = |standing: Standing| standing.ledger.spent.0.values().any(|&amount| amount > 0);
        let standing = Standing::read(&self.trace_path());
        self.away().is_some() || standing.is_ok_and(|standing| standing.start.is_none() && was_charged(standing))
    }

    /// Connects to the session, which must be running.
    pub fn connect(&self) -> Result<Client> {
        match self.access()? {
            Access::Running(client) => Ok(client),
            Access::Stopped(_) => Err(match trace::last_record(&self.trace_path()) {
                Some(Record::Stop(stop)) => stopped(&self.reference(), Some(&stop.reason)),
                _ => stopped(&self.reference(), None),
            }),
        }
    }

    /// Stops the session, if it is running, and waits until all that it stored is on disk.
    pub fn stop(&self) -> Result<()> {
        match self.access()? {
            // If it stopped or died by itself meanwhile, the second look finishes the job.
            Access::Running(client) => client.stop(true).map(drop).or_else(|error| match self.access()? {
                Access::Stopped(_) if !self.standing()?.unsaved => Ok(()),
                _ => Err(error),
            }),
            Access::Stopped(_) => Ok(()),
        }?;
        self.settle_with_sinks()
    }

    /// Where the session stands, with what background jobs have changed so far made a step.
    pub fn standing(&self) -> Result<Standing> {
        Ok(self.look(true)?.0)
    }

    pub fn task_state(&self) -> Result<trace::TaskState> {
        Ok(self.look(false)?.0.task)
    }

    /// The steps from 1 on.
    pub fn steps(&self) -> Result<Steps> {
        self.standing()?;
        Reader::open(&self.trace_path()).map(Steps::new)
    }

    /// Whether a supervisor, or some other command, has the trace open for writing.
    pub fn is_in_use(&self) -> bool {
        Lock::is_held(&self.trace_path())
    }

    pub fn step(&self, number: u64) -> Result<StepView> {
        let found = self.steps()?.find(|step| step.as_ref().map_or(true, |view| view.step.step == number));
        found.unwrap_or_else(|| Err(self.no_such_step(number)))
    }

    /// The workspace as it was after a step.
    pub fn tree_at(&self, number: u64) -> Result<TreeId> {
        if number == 0 { Ok(self.header()?.tree) } else { Ok(self.step_record(number)?.tree) }
    }

    /// The workspace after two steps. Without `to`, the second is as it is now.
    pub fn trees(&self, from: u64, to: Option<u64>) -> Result<(TreeId, TreeId)> {
        let to = to.map_or_else(|| Ok(self.standing()?.tree), |step| self.tree_at(step))?;
        Ok((self.tree_at(from)?, to))
    }

    /// Quicker than [`Self::step`], and without the call and its processes.
    pub fn step_record(&self, number: u64) -> Result<trace::Step> {
        // Bisecting trusts the order and the layout of the records.
        if self.home.is_unpacked() {
            return Ok(self.step(number)?.step);
        }
        let find = || trace::find_step(&self.trace_path(), number).context("cannot read the trace");
        match find()? {
            Some(step) => Ok(step),
            None => Err(self.no_such_step(number)),
        }
    }

    fn no_such_step(&self, number: u64) -> Error {
        self.look(false).map_or_else(
            |error| error,
            |(standing, _)| Error::new(format!("{} has no step {number}; its last is {}", self.name, standing.step)),
        )
    }

    pub fn contents(&self, header: &Header) -> Result<Contents> {
        Contents::new(self.home.store(), &header.base).context("cannot open the session's base")
    }

    /// What the session delivers between two of its trees.
    pub fn delivery(&self, header: &Header, from: TreeId, to: TreeId) -> Result<Delivery> {
        if from == to {
            return Ok(Delivery::default());
        }
        Delivery::between(&self.contents(header)?, header, from, to).context("cannot compare the session's trees")
    }

    /// What was kept of a stream, with a line where bytes were dropped.
    pub fn stream(&self, stream: Option<Stream>) -> Result<Vec<u8>> {
        let Some(stream) = stream else { return Ok(Vec::new()) };
        Ok(Stream::mark_gap(stream.head, stream.dropped, self.blob(stream.blob)?))
    }

    pub fn blob(&self, id: crate::store::Id) -> Result<Vec<u8>> {
        self.home.store().read(id).context("cannot read the store")
    }

    pub(crate) fn budget_left(&self) -> Result<crate::policy::Amounts> {
        Ok(self.look(false)?.0.ledger.left())
    }

    /// Spends from budgets, or with `extends`, adds to them. Amounts are `(name, amount)` as a person writes them.
    pub fn post(&self, extends: bool, amounts: &[(String, String)], via: &str) -> Result<Standing> {
        let standing = self.look(false)?.0;
        let read = |(name, amount): &(String, String)| {
            let account = standing.ledger.budget.find(name)?;
            if !extends && !matches!(account, crate::policy::Account::Counter(_)) {
                return Err(Error::new(format!("`{name}` is counted by Pinfold itself; only counters can be charged")));
            }
            let amount = account.parse_amount(amount)?;
            extends.then(|| super::bounds::check_extension(&standing, &account, amount)).transpose()?;
            Ok((account, amount))
        };
        let postings = Postings { extends, amounts: amounts.iter().map(read).collect::<Result<_>>()?, via: via.into() };
        match self.access()? {
            Access::Running(mut client) => client.post(postings),
            Access::Stopped(stopped) => stopped.amend(postings.records(super::launch::caller(via))),
        }
    }

    pub(super) fn look(&self, settle: bool) -> Result<(Standing, Option<Live>)> {
        // The second try is for a supervisor that stops while it is being asked.
        let mut tries = 0;
        loop {
            tries += 1;
            match self.reach()?.map(|mut client| client.standing(settle)) {
                Some(Ok(live)) => return Ok((live.standing.clone(), Some(live))),
                Some(Err(error)) if tries == 2 => return Err(error),
                Some(Err(_)) => {}
                // The totals in a bundle's last record name a tree that no audit has looked at.
                None if self.home.is_unpacked() => return Ok((Standing::sum(&self.trace_path())?, None)),
                None => return Ok((Standing::read(&self.trace_path())?, None)),
            }
        }
    }

    /// For readers, who need not wait for a stopped session's supervisor to finish tidying up.
    pub(super) fn reach(&self) -> Result<Option<Client>> {
        if self.home.is_unpacked() {
            return Ok(None);
        }
        if let Some(client) = self.try_connect() {
            return Ok(Some(client));
        }
        if Standing::at_stop(&self.trace_path()).is_some() && Lock::is_held(&self.trace_path()) {
            return Ok(None);
        }
        match self.access() {
            Ok(Access::Running(client)) => Ok(Some(client)),
            Ok(Access::Stopped(_)) => Ok(None),
            // A session that is in a pod can be read, as it was when it left.
            Err(_) if self.away().is_some() => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) fn try_connect(&self) -> Option<Client> {
        self.at_socket(UnixStream::connect).ok().map(|socket| Client::new(self.name.clone(), socket))
    }
}

pub(super) fn stopped(name: &impl std::fmt::Display, reason: Option<&str>) -> Error {
    let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
    Error::new(format!("the session {name} is stopped{reason}"))
        .hint(format!("`pinfold resume {name}` starts it again"))
}

impl Postings {
    pub(super) fn records(self, caller: trace::Caller) -> impl Iterator<Item = Record> {
        self.amounts.into_iter().map(move |(account, amount)| {
            let posting = Posting { account, amount, caller: Some(caller.clone()), call: None };
            if self.extends { Record::Extend(posting) } else { Record::Charge(posting) }
        })
    }
}
