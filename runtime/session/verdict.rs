//! Whether a task's work, as it is now, has passed.

use std::collections::HashSet;
use std::io::Read;

use serde::Serialize;

use super::launch::caller;
use super::{ApplyOptions, Session};
use crate::contract::{self, Check, Contract, Feature, LARGEST_FEATURES};
use crate::error::{Context, Error, Result};
use crate::store::merge::Edit;
use crate::store::{Change, Entry, Id, Kind, Time};
use crate::sys::fs;
use crate::text::{Text, last_line, some_of};
use crate::trace::{
    AgentEnding, Checked, Header, Record, Standing, TaskEvent, TaskRecord, TaskState, Verdict, Verification,
};

#[derive(Debug, Serialize)]
pub struct Judgement {
    pub session: String,
    pub passed: bool,
    pub result: Verdict,
    /// Why it has not passed.
    pub reasons: Vec<String>,
    /// The end of what the task's `run` printed, if that failed or changed nothing.
    pub agent_output: Option<String>,
    #[serde(flatten)]
    pub verification: Verification,
    pub features: Vec<Feature>,
}

/// The same for the same changes, whatever their times.
pub fn digest<'a>(changes: impl IntoIterator<Item = &'a Change>) -> Id {
    Id::of_value(
        &changes
            .into_iter()
            .map(|change| (&change.path, change.after.as_ref().map(Entry::content)))
            .collect::<Vec<_>>(),
    )
}

/// Why a delivery that holds no work has failed. `None` while no agent has ended and the checks don't say that it is done.
fn no_work(agent: Option<&AgentEnding>, verification: &Verification, has_set_up: bool) -> Option<String> {
    let checks = &verification.checks;
    let beyond = if has_set_up { " beyond empty folders, and what the set-up and the services wrote" } else { "" };
    let hint = "(`allow_empty = true` accepts that)";
    if let Some(agent) = agent {
        Some(format!("its agent changed nothing{beyond} {hint}{}", last_line(&agent.output)))
    } else if !checks.is_empty() && checks.iter().all(|check| check.result == Verdict::Passed) {
        Some(format!("nothing has been changed{beyond} {hint}"))
    } else {
        None
    }
}

/// The list of features as the source has it now. Like the rest of an apply, it follows no link.
fn read_in_source(header: &Header, path: &Text) -> std::io::Result<String> {
    let (file, _) = fs::open_file(fs::open_trusted_folder(header.source.as_path())?, path)?;
    std::io::read_to_string(file.take(LARGEST_FEATURES.0))
}

impl Header {
    pub fn contract(&self) -> Result<&Contract> {
        self.task.as_ref().ok_or_else(|| {
            Error::new(format!("{} has no task", self.session))
                .hint(format!("`pinfold fork {} --task FILE` gives its work one", self.session))
        })
    }
}

impl Session {
    pub fn record_task(&self, event: TaskEvent, via: &str) -> Result<()> {
        self.amend(Record::Task(TaskRecord { caller: caller(via), event }))
    }

    /// Whether a delivery holds a file that is neither as the task's set-up left it, nor one that its services write.
    pub(crate) fn has_work(&self, task: &TaskState, changes: &[Change]) -> Result<bool> {
        let (store, step) = (self.home.store(), "cannot read what the set-up wrote");
        let set_up = task.set_up.map(|tree| store.root_of(tree)).transpose().context(step)?;
        for change in changes {
            let is_folder = change.before.iter().chain(&change.after).all(|entry| entry.folder().is_some());
            if is_folder || task.verification.as_ref().is_some_and(|last| last.service_files.contains(&change.path)) {
                continue;
            }
            let Some(set_up) = &set_up else { return Ok(true) };
            let then = store.lookup(set_up, &change.path).context(step)?;
            if then.as_ref().map(Entry::content) != change.after.as_ref().map(Entry::content) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// From the last verification, if that was of what would be delivered now. It runs nothing.
    pub fn judge(&self, header: &Header, standing: &Standing) -> Result<Judgement> {
        let (contract, task) = (header.contract()?, &standing.task);
        let changes = self.delivery(header, header.tree, standing.tree)?.changes;
        let now = digest(&changes);
        let mut reasons = Vec::new();
        let current = task.verification.clone().filter(|last| last.digest == now);
        if contract.check.is_empty() {
            reasons.push((Verdict::Unverified, "the task has no checks".into()));
        } else if current.is_none() {
            reasons.push((Verdict::Unverified, "the checks have not run on the work as it is now".into()));
        }
        let unrun = |check: &Check| Checked { name: check.name.clone(), ..Checked::default() };
        let verification = current.unwrap_or_else(|| Verification {
            digest: now,
            step: standing.step,
            checks: contract.check.iter().map(unrun).collect(),
            ..Verification::default()
        });
        // Once someone has changed what the agent left, its ending says nothing about the work.
        let agent = task.agent.as_ref().filter(|ending| ending.digest == now);
        let agent_failure = if let Some(failure) = agent.and_then(|ending| ending.failure.as_ref()) {
            Some(format!("its agent: {failure}"))
        } else if contract.allow_empty || self.has_work(task, &changes)? {
            None
        } else {
            no_work(agent, &verification, !changes.is_empty())
        };
        reasons.extend(agent_failure.clone().map(|reason| (Verdict::Failed, reason)));
        reasons.extend(self.objections(header, task, &verification));

        let of_checks = verification.checks.iter().map(|check| check.result);
        let worst = reasons.iter().map(|(verdict, _)| *verdict).chain(of_checks).max().unwrap_or_default();
        let waits = task.blocked.is_some() || (header.is_planning(task) && task.plan_waits());
        let result = if waits { Verdict::Blocked } else { worst };
        Ok(Judgement {
            session: self.name.to_string(),
            passed: result == Verdict::Passed,
            result,
            reasons: task.blocked.iter().cloned().chain(reasons.into_iter().map(|(_, reason)| reason)).collect(),
            agent_output: agent_failure.and(agent).map(|ending| ending.output.clone()),
            features: self.judge_features(header, task, &verification)?,
            verification,
        })
    }

    /// What the checks, the scope and the approvals have against the work.
    fn objections(&self, header: &Header, task: &TaskState, verification: &Verification) -> Vec<(Verdict, String)> {
        let (name, mut reasons) = (self.reference(), Vec::new());
        for check in &verification.checks {
            if let Some(reason) = &check.reason {
                reasons.push((check.result, format!("{}: {reason}", check.name)));
            }
        }
        if !verification.out_of_scope.is_empty() {
            let paths = some_of(&verification.out_of_scope);
            reasons.push((Verdict::Failed, format!("changes outside the task's scope: {paths}")));
        }
        if !verification.harness.is_empty() && task.harness_waits().is_some() {
            let paths = some_of(&verification.harness);
            let reason = format!("changes to how tests run need a person's `pinfold approve {name}:harness`: {paths}");
            reasons.push((Verdict::Blocked, reason));
        }
        if header.is_planning(task) && task.plan_waits() {
            reasons.push((Verdict::Blocked, format!("the plan waits for `pinfold approve {name}:plan`")));
        } else if header.is_planning(task) {
            reasons.push((Verdict::Unverified, "no plan has been approved".into()));
        }
        reasons
    }

    fn judge_features(&self, header: &Header, task: &TaskState, verification: &Verification) -> Result<Vec<Feature>> {
        let Some((_, _, mut features)) = self.features(header)? else { return Ok(Vec::new()) };
        let passed = verification.checks.iter().filter(|check| check.result == Verdict::Passed);
        let passed: HashSet<_> = passed.map(|check| &check.name).collect();
        for (number, feature) in (1..).zip(&mut features) {
            if let Some(name) = &feature.check {
                feature.passes = passed.contains(name);
            } else if let Some(&step) = task.claims.get(&format!("{number}")) {
                (feature.passes, feature.claimed_at_step) = (true, Some(step));
            }
        }
        Ok(features)
    }

    /// The file's path and text at step 0, and its items.
    pub(super) fn features(&self, header: &Header) -> Result<Option<(Text, String, Vec<Feature>)>> {
        let Some((contract, path)) =
            header.task.as_ref().and_then(|task| Some((task, task.features_path(header.source.as_path())?)))
        else {
            return Ok(None);
        };
        let (contents, step) = (self.contents(header)?, || format!("cannot read the features in {path}"));
        let entry = contents.store.root_of(header.tree).and_then(|root| contents.store.lookup(&root, &path));
        let Some(entry) = entry.with_context(step)?.filter(|entry| matches!(entry.kind, Kind::File { .. })) else {
            return Err("there is no such file").with_context(step);
        };
        if entry.bytes() > LARGEST_FEATURES.0 {
            return Err(format!("it is larger than {LARGEST_FEATURES}")).with_context(step);
        }
        let text = String::from_utf8(contents.read(&path, &entry).with_context(step)?).with_context(step)?;
        let features = contract::read_features(&text).with_context(step)?;
        let checks: HashSet<_> = contract.check.iter().map(|check| &check.name).collect();
        match features.iter().filter_map(|feature| feature.check.as_ref()).find(|name| !checks.contains(name)) {
            Some(name) => Err(Error::new(format!("{}: the task has no check named `{name}`", step()))),
            None => Ok(Some((path, text, features))),
        }
    }

    /// Refuses a task that has not passed, short of `force`. Returns `standing` with `passes` written into its tree.
    pub(super) fn finished(
        &self,
        header: &Header,
        mut standing: Standing,
        options: &ApplyOptions,
        to_source: bool,
    ) -> Result<Standing> {
        if header.task.is_none() {
            return Ok(standing);
        }
        let Judgement { mut reasons, mut features, .. } = self.judge(header, &standing)?;
        reasons.extend(
            (!options.include.is_empty()).then(|| "no check has seen the ignored files that --include brings".into()),
        );
        let is_missing = |name: &&String| {
            to_source && self.home.exact_session(name).is_ok_and(|need| need.has_unapplied().unwrap_or(true))
        };
        reasons.extend(
            header
                .after
                .iter()
                .filter(is_missing)
                .map(|need| format!("it was checked with the work of {need}, which must be applied first")),
        );
        if !reasons.is_empty() && !options.force && !options.dry_run {
            return Err(Error::declined(format!("{} is not verified: {}", self.name, reasons.join("; "))).hint(
                format!(
                    "`pinfold verify {}` runs its checks; --force applies it anyway, and the trace says so",
                    self.reference()
                ),
            ));
        }
        let Some((path, mut text, at_start)) = self.features(header)? else { return Ok(standing) };
        // Other tasks may have ticked other items of the same list, even on the same line.
        let now = if to_source { read_in_source(header, &path).ok() } else { None };
        let descriptions =
            |list: &[Feature]| list.iter().map(|feature| feature.description.clone()).collect::<Vec<_>>();
        let now = now.and_then(|now| Some((contract::read_features(&now).ok()?, now)));
        if let Some((theirs, now)) = now.filter(|(theirs, _)| descriptions(theirs) == descriptions(&at_start)) {
            for ((ours, old), theirs) in features.iter_mut().zip(at_start).zip(theirs) {
                if ours.passes == old.passes && ours.check.is_none() {
                    *ours = theirs;
                }
            }
            text = now;
        }
        let (store, written) =
            (self.home.store(), contract::with_passes(&text, &features).context("cannot write the features")?);
        let with = |tree, text: &str| {
            let (root, kind) =
                (store.root_of(tree)?, Kind::File { blob: store.put(text.as_bytes())?, size: text.len() as u64 });
            let after = store.lookup(&store.root_of(header.tree)?, &path)?.map(|old| Entry { kind, ..old });
            store.commit(&store.edited(&root, &[Edit { path: path.clone(), before: None, after }], Time::now())?)
        };
        standing.applied = with(standing.applied, &text).context("cannot write the features")?;
        Ok(Standing { tree: with(standing.tree, &written).context("cannot write the features")?, ..standing })
    }

    fn has_unapplied(&self) -> Result<bool> {
        let standing = self.standing()?;
        Ok(!self.delivery(&self.header()?, standing.applied, standing.tree)?.changes.is_empty())
    }
}
