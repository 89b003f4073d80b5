//! A session's private copy of its source: importing it, checkpointing it, and what it delivers.

pub mod apply;
mod checkpoint;
mod credentials;
mod delivery;
mod filter;
pub mod git;
mod import;
mod layers;
mod leases;
mod live;
pub mod protect;
mod refresh;
mod renames;
mod restore;
mod scan;
mod source;
mod undo;
mod watch;
mod workers;

pub use checkpoint::Room;
pub use credentials::is_credential;
pub use delivery::Delivery;
pub use filter::{Filter, Patterns};
pub use import::import;
pub use layers::{build_layer, retire_layer, retired_layers, spare_layers, unused_layers};
pub use live::{Checkpoint, Workspace};
pub use restore::Restorer;
pub use source::{Source, users_home};
pub use undo::{Undone, undone};
