//! A list of features, as long-running agent harnesses keep it.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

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
    let (items, mut result): (Vec<Written>, _) =
        (serde_json::from_str(text.trim_start_matches('\u{feff}'))?, text.to_owned());
    for (written, feature) in items.iter().zip(features).rev() {
        let start = written.passes.get().as_ptr().addr() - text.as_ptr().addr();
        let claim = feature
            .claimed_at_step
            .filter(|_| written.claimed_at_step.is_none())
            .map(|step| format!(", \"claimed_at_step\": {step}"));
        result.replace_range(
            start..start + written.passes.get().len(),
            &format!("{}{}", feature.passes, claim.unwrap_or_default()),
        );
    }
    Ok(result)
}
