//! Whether a connection may be made, under a policy and its ceilings.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::hosts::{Endpoint, HostRule, is_public};
use super::{Denial, DenialKind, Policy};
use crate::text::{Text, quote};

/// Where the proxy listens, on the session's own loopback.
pub const PROXY_PORT: u16 = 3128;
/// Where a task's session takes requests from its agent.
pub const TASK_PORT: u16 = 3129;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Network {
    pub allow: Vec<HostRule>,
    pub forward: Vec<Forward>,
    /// Set when `--publish` is forbidden.
    pub unpublished: bool,
}

/// A port inside, carried to one address outside.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Forward {
    pub port: u16,
    pub to: Endpoint,
}

/// Where a secret's value comes from, and the only hosts that may get it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Secret {
    pub env: Option<String>,
    pub file: Option<Text>,
    pub hosts: Vec<HostRule>,
}

impl Policy {
    /// A secret's hosts are open too.
    pub fn host_rules(&self) -> impl Iterator<Item = &HostRule> {
        self.network.allow.iter().chain(self.secrets.values().flat_map(|secret| &secret.hosts))
    }

    pub fn has_network(&self) -> bool {
        self.host_rules().next().is_some() || !self.network.forward.is_empty()
    }

    /// The real paths of the files that hold secrets, which a session must not see.
    pub fn secret_files(&self) -> impl Iterator<Item = std::path::PathBuf> {
        self.known_secrets().filter_map(|(_, secret)| secret.file.as_ref()?.as_path().canonicalize().ok())
    }

    pub fn secret_variables(&self) -> impl Iterator<Item = &String> {
        self.known_secrets().flat_map(|(name, secret)| secret.env.iter().chain([name]))
    }

    fn known_secrets(&self) -> impl Iterator<Item = (&String, &Secret)> {
        self.ceilings.iter().flat_map(|ceiling| &ceiling.policy.secrets).chain(&self.secrets).chain(&self.withheld)
    }

    /// The rule that allows a host, going by its name alone. A name that is refused is never looked up.
    pub fn admit_host(&self, target: &Endpoint) -> Result<&HostRule, Box<Denial>> {
        self.require(target, |rule| rule.allows(target), format!("no rule allows {target}"), target.as_rule())
    }

    /// Whether an allowed name may lead to this address.
    pub fn admit_address(&self, target: &Endpoint, address: IpAddr) -> Result<(), Box<Denial>> {
        if is_public(address) {
            return Ok(());
        }
        let reason = format!(
            "{} is at {address}, which is a private, loopback or link-local address that no rule names",
            target.host
        );
        self.require(
            target,
            |rule| rule.names(address, target.port),
            reason,
            Endpoint::new(&address.to_string(), target.port).as_rule(),
        )
        .map(drop)
    }

    fn require(
        &self,
        target: &Endpoint,
        is_enough: impl Fn(&HostRule) -> bool,
        reason: String,
        missing: String,
    ) -> Result<&HostRule, Box<Denial>> {
        let denial = Denial::new(DenialKind::Network, target.to_string(), reason);
        let mut bounds = self.ceilings.iter().filter(|ceiling| ceiling.mentions("network.allow"));
        if let Some(ceiling) = bounds.find(|ceiling| !ceiling.policy.host_rules().any(&is_enough)) {
            return Err(denial.rule("network.allow").by_ceiling(ceiling.name()).into());
        }
        self.host_rules().find(|rule| is_enough(rule)).ok_or_else(|| {
            denial
                .hint(format!(
                    "start the session with --allow-host {}, or add it to `allow` under [network]",
                    quote(missing.as_bytes())
                ))
                .into()
        })
    }
}
