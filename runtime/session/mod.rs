//! Sessions: starting them, making calls in them, and reading what they did.
//!
//! There is no daemon. Each running session has one supervisor process, which a [`Client`] reaches
//! through a socket in the session's folder.

mod apply;
mod approvals;
#[cfg(feature = "kubernetes")]
pub(crate) mod away;
mod bounds;
mod branch;
mod bundle;
mod client;
mod collect;
mod explain;
mod flight;
mod fork;
mod home;
mod images;
mod jobs;
mod launch;
mod learn;
mod leases;
#[cfg(feature = "kubernetes")]
mod loans;
mod name;
mod newest;
mod options;
mod protocol;
mod recover;
mod remove;
mod replica;
mod result;
mod rewind;
mod sink;
mod slots;
mod spawn;
#[cfg(feature = "kubernetes")]
pub(crate) mod spending;
mod status;
mod stopped;
mod stored;
mod supervisor;
mod trial;
mod verdict;
#[cfg(feature = "kubernetes")]
mod visit;

pub use apply::{Applied, ApplyOptions};
pub use bundle::Bundle;
pub use client::{Call, Client, Event};
pub use collect::Collected;
pub use explain::Explainer;
pub use flight::{Flight, blocking};
pub use home::Home;
pub use launch::{ASKED, INSIDE, SUPERVISE, Started};
pub use learn::learn;
pub use name::SessionName;
pub(crate) use newest::{TASK_KEY, name_beside};
pub use options::{Imports, StartOptions};
pub use protocol::{Answer, CallRequest, Dropped, Input, JobInfo, Output};
pub use result::CallResult;
pub use rewind::{Rewound, StaleJob};
pub use status::{State, Status};
pub use stored::Session;
pub use supervisor::supervise;
pub use verdict::{Judgement, digest};

pub use crate::guest::Explanation;
pub use crate::guest::protocol::{Action, Terminal};
pub use crate::workspace::Delivery;
