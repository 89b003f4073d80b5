//! Content-addressed blobs and trees, and the differences between trees.

mod base;
mod changes;
mod id;
mod objects;
pub mod patch;
mod tree;

pub use base::{Base, Contents};
pub use changes::{Change, ChangeKind};
pub use id::Id;
pub use objects::{Store, copy_and_hash, hash_file};
pub use tree::{Entry, Kind, Time, Tree, TreeId};
