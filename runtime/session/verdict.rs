//! Whether a task's work, as it is now, has passed.

use serde::Serialize;

use super::launch::caller;
use super::{ApplyOptions, Session};
use crate::contract::{self, Contract, Feature};
use crate::error::{Context, Error, Result};
use crate::store::merge::Edit;
use crate::store::{Change, Entry, Id, Kind, Time};
use crate::text::{Text, some_of};
use crate::trace::{Checked, Header, Record, Standing, TaskEvent, TaskRecord, Verdict, Verification};

#[derive(Debug, Serialize)]
pub struct Judgement {
    pub session: String,
    pub passed: bool,
    pub result: Verdict,
    /// Why it has not passed.
    pub reasons: Vec<String>,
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

    /// From the last verification, if that was of what would be delivered now. It runs nothing.
    pub fn judge(&self, header: &Header, standing: &Standing) -> Result<Judgement> {
        let (contract, task, name) = (header.contract()?, &standing.task, &self.name);
        let now = digest(&self.delivery(header, header.tree, standing.tree)?.changes);
        let current = task.verification.clone().filter(|last| last.digest == now);
        let mut reasons = Vec::new();
        if contract.check.is_empty() {
            reasons.push((Verdict::Unverified, "the task has no checks".into()));
        } else if current.is_none() {
            reasons.push((Verdict::Unverified, "the checks have not run on the work as it is now".into()));
        }
        let unrun =
            || contract.check.iter().map(|check| Checked { name: check.name.clone(), ..Checked::default() }).collect();
        let verification = current.unwrap_or_else(|| Verification {
            digest: now,
            step: standing.step,
            checks: unrun(),
            ..Verification::default()
        });
        reasons.extend(
            verification
                .checks
                .iter()
                .filter_map(|check| Some((check.result, format!("{}: {}", check.name, check.reason.as_ref()?)))),
        );
        if !verification.out_of_scope.is_empty() {
            reasons.push((
                Verdict::Failed,
                format!("changes outside the task's scope: {}", some_of(&verification.out_of_scope)),
            ));
        }
        if !verification.harness.is_empty() && task.harness_waits().is_some() {
            reasons.push((
                Verdict::Blocked,
                format!(
                    "changes to how tests run need a person's `pinfold approve {name}:harness`: {}",
                    some_of(&verification.harness)
                ),
            ));
        }
        if header.is_planning(task) {
            let step = if task.plan_waits() {
                format!("the plan waits for `pinfold approve {name}:plan`")
            } else {
                "no plan has been approved".into()
            };
            reasons.push((if task.plan_waits() { Verdict::Blocked } else { Verdict::Unverified }, step));
        }
        let worst = reasons
            .iter()
            .map(|(verdict, _)| *verdict)
            .chain(verification.checks.iter().map(|check| check.result))
            .max()
            .unwrap_or_default();
        let result = if task.blocked.is_some() || (header.is_planning(task) && task.plan_waits()) {
            Verdict::Blocked
        } else {
            worst
        };
        let reasons = task.blocked.iter().cloned().chain(reasons.into_iter().map(|(_, reason)| reason)).collect();

        let mut features = self.features(header)?.map(|(_, _, features)| features).unwrap_or_default();
        for (number, feature) in (1..).zip(&mut features) {
            let claim = task.claims.get(&format!("{number}")).copied();
            match &feature.check {
                Some(name) => {
                    feature.passes =
                        verification.checks.iter().any(|check| check.name == *name && check.result == Verdict::Passed)
                }
                None if claim.is_some() => (feature.passes, feature.claimed_at_step) = (true, claim),
                None => {}
            }
        }
        Ok(Judgement {
            session: name.to_string(),
            passed: result == Verdict::Passed,
            result,
            reasons,
            verification,
            features,
        })
    }

    /// The file's path and text at step 0, and its items.
    pub(super) fn features(&self, header: &Header) -> Result<Option<(Text, String, Vec<Feature>)>> {
        let Some((contract, path)) =
            header.task.as_ref().and_then(|task| Some((task, task.features_path(header.source.as_path())?)))
        else {
            return Ok(None);
        };
        let (contents, step) = (self.contents(header)?, || format!("cannot read the features in {path}"));
        let bytes =
            contents.store.root_of(header.tree).and_then(|root| contents.read_file(&root, &path)).with_context(step)?;
        let text = String::from_utf8(bytes.ok_or("there is no such file").with_context(step)?).with_context(step)?;
        let features = contract::read_features(&text).with_context(step)?;
        match features
            .iter()
            .filter_map(|feature| feature.check.as_ref())
            .find(|name| contract.check.iter().all(|check| check.name != **name))
        {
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
            to_source && self.home.session(name).is_ok_and(|need| need.has_unapplied().unwrap_or(true))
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
                    self.name
                ),
            ));
        }
        let Some((path, mut text, at_start)) = self.features(header)? else { return Ok(standing) };
        // Other tasks may have ticked other items of the same list, even on the same line.
        let now = to_source.then(|| std::fs::read_to_string(header.source.join(&path).as_path()).ok()).flatten();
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
