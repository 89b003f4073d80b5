//! Runs checks in a container of their own.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use super::prepare;
use super::shell::{self, Ran, Setback};
use crate::contract::{Bound, Check};
use crate::error::{Context, Result};
use crate::session::{Session, StartOptions, Started};
use crate::store::{Change, Kind, TreeId};
use crate::text::Text;
use crate::trace::{Artifact, Checked, Header, Verdict};
use crate::workspace::Patterns;

const RETRY_AFTER: Duration = Duration::from_millis(200);

/// A session that is removed when it is dropped, with `setup` run and the services started.
pub struct Trial {
    started: Started,
    /// Why nothing can be checked in it.
    unready: Option<Setback>,
    /// The workspace just before the services started, if there are any.
    before_services: Option<TreeId>,
}

impl Drop for Trial {
    fn drop(&mut self) {
        if let Err(error) = self.started.session.remove(true) {
            tracing::warn!("{error}");
        }
    }
}

impl Trial {
    /// See [`Session::trial`].
    pub fn start(session: &Session, header: &Header, tree: Option<TreeId>, options: &StartOptions) -> Result<Self> {
        let mut trial = Self { started: session.trial(header, tree, options)?, unready: None, before_services: None };
        let (Started { session, client, .. }, contract) = (&mut trial.started, header.contract()?);
        trial.unready = prepare::setup(session, client, contract)?;
        if trial.unready.is_none() && !contract.service.is_empty() {
            trial.before_services = Some(session.standing()?.tree);
            trial.unready = prepare::start_services(session, client, contract, true)?;
        }
        Ok(trial)
    }

    /// Those of `changes` whose files have been written here since the services started, even with the same bytes.
    pub fn service_files(&self, changes: &[Change]) -> Result<BTreeSet<Text>> {
        let Some(before) = self.before_services else { return Ok(BTreeSet::new()) };
        let Started { session, header, .. } = &self.started;
        let (store, now) = (session.contents(header)?.store, session.standing()?.tree);
        let find = || {
            let (before, now, mut written) = (store.root_of(before)?, store.root_of(now)?, BTreeSet::new());
            for Change { path, .. } in changes {
                if store.lookup(&before, path)? != store.lookup(&now, path)? {
                    written.insert(path.clone());
                }
            }
            std::io::Result::Ok(written)
        };
        find().context("cannot read what the services wrote")
    }

    pub fn baseline(&mut self) -> Result<Checked> {
        let Started { session, header, client } = &mut self.started;
        let setback = self
            .unready
            .clone()
            .map_or_else(|| prepare::baseline(session, client, header.contract()?), |setback| Ok(Some(setback)))?;
        Ok(result_of("baseline", setback))
    }

    /// `at_start` is what it printed at step 0. Artifacts go beneath `evidence`.
    pub fn check(&mut self, check: &Check, at_start: Option<f64>, evidence: Option<&Path>) -> Result<Checked> {
        let (began, mut changed) = (Instant::now(), Vec::new());
        let mut checked = loop {
            let checked = match self.measure(check, &mut changed)? {
                Ok((value, output)) => {
                    let setback = value.and_then(|value| out_of_bounds(check, value, at_start));
                    Checked { value, output, ..result_of(&check.name, setback) }
                }
                Err(setback) => result_of(&check.name, Some(setback)),
            };
            if checked.result != Verdict::Failed
                || self.unready.is_some()
                || check.retry_for.is_none_or(|span| began.elapsed() >= span.0)
            {
                break checked;
            }
            std::thread::sleep(RETRY_AFTER);
        };
        if let Some(evidence) = evidence.filter(|_| !check.artifacts.is_empty()) {
            checked.artifacts = self.keep(check, changed, evidence)?;
        }
        Ok(checked)
    }

    /// Runs it `repeat` times. Returns the median of its numbers if it has a bound, and its last output.
    pub fn measure(
        &mut self,
        check: &Check,
        changed: &mut Vec<Text>,
    ) -> Result<Result<(Option<f64>, String), Setback>> {
        if let Some(setback) = &self.unready {
            return Ok(Err(setback.clone()));
        }
        let (mut numbers, mut output) = (Vec::new(), String::new());
        for _ in 0..check.repeat.unwrap_or(1) {
            let ran = shell::run(&mut self.started.client, shell::strict_request(&check.run, check.timeout))?;
            changed.extend(ran.answer.changes.iter().map(|change| change.path.clone()));
            if let Some(setback) = ran.setback(&self.started.session)? {
                return Ok(Err(setback));
            }
            let Ran { stdout, tail, .. } = ran;
            if check.min.is_some() || check.max.is_some() {
                let Some(number) = last_number(&stdout) else {
                    return Ok(Err(Setback {
                        verdict: Verdict::Failed,
                        reason: "its last line has no number, or one with a comma in it".into(),
                        output: tail,
                        output_hash: None,
                    }));
                };
                numbers.push(number);
            }
            output = tail;
        }
        numbers.sort_by(f64::total_cmp);
        let median = numbers.get(numbers.len() / 2).map(|upper| numbers[(numbers.len() - 1) / 2].midpoint(*upper));
        Ok(Ok((median, output)))
    }

    /// Only files that the check itself wrote are evidence.
    fn keep(&self, check: &Check, mut changed: Vec<Text>, evidence: &Path) -> Result<Vec<Artifact>> {
        let Started { session, header, .. } = &self.started;
        let (contents, tree) = (session.contents(header)?, session.standing()?.tree);
        changed.sort();
        changed.dedup();
        let kept = || -> std::io::Result<_> {
            let origin: Option<std::path::PathBuf> = crate::sys::pod::Given::Origin.read()?;
            let (patterns, root, mut kept) =
                (Patterns::new(&check.artifacts, header.source.as_path())?, contents.store.root_of(tree)?, Vec::new());
            for path in changed.iter().filter(|path| path.is_plain_relative() && patterns.cover(path, false)) {
                let Some(Kind::File { blob, size }) = contents.store.lookup(&root, path)?.map(|entry| entry.kind)
                else {
                    continue;
                };
                let copy = evidence.join(path.as_path());
                std::fs::create_dir_all(copy.parent().unwrap_or(evidence))?;
                std::io::copy(&mut contents.open(path, blob, size)?, &mut std::fs::File::create(&copy)?)?;
                let recorded = origin.as_ref().zip(copy.strip_prefix(session.home().root()).ok());
                let path = recorded.map_or(copy.clone(), |(origin, rest)| origin.join(rest));
                kept.push(Artifact { path: path.into(), hash: blob });
            }
            Ok(kept)
        };
        kept().context("cannot keep a check's artifacts")
    }
}

fn result_of(name: &str, setback: Option<Setback>) -> Checked {
    let passed = Checked { name: name.into(), result: Verdict::Passed, ..Checked::default() };
    setback.map_or(passed.clone(), |Setback { verdict, reason, output, output_hash }| Checked {
        result: verdict,
        reason: Some(reason),
        output,
        output_hash,
        ..passed
    })
}

fn out_of_bounds(check: &Check, value: f64, at_start: Option<f64>) -> Option<Setback> {
    let bounds = [
        (&check.min, "below the least", std::cmp::Ordering::Less),
        (&check.max, "above the most", std::cmp::Ordering::Greater),
    ];
    let (verdict, reason) = bounds.into_iter().find_map(|(bound, side, wrong)| {
        let limit = match bound.as_ref()? {
            Bound::Absolute(limit) => Some(*limit),
            relative => relative.share().zip(at_start).map(|(share, start)| share * start),
        };
        let Some(limit) = limit else {
            return Some((Verdict::Blocked, "it gave no number at step 0 to compare with".into()));
        };
        (value.partial_cmp(&limit) == Some(wrong))
            .then(|| (Verdict::Failed, format!("{value} is {side} allowed, {limit}")))
    })?;
    Some(Setback { verdict, reason, output: String::new(), output_hash: None })
}

/// The last number on the last line. `1,234` could be either of two, and so is none.
fn last_number(output: &str) -> Option<f64> {
    let mut words =
        output.trim_end().lines().next_back()?.rsplit(|letter: char| letter.is_whitespace() || "=:(".contains(letter));
    let word = words
        .find(|word| word.trim_start_matches(['-', '+', '.']).starts_with(|letter: char| letter.is_ascii_digit()))?;
    word.trim_end_matches(|letter: char| !letter.is_ascii_digit())
        .parse()
        .ok()
        .filter(|number: &f64| number.is_finite())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_number_is_the_last_on_the_last_line() {
        let read = ["warm-up 9\np95: 12.5ms\n", "score=-1e3", "3 runs, mean 40 %", "1,234", "7\ndone", "NaN"]
            .map(super::last_number);
        assert_eq!(read, [Some(12.5), Some(-1000.0), Some(40.0), None, None, None]);
    }
}
