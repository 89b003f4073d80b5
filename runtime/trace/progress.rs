//! Where a session stands, as the sum of its records. A live session and a resumed one both get
//! their counts from here, so they can't disagree.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::file::last_record;
use super::{Answered, Branch, Call, CallId, Meters, Reader, Record, Start, TaskState};
use crate::error::Result;
use crate::policy::{Account, Ceiling, Ledger, Tool};
use crate::store::TreeId;
use crate::text::Text;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Standing {
    /// The number of the last step.
    pub step: u64,
    pub tree: TreeId,
    /// Step 0, with all that `apply` has delivered to the source.
    pub applied: TreeId,
    /// Each branch as it was last made, and the tree that it holds all the changes of.
    pub branches: Vec<(Branch, TreeId)>,
    /// The hash of each ceiling, by its path.
    pub ceilings: Vec<(Text, String)>,
    pub task: TaskState,
    pub ledger: Ledger,
    pub meters: Meters,
    /// The latest start.
    pub start: Option<Start>,
    /// Whether the working copy outlived its supervisor, and may hold changes that no step has.
    pub unsaved: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Progress {
    /// The session's name, and when it was made.
    pub identity: (String, String),
    pub standing: Standing,
    pub last_call: CallId,
    pub last_process: u64,
    pub last_connection: u64,
    pub last_request: u64,
    /// The answers that hold for the whole session, by rule.
    pub answers: BTreeMap<String, Answered>,
    /// Calls that have been recorded and have no step yet.
    pub open: BTreeMap<CallId, Call>,
    /// Calls that have ended, and whose processes have not.
    pub jobs: BTreeSet<CallId>,
    /// Whether there is a start with no stop after it.
    pub running: bool,
}

impl Standing {
    pub fn read(trace: &Path) -> Result<Self> {
        Self::at_stop(trace).map_or_else(|| Self::sum(trace), Ok)
    }

    pub fn sum(trace: &Path) -> Result<Self> {
        let mut progress = Progress::default();
        Reader::open(trace)?.try_for_each(|line| line.map(|line| progress.apply(&line.record)))?;
        Ok(progress.standing)
    }

    /// Reads only the end of the trace. `None` unless that is a stop.
    pub fn at_stop(trace: &Path) -> Option<Self> {
        match last_record(trace)? {
            Record::Stop(stop) => Some(stop.standing),
            Record::Summary(standing) => Some(standing),
            _ => None,
        }
    }

    fn bind(&mut self, ceilings: &[Ceiling]) {
        self.ceilings = ceilings.iter().map(Ceiling::identity).collect();
        self.ledger.set_cap(Ceiling::budget(ceilings));
    }

    pub fn advance(&mut self, meters: Meters) {
        self.meters = meters;
        self.ledger.advance(Account::Wall, meters.wall_ms);
        self.ledger.advance(Account::Cpu, meters.cpu_ms);
    }
}

impl Progress {
    pub(crate) fn apply(&mut self, record: &Record) {
        let standing = &mut self.standing;
        match record {
            Record::Session(header) => {
                self.identity = (header.session.clone(), header.created.clone());
                (standing.tree, standing.applied) = (header.tree, header.tree);
                standing.ledger = Ledger::new(header.policy.budget.clone());
                standing.bind(&header.policy.ceilings);
            }
            Record::Ceilings { ceilings } => standing.bind(ceilings),
            Record::Connect(connection) | Record::Disconnect(connection) => {
                self.last_connection = self.last_connection.max(connection.id)
            }
            Record::Ask(asked) => self.last_request = self.last_request.max(asked.request),
            Record::Answer(answered) => {
                let lasting = answered.rules.iter().filter(|_| answered.for_session);
                self.answers.extend(lasting.map(|rule| (rule.clone(), answered.clone())));
            }
            Record::Task(record) => standing.task.apply(&record.event),
            Record::Start(start) => {
                standing.task.blocked = None;
                (standing.start, standing.unsaved, self.running) = (Some(start.clone()), false, true)
            }
            Record::Call(call) => {
                self.last_call = self.last_call.max(call.call);
                self.open.insert(call.call, call.clone());
                if call.counted {
                    standing.ledger.spend(&Account::Calls, 1);
                    standing.ledger.spend(&Account::Tool(call.tool), 1);
                }
            }
            Record::Process(process) => self.last_process = self.last_process.max(process.id),
            Record::Step(step) => {
                (standing.step, standing.tree) = (step.step, step.tree);
                standing.advance(step.meters);
                if step.tool == Tool::Agent && !step.ending.failed() {
                    standing.task.agent = None;
                }
                self.jobs.extend(step.call.filter(|_| step.has_job));
                if let Some(call) = step.call.and_then(|call| self.open.remove(&call)).filter(|call| call.counted) {
                    // Input arrives after admission, so a call that had some can't be known for a repeat.
                    let attempt = Some(call.attempt.as_str()).filter(|_| step.streams.stdin.is_none());
                    standing.ledger.settle(attempt, step.ending.failed());
                }
            }
            Record::JobEnd(end) => self.jobs.retain(|&job| job != end.call),
            Record::Apply(apply) => match &apply.branch {
                Some(branch) => {
                    standing.branches.retain(|(other, _)| other.name != branch.name);
                    standing.branches.push((branch.clone(), apply.tree));
                }
                None => standing.applied = apply.tree,
            },
            Record::Fork(fork) => {
                standing.ledger.inherit(&fork.ledger);
                self.answers.clear();
                if fork.new_task {
                    standing.task = TaskState { set_up: standing.task.set_up, ..TaskState::default() };
                }
                standing.meters = fork.meters;
                self.jobs.clear();
            }
            Record::Summary(summary) => standing.unsaved = summary.unsaved,
            Record::Charge(posting) => standing.ledger.spend(&posting.account, posting.amount),
            Record::Extend(posting) => standing.ledger.extend(&posting.account, posting.amount),
            Record::Meters(meters) => standing.advance(*meters),
            Record::Stop(stop) => {
                standing.advance(stop.standing.meters);
                (standing.unsaved, self.running) = (stop.standing.unsaved, false);
                self.jobs.clear();
            }
        }
    }
}
