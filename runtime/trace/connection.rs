//! The records of a session's network.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::CallId;
use crate::policy::{Denial, Endpoint};
use crate::text::Text;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Connection {
    pub id: u64,
    #[serde(flatten)]
    pub peer: Peer,
    pub route: Route,
    pub target: Endpoint,
    pub rule: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub denial: Option<Denial>,
    /// What was connected to: the host's address, or a company proxy's.
    pub address: Option<String>,
    pub error: Option<String>,
    /// Bytes that left the session.
    pub sent: u64,
    pub received: u64,
    /// The names of those that were put into its requests.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub secrets: BTreeSet<String>,
}

/// The process inside. Nothing is known of one that ended before it could be looked up.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Peer {
    pub call: Option<CallId>,
    pub pid: Option<i32>,
    pub program: Option<Text>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    /// A `CONNECT` whose bytes are not looked at.
    Tunnel,
    Http,
    /// TLS ends at the proxy, since the host gets a secret.
    Intercepted,
    Forward,
    Published,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Published {
    pub port: u16,
    pub host_port: u16,
}

impl Connection {
    pub fn new(id: u64, peer: Peer, route: Route, target: Endpoint) -> Self {
        Self {
            id,
            peer,
            route,
            target,
            rule: None,
            denial: None,
            address: None,
            error: None,
            sent: 0,
            received: 0,
            secrets: BTreeSet::new(),
        }
    }
}
