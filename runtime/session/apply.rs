//! Bringing a session's work home.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::launch::caller;
use super::rewind::conflict_error;
use super::stopped::Access;
use super::{Home, Session, StartOptions};
use crate::error::{Context, Error, Result};
use crate::store::merge::{Edit, Present, TreeTarget, merge};
use crate::store::{ChangeKind, Contents, Time};
use crate::text::Text;
use crate::trace::{Apply, FileChange, Header, Record, Standing};
use crate::workspace::apply::{Hazard, Journal, SourceTarget, hazards};
use crate::workspace::{Delivery, git};

#[derive(Default)]
pub struct ApplyOptions {
    /// Ignored paths to bring too, relative to the source's root.
    pub include: Vec<Text>,
    pub dry_run: bool,
    /// Bring what earlier applies brought too, for a source that has lost it.
    pub again: bool,
    /// Apply a task that is not verified. With a branch, also replace one that has other commits.
    pub force: bool,
    /// The interface that asked, for the trace.
    pub via: String,
}

#[derive(Debug, Serialize)]
pub struct Applied {
    pub session: String,
    pub step: u64,
    pub dry_run: bool,
    pub changes: Vec<FileChange>,
    /// How many changes to ignored files were left out.
    pub ignored: usize,
    /// Changes that can't be brought: to hidden, excluded or protected files, or for a branch, inside a submodule.
    pub withheld: Vec<Text>,
    pub hazards: Vec<Hazard>,
    pub branch: Option<String>,
    pub commit: Option<String>,
    /// The protected path for whose sake the branch has one commit in place of the session's.
    pub squashed: Option<Text>,
}

/// What the journal keeps, so that an apply that was killed at the last moment still gets into the trace.
#[derive(Serialize, Deserialize)]
struct Receipt {
    session: String,
    apply: Apply,
}

impl Session {
    /// The header, if its source is a folder of this machine.
    pub(super) fn own_header(&self) -> Result<Header> {
        Some(self.header()?).filter(|header| !header.foreign).ok_or_else(|| {
            Error::new(format!("{} came from a bundle or an image, and has no source here to apply to", self.name))
                .hint(format!("`pinfold diff {}` prints a patch for `git apply`", self.name))
        })
    }

    /// Merges what is new since the last apply into the source as it is now.
    pub fn apply(&self, options: &ApplyOptions, start: &StartOptions) -> Result<Applied> {
        self.save(start)?;
        let header = self.own_header()?;
        let (source, name) = (header.source.as_path(), self.reference());
        let step = || format!("cannot apply {name} to {}", header.source);
        let journal = Journal::lock(&self.home.journals(), source).with_context(step)?;
        self.home.settle(&journal)?;
        let contents = self.contents(&header)?;
        let (store, _pin) = (&contents.store, contents.store.pin().with_context(step)?);
        let mut standing = self.standing()?;
        if options.again {
            standing.applied = header.tree;
        }
        let standing = self.finished(&header, standing, options, true)?;
        let delivery = self.chosen_delivery(&header, standing.applied, &standing, options)?;
        let (from, to) =
            (store.root_of(standing.applied).with_context(step)?, store.root_of(standing.tree).with_context(step)?);
        let target = SourceTarget::open(source).with_context(step)?;
        let merged = merge(&contents, &from, &to, &delivery.changes, &target).with_context(step)?;
        if !merged.conflicts.is_empty() {
            let hint = match header.from.as_ref().filter(|_| header.tree != header.base.tree) {
                Some(origin) => format!(
                    "{name} began with the work of {0}, which may need applying first: `pinfold apply {0}`",
                    origin.session
                ),
                None => format!(
                    "change either side and try again, or merge with git: `pinfold apply {name} --branch {name}`"
                ),
            };
            return Err(
                conflict_error(format!("{name} conflicts with the source as it is now"), merged.conflicts).hint(hint)
            );
        }
        let applied = Applied {
            changes: visible(&merged.edits),
            ..self.applied(&header, &contents, &standing, &delivery, options)
        };
        if options.dry_run || delivery.changes.is_empty() {
            return Ok(applied);
        }

        // The next apply starts from what has been delivered so far, whatever the source has made of it.
        let delivered = merge(&contents, &from, &to, &delivery.changes, &TreeTarget(&contents, &from))
            .and_then(|own| store.commit(&store.edited(&from, &own.overruled(store, &to)?, Time::default())?))
            .and_then(|tree| store.sync().map(|()| tree))
            .with_context(step)?;
        let apply = Apply {
            caller: caller(&options.via),
            step: standing.step,
            tree: delivered,
            branch: None,
            forced: options.force,
            changes: applied.changes.clone(),
        };
        let written =
            journal.write(&target, &contents, &merged.edits, &Receipt { session: self.name.to_string(), apply });
        let settled = self.home.settle(&journal);
        written
            .with_context(step)
            .map_err(|error| error.hint("the source is as it was, and the session keeps its changes"))?;
        settled.map(|()| applied)
    }

    /// The delivery from `from` on, with the ignored paths that were asked for.
    pub(super) fn chosen_delivery(
        &self,
        header: &Header,
        from: crate::store::TreeId,
        standing: &Standing,
        options: &ApplyOptions,
    ) -> Result<Delivery> {
        let header = &self.bounded(header, standing)?;
        let mut delivery = self.delivery(header, from, standing.tree)?;
        // It is protected from the agent, so any change to it is Pinfold's own.
        let features = header.task.as_ref().and_then(|task| task.features_path(header.source.as_path()));
        delivery.changes.extend(delivery.withheld.extract_if(.., |change| Some(&change.path) == features.as_ref()));
        let contents = self.contents(header)?;
        for path in &options.include {
            let is_within = |other: &Text| other.as_path().starts_with(path.as_path());
            let exists = || {
                contents
                    .store
                    .root_of(standing.tree)
                    .and_then(|root| contents.store.lookup(&root, path))
                    .is_ok_and(|entry| entry.is_some())
            };
            let is_barred = path.components().any(|part| part == b".git")
                || delivery.withheld.iter().any(|change| change.path == *path);
            if is_barred || !(delivery.ignored.iter().any(|change| is_within(&change.path)) || exists()) {
                return Err(Error::new(format!(
                    "--include {path}: the session has no ignored file there that can be applied"
                )));
            }
            delivery.changes.extend(delivery.ignored.extract_if(.., |change| is_within(&change.path)));
        }
        Ok(delivery)
    }

    pub(super) fn applied(
        &self,
        header: &Header,
        contents: &Contents,
        standing: &Standing,
        delivery: &Delivery,
        options: &ApplyOptions,
    ) -> Applied {
        let config = contents.read_file(&contents.base, &".git/config".into()).ok().flatten().unwrap_or_default();
        let config = String::from_utf8_lossy(&config);
        let hooks = git::config::settings(&config).filter(|setting| setting.is("core", "hookspath")).last();
        let hooks = hooks
            .map(|setting| Path::new(setting.value.trim_start_matches("./")))
            .map(|path| path.strip_prefix(header.source.as_path()).unwrap_or(path));
        Applied {
            session: self.name.to_string(),
            step: standing.step,
            dry_run: options.dry_run,
            changes: delivery.changes.iter().map(FileChange::from).collect(),
            ignored: delivery.ignored.len(),
            withheld: delivery.withheld.iter().map(|change| change.path.clone()).collect(),
            hazards: hazards(header.source.as_path(), hooks, &delivery.changes),
            branch: None,
            commit: None,
            squashed: None,
        }
    }

    /// Adds the record of an apply or of a task, whether the session is running or not.
    pub(super) fn amend(&self, record: Record) -> Result<()> {
        match self.access()? {
            Access::Running(mut client) => client.amend(record),
            Access::Stopped(stopped) => stopped.amend([record]).map(drop),
        }
    }
}

impl Home {
    /// Finishes or takes back the last write to a source, whether or not it was cut short.
    pub(super) fn settle(&self, journal: &Journal) -> Result<()> {
        let receipt: Option<Receipt> = journal.settle().context("cannot take back an apply that was cut short")?;
        if let Some((session, apply)) =
            receipt.and_then(|receipt| Some((self.exact_session(&receipt.session).ok()?, receipt.apply)))
            && session.look(false)?.0.applied != apply.tree
        {
            session.amend(Record::Apply(apply)).map_err(|error| {
                Error::new(format!("the changes were applied, but the trace does not say so yet: {error}"))
            })?;
        }
        journal.close().context("cannot remove the staging folder of an apply")
    }
}

/// The edits that a person would list: a folder only when nothing in it is listed.
fn visible(edits: &[Edit]) -> Vec<FileChange> {
    let parents: std::collections::HashSet<Text> = edits.iter().map(|edit| edit.path.parent()).collect();
    let describe = |edit: &Edit| {
        let is_implied = parents.contains(&edit.path);
        let before = edit.before.as_ref().filter(|before| !is_implied || !matches!(before, Present::Folder { .. }));
        let kind = match (before, edit.after.as_ref().filter(|after| !is_implied || after.folder().is_none())) {
            (None, None) => return None,
            (None, _) => ChangeKind::Added,
            (_, None) => ChangeKind::Deleted,
            _ => ChangeKind::Modified,
        };
        Some(FileChange { path: edit.path.clone(), kind })
    };
    edits.iter().filter_map(describe).collect()
}
