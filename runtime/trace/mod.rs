//! A session's record: hash-chained, signed JSON Lines, written ahead of what they describe.

mod appender;
mod approval;
pub mod bundle;
mod chain;
mod connection;
mod file;
mod head;
mod header;
mod key;
mod process;
mod progress;
mod record;
mod step;
mod steps;
mod task;
mod writer;

pub use appender::Appender;
pub use approval::{Answered, Asked};
pub use chain::{Chain, Fault, Signer};
pub use connection::{Connection, Peer, Published, Route};
pub use file::{Line, Position, Reader, find_step, header, last_record, now};
pub use head::Head;
pub use header::{Backend, Enforcer, Header, Image, LeftOut, Origin, Start, View};
pub use key::{Key, PublicKey};
pub use process::{Identity, Process, Script};
pub use progress::{Progress, Standing};
pub use record::*;
pub use step::{Ending, FileChange, Outcome, Rewinding, Step, Stream, Streams, Usage};
pub use steps::{StepView, Steps};
pub use task::{
    AgentEnding, Artifact, Checked, Finding, Lease, TaskEvent, TaskRecord, TaskState, Verdict, Verification,
};
pub use writer::{Writer, set_aside_damage};
