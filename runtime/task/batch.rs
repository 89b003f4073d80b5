//! Runs the tasks of a file. All that it knows of earlier runs is in their sessions' traces.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::time::Instant;

use serde::Serialize;

use super::attempts::{attempts, early_stop, go_on, is_finished};
use super::schedule::schedule;
use super::{judge, prepare, verify};
use crate::contract::{self, Contract};
use crate::error::{Context, Result};
use crate::session::{Home, Imports, Judgement, Session, SessionName, StartOptions, Started, TASK_KEY, name_beside};
use crate::store::Id;
use crate::text::Text;
use crate::trace::Verdict;

pub struct Batch<'a> {
    pub(super) home: &'a Home,
    pub tasks: Vec<Contract>,
    /// For each task, the indexes of those that it needs.
    pub(super) needs: Vec<Vec<usize>>,
    /// Of each policy, by what tasks call it.
    policies: HashMap<String, Id>,
    imports: Imports,
    pub(super) options: &'a (dyn Fn() -> StartOptions + Sync),
    /// `None` runs the tasks on this machine.
    pub elsewhere: Option<&'a dyn Elsewhere>,
}

/// Another place than this machine for tasks to run.
pub trait Elsewhere: Sync {
    /// The name of the image that they get there.
    fn image(&self) -> &str;
    /// Whether an earlier run left the task there.
    fn has_begun(&self, task: &Contract) -> bool;
    /// Runs the attempts of a stopped session's task, and returns the reasons that it has not passed.
    fn go_on(&self, task: &Contract, session: &Session, tell: &dyn Fn(&str)) -> Result<Vec<String>>;
    /// Removes what an earlier run left of a task that did not need [`Self::go_on`].
    fn let_go(&self, task: &Contract) -> Result<()>;
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Outcome {
    pub id: String,
    pub session: Option<String>,
    pub result: Verdict,
    pub reasons: Vec<String>,
    /// The end of what its `run` printed, if that failed or changed nothing.
    pub agent_output: Option<String>,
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
        Ok(Self { home, tasks, needs, policies, imports: Imports::default(), options, elsewhere: None })
    }

    /// `progress` hears what a task is doing, and then `None` with its outcome.
    pub fn run(&self, at_once: usize, progress: &(dyn Fn(&Outcome, Option<&str>) + Sync)) -> Vec<Outcome> {
        // These may hold leases that others would wait for, and count as running.
        let begun = (0..self.tasks.len()).filter(|&index| self.has_begun(&self.tasks[index]));
        let first = begun.flat_map(|index| self.all_needs(index).into_iter().chain([index])).collect();
        schedule(&self.needs, &first, at_once, |index, results| {
            let (task, began) = (&self.tasks[index], Instant::now());
            let mut outcome = Outcome { id: task.id.clone(), result: Verdict::Blocked, ..Outcome::default() };
            // One that passed had all of its own needs pass.
            let mut needs = self.needs[index].iter().filter_map(|&need| results[need].get());
            match needs.find(|need: &&Outcome| need.result != Verdict::Passed) {
                Some(need) => outcome.reasons.push(format!("it needs {}, which did not pass", need.id)),
                None => {
                    let earlier: Vec<&Outcome> =
                        self.all_needs(index).into_iter().filter_map(|need| results[need].get()).collect();
                    if let Err(error) = self.carry_out(task, &earlier, &mut outcome, progress) {
                        (outcome.result, outcome.reasons) = (Verdict::Blocked, vec![error.message]);
                    }
                }
            }
            outcome
                .reasons
                .extend(self.elsewhere.and_then(|place| place.let_go(task).err()).map(|error| error.message));
            outcome.seconds = began.elapsed().as_millis() as f64 / 1000.0;
            progress(&outcome, None);
            outcome
        })
    }

    fn has_begun(&self, task: &Contract) -> bool {
        self.elsewhere.is_some_and(|place| place.has_begun(task))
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
        let _only = self.home.lock_task(&task.id)?;
        let image = self.elsewhere.map(|place| place.image().into()).or((self.options)().image);
        let image = image.filter(|name| name != crate::image::HOST);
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
        let is_unprepared = |session: &mut Session| session.task_state().is_ok_and(|state| !state.is_prepared);
        if let Some(session) = found.take_if(|session| is_unprepared(session) && !session.owes_to_a_pod()) {
            session.remove(true)?;
        }
        if let Some(session) = &found {
            session.choose_for_task()?;
        }
        outcome.earlier =
            found.as_ref().map(|session| is_finished(task, session, &judge(session)?)).transpose()?.unwrap_or(false);
        let mut options = StartOptions {
            name: Some(name.parse()?),
            tied: true,
            imports: Some(self.imports.clone()),
            ..(self.options)().for_task(task.clone())
        };
        options.labels.insert(TASK_KEY.into(), key.clone());
        options.after = earlier
            .iter()
            .flat_map(|need| &need.session)
            .map(|name| self.home.exact_session(name))
            .collect::<Result<_>>()?;
        let tell = |doing: &str| progress(outcome, Some(doing));
        let (session, judgement) = match (found, self.elsewhere) {
            (Some(session), _) if outcome.earlier => {
                let judgement = judge(&session)?;
                let has_changed = judgement.result == Verdict::Unverified && !task.check.is_empty();
                let judgement = if has_changed { verify(&session, &options)? } else { judgement };
                (session, judgement)
            }
            (found, Some(place)) => {
                let session = found.map_or_else(|| self.home.register(&options), Ok)?;
                session.away().is_none().then(|| session.stop().and_then(|()| session.save(&options))).transpose()?;
                let reasons = place.go_on(task, &session, &tell)?;
                let judgement = Judgement { reasons, ..judge(&session)? };
                (session, judgement)
            }
            (Some(session), None) => {
                // It is this run's own, so that it stops if this run is killed.
                let judgement = session.stop().and_then(|()| go_on(&session, &options, &tell))?;
                (session, judgement)
            }
            (None, None) => {
                let Started { session, header, mut client } = self.home.launch(&options)?;
                prepare(&session, &header, &mut client, true)?;
                let judgement = attempts(task, &session, client, &options, &tell)?;
                (session, judgement)
            }
        };
        let standing = session.standing()?;
        outcome.attempts = standing.task.attempts.len();
        outcome.identity = Id::of_value(&(key, judgement.verification.digest));
        outcome.result = judgement.result;
        outcome.reasons = judgement.reasons;
        outcome.agent_output = judgement.agent_output;
        if matches!(outcome.result, Verdict::Failed | Verdict::Unverified) {
            outcome.reasons.extend(early_stop(task, &standing));
        }
        Ok(())
    }

    /// A task that has changed gets a session beside the old one, whose work may not have been applied.
    fn find(&self, task: &Contract, key: &str) -> (String, Option<Session>) {
        let (other_name, named) =
            (name_beside(&task.id, key), |name: &str| name.parse().ok().and_then(|name| self.home.existing(name)));
        let is_ours = |session: &Session| {
            session.header().is_ok_and(|header| header.labels.get(TASK_KEY).is_some_and(|label| label == key))
        };
        match (named(&task.id), named(&other_name)) {
            (Some(session), _) if is_ours(&session) => (task.id.clone(), Some(session)),
            (None, None) => (task.id.clone(), None),
            (_, other) => (other_name, other.filter(is_ours)),
        }
    }
}

/// The newest session of each task of a file that has run.
pub fn sessions_of(home: &Home, path: &Path) -> Result<Vec<Session>> {
    let mut headers: Vec<_> = home.sessions().into_iter().filter_map(|one| Some((one.header().ok()?, one))).collect();
    headers.sort_by_cached_key(|(header, session)| session.last_chosen(header));
    let batched = headers.into_iter().filter(|(header, _)| header.labels.contains_key(TASK_KEY));
    let mut newest: HashMap<_, _> =
        batched.filter_map(|(header, session)| header.task.map(|task| ((task.id, task.dir), session))).collect();
    let found: Vec<_> =
        contract::load(path)?.into_iter().filter_map(|task| newest.remove(&(task.id, task.dir))).collect();
    Some(found).filter(|found| !found.is_empty()).ok_or("none of its tasks has run").with_context(|| Text::from(path))
}
