//! PID 1 of a session's container. It starts commands, runs the exec gate, and reaps.
//!
//! It has one thread, and never waits on a command.

mod agent;
mod census;
mod child;
mod confine;
mod file_calls;
mod file_locks;
mod gate;
mod held;
mod job;
mod memory;
mod pause;
pub mod protocol;
mod serve;
mod sockets;
mod spawner;
mod syscalls;
mod task;
mod uplink;

pub use child::find_program;
pub use confine::confine;
pub use gate::{Explanation, Judge};
pub use serve::serve;
