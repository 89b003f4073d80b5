//! The records of how a session began, and of each container that it has had.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::record::is_default;
use super::{Caller, Lease, Published, TaskState};
use crate::contract::{Contract, Planning};
use crate::policy::Policy;
use crate::store::{Base, TreeId};
use crate::text::Text;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Header {
    pub version: u32,
    pub pinfold: String,
    pub session: String,
    pub created: String,
    pub user: String,
    pub host: String,
    pub source: Text,
    /// Where commands start.
    pub cwd: Text,
    pub commit: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub policy: Policy,
    pub image: Image,
    #[serde(default, skip_serializing_if = "is_default")]
    pub backend: Backend,
    pub base: Base,
    pub tree: TreeId,
    /// What the source has and the workspace does not.
    pub left_out: LeftOut,
    /// As asked for. A host port of 0 is any free one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub publish: Vec<Published>,
    /// The session whose workspace is this one's step 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<Origin>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<Contract>,
    /// The sessions whose work is in step 0, because its task needs them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<String>,
    /// Set if `source` is a path on another machine or in an image. Nothing is ever applied there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub foreign: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Backend {
    #[default]
    Native,
    Docker,
}

impl Header {
    /// Whether work must wait for a plan to be approved.
    pub fn is_planning(&self, state: &TaskState) -> bool {
        self.task.as_ref().is_some_and(|task| task.plan == Planning::Approved) && state.plan_approved != Some(true)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Origin {
    pub session: String,
    pub step: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct LeftOut {
    /// Untracked files that are named like credentials.
    pub credentials: Vec<Text>,
    /// Unreadable files, sockets, FIFOs and devices.
    pub skipped: Vec<Text>,
    /// Pinfold's state folder, if it is inside the source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<Text>,
}

/// The files that a session sees besides its workspace.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Image {
    pub name: String,
    /// Of its configuration, which names its layers. The `host` image has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// The variables that it sets.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// The value of `PATH`.
    pub path: Text,
    pub home: Text,
    /// Host paths that are visible, read-only.
    pub read_only: Vec<Text>,
    /// Host folders that are visible, and whose changes stay in the session.
    pub caches: Vec<Text>,
    /// Paths inside those that are covered up.
    pub masked: Vec<Text>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Start {
    pub caller: Caller,
    pub backend: String,
    /// On Kubernetes, the pod and the image that it ran, which stood in for the header's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    pub view: View,
    pub kernel: String,
    pub boot: String,
    /// What holds each limit.
    pub enforcement: BTreeMap<String, Enforcer>,
    /// The names of the variables passed in from outside.
    pub env_passed: Vec<String>,
    /// The values of those that only set the language, time zone, terminal or git author.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: BTreeMap<String, Text>,
    /// The session's `~/.gitconfig`, which has a name and an e-mail address.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub git_identity: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub published: Vec<Published>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leases: Vec<Lease>,
    /// Promises that this policy weakens.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub weakened: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum View {
    Overlay,
    Folder,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Enforcer {
    CgroupV1,
    CgroupV2,
    Rlimit,
    Affinity,
    /// The host has no more CPUs than the limit.
    Hardware,
    Watchdog,
    Supervisor,
}
