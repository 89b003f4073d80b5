//! A session's record: hash-chained JSON Lines, written ahead of what they describe.

mod approval;
mod connection;
mod file;
mod progress;
mod record;
mod steps;
mod task;

pub use approval::{Answered, Asked};
pub use connection::{Connection, Peer, Published, Route};
pub use file::{Position, Reader, Writer, find_step, header, now, set_aside_damage};
pub use progress::{Progress, Standing};
pub use record::*;
pub use steps::{StepView, steps};
pub use task::{Artifact, Checked, Finding, Lease, TaskEvent, TaskRecord, TaskState, Verdict, Verification};
