//! Runs a recorded session's calls again, and compares what they do.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Serialize;

use super::{Evidence, noise};
use crate::error::{Context, Result};
use crate::policy::{Account, Limits, Policy, Size, Span, Tool};
use crate::session::{Action, CallRequest, Event, Home, Session, StartOptions, Started, Terminal};
use crate::store::{Change, Contents, Pin, patch};
use crate::text::{Text, clipped, name_of, some_of};
use crate::trace::{Asked, CallId, Header, Outcome, Step, StepView, Steps};

/// Of one difference.
const LONGEST_DIFF: usize = 64 << 10;

/// Between two calls, while a job runs.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct ReplayOptions {
    /// In place of the recorded one. It may grant hosts and paths, which a recorded one never does.
    pub policy: Option<Policy>,
    /// The last step to run. The session is then left running.
    pub until: Option<u64>,
    /// Whether differences in ignored files count.
    pub strict: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Likeness {
    Same,
    /// It differs only in what is expected to.
    Noise,
    /// It could not be run as it was, or not compared.
    Skipped,
    Diverged,
}

#[derive(Debug, Serialize)]
pub struct Replayed {
    pub step: u64,
    pub call: String,
    pub result: Likeness,
    /// Why it was skipped.
    pub reason: Option<&'static str>,
    pub differences: Vec<Difference>,
    pub noise: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Difference {
    /// `exit`, `programs`, `files`, `stdout` or `stderr`.
    pub what: &'static str,
    /// From what was recorded to what happened now.
    pub diff: String,
}

/// Yields each step as it is replayed.
pub struct Replay<'a> {
    recorded: &'a Session,
    header: Header,
    steps: Steps,
    options: ReplayOptions,
    copy: Started,
    copy_steps: Steps,
    contents: Contents,
    /// The copy's job for each recorded one.
    jobs: BTreeMap<CallId, CallId>,
    /// The last recorded step, and the wall clock at the end of the last call.
    last: Option<(Step, u64)>,
    _pin: Pin,
}

impl<'a> Replay<'a> {
    /// A bundle must have been opened with [`Evidence::open`].
    pub fn start(home: &Home, evidence: &'a Evidence, mut options: ReplayOptions, start: StartOptions) -> Result<Self> {
        let recorded = evidence.session();
        let (header, standing) = (recorded.header()?, recorded.standing()?);
        options.until.map(|step| recorded.tree_at(step)).transpose()?;
        let (settings, git_identity) =
            standing.start.map(|start| (start.settings, start.git_identity)).unwrap_or_default();
        let mut policy = match options.policy.take() {
            Some(policy) => policy,
            None => {
                let mut policy = without_grants(&header, evidence.bundle().is_none())?;
                policy.budget = standing.ledger.budget;
                policy.budget.0.retain(|account, _| matches!(account, Account::Command(_)));
                policy
            }
        };
        for (name, value) in settings {
            policy.env.set.entry(name).or_insert_with(|| value.lossy().into_owned());
        }
        let git_identity = Some(git_identity).filter(|text| !text.is_empty());
        let start = StartOptions { tied: options.until.is_none(), git_identity, ..start };
        let (copy, pin) = home.start_replica(recorded, policy, &start)?;
        let (steps, copy_steps, contents) =
            (recorded.steps()?, copy.session.steps()?, copy.session.contents(&copy.header)?);
        Ok(Self {
            recorded,
            header,
            steps,
            options,
            copy,
            copy_steps,
            contents,
            jobs: BTreeMap::new(),
            last: None,
            _pin: pin,
        })
    }

    /// The session that is left running, if one was asked for.
    pub fn live_session(&self) -> Option<&Session> {
        self.options.until.map(|_| &self.copy.session)
    }

    fn replay(&mut self, old: &StepView) -> Result<Replayed> {
        let (step, call) = (old.step.step, old.title());
        let mut replayed =
            Replayed { step, call, result: Likeness::Same, reason: None, differences: Vec::new(), noise: Vec::new() };
        let mut content = None;
        match self.request(old) {
            Err(reason) => replayed.reason = reason,
            Ok(request) => {
                let new = self.run(old, request)?;
                self.compare(old, &new, &mut replayed)?;
                replayed.reason = excuse(old, &new).filter(|_| !replayed.differences.is_empty());
                if new.step.ending.outcome == Outcome::Running && old.step.ending.outcome == Outcome::Running {
                    replayed.reason = Some("it was started again as a job, whose results are not compared");
                }
                content = Some(new.step.content);
            }
        }
        replayed.result = match &replayed {
            Replayed { reason: Some(_), .. } => Likeness::Skipped,
            Replayed { differences, .. } if !differences.is_empty() => Likeness::Diverged,
            Replayed { noise, .. } if !noise.is_empty() => Likeness::Noise,
            _ => Likeness::Same,
        };
        // The recorded times come back too, for what builds on them, unless a job may have a file open.
        let is_busy = !self.jobs.is_empty() && content == Some(old.step.content);
        if !is_busy && self.copy_steps.progress().standing.tree != old.step.tree {
            self.copy.client.restore(step, old.step.tree)?;
            self.copy_steps.by_ref().try_for_each(|view| view.map(drop))?;
        }
        let last_call =
            self.last.take().filter(|_| content.is_none()).map_or(old.step.meters.wall_ms, |(_, clock)| clock);
        self.last = Some((old.step.clone(), last_call));
        Ok(replayed)
    }

    /// The call to make, or why there is none. A rollback needs no reason.
    fn request(&self, old: &StepView) -> Result<CallRequest, Option<&'static str>> {
        let (step, argv) = (&old.step, &old.argv);
        let action = match (step.tool, &argv[..]) {
            (Tool::Rollback | Tool::Undo, _) => return Err(None),
            (Tool::Background, _) => return Err(Some("it happened between calls")),
            (Tool::Agent, _) => return Err(Some("an agent is not run again; its commands are")),
            _ if step.ending.outcome == Outcome::Interrupted => return Err(Some("it was interrupted")),
            _ if step.ending.outcome == Outcome::OverBudget => return Err(Some("the budget refused or ended it")),
            _ if step.streams.stdin.is_some_and(|input| input.dropped > 0) => {
                return Err(Some("only part of its input was kept"));
            }
            (Tool::Read, [path]) => Action::Read(path.clone()),
            (Tool::Write, [path]) => Action::Write(path.clone()),
            (Tool::Edit, [path, old, new, all @ ..]) => {
                Action::Edit { path: path.clone(), old: old.clone(), new: new.clone(), all: !all.is_empty() }
            }
            _ => Action::Exec(argv.clone()),
        };
        let call = old.request.as_ref().ok_or(Some("its call was not recorded"))?;
        // A program may wait in vain for what is not replayed, such as input that was typed unseen.
        let patience = Span(Duration::from_secs(30) + Duration::from_millis(step.duration_ms as u32 as u64) * 10);
        let request = CallRequest {
            cwd: Some(call.cwd.clone()),
            env: call.env.clone(),
            timeout: call.timeout.into_iter().chain((!call.background).then_some(patience)).min(),
            background: call.background,
            terminal: call.terminal.then_some(Terminal {
                rows: 24,
                columns: 80,
                with_stderr: step.streams.stderr.is_none(),
            }),
            merge_output: call.merged_output,
            via: "replay".into(),
            ..CallRequest::new(action)
        };
        request.check().map(|()| request).map_err(|_| Some("it is not a call that can be made"))
    }

    fn run(&mut self, old: &StepView, request: CallRequest) -> Result<StepView> {
        let is_ended = |job: &CallId, _: &mut CallId| !old.jobs_before.contains(job);
        for (_, job) in self.jobs.extract_if(.., is_ended) {
            // It may have ended by itself.
            let _ = self.copy.client.kill_job(job);
        }
        self.catch_up(old)?;
        let (input, Started { session, header, client }) =
            (self.recorded.stream(old.step.streams.stdin)?, &mut self.copy);
        let answer = client.call_with(request, &input, |event| {
            if let Event::Asking(asked) = event {
                let note = Some("as it was answered in the recording".into());
                let _ = session.home().answer(&asked.id, was_approved(old, &asked, header), false, note, "replay");
            }
        })?;
        self.jobs.extend(old.step.call.filter(|_| answer.has_job).map(|job| (job, answer.call)));
        let new = self.copy_steps.find(|view| view.as_ref().map_or(true, |view| view.step.step == answer.step));
        new.ok_or("it has no step").context("cannot read the replayed call")?
    }

    /// Gives the jobs the time that they had before this call, and takes back what they wrote meanwhile.
    fn catch_up(&mut self, old: &StepView) -> Result<()> {
        let Some((before, last_call)) = self.last.as_ref().filter(|_| !self.jobs.is_empty()) else { return Ok(()) };
        let began = old.step.meters.wall_ms.saturating_sub(old.step.duration_ms as u64);
        std::thread::sleep(Duration::from_millis(began.saturating_sub(*last_call)).min(LONGEST_PAUSE));
        self.copy.session.standing()?;
        if self.copy_steps.by_ref().last().transpose()?.is_some_and(|now| now.step.content != before.content) {
            self.copy.client.restore(before.step, before.tree)?;
        }
        Ok(())
    }

    fn compare(&self, old: &StepView, new: &StepView, into: &mut Replayed) -> Result<()> {
        let mut differ = |what, before: &str, after: &str| {
            let mut diff = Vec::new();
            let _ = patch::write_hunks(&mut diff, before.as_bytes(), after.as_bytes());
            into.differences.push(Difference { what, diff: clipped(&diff, LONGEST_DIFF) });
        };
        let [then, now] = [old, new].map(|view| format!("{}\n", view.step.ending));
        if then != now {
            differ("exit", &then, &now);
        }
        let [then, now] = [old, new].map(programs);
        // How far a job has got when its call ends is a matter of timing.
        if then != now && !old.step.has_job {
            differ("programs", &then, &now);
        }
        let has_commits = old.processes.iter().any(|process| process.exe.file_name().starts_with(b"git"));
        let streams = |view: &StepView| [("stdout", view.step.streams.stdout), ("stderr", view.step.streams.stderr)];
        // What an agent's commands print goes to the agent, and is not recorded with them.
        let has_output = old.request.as_ref().is_some_and(|call| call.agent.is_none());
        for ((what, then), (_, now)) in streams(old).into_iter().zip(streams(new)) {
            if !has_output || then == now {
                continue;
            }
            let (then, now) = (self.recorded.stream(then)?, self.copy.session.stream(now)?);
            if noise::essence(&then, &self.header, has_commits) == noise::essence(&now, &self.copy.header, has_commits)
            {
                into.noise.push(format!("{what}: times, addresses or the order of lines"));
            } else {
                differ(what, &noise::as_drawn(&then), &noise::as_drawn(&now));
            }
        }
        if old.step.content != new.step.content {
            self.compare_files(old, new, into).context("cannot compare the files")?;
        }
        Ok(())
    }

    fn compare_files(&self, old: &StepView, new: &StepView, into: &mut Replayed) -> std::io::Result<()> {
        let (store, trees) = (&self.contents.store, (old.step.tree, new.step.tree));
        let delivery = crate::workspace::Delivery::between(&self.contents, &self.copy.header, trees.0, trees.1)?;
        let all = store.changes(&store.root_of(trees.0)?, &store.root_of(trees.1)?)?;
        let in_git =
            |change: &Change| change.path.components().skip_while(|&part| part != b".git").nth(1).map(Text::from);
        // Git's settings and hooks are no internals: they decide what runs.
        let (settings, internals): (Vec<_>, Vec<_>) = all
            .into_iter()
            .filter(|change| in_git(change).is_some())
            .partition(|change| in_git(change).is_some_and(|part| matches!(&part[..], b"config" | b"hooks")));
        let (mut changes, mut ignored) = ([delivery.changes, delivery.withheld, settings].concat(), delivery.ignored);
        // These hold the time of their source.
        ignored.extend(changes.extract_if(.., |change| change.path.components().any(|part| part == b"__pycache__")));
        if self.options.strict {
            changes.append(&mut ignored);
        }
        let paths = |changes: &[Change]| some_of(&changes.iter().map(|change| &change.path).collect::<Vec<_>>());
        into.noise.extend((!internals.is_empty()).then(|| format!("git's own files: {}", paths(&internals))));
        into.noise.extend((!ignored.is_empty()).then(|| format!("ignored files: {}", paths(&ignored))));
        if !changes.is_empty() {
            let diff = patch::for_reading(&self.contents, &changes, LONGEST_DIFF)?;
            into.differences.push(Difference { what: "files", diff });
        }
        Ok(())
    }
}

impl Iterator for Replay<'_> {
    type Item = Result<Replayed>;

    fn next(&mut self) -> Option<Self::Item> {
        let until = self.options.until.unwrap_or(u64::MAX);
        let old = self.steps.next().filter(|old| old.as_ref().map_or(true, |old| old.step.step <= until))?;
        Some(old.and_then(|old| self.replay(&old)))
    }
}

impl Drop for Replay<'_> {
    fn drop(&mut self) {
        if self.options.until.is_none() {
            let _ = self.copy.session.remove(true);
        }
    }
}

/// The recorded rules, with no host, secret or hook. A bundle also gets no path, variable or limit past the default's.
fn without_grants(header: &Header, is_own: bool) -> Result<Policy> {
    let (recorded, mut policy) = (header.policy.clone(), Policy::load("default")?);
    (policy.commands, policy.workspace, policy.env.set) = (recorded.commands, recorded.workspace, recorded.env.set);
    for ceiling in recorded.ceilings {
        policy.commands.deny.extend(ceiling.policy.commands.deny);
        policy.commands.ask.extend(ceiling.policy.commands.ask);
        policy.commands.workspace &= ceiling.policy.commands.workspace;
    }
    policy.env.set.extend(recorded.secrets.keys().map(|name| (name.clone(), crate::egress::placeholder(name))));
    let told = header.task.iter().flat_map(|task| [("PINFOLD_TASK", &task.id), ("PINFOLD_GOAL", &task.goal)]);
    policy.env.set.extend(told.map(|(name, value)| (name.into(), value.clone())));
    let (asked, most) = (recorded.limits, policy.limits);
    if is_own {
        (policy.filesystem, policy.env.pass, policy.limits) = (recorded.filesystem, recorded.env.pass, asked);
    } else {
        policy.commands.debug = false;
        policy.limits = Limits {
            memory: asked.memory.clamp(Size(8 << 20), most.memory),
            processes: asked.processes.clamp(1, most.processes),
            cpus: asked.cpus.clamp(0.01, most.cpus),
            disk: asked.disk.min(most.disk),
            output: asked.output.min(Size(16 << 20)),
            ..most
        };
    }
    Ok(Policy { name: format!("{}, replayed", recorded.name), ..policy })
}

/// A recording can't answer for this machine's ceilings.
fn was_approved(old: &StepView, asked: &Asked, copy: &Header) -> bool {
    let mut bounds = copy.policy.ceilings.iter().flat_map(|ceiling| &ceiling.policy.commands.ask);
    !bounds.any(|rule| asked.rules.iter().any(|text| text == rule.text()))
        && old
            .processes
            .iter()
            .any(|process| process.argv == asked.argv && process.approval.is_some() && process.denial.is_none())
}

/// Why a step that came out differently is no divergence.
fn excuse(old: &StepView, new: &StepView) -> Option<&'static str> {
    let is_terminal = old.request.as_ref().is_some_and(|call| call.terminal);
    let excuses = [
        (old.connections.iter().any(|connection| connection.denial.is_none()), "it needed the network"),
        (!old.step.overlaps.is_empty(), "it ran at the same time as another call"),
        (
            old.processes.iter().any(|process| process.argv.first().is_some_and(|name| name.file_name() == b"pinfold")),
            "it asked Pinfold about its task",
        ),
        (is_terminal && new.step.ending.outcome == Outcome::TimedOut, "it waited for input that was typed unseen"),
    ];
    excuses.into_iter().find(|(holds, _)| *holds).map(|(_, excuse)| excuse)
}

/// Each once, since how often a loop goes round depends on timing.
fn programs(view: &StepView) -> String {
    let line = |process: &crate::trace::Process| {
        let name = Text::from(process.argv.first().unwrap_or(&process.exe).file_name());
        format!("{name} ({})\n", name_of(process.decision))
    };
    view.processes.iter().map(line).collect::<BTreeSet<_>>().into_iter().collect()
}
