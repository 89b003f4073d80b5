//! The supervisor's part in a task: it holds the workspace until there is a plan, and takes the agent's requests.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::state::Supervisor;
use crate::error::{Context, Result};
use crate::session::ASKED;
use crate::session::fork::SCRATCH;
use crate::trace::{Record, TaskEvent, TaskRecord};

/// For a request to arrive, and for its answer to be taken.
const PATIENCE: Duration = Duration::from_secs(10);

impl Supervisor {
    pub async fn record_task(&self, record: TaskRecord) -> Result<()> {
        self.record(Record::Task(record.clone()));
        self.hold_for_plan()?;
        self.flush().await?;
        let name = &self.session.name;
        let ask = |what: &str| {
            let message = format!("{name} waits for `pinfold approve {name}:{what}`");
            self.notify(what, &message, serde_json::json!({ "id": format!("{name}:{what}") }));
        };
        match record.event {
            TaskEvent::Blocked { reason } => {
                self.notify("blocked", &format!("{name} is blocked: {reason}"), serde_json::json!({ "reason": reason }))
            }
            TaskEvent::Plan { .. } => ask("plan"),
            TaskEvent::Verified(_) if self.standing().task.harness_waits().is_some() => ask("harness"),
            _ => {}
        }
        Ok(())
    }

    /// Makes the workspace read-only, or writable again, as the task now requires.
    pub fn hold_for_plan(&self) -> Result<()> {
        let task = self.standing().task;
        let must_hold = task.is_prepared && self.header.is_planning(&task) && !self.policy().workspace.readonly;
        if self.is_held.replace(must_hold) == must_hold {
            return Ok(());
        }
        let set = self.container.set_read_only(self.header.source.as_path(), must_hold);
        set.context("cannot make the workspace read-only for the plan; a service may have a file in it open")
            .map_err(|error| self.fail(error))
    }

    /// Hands each request from inside, one at a time, to a process outside that knows only a few verbs.
    pub async fn serve_agent(self: Rc<Self>, listener: tokio::net::TcpListener) {
        while let Ok((client, _)) = listener.accept().await {
            let served = async {
                // A check must not start checks of its own.
                if self.header.labels.contains_key(SCRATCH) {
                    return Ok(());
                }
                // What the asking call has changed so far is part of what it asks about.
                self.take_background_step(self.workspace.clone().lock_owned().await).await?;
                self.check_running()?;
                let (client, mut command) = (client.into_std(), self.host_command("/proc/self/exe"));
                command.args([ASKED, self.session.name.as_str()]);
                let spawned = client.and_then(|client| {
                    client
                        .set_nonblocking(false)
                        .and(client.set_read_timeout(Some(PATIENCE)))
                        .and(client.set_write_timeout(Some(PATIENCE)))?;
                    let [input, output] = [client.try_clone()?, client.try_clone()?].map(OwnedFd::from);
                    Ok((command.stdin(input).stdout(output).spawn()?, client))
                });
                let (mut child, client) = spawned.context("cannot take a request")?;
                while child.try_wait().is_ok_and(|status| status.is_none()) {
                    // Checks that an agent asks for are bound by whatever binds the process that asked.
                    let mut hung_up = [PollFd::new(&client, PollFlags::RDHUP)];
                    if poll(&mut hung_up, Some(&Timespec::default())) == Ok(1) {
                        let _ = child.kill();
                    }
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                Ok(())
            };
            let served: Result<()> = served.await;
            served.unwrap_or_else(|error| tracing::warn!("{error}"));
        }
    }
}
