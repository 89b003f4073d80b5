//! Runs the tasks of a file. All that it knows of earlier runs is in their sessions' traces.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::time::Instant;

use serde::Serialize;

use super::schedule::schedule;
use super::{judge, prepare, shell, verify};
use crate::contract::{self, Contract};
use crate::error::{Context, Result};
use crate::policy::Tool;
use crate::session::{CallRequest, Client, Home, Imports, Judgement, Session, SessionName, StartOptions};
use crate::store::Id;
use crate::sys::lock::Lock;
use crate::text::{Text, some_of};
use crate::trace::{Standing, TaskEvent, Verdict, Verification};

/// The label that says which form of a task a session is for.
const KEY: &str = "pinfold.task";
/// Of what an agent is told about its last attempt. A variable can't hold much more.
const LONGEST_FAILURES: usize = 30_000;

pub struct Batch<'a> {
    pub(super) home: &'a Home,
    pub tasks: Vec<Contract>,
    /// For each task, the indexes of those that it needs.
    pub(super) needs: Vec<Vec<usize>>,
    /// Of each policy, by what tasks call it.
    policies: HashMap<String, Id>,
    imports: Imports,
    pub(super) options: &'a (dyn Fn() -> StartOptions + Sync),
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Outcome {
    pub id: String,
    pub session: Option<String>,
    pub result: Verdict,
    pub reasons: Vec<String>,
    pub attempts: usize,
    /// Whether it had finished in an earlier run.
    pub earlier: bool,
    pub seconds: f64,
    pub applied: bool,
    /// Of the task and its work, for those that need it.
    #[serde(skip)]
    identity: Id,
}

impl<'a> Batch<'a> {
    /// Finds every mistake in the file and its policies before anything starts. `options` must name the `pinfold` binary.
    pub fn load(home: &'a Home, path: &Path, options: &'a (dyn Fn() -> StartOptions + Sync)) -> Result<Self> {
        let (tasks, mut policies, mut checked) = (contract::load(path)?, HashMap::new(), BTreeSet::new());
        for task in &tasks {
            task.id.parse::<SessionName>()?;
            if checked.insert((&task.policy, &task.leases)) {
                let options = options().for_task(task.clone());
                let mut policy = options.load_policy(None).and_then(|_| options.own_policy())?;
                // Neither a new ceiling nor another task's paths are a reason to do finished work again.
                policy.workspace.protect.clear();
                policies.entry(task.policy.clone()).or_insert(Id::of_value(&policy));
            }
        }
        let index: HashMap<_, _> = tasks.iter().zip(0..).map(|(task, at)| (&task.id, at)).collect();
        let needs = tasks.iter().map(|task| task.needs.iter().map(|need| index[need]).collect()).collect();
        Ok(Self { home, tasks, needs, policies, imports: Imports::default(), options })
    }

    /// `progress` hears what a task is doing, and then `None` with its outcome.
    pub fn run(&self, at_once: usize, progress: &(dyn Fn(&Outcome, Option<&str>) + Sync)) -> Vec<Outcome> {
        schedule(&self.needs, at_once, |index, results| {
            let (task, began) = (&self.tasks[index], Instant::now());
            let mut outcome = Outcome { id: task.id.clone(), result: Verdict::Blocked, ..Outcome::default() };
            let earlier: Vec<&Outcome> =
                self.all_needs(index).into_iter().filter_map(|need| results[need].get()).collect();
            match earlier.iter().find(|need| need.result != Verdict::Passed) {
                Some(need) => outcome.reasons.push(format!("it needs {}, which did not pass", need.id)),
                None => {
                    if let Err(error) = self.carry_out(task, &earlier, &mut outcome, progress) {
                        (outcome.result, outcome.reasons) = (Verdict::Blocked, vec![error.message]);
                    }
                }
            }
            outcome.seconds = began.elapsed().as_millis() as f64 / 1000.0;
            progress(&outcome, None);
            outcome
        })
    }

    /// Those that a task needs, and those that they need, in order.
    pub(super) fn all_needs(&self, index: usize) -> BTreeSet<usize> {
        let (mut all, mut pending) = (BTreeSet::new(), self.needs[index].clone());
        while let Some(need) = pending.pop() {
            pending.extend(self.needs[need].iter().filter(|_| !all.contains(&need)));
            all.insert(need);
        }
        all
    }

    fn carry_out(
        &self,
        task: &Contract,
        earlier: &[&Outcome],
        outcome: &mut Outcome,
        progress: &dyn Fn(&Outcome, Option<&str>),
    ) -> Result<()> {
        progress(outcome, Some("starting"));
        let locks = self.home.root().join("tasks");
        let _only = std::fs::create_dir_all(&locks)
            .and_then(|()| Lock::take(&locks.join(&task.id)))
            .context("cannot lock the task")?;
        let image = (self.options)().image.filter(|name| name != crate::image::HOST);
        let key = format!(
            "{:.12}",
            Id::of_value(&(
                task,
                image.iter().fold(self.policies[&task.policy], |policy, image| Id::of_value(&(policy, image))),
                earlier.iter().map(|need| need.identity).collect::<Vec<_>>()
            ))
        );
        let (name, mut found) = self.find(task, &key);
        outcome.session = Some(name.clone());
        // One that never got past its baseline holds no work, and the source may have been mended since.
        if let Some(session) = found.take_if(|session| session.task_state().is_ok_and(|state| !state.is_prepared)) {
            session.remove(true)?;
        }
        outcome.earlier =
            found.as_ref().map(|session| is_finished(task, session, &judge(session)?)).transpose()?.unwrap_or(false);
        let mut options = StartOptions {
            name: Some(name.parse()?),
            tied: true,
            imports: Some(self.imports.clone()),
            ..(self.options)().for_task(task.clone())
        };
        options.labels.insert(KEY.into(), key.clone());
        options.after =
            earlier.iter().flat_map(|need| &need.session).map(|name| self.home.session(name)).collect::<Result<_>>()?;
        let (session, client) = match found {
            Some(session) if outcome.earlier => (session, None),
            Some(session) => {
                // It is this run's own, so that it stops if this run is killed.
                session.stop()?;
                let mut client = session.resume(&options)?;
                prepare(&session, &session.header()?, &mut client, false)?;
                (session, Some(client))
            }
            None => {
                let mut started = self.home.start(&options)?;
                prepare(&started.session, &started.header, &mut started.client, true)?;
                (started.session, Some(started.client))
            }
        };
        let judgement = match client {
            Some(client) => self.attempts(task, &session, client, &|doing| progress(outcome, Some(doing)))?,
            // A person has changed its work since.
            None if judge(&session)?.result == Verdict::Unverified && !task.check.is_empty() => {
                verify(&session, &(self.options)())?
            }
            None => judge(&session)?,
        };
        (outcome.attempts, outcome.identity) =
            (session.task_state()?.attempts.len(), Id::of_value(&(key, judgement.verification.digest)));
        (outcome.result, outcome.reasons) = (judgement.result, judgement.reasons);
        Ok(())
    }

    /// A task that has changed gets a session beside the old one, whose work may not have been applied.
    fn find(&self, task: &Contract, key: &str) -> (String, Option<Session>) {
        let (other_name, named) = (format!("{:.55}-{key:.8}", task.id), |name: &str| {
            name.parse().ok().and_then(|name| self.home.existing(name))
        });
        let is_ours = |session: &Session| {
            session.header().is_ok_and(|header| header.labels.get(KEY).is_some_and(|label| label == key))
        };
        match (named(&task.id), named(&other_name)) {
            (Some(session), _) if is_ours(&session) => (task.id.clone(), Some(session)),
            (None, None) => (task.id.clone(), None),
            (_, other) => (other_name, other.filter(is_ours)),
        }
    }

    fn attempts(
        &self,
        task: &Contract,
        session: &Session,
        mut client: Client,
        tell: &dyn Fn(&str),
    ) -> Result<Judgement> {
        let options = (self.options)();
        loop {
            let before = session.task_state()?;
            let attempt = before.attempts.len() + 1;
            tell(&format!("attempt {attempt}"));
            let mut mishap = None;
            if let Some(script) = &task.run {
                let failures = before.verification.as_ref().map(failures).unwrap_or_default();
                let env = [format!("PINFOLD_ATTEMPT={attempt}"), format!("PINFOLD_FAILURES={failures}")]
                    .map(|variable| Text(variable.into()));
                let ran = shell::run(
                    &mut client,
                    CallRequest { agent: true, env: env.into(), ..shell::request(script, None) },
                );
                let state = session.task_state()?;
                if state.blocked.is_some() || (state.plan_waits() && session.header()?.is_planning(&state)) {
                    return session.stop().and_then(|()| judge(session));
                }
                mishap = ran?.setback().map(|setback| setback.of("its agent").reason);
            }
            tell(&format!("verifying attempt {attempt}"));
            let mut judgement = verify(session, &options)?;
            // Times and counts differ from one run of the same failure to the next. A check's own number is progress.
            let words = failures(&judgement.verification).replace(|letter: char| letter.is_ascii_digit(), "");
            let values: Vec<_> = judgement.verification.checks.iter().map(|check| check.value).collect();
            let failure = (!judgement.passed).then(|| Id::of_value(&(words, values)));
            session.record_task(TaskEvent::Attempted { failure }, &options.via)?;
            if judgement.verification.checks.iter().any(|check| check.result == Verdict::Blocked) {
                session.record_task(TaskEvent::Blocked { reason: "a check could not run".into() }, &options.via)?;
                judgement = judge(session)?;
            }
            judgement.reasons.extend(mishap.filter(|_| !judgement.passed));
            if is_finished(task, session, &judgement)? {
                return client.stop(false).map(|_| judgement);
            }
        }
    }
}

/// The newest session of each task of a file that has run.
pub fn sessions_of(home: &Home, path: &Path) -> Result<Vec<Session>> {
    let mut headers: Vec<_> = home.sessions().into_iter().filter_map(|one| Some((one.header().ok()?, one))).collect();
    headers.sort_by(|(a, _), (b, _)| a.created.cmp(&b.created));
    let batched = headers.into_iter().filter(|(header, _)| header.labels.contains_key(KEY));
    let mut newest: HashMap<_, _> =
        batched.filter_map(|(header, session)| header.task.map(|task| ((task.id, task.dir), session))).collect();
    let found: Vec<_> =
        contract::load(path)?.into_iter().filter_map(|task| newest.remove(&(task.id, task.dir))).collect();
    Some(found).filter(|found| !found.is_empty()).ok_or("none of its tasks has run").with_context(|| Text::from(path))
}

/// Whether there is nothing more for the agent to do, short of something from a person.
fn is_finished(task: &Contract, session: &Session, judgement: &Judgement) -> Result<bool> {
    let Standing { task: state, ledger, .. } = session.standing()?;
    let is_spent = ledger.exhausted_for(Tool::Agent, "").is_some();
    let is_repeat = matches!(state.attempts[..], [.., before, last] if last.is_some() && before == last);
    let is_last =
        state.attempts.len() >= task.attempts.unwrap_or(1) as usize || task.run.is_none() || task.check.is_empty();
    Ok(match judgement.result {
        // A check that could not run is tried again once a person has lifted the block.
        Verdict::Blocked => {
            state.blocked.is_some()
                || judgement.verification.checks.iter().all(|check| check.result != Verdict::Blocked)
        }
        _ => !state.attempts.is_empty() && (judgement.passed || is_repeat || is_last || is_spent),
    })
}

fn failures(verification: &Verification) -> String {
    let checks = verification
        .checks
        .iter()
        .filter_map(|check| Some(format!("{}: {}\n{}\n", check.name, check.reason.as_ref()?, check.output)));
    let drift = Some(&verification.out_of_scope)
        .filter(|paths| !paths.is_empty())
        .map(|paths| format!("changes outside the task's scope: {}\n", some_of(paths)));
    drift
        .into_iter()
        .chain(checks)
        .collect::<String>()
        .chars()
        .filter(|&letter| letter != '\0')
        .take(LONGEST_FAILURES)
        .collect()
}
