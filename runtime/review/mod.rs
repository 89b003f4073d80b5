//! For whoever reviews a session or a bundle: whether its record is whole, what it did, and whether that happens again.

mod audit;
mod decisions;
mod evidence;
mod filter;
mod findings;
mod noise;
mod replay;
mod report;

pub use audit::{Audit, Closure, Demands};
pub use decisions::{Redecision, decisions};
pub use evidence::Evidence;
pub use filter::StepFilter;
pub use findings::Finding;
#[cfg(any(test, fuzzing))]
pub(crate) use findings::Findings;
pub use replay::{Difference, Likeness, Replay, ReplayOptions, Replayed};
pub use report::report;
