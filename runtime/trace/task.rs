//! The records of a task, and where they leave it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Caller;
use crate::store::{Id, TreeId};
use crate::text::Text;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum TaskEvent {
    /// `setup` and `baseline` have run, and work may begin.
    Prepared,
    /// This step's tree holds only what `setup`, the services and `baseline` wrote.
    SetUp {
        tree: TreeId,
    },
    Note {
        kind: String,
        text: String,
    },
    /// Features are numbered from 1.
    Claim {
        feature: usize,
        step: u64,
    },
    Plan {
        text: String,
    },
    PlanAnswered {
        approved: bool,
        user: String,
        note: Option<String>,
    },
    /// A person has accepted these changes to how tests run.
    HarnessApproved {
        digest: Id,
        user: String,
    },
    Blocked {
        reason: String,
    },
    AgentEnded(AgentEnding),
    Verified(Verification),
    /// One run of the agent, by `batch`. `failure` is the same for the same output.
    Attempted {
        failure: Option<Id>,
        /// The digest of the delivery, if it failed.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        rejected: Option<Id>,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TaskRecord {
    pub caller: Caller,
    #[serde(flatten)]
    pub event: TaskEvent,
}

/// How a task's `run` ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AgentEnding {
    /// Of the delivery that it left.
    pub digest: Id,
    /// Why it did not succeed.
    pub failure: Option<String>,
    /// The end of it.
    pub output: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Verification {
    /// Delivered files that were written again beside the services while the checks ran, such as a log. They are no work.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub service_files: BTreeSet<Text>,
    /// Of the delivery that was checked.
    pub digest: Id,
    pub step: u64,
    pub checks: Vec<Checked>,
    pub out_of_scope: Vec<Text>,
    /// Changed files that decide how tests run.
    pub harness: Vec<Text>,
    pub harness_digest: Id,
    /// What a reviewer should look at.
    pub findings: Vec<Finding>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Checked {
    pub name: String,
    pub result: Verdict,
    pub reason: Option<String>,
    /// The median of what it printed, if it has a bound.
    pub value: Option<f64>,
    /// The end of it.
    pub output: String,
    /// Of all that it printed, if it exited with an error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_hash: Option<Id>,
    pub artifacts: Vec<Artifact>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Artifact {
    /// The copy in the session's folder.
    pub path: Text,
    pub hash: Id,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Finding {
    pub kind: String,
    pub path: Text,
    pub line: Option<String>,
}

/// From the best to the worst.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    #[default]
    Unverified,
    Blocked,
    Failed,
}

/// One item of a pool, which a session has to itself while it runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lease {
    pub pool: String,
    pub item: usize,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TaskState {
    pub is_prepared: bool,
    pub plan: Option<String>,
    /// `None` while the plan waits for a person.
    pub plan_approved: Option<bool>,
    pub harness_approved: Option<Id>,
    /// Until the session is next resumed.
    pub blocked: Option<String>,
    pub verification: Option<Verification>,
    /// The step that each claimed feature cites, by its number as text.
    pub claims: BTreeMap<String, u64>,
    /// How each attempt failed.
    pub attempts: Vec<Option<Id>>,
    /// What each attempt delivered, if it failed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rejected: Vec<Option<Id>>,
    /// The workspace as the set-up left it, which is no work.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub set_up: Option<TreeId>,
    /// Until an agent next succeeds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<AgentEnding>,
}

impl TaskState {
    pub(super) fn apply(&mut self, event: &TaskEvent) {
        match event {
            TaskEvent::Prepared => self.is_prepared = true,
            TaskEvent::SetUp { tree } => self.set_up = Some(*tree),
            TaskEvent::AgentEnded(ending) => self.agent = Some(ending.clone()),
            TaskEvent::Note { .. } => {}
            TaskEvent::Claim { feature, step } => _ = self.claims.insert(feature.to_string(), *step),
            TaskEvent::Plan { text } => (self.plan, self.plan_approved) = (Some(text.clone()), None),
            TaskEvent::PlanAnswered { approved, .. } => self.plan_approved = Some(*approved),
            TaskEvent::HarnessApproved { digest, .. } => self.harness_approved = Some(*digest),
            TaskEvent::Blocked { reason } => self.blocked = Some(reason.clone()),
            TaskEvent::Verified(verification) => self.verification = Some(verification.clone()),
            TaskEvent::Attempted { failure, rejected } => {
                self.attempts.push(*failure);
                self.rejected.push(*rejected);
            }
        }
    }

    pub fn plan_waits(&self) -> bool {
        self.plan.is_some() && self.plan_approved.is_none()
    }

    pub fn harness_waits(&self) -> Option<&Verification> {
        self.verification
            .as_ref()
            .filter(|last| !last.harness.is_empty() && self.harness_approved != Some(last.harness_digest))
    }
}
