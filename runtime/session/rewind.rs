//! Rollback and undo. Each is a step of its own, and so can be taken back.

use std::fmt;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::launch::caller;
use super::stopped::Access;
use super::{JobInfo, Session, StartOptions};
use crate::error::{Context, Error, Result};
use crate::policy::Tool;
use crate::store::merge::Conflict;
use crate::store::{Contents, TreeId};
use crate::text::{Text, command_line, some_of};
use crate::trace::{self, CallId, Caller, Ending, FileChange, Header, Record, Step};
use crate::workspace::{self, Undone};

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Rewind {
    Rollback { step: u64, tree: TreeId },
    Undo { step: u64, before: TreeId, after: TreeId },
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Rewound {
    /// The new step.
    pub step: u64,
    pub changes: Vec<FileChange>,
    #[serde(flatten)]
    pub what: trace::Rewinding,
    /// The jobs that go on with whatever code they had loaded, which may be what was just discarded. Restart them.
    #[serde(default)]
    pub still_running: Vec<StaleJob>,
    /// The task's services, which now run the workspace as it is.
    #[serde(default)]
    pub restarted: Vec<String>,
    /// What a person or a model must know about the jobs and services, in words.
    #[serde(default)]
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct StaleJob {
    pub job: CallId,
    pub command: String,
}

impl fmt::Display for StaleJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job {} ({})", self.job, self.command)
    }
}

impl From<Step> for Rewound {
    fn from(step: Step) -> Self {
        Self {
            step: step.step,
            changes: step.changes,
            what: step.rewind.unwrap_or_default(),
            still_running: Vec::new(),
            restarted: Vec::new(),
            warnings: Vec::new(),
        }
    }
}

impl Rewound {
    /// Names those of `jobs` that began before the workspace went back.
    fn with_jobs(mut self, jobs: Vec<JobInfo>) -> Self {
        for JobInfo { job, argv, .. } in jobs {
            if self.what.paused.contains(&job) && !self.changes.is_empty() {
                self.still_running.push(StaleJob { job, command: command_line(&argv) });
            }
        }
        self.warn_of_jobs();
        self
    }

    /// Writes `warnings` anew, from the jobs that are still running and those that were ended.
    pub(crate) fn warn_of_jobs(&mut self) {
        self.warnings.clear();
        if !self.still_running.is_empty() {
            self.warnings.push(format!(
                "paused {} meanwhile; it is running again, with the code and files that it had loaded before. \
                 Restart it, or it may go on serving what was discarded",
                some_of(&self.still_running)
            ));
        }
        if !self.what.ended.is_empty() {
            self.warnings.push(format!("ended job {}, since it could not be paused", some_of(&self.what.ended)));
        }
    }
}

impl Session {
    /// Makes the workspace as it was after `step`.
    pub(crate) fn rollback_workspace(&self, step: u64, options: &StartOptions) -> Result<Rewound> {
        self.check_here()?;
        self.rewind(Rewind::Rollback { step, tree: self.tree_at(step)? }, options)
    }

    /// Takes back `step` alone.
    pub(crate) fn undo_in_workspace(&self, step: u64, options: &StartOptions) -> Result<Rewound> {
        self.check_here()?;
        let earlier = step.checked_sub(1).ok_or_else(|| Error::new("step 0 is the start, and can't be undone"))?;
        self.rewind(Rewind::Undo { step, after: self.tree_at(step)?, before: self.tree_at(earlier)? }, options)
    }

    fn rewind(&self, rewind: Rewind, options: &StartOptions) -> Result<Rewound> {
        let began = Instant::now();
        let (stopped, standing) = loop {
            match self.access()? {
                Access::Running(mut client) => {
                    let rewound = client.rewind(rewind, &options.via)?;
                    // The step is made, so a session that has stopped since is no failure. It has no jobs.
                    let jobs =
                        if rewound.what.paused.is_empty() { Vec::new() } else { client.jobs().unwrap_or_default() };
                    return Ok(rewound.with_jobs(jobs));
                }
                Access::Stopped(stopped) => {
                    let standing = stopped.standing()?;
                    if !standing.unsaved {
                        break (stopped, standing);
                    }
                }
            }
            self.save(options)?;
        };
        let header = self.header()?;
        let contents = self.contents(&header)?;
        let (store, _pin) = (&contents.store, contents.store.pin().context("cannot lock the store")?);
        let Undone { tree, kept } = rewind.target(&contents, &header, standing.tree)?;
        let step = store.root_of(standing.tree).and_then(|current| {
            let root = store.root_of(tree)?;
            let changes = store.changes(&current, &root)?.iter().map(FileChange::from).collect();
            store.sync()?;
            let step = rewind.step(caller(&options.via), began.elapsed(), kept);
            Ok(Step {
                step: standing.step + 1,
                changes,
                tree,
                content: root.content().2,
                meters: standing.meters,
                ..step
            })
        });
        let step = step.context("cannot read the step")?;
        stopped.amend([Record::Step(Box::new(step.clone()))])?;
        Ok(step.into())
    }
}

impl Rewind {
    /// The tree to go to from `current`.
    pub(super) fn target(self, contents: &Contents, header: &Header, current: TreeId) -> Result<Undone> {
        match self {
            Self::Rollback { tree, .. } => Ok(Undone { tree, kept: Vec::new() }),
            Self::Undo { step, before, after } => workspace::undone(contents, header, [before, after, current])
                .context("cannot work out the undo")?
                .map_err(|conflicts| {
                    conflict_error(
                        format!("step {step} can't be undone, because later steps changed the same things"),
                        conflicts,
                    )
                    .hint(format!(
                        "undo those first, or go back with `pinfold rollback {} {}`",
                        header.session,
                        step - 1
                    ))
                }),
        }
    }

    pub(super) fn step(self, caller: Caller, took: Duration, kept: Vec<Text>) -> Step {
        let (tool, target) = match self {
            Self::Rollback { step, .. } => (Tool::Rollback, step),
            Self::Undo { step, .. } => (Tool::Undo, step),
        };
        let rewind = Some(trace::Rewinding { target, caller, kept, ..Default::default() });
        Step { rewind, duration_ms: took.as_micros() as f64 / 1000.0, ..Step::new(tool, Ending::SUCCESS) }
    }
}

pub(super) fn conflict_error(heading: String, conflicts: Vec<Conflict>) -> Error {
    const SHOWN: usize = 50;
    let lines: String = conflicts
        .iter()
        .take(SHOWN)
        .map(|conflict| format!("\n  conflict: {}: {}", conflict.path, conflict.reason))
        .collect();
    let more =
        Some(conflicts.len().saturating_sub(SHOWN)).filter(|&more| more > 0).map(|more| format!("\n  and {more} more"));
    let error = Error::declined(format!("{heading}; nothing was changed{lines}{}", more.unwrap_or_default()));
    Error { conflicts: conflicts.into_iter().map(|conflict| conflict.path).collect(), ..error }
}
