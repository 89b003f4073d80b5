//! Whether a command failed because it was refused a host. Tools try for updates, and tests provoke refusals, and then
//! fail for reasons of their own, so a refusal alone does not say.

use std::collections::HashMap;

use crate::error::Result;
use crate::policy::{Denial, Programs};
use crate::session::Session;
use crate::trace::{CallId, Process, Reader, Record};

/// The refusal that a download met, if the call started nothing after that download and ended with its exit code.
pub fn refused_download(session: &Session, call: CallId, code: i32) -> Result<Option<Denial>> {
    // For each process, and for the latest one, the download that it is a part of.
    let (mut by_id, mut by_pid, mut latest) = (HashMap::new(), HashMap::new(), None);
    let mut refusals = HashMap::new();
    for line in Reader::open(&session.trace_path())? {
        match line?.record {
            Record::Process(process) if process.call == call => {
                latest = process.parent.and_then(|parent| by_id.get(&parent).copied()).flatten();
                if latest.is_none() && is_download(&process, code) {
                    latest = Some(process.id);
                }
                by_id.insert(process.id, latest);
                by_pid.insert(process.pid, latest);
            }
            Record::Connect(connection) if connection.peer.call == Some(call) => {
                let download = connection.peer.pid.and_then(|pid| by_pid.get(&pid).copied()).flatten();
                if let (Some(download), Some(denial)) = (download, connection.denial) {
                    refusals.entry(download).or_insert(denial);
                }
            }
            _ => {}
        }
    }
    Ok(latest.and_then(|download| refusals.remove(&download)))
}

fn is_download(process: &Process, code: i32) -> bool {
    process.identity.iter().any(|identity| Programs::known().is_download(&identity.program(&process.argv), code))
}
