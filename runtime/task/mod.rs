//! Tasks: sessions with a contract, whose checks run where the agent can't reach them, alone or in batches.

pub(crate) mod attempts;
mod batch;
mod checks;
mod downloads;
mod handoff;
mod merging;
mod prepare;
mod review;
mod rewind;
mod schedule;
mod shell;
pub mod verbs;
mod verify;

pub use batch::{Batch, Elsewhere, Outcome, sessions_of};
pub use handoff::{Handoff, answer, block, claim, handoff, note, submit_plan, waiting};
pub use prepare::load_one;
pub(crate) use prepare::prepare;
pub(crate) use rewind::with_new_services;
pub use verify::{judge, verify};
