//! Trees that hold only what sessions deliver, and short-lived sessions on them, in which checks run.

use std::collections::BTreeMap;

use super::fork::SCRATCH;
use super::launch::Started;
use super::rewind::conflict_error;
use super::spawn::Supervisor;
use super::{Session, StartOptions, bounds};
use crate::error::{Context, Result};
use crate::sandbox::User;
use crate::store::merge::{TreeTarget, merge};
use crate::store::{Contents, Time, TreeId};
use crate::trace::{Header, now};

impl Session {
    /// `onto`, a tree of `target`, with this session's delivery between two of its own trees merged in.
    pub(super) fn delivered_onto(
        &self,
        header: &Header,
        [from, to]: [TreeId; 2],
        target: &Contents,
        onto: TreeId,
    ) -> Result<TreeId> {
        let changes = self.delivery(header, from, to)?.changes;
        if changes.is_empty() {
            return Ok(onto);
        }
        let (contents, store, step) =
            (self.contents(header)?, &target.store, || format!("cannot merge the work of {}", self.name));
        let root = store.root_of(onto).with_context(step)?;
        let merged = store
            .root_of(from)
            .and_then(|from| merge(&contents, &from, &store.root_of(to)?, &changes, &TreeTarget(target, &root)));
        let mut merged = merged.with_context(step)?;
        if !merged.conflicts.is_empty() {
            return Err(conflict_error(
                format!("the work of {} conflicts with what came before it", self.name),
                merged.conflicts,
            ));
        }
        // As `apply` does, so that a backdated file can't hide behind an old build output.
        let now = Time::precisely_now();
        merged.edits.iter_mut().flat_map(|edit| &mut edit.after).for_each(|entry| entry.modified = now);
        store.edited(&root, &merged.edits, now).and_then(|root| store.commit(&root)).with_context(step)
    }

    /// A new session under this one's policy and task, with a new `$HOME`. Its workspace is the base with
    /// the delivery up to `tree`, or else the source as it is now with the work of `options.after`.
    pub fn trial(&self, header: &Header, tree: Option<TreeId>, options: &StartOptions) -> Result<Started> {
        let supervisor = Supervisor::spawn(options, self.header()?.backend)?;
        let _pin = self.home.store().pin().context("cannot lock the store")?;
        let (mut header, (standing, live)) = (header.clone(), self.look(false)?);
        match tree {
            Some(tree) => {
                header.tree =
                    self.delivered_onto(&header, [header.base.tree, tree], &self.contents(&header)?, header.base.tree)?
            }
            None => {
                (header.base, header.left_out) =
                    self.home.import(header.source.as_path(), &header.policy, &User::current()?, options)?;
                header.tree = self.home.combined(&header.base, header.source.as_path(), &options.after, false)?;
            }
        }
        let claim = self.home.claim(None, "scratch")?;
        (header.session, header.created, header.publish) = (claim.name().to_string(), now(), Vec::new());
        header.labels = BTreeMap::from([(SCRATCH.into(), self.name.to_string())]);
        // The checks are the contract's, so they don't spend what the agent was given.
        header.policy.budget = Default::default();
        header.task.iter_mut().for_each(|task| task.features = None);
        // A running session would otherwise wait for its own lease.
        let borrowed = live.and(standing.start.as_ref()).map(|start| start.leases.clone());
        let is_borrower = borrowed.as_ref().is_some_and(|leases| !leases.is_empty());
        let options = StartOptions {
            tied: true,
            via: options.via.clone(),
            view: options.view,
            borrowed,
            ..StartOptions::new("")
        };
        let started =
            claim.launch(supervisor, header, bounds::ceilings(Some(&standing))?, User::current()?, &options)?;
        if is_borrower {
            self.connect().inspect_err(|_| drop(started.session.remove(true)))?;
        }
        Ok(started)
    }
}

impl super::Home {
    /// The base with the work of each of `sessions` merged in, in order. Work on another source is passed over.
    /// Without `with_applied`, it is what applying them now would give.
    pub(super) fn combined(
        &self,
        base: &crate::store::Base,
        source: &std::path::Path,
        sessions: &[Session],
        with_applied: bool,
    ) -> Result<TreeId> {
        sessions.iter().try_fold(base.tree, |tree, session| {
            let (header, target) =
                (session.header()?, Contents::new(self.store(), base).context("cannot open the base")?);
            if header.source.as_path() != source {
                return Ok(tree);
            }
            let standing = session.standing()?;
            let since = |from| session.delivered_onto(&header, [from, standing.tree], &target, tree);
            // The source may have lost what was applied, or have moved on from it.
            if with_applied { since(header.tree).or_else(|_| since(standing.applied)) } else { since(standing.applied) }
        })
    }
}
