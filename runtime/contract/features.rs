//! A list of features, as long-running agent harnesses keep it.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::policy::Size;

pub const LARGEST_FEATURES: Size = Size(16 << 20);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Feature {
    pub description: String,
    #[serde(default)]
    pub steps: Vec<String>,
    pub passes: bool,
    /// The name of the task's check that decides it.
    pub check: Option<String>,
    /// The step that a claim cites, where no check decides it.
    pub claimed_at_step: Option<u64>,
}

pub fn read_features(text: &str) -> serde_json::Result<Vec<Feature>> {
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
}

/// `text` with each `passes` as `features` has it, and every other byte as it was.
pub fn with_passes(text: &str, features: &[Feature]) -> serde_json::Result<String> {
    #[derive(Deserialize)]
    struct Written<'a> {
        #[serde(borrow)]
        passes: &'a RawValue,
        claimed_at_step: Option<u64>,
    }
    let items: Vec<Written> = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    let (mut result, mut copied) = (String::new(), 0);
    for (written, feature) in items.iter().zip(features) {
        let start = written.passes.get().as_ptr().addr() - text.as_ptr().addr();
        result += &text[copied..start];
        result += &feature.passes.to_string();
        if let (Some(step), None) = (feature.claimed_at_step, written.claimed_at_step) {
            result += &format!(", \"claimed_at_step\": {step}");
        }
        copied = start + written.passes.get().len();
    }
    Ok(result + &text[copied..])
}
