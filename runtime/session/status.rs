//! A session at a glance.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Session;
use crate::error::Result;
use crate::policy::{Amounts, Ceiling, Limits};
use crate::text::Text;
use crate::trace::{Enforcer, Header, Published, View};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running,
    Stopped,
}

#[derive(Debug, Serialize, schemars::JsonSchema)]
pub struct Status {
    pub session: String,
    pub state: State,
    /// The Kubernetes Job that has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub away: Option<String>,
    pub created: String,
    pub source: Text,
    pub commit: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub policy: String,
    pub ceilings: Vec<Text>,
    pub published: Vec<Published>,
    pub image: String,
    pub image_digest: Option<String>,
    pub backend: Option<String>,
    pub view: Option<View>,
    /// The last step.
    pub step: u64,
    pub limits: Limits,
    pub enforcement: BTreeMap<String, Enforcer>,
    #[serde(serialize_with = "as_table")]
    #[schemars(with = "serde_json::Value")]
    pub budget: Amounts,
    #[serde(serialize_with = "as_table")]
    #[schemars(with = "serde_json::Value")]
    pub spent: Amounts,
    #[serde(serialize_with = "as_table")]
    #[schemars(with = "serde_json::Value")]
    pub budget_left: Amounts,
    /// Untracked files that were hidden because they are named like credentials.
    pub hidden: Vec<Text>,
    pub jobs: usize,
    /// The supervisor's, while it runs.
    pub pid: Option<u32>,
    /// Whether the host has run out of inotify watches, so that every call costs a scan.
    pub scanning: bool,
}

fn as_table<S: serde::Serializer>(amounts: &Amounts, serializer: S) -> Result<S::Ok, S::Error> {
    amounts.to_table().serialize(serializer)
}

impl Session {
    pub fn status(&self) -> Result<Status> {
        let (standing, live) = self.look(false)?;
        let Header { session, created, source, commit, labels, policy, image, left_out, .. } = self.header()?;
        let start = standing.start.as_ref();
        let ceilings: Vec<_> = standing.ceilings.iter().map(|(path, _)| path.clone()).collect();
        // One that can't be read stops every call, and that call says why.
        let policy = policy.under(Ceiling::load_all(&ceilings).unwrap_or_default());
        Ok(Status {
            ceilings,
            published: start.filter(|_| live.is_some()).map(|start| start.published.clone()).unwrap_or_default(),
            session,
            state: if live.is_some() { State::Running } else { State::Stopped },
            away: self.away(),
            created,
            source,
            commit,
            labels,
            policy: policy.name,
            image: image.name,
            image_digest: image.digest,
            backend: start.map(|start| start.backend.clone()),
            view: start.map(|start| start.view),
            step: standing.step,
            limits: live.as_ref().map_or(policy.limits, |live| live.limits),
            enforcement: start.map(|start| start.enforcement.clone()).unwrap_or_default(),
            budget_left: standing.ledger.left(),
            budget: standing.ledger.budget,
            spent: standing.ledger.spent,
            hidden: left_out.credentials,
            jobs: live.as_ref().map_or(0, |live| live.jobs),
            pid: live.as_ref().map(|live| live.pid),
            scanning: live.is_some_and(|live| !live.notified),
        })
    }
}
