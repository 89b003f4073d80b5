//! Starting, forking and resuming a session. Each returns once a task's set-up has run and its services are ready. If
//! those fail, the task is blocked, its session is stopped, and the error says why.

use crate::error::Result;
use crate::session::{Client, Home, Session, StartOptions, Started};
use crate::task;

impl Home {
    /// Starts a session. With a task, it also runs that task's set-up, services and baseline.
    pub fn start(&self, options: &StartOptions) -> Result<Started> {
        self.launch(options)?.prepared()
    }
}

impl Session {
    /// Starts a session with this one's history up to `step`, its policy, its task's services, and all that it has spent.
    pub fn fork(&self, step: Option<u64>, options: &StartOptions) -> Result<Started> {
        self.launch_fork(step, options)?.prepared()
    }

    /// Starts a session whose step 0 is this one's workspace, with a policy, budget and history of its own.
    pub fn start_from(&self, options: &StartOptions) -> Result<Started> {
        self.launch_from(options)?.prepared()
    }

    /// Gives a stopped session a new container at its last step, with its task's services. A running one is left as it is.
    pub fn resume(&self, options: &StartOptions) -> Result<Client> {
        Ok(self.resume_once(options)?.1)
    }

    /// [`Self::resume`], which also says whether it was running already.
    pub fn resume_once(&self, options: &StartOptions) -> Result<(bool, Client)> {
        let has_new_home = !self.has_home();
        let (was_running, mut client) = self.relaunch(options)?;
        if !was_running {
            task::prepare(self, &self.header()?, &mut client, has_new_home)?;
        }
        Ok((was_running, client))
    }
}

impl Started {
    /// Makes a session that has a new container and a new `$HOME` ready for work.
    pub(crate) fn prepared(mut self) -> Result<Self> {
        task::prepare(&self.session, &self.header, &mut self.client, true)?;
        Ok(self)
    }
}
