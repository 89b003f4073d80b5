//! After a rollback or an undo, a task's services start again, on the workspace as it now is.

use super::prepare::{end_jobs, record_set_up, start_services};
use super::shell;
use crate::error::{Error, Result};
use crate::session::{JobInfo, Rewound, Session};
use crate::trace::Header;

pub fn with_new_services(session: &Session, mut rewound: Rewound) -> Result<Rewound> {
    let header = session.header()?;
    let has_services = header.task.as_ref().is_some_and(|task| !task.service.is_empty());
    let is_affected = !rewound.changes.is_empty() || !rewound.what.ended.is_empty();
    if has_services && is_affected && session.is_in_use() {
        let restarted = restart(session, &header, &mut rewound);
        rewound.warn_of_jobs();
        // The workspace has gone back all the same, and the answer must say so.
        if let Err(error) = restarted {
            rewound.warnings.push(format!("the task's services could not be restarted: {error}"));
        }
    }
    Ok(rewound)
}

fn restart(session: &Session, header: &Header, rewound: &mut Rewound) -> Result<()> {
    let (contract, before) = (header.contract()?, session.standing()?);
    let mut client = session.connect()?;
    let is_service = |job: &JobInfo| contract.service.iter().any(|service| shell::is_running(job, &service.run));
    let ended = end_jobs(&mut client, is_service)?;
    rewound.still_running.retain(|stale| ended.iter().all(|job| job.job != stale.job));
    let setback = start_services(session, &mut client, contract, false)?;
    record_set_up(session, header, &before)?;
    if let Some(setback) = setback {
        return Err(Error::new(setback.reason));
    }
    rewound.restarted = contract.service.iter().map(|service| service.name.clone()).collect();
    Ok(())
}
