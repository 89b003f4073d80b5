//! `batch --apply`: only work that passes together reaches the source.

use super::verify::run_checks;
use super::{Batch, Outcome};
use crate::contract::Contract;
use crate::error::{Error, Result};
use crate::session::{ApplyOptions, Imports, Session, StartOptions};
use crate::store::Id;
use crate::trace::Verdict;

impl Batch<'_> {
    /// Applies the passed tasks in order, leaving out each that conflicts or that breaks a check of another.
    pub fn apply(&self, outcomes: &mut [Outcome]) -> Result<()> {
        let passed = outcomes.iter().enumerate().filter(|(_, outcome)| outcome.result == Verdict::Passed);
        let passed: Vec<_> = passed
            .map(|(index, outcome)| {
                Ok((index, self.home.exact_session(outcome.session.as_deref().unwrap_or_default())?))
            })
            .collect::<Result<_>>()?;
        let imports = Imports::default();
        // Usually all of them pass together, which takes one round of checks and not one for each.
        let mut chosen = passed.clone();
        if self.check_together(&chosen, &imports).is_err() {
            chosen.clear();
            for candidate in passed {
                let index = candidate.0;
                let is_needed = |&need: &usize| chosen.iter().any(|(other, _)| *other == need);
                let has_needs = self.needs[index].iter().all(is_needed);
                chosen.push(candidate);
                let checked = if has_needs {
                    self.check_together(&chosen, &imports)
                } else {
                    Err(Error::new("a task that it needs was not applied"))
                };
                if let Err(error) = checked {
                    chosen.pop();
                    outcomes[index].reasons.push(format!("not applied: {error}"));
                }
            }
        }
        let options = (self.options)();
        // What follows a failure was checked together with it.
        let mut applied = Ok(());
        for (index, session) in chosen {
            let apply = ApplyOptions { via: options.via.clone(), ..ApplyOptions::default() };
            applied = applied.and_then(|()| session.apply(&apply, &options).map(drop));
            outcomes[index].applied = applied.is_ok();
            outcomes[index].reasons.extend(applied.as_ref().err().map(|error| format!("not applied: {error}")));
        }
        Ok(())
    }

    /// Runs the checks of each task on the source with the work of all of them.
    fn check_together(&self, tasks: &[(usize, Session)], imports: &Imports) -> Result<()> {
        let after = tasks.iter().map(|(_, session)| session.clone()).collect();
        let (options, mut seen) = (
            StartOptions { after, imports: Some(imports.clone()), ..(self.options)() },
            std::collections::HashSet::new(),
        );
        for (index, session) in tasks.iter().rev() {
            let task = &self.tasks[*index];
            if seen.insert(what_is_checked(task)) {
                let (checks, _) = run_checks(session, &session.header()?, None, &task.check, None, &options)?;
                if let Some(check) = checks.into_iter().find(|check| check.result != Verdict::Passed) {
                    return Err(Error::new(format!(
                        "merged, it fails the check {} of {}: {}",
                        check.name,
                        task.id,
                        check.reason.unwrap_or_default()
                    )));
                }
            }
        }
        Ok(())
    }
}

/// The same for tasks whose checks need run only once. Those that are written alike can still differ by their variables.
fn what_is_checked(task: &Contract) -> Id {
    let written =
        serde_json::json!([task.dir, task.policy, task.leases, task.setup, task.service, task.check]).to_string();
    let id = if written.contains("PINFOLD_") { task.id.as_str() } else { "" };
    Id::of_value(&(&written, id))
}
