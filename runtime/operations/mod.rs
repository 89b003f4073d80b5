//! What the command line, the servers and the library share.

mod capacity;
mod launch;

pub use capacity::Capacity;
