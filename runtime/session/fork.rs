//! New sessions that begin with another's workspace.

use std::collections::BTreeMap;

use super::launch::{Started, caller};
use super::spawn::Supervisor;
use super::{Session, StartOptions, bounds};
use crate::error::{Context, Error, Result};
use crate::policy::{Policy, Size, WorkspaceRules};
use crate::sandbox::User;
use crate::store::TreeId;
use crate::trace::{CallId, Fork, Header, Origin, Record, Writer, now};
use crate::trace::{Chain, Head};

/// The label of a session that Pinfold makes for a job of its own, and removes again.
pub(super) const SCRATCH: &str = "pinfold.scratch";

impl Session {
    /// [`Self::fork`], without a task's set-up.
    pub(crate) fn launch_fork(&self, step: Option<u64>, options: &StartOptions) -> Result<Started> {
        let supervisor = Supervisor::spawn(options, self.header()?.backend)?;
        self.save(options)?;
        let _pin = self.home.store().pin().context("cannot lock the store")?;
        let (mut header, standing) = (self.header()?, self.standing()?);
        let step = step.unwrap_or(standing.step);
        let ceilings = bounds::ceilings(Some(&standing))?;
        self.check_kept_out(&header, self.tree_at(step)?, &header.policy.clone().under(ceilings.clone()))?;
        if let Some(task) = &options.task {
            if !std::path::Path::new(&task.dir).starts_with(header.source.as_path()) {
                return Err(Error::new(format!("the task's `dir` must be inside {}", header.source)));
            }
            let (protect, old) = (&mut header.policy.workspace.protect, header.task.replace(task.clone()));
            for pattern in old.iter().flat_map(|old| &old.protect) {
                protect.iter().rposition(|other| other == pattern).map(|at| protect.remove(at));
            }
            bounds::bind_to_task(&mut header.policy, task)?;
            header.cwd = task.dir.as_str().into();
        }
        // The parent may be using the host's ports.
        header.publish.iter_mut().for_each(|published| published.host_port = 0);
        let claim = self.home.claim(options.name.clone(), self.name.as_str())?;
        (header.session, header.created) = (claim.name().to_string(), now());
        header.backend = options.backend.unwrap_or(header.backend);
        header.labels.remove(SCRATCH);
        header.labels.extend(options.labels.clone());

        let mut trace = claim.writer()?;
        trace.append(&Record::Session(Box::new(header.clone())))?;
        self.copy_history(step, &mut trace)?;
        let parent = Origin { session: self.name.to_string(), step };
        trace.append(&Record::Fork(Fork {
            caller: caller(&options.via),
            parent,
            ledger: standing.ledger,
            new_task: options.task.is_some(),
            meters: standing.meters,
        }))?;
        claim.launch(supervisor, header, ceilings, User::current()?, options)?.made_last()
    }

    /// Copies the steps up to `last`, each with its call and its processes.
    fn copy_history(&self, last: u64, to: &mut Writer) -> Result<()> {
        let mut open: BTreeMap<CallId, Vec<_>> = BTreeMap::new();
        let (trace, mut is_past) = (self.trace_path(), false);
        // The copy is signed anew, so the original's signatures are checked first.
        let chain = Chain::check(&trace, Head::beside(&trace)?.into_iter().collect(), |line| {
            is_past |= matches!(&line.record, Record::Step(step) if step.step > last);
            let earlier = match &line.record {
                _ if is_past => return Ok(()),
                Record::Step(step) => step.call.and_then(|call| open.remove(&call)).unwrap_or_default(),
                Record::Call(call) => {
                    open.insert(call.call, vec![line]);
                    return Ok(());
                }
                Record::Process(process) if let Some(lines) = open.get_mut(&process.call) => {
                    lines.push(line);
                    return Ok(());
                }
                Record::Session(_) | Record::Start(_) | Record::Stop(_) | Record::Summary(_) | Record::Meters(_) => {
                    return Ok(());
                }
                _ => Vec::new(),
            };
            let copied = earlier.into_iter().chain([line]).try_for_each(|line| to.append_at(line.time, &line.record));
            copied.map_err(|error| error.message)
        })?;
        chain
            .fault
            .map_or(Ok(()), |fault| Err(Error::declined(format!("cannot copy the trace of {}: {fault}", self.name))))
    }

    /// [`Self::start_from`], without a task's set-up.
    pub(crate) fn launch_from(&self, options: &StartOptions) -> Result<Started> {
        let supervisor = Supervisor::spawn(options, self.header()?.backend)?;
        self.save(options)?;
        let _pin = self.home.store().pin().context("cannot lock the store")?;
        let (parent, standing) = (self.header()?, self.standing()?);
        let mut policy = options.load_policy(Some(&standing))?;
        bounds::hide_secret_files(&mut policy, parent.source.as_path());
        self.check_kept_out(&parent, standing.tree, &policy)?;
        // What the first session was never shown must not be delivered over the source's own.
        let (theirs, ours) = (&parent.policy.workspace, policy.workspace.clone());
        policy.workspace = WorkspaceRules { readonly: ours.readonly, protect: ours.protect, ..theirs.clone() };
        policy.workspace.forbid.extend(
            [ours.forbid, ours.hide]
                .concat()
                .into_iter()
                .filter(|pattern| !theirs.hide.contains(pattern) && !theirs.forbid.contains(pattern)),
        );
        policy.workspace.exclude.extend(ours.exclude.into_iter().filter(|pattern| !theirs.exclude.contains(pattern)));
        let ceilings = policy.ceilings.clone();
        let cwd =
            match options.dir.as_ref().map(|dir| dir.canonicalize()).transpose().context("cannot use the folder")? {
                Some(dir) if !dir.starts_with(parent.source.as_path()) => {
                    return Err(Error::new(format!("--dir must be inside {}", parent.source)));
                }
                dir => dir.map_or(parent.cwd.clone(), Into::into),
            };
        let claim = self.home.claim(options.name.clone(), &String::from_utf8_lossy(parent.source.file_name()))?;
        let header = Header {
            session: claim.name().to_string(),
            created: now(),
            labels: options.labels.clone(),
            image: self.home.describe_image(
                self.home.choose_image(options, Some(&parent.image))?.as_ref(),
                parent.source.as_path(),
                &policy,
            )?,
            from: Some(Origin { session: self.name.to_string(), step: standing.step }),
            tree: standing.tree,
            cwd,
            policy,
            publish: options.publish.clone(),
            task: options.task.clone(),
            ..parent
        };
        claim.launch(supervisor, header, ceilings, User::current()?, options)?.made_last()
    }

    /// A session on `tree` in which any program may run that the ceilings allow.
    pub(super) fn scratch(&self, header: &Header, tree: TreeId, options: &StartOptions) -> Result<Started> {
        let supervisor = Supervisor::spawn(options, self.header()?.backend)?;
        let mut policy = Policy { filesystem: Default::default(), ..Policy::load("minimal")? };
        policy.allow("*", "pinfold")?;
        policy.limits.output = Size(0);
        let claim = self.home.claim(None, "scratch")?;
        let labels = [(SCRATCH.into(), self.name.to_string())].into();
        let header = Header {
            session: claim.name().to_string(),
            created: now(),
            labels,
            policy,
            tree,
            publish: Vec::new(),
            task: None,
            ..header.clone()
        };
        claim.launch(
            supervisor,
            header,
            bounds::ceilings(Some(&self.look(false)?.0))?,
            User::current()?,
            &StartOptions { tied: true, via: options.via.clone(), ..StartOptions::new("") },
        )
    }
}
