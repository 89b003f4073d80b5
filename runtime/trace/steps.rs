//! A trace read as a history: each step with its call and its processes.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Answered, Call, CallId, Caller, Connection, Line, Process, Progress, Reader, Record, Step};
use crate::error::Result;
use crate::policy::Tool;
use crate::text::{Text, command_line};

#[derive(Debug, Serialize)]
pub struct StepView {
    pub session: String,
    pub time: String,
    #[serde(flatten)]
    pub step: Step,
    pub argv: Vec<Text>,
    pub cwd: Option<Text>,
    pub env: Vec<Text>,
    pub caller: Option<Caller>,
    /// The whole record of its call.
    #[serde(skip)]
    pub request: Option<Call>,
    /// The jobs that were running when its call began.
    #[serde(skip)]
    pub jobs_before: Vec<CallId>,
    pub processes: Vec<Process>,
    /// Those that were closed or refused since its call began.
    pub connections: Vec<Connection>,
    pub approvals: Vec<Answered>,
    pub truncated: bool,
    pub budget_left: serde_json::Value,
}

#[derive(Default)]
struct Deeds {
    jobs_before: Vec<CallId>,
    processes: Vec<Process>,
    connections: Vec<Connection>,
    approvals: Vec<Answered>,
}

/// The steps from 1 on. Memory grows with the calls that are open at once, not with the trace.
/// After its end it can be asked again, and has the steps that were written since.
pub struct Steps {
    reader: Reader,
    progress: Progress,
    open: BTreeMap<CallId, (Call, Deeds)>,
    /// What jobs started after their calls had ended. It belongs to the next background step.
    strays: Deeds,
}

impl Steps {
    pub fn new(reader: Reader) -> Self {
        Self { reader, progress: Progress::default(), open: BTreeMap::new(), strays: Deeds::default() }
    }

    /// The sum of the records that have been read.
    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    fn take_in(&mut self, line: Line<Record>) -> Option<StepView> {
        self.progress.apply(&line.record);
        match line.record {
            Record::Call(call) => {
                let jobs_before = self.progress.jobs.iter().copied().collect();
                self.open.insert(call.call, (call, Deeds { jobs_before, ..Deeds::default() }));
            }
            Record::Process(process) => self.deeds(Some(process.call)).processes.push(process),
            Record::Answer(answered) => self.deeds(Some(answered.call)).approvals.push(answered),
            Record::Connect(connection) if connection.denial.is_none() => {}
            Record::Connect(connection) | Record::Disconnect(connection) => {
                self.deeds(connection.peer.call).connections.push(connection)
            }
            Record::Step(step) => return Some(self.view(line.time, *step)),
            _ => {}
        }
        None
    }

    fn view(&mut self, time: String, step: Step) -> StepView {
        let (request, deeds) = match step.call.and_then(|call| self.open.remove(&call)) {
            Some((call, deeds)) => (Some(call), deeds),
            None if step.tool == Tool::Background => (None, std::mem::take(&mut self.strays)),
            None => (None, Deeds::default()),
        };
        let call = request.as_ref();
        StepView {
            session: self.progress.identity.0.clone(),
            time,
            argv: call.map(|call| call.argv.clone()).unwrap_or_default(),
            cwd: call.map(|call| call.cwd.clone()),
            env: call.map(|call| call.env.clone()).unwrap_or_default(),
            caller: call.map(|call| call.caller.clone()),
            request,
            jobs_before: deeds.jobs_before,
            processes: deeds.processes,
            connections: deeds.connections,
            approvals: deeds.approvals,
            truncated: [step.streams.stdout, step.streams.stderr].iter().flatten().any(|kept| kept.dropped > 0),
            budget_left: self.progress.standing.ledger.left().to_table(),
            step,
        }
    }

    fn deeds(&mut self, call: Option<CallId>) -> &mut Deeds {
        call.and_then(|call| self.open.get_mut(&call)).map_or(&mut self.strays, |(_, own)| own)
    }
}

impl Iterator for Steps {
    type Item = Result<StepView>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(view) = self.reader.next()?.map(|line| self.take_in(line)).transpose() {
                return Some(view);
            }
        }
    }
}

impl StepView {
    /// What was asked for, on one line.
    pub fn title(&self) -> String {
        match (self.step.tool, &self.step.rewind) {
            (Tool::Exec, _) => command_line(&self.argv),
            (tool, Some(rewind)) => format!("{} {}", tool.name(), rewind.target),
            (tool, None) => format!("{} {}", tool.name(), command_line(&self.argv)).trim_end().into(),
        }
    }
}
