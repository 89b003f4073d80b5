//! Content-addressed blobs and trees, and their differences and merges.

mod base;
mod bytes;
mod changes;
mod id;
mod lines;
pub mod merge;
mod objects;
mod pack;
pub mod patch;
mod pieces;
mod reach;
mod tree;
mod walk;

pub use base::{Base, Contents};
pub use bytes::{Blob, copy_and_hash, hash_file};
pub use changes::{Change, ChangeKind};
pub use id::Id;
pub use objects::Store;
pub use pack::Pack;
pub use pieces::Pieces;
pub use reach::{Pin, Reached};
pub use tree::{Entry, Kind, Time, Tree, TreeId};
pub use walk::{Extent, Object, Walk};
