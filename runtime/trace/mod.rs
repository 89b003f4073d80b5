//! A session's record: hash-chained JSON Lines, written ahead of what they describe.

mod file;
mod progress;
mod record;
mod steps;

pub use file::{Reader, Writer, header};
pub use progress::{Progress, Standing};
pub use record::*;
pub use steps::{StepView, steps};
