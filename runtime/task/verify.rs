//! Runs every check on what a session would deliver, and records the result.

use std::path::Path;

use super::checks::Trial;
use super::review::review;
use crate::contract::{Bound, Check};
use crate::error::{Context, Result};
use crate::session::{Judgement, Session, StartOptions};
use crate::store::TreeId;
use crate::trace::{Checked, Header, TaskEvent, Verification};

pub fn verify(session: &Session, options: &StartOptions) -> Result<Judgement> {
    session.record_task(TaskEvent::Verified(examine(session, options)?), &options.via)?;
    judge(session)
}

/// [`verify`], without recording anything.
pub(super) fn examine(session: &Session, options: &StartOptions) -> Result<Verification> {
    session.save(options)?;
    let (header, standing) = (session.header()?, session.standing()?);
    let contract = header.contract()?;
    let changes = session.delivery(&header, header.tree, standing.tree)?.changes;
    let reviewed = review(contract, header.source.as_path(), &session.contents(&header)?, &changes)
        .context("cannot review the changes")?;
    let evidence = session.trace_path().with_file_name("artifacts").join(format!("step-{}", standing.step));
    let mut verification = Verification { step: standing.step, ..reviewed };
    if !contract.check.is_empty() {
        let (checks, trial) =
            run_checks(session, &header, Some(standing.tree), &contract.check, Some(&evidence), options)?;
        (verification.checks, verification.service_files) = (checks, trial.service_files(&changes)?);
    }
    Ok(verification)
}

/// The result for the work as it is now, without running anything.
pub fn judge(session: &Session) -> Result<Judgement> {
    session.judge(&session.header()?, &session.standing()?)
}

/// See [`Session::trial`] for `tree`. Also returns the trial that they ran in.
pub(super) fn run_checks(
    session: &Session,
    header: &Header,
    tree: Option<TreeId>,
    checks: &[Check],
    evidence: Option<&Path>,
    options: &StartOptions,
) -> Result<(Vec<Checked>, Trial)> {
    let is_relative =
        |check: &Check| check.min.iter().chain(&check.max).any(|bound| matches!(bound, Bound::Relative(_)));
    let mut at_start = vec![None; checks.len()];
    // Measured now, on the machine as it is now, and with that container gone before the next starts.
    if checks.iter().any(is_relative) {
        let mut trial = Trial::start(session, header, Some(header.tree), options)?;
        for (check, value) in checks.iter().zip(&mut at_start).filter(|(check, _)| is_relative(check)) {
            *value = trial.measure(check, &mut Vec::new())?.ok().and_then(|(value, _)| value);
        }
    }
    let mut trial = Trial::start(session, header, tree, options)?;
    let folder = |number: usize| evidence.map(|evidence| evidence.join(format!("check-{number}")));
    let results = (1..)
        .zip(checks)
        .zip(at_start)
        .map(|((number, check), at_start)| trial.check(check, at_start, folder(number).as_deref()))
        .collect::<Result<_>>()?;
    Ok((results, trial))
}
