//! A task's contract: its goal, and the checks that decide whether it is done. It is frozen in the trace at the start.

mod features;
mod file;

use serde::{Deserialize, Serialize};

pub use features::{Feature, LARGEST_FEATURES, read_features, with_passes};
pub use file::load;

use crate::policy::Span;

/// Files that decide how tests run. A task's `harness` adds to these, or with `!`, takes one away.
const HARNESS: &str = include_str!("../../policies/harness.txt");

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Contract {
    pub id: String,
    /// Absolute, once loaded.
    pub dir: String,
    pub policy: String,
    pub goal: String,
    pub non_goals: Vec<String>,
    pub run: Option<String>,
    pub needs: Vec<String>,
    pub leases: Vec<String>,
    pub attempts: Option<u32>,
    /// `None` is everything.
    pub scope: Option<Vec<String>>,
    pub protect: Vec<String>,
    pub harness: Vec<String>,
    pub setup: Option<String>,
    pub baseline: Option<String>,
    pub repairs_baseline: bool,
    /// Whether a delivery with no change may pass. Left out when unset, since a task's hash says whether it has changed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub allow_empty: bool,
    pub plan: Planning,
    /// Relative to `dir`.
    pub features: Option<String>,
    pub service: Vec<Service>,
    pub check: Vec<Check>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Planning {
    #[default]
    Optional,
    /// The workspace is read-only until a person has approved a plan.
    Approved,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    pub name: String,
    pub init: Option<String>,
    pub run: String,
    pub ready: Option<String>,
    /// How long `ready` may take to succeed.
    pub timeout: Option<Span>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Check {
    pub name: String,
    pub run: String,
    pub timeout: Option<Span>,
    pub retry_for: Option<Span>,
    pub repeat: Option<u32>,
    pub min: Option<Bound>,
    pub max: Option<Bound>,
    #[serde(default)]
    pub artifacts: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a number, or a share of step 0's such as \"110%\"")]
pub enum Bound {
    Absolute(f64),
    Relative(String),
}

impl Bound {
    /// Of step 0's number.
    pub fn share(&self) -> Option<f64> {
        let Self::Relative(text) = self else { return None };
        text.trim()
            .strip_suffix('%')?
            .trim()
            .parse()
            .ok()
            .filter(|percent: &f64| percent.is_finite())
            .map(|percent| percent / 100.0)
    }
}

impl Contract {
    pub fn harness_patterns(&self) -> Vec<String> {
        HARNESS.lines().map(String::from).chain(self.harness.iter().cloned()).collect()
    }

    /// The features file, from the root of the source.
    pub fn features_path(&self, source: &std::path::Path) -> Option<crate::text::Text> {
        let path = std::path::Path::new(&self.dir).join(self.features.as_ref()?);
        Some(path.strip_prefix(source).ok()?.components().collect::<std::path::PathBuf>().into())
    }
}
