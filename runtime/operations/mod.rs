//! What the command line, the servers and the library share.

mod capacity;
mod launch;
mod rewind;

pub use capacity::Capacity;
