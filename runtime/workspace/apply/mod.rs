//! Bringing a delivery into the source: the only code that writes there.

mod hazards;
mod journal;
mod target;

pub use hazards::{Hazard, hazards};
pub use journal::Journal;
pub use target::SourceTarget;
