//! Bringing a delivery into the source: the only code that writes there.

mod hazards;
mod in_place;
mod journal;
mod staging;
mod target;

pub use hazards::{Hazard, hazards};
pub use journal::Journal;
pub use target::SourceTarget;
