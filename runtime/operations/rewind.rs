//! Rollback and undo. A task's services start again afterwards, so that they don't serve what was discarded.

use crate::error::Result;
use crate::session::{Rewound, Session, StartOptions};
use crate::task;

impl Session {
    /// Makes the workspace as it was after `step`, and restarts a task's services.
    pub fn rollback(&self, step: u64, options: &StartOptions) -> Result<Rewound> {
        task::with_new_services(self, self.rollback_workspace(step, options)?)
    }

    /// Takes back `step` alone, and restarts a task's services.
    pub fn undo(&self, step: u64, options: &StartOptions) -> Result<Rewound> {
        task::with_new_services(self, self.undo_in_workspace(step, options)?)
    }
}
