//! A trace read as a history: each step with its call and its processes.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Answered, Call, CallId, Caller, Connection, Process, Reader, Record, Step};
use crate::error::Result;
use crate::policy::Tool;
use crate::text::Text;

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
    pub processes: Vec<Process>,
    /// Those that were closed or refused since its call began.
    pub connections: Vec<Connection>,
    pub approvals: Vec<Answered>,
    pub truncated: bool,
    pub budget_left: serde_json::Value,
}

#[derive(Default)]
struct Deeds {
    processes: Vec<Process>,
    connections: Vec<Connection>,
    approvals: Vec<Answered>,
}

/// The steps from 1 on. Memory grows with the calls that are open at once, not with the trace.
pub fn steps(reader: Reader) -> impl Iterator<Item = Result<StepView>> {
    let mut progress = super::Progress::default();
    let mut session = String::new();
    let mut open: BTreeMap<CallId, (Call, Deeds)> = BTreeMap::new();
    // What jobs started after their calls had ended. It belongs to the next background step.
    let mut strays = Deeds::default();
    reader.filter_map(move |line| {
        let line = match line {
            Ok(line) => line,
            Err(error) => return Some(Err(error)),
        };
        progress.apply(&line.record);
        match line.record {
            Record::Session(header) => session = header.session,
            Record::Call(call) => drop(open.insert(call.call, (call, Deeds::default()))),
            Record::Process(process) => deeds(&mut open, Some(process.call), &mut strays).processes.push(process),
            Record::Answer(answered) => deeds(&mut open, Some(answered.call), &mut strays).approvals.push(answered),
            Record::Connect(connection) if connection.denial.is_none() => {}
            Record::Connect(connection) | Record::Disconnect(connection) => {
                deeds(&mut open, connection.peer.call, &mut strays).connections.push(connection)
            }
            Record::Step(step) => {
                let (call, Deeds { processes, connections, approvals }) =
                    match step.call.and_then(|call| open.remove(&call)) {
                        Some((call, processes)) => (Some(call), processes),
                        None if step.tool == Tool::Background => (None, std::mem::take(&mut strays)),
                        None => (None, Deeds::default()),
                    };
                let (argv, cwd, env, caller) =
                    call.map_or_else(Default::default, |call| (call.argv, Some(call.cwd), call.env, Some(call.caller)));
                let truncated =
                    [step.streams.stdout, step.streams.stderr].iter().flatten().any(|kept| kept.dropped > 0);
                let budget_left = progress.standing.ledger.left().to_table();
                let (session, time, step) = (session.clone(), line.time, *step);
                return Some(Ok(StepView {
                    session,
                    time,
                    step,
                    argv,
                    cwd,
                    env,
                    caller,
                    processes,
                    connections,
                    approvals,
                    truncated,
                    budget_left,
                }));
            }
            _ => {}
        }
        None
    })
}

fn deeds<'a>(
    open: &'a mut BTreeMap<CallId, (Call, Deeds)>,
    call: Option<CallId>,
    strays: &'a mut Deeds,
) -> &'a mut Deeds {
    call.and_then(|call| open.get_mut(&call)).map_or(strays, |(_, own)| own)
}
