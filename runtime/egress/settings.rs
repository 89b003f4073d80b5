//! What egress takes from the caller's environment, and the variables that point a session's programs at the proxy.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{secrets, trust};
use crate::error::{Context, Error, Result};
use crate::policy::{Endpoint, HostRule, PROXY_PORT, Policy, Secret};
use crate::sys::pod::Given;
use crate::text::Text;

/// Shorter values would be masked where they occur by chance.
const SHORTEST_SECRET: usize = 4;

/// It holds secrets, so it goes to the supervisor only once the guest has been forked.
#[derive(Default, Serialize, Deserialize)]
pub struct Settings {
    pub(super) secrets: BTreeMap<String, Text>,
    pub(super) upstream: Upstream,
    /// The certificate authorities that the host trusts, in DER. Empty if the session does not need them.
    pub(super) roots: Vec<Text>,
}

/// A company's proxy.
#[derive(Default, Serialize, Deserialize)]
pub struct Upstream {
    for_tunnels: Option<Hop>,
    for_plain: Option<Hop>,
    bypass: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Hop {
    pub at: Endpoint,
    /// The value of `Proxy-Authorization`.
    pub login: Option<String>,
}

impl Settings {
    pub fn gather(policy: &Policy) -> Result<Self> {
        if policy.host_rules().next().is_none() {
            return Ok(Self::default());
        }
        let variable = |name: &str| {
            [name.to_lowercase(), name.to_owned()]
                .iter()
                .find_map(|name| std::env::var(name).ok())
                .filter(|value| !value.is_empty())
        };
        let hop = |name: &str| {
            variable(name)
                .map(|url| {
                    Hop::parse(&url).ok_or_else(|| {
                        Error::new(format!(
                            "${name} is not the address of an HTTP proxy, such as http://proxy.example.com:8080"
                        ))
                    })
                })
                .transpose()
        };
        let bypass = variable("NO_PROXY")
            .unwrap_or_default()
            .split(',')
            .map(|entry| entry.trim().trim_start_matches("*.").trim_start_matches('.').to_lowercase())
            .collect();
        Ok(Self {
            secrets: Self::secrets(policy)?,
            upstream: Upstream { for_tunnels: hop("HTTPS_PROXY")?, for_plain: hop("HTTP_PROXY")?, bypass },
            roots: if Self::need_trust(policy) { trust::host_roots() } else { Vec::new() },
        })
    }

    pub fn secrets(policy: &Policy) -> Result<BTreeMap<String, Text>> {
        let given: Option<BTreeMap<String, Text>> = Given::Secrets.read().context("cannot read the pod's secrets")?;
        let value = |name: &String, secret| {
            given.as_ref().and_then(|given| given.get(name).cloned()).map_or_else(|| value_of(name, secret), Ok)
        };
        policy.secrets.iter().map(|(name, secret)| Ok((name.clone(), value(name, secret)?))).collect()
    }

    /// Whether the session needs other certificate authorities than those in its image.
    pub fn need_trust(policy: &Policy) -> bool {
        !policy.secrets.is_empty() || (policy.host_rules().next().is_some() && trust::host_has_own())
    }
}

fn value_of(name: &str, secret: &Secret) -> Result<Text> {
    let (value, place) = match (&secret.env, &secret.file) {
        (_, Some(file)) => (
            crate::policy::read_file(file.as_path())
                .with_context(|| format!("cannot read the secret {name} from {file}"))?,
            file.to_string(),
        ),
        (variable, None) => {
            let variable = variable.as_deref().unwrap_or(name);
            (std::env::var(variable).unwrap_or_default(), format!("${variable}"))
        }
    };
    let value = value.trim_start_matches('\u{feff}').trim();
    if value.len() < SHORTEST_SECRET || value.contains(char::is_control) {
        return Err(Error::new(format!(
            "the secret {name} has no usable value: {place} must hold one line of at least {SHORTEST_SECRET} characters"
        )));
    }
    Ok(value.into())
}

impl Hop {
    fn parse(url: &str) -> Option<Self> {
        let url = url.strip_prefix("http://").unwrap_or(url).trim_end_matches('/');
        let (login, address) = url.rsplit_once('@').map_or((None, url), |(login, address)| (Some(login), address));
        let login = login.map(|login| {
            format!("Basic {}", secrets::base64(&percent_encoding::percent_decode_str(login).collect::<Vec<_>>()))
        });
        let at = address.parse().or_else(|_| format!("{address}:80").parse()).ok().filter(|_| !url.contains("://"))?;
        Some(Self { at, login })
    }
}

impl Upstream {
    pub(super) fn hop(&self, target: &Endpoint, is_plain: bool) -> Option<&Hop> {
        let covers = |entry: &String| {
            let rules = [entry.clone(), format!("{entry}:*"), format!("*.{entry}:*")];
            rules.iter().any(|rule| rule.parse::<HostRule>().is_ok_and(|rule| rule.allows(target)))
        };
        if is_plain { &self.for_plain } else { &self.for_tunnels }.as_ref().filter(|_| !self.bypass.iter().any(covers))
    }
}

/// The proxy is there even when nothing is allowed, so that a refusal can say why.
pub fn environment(policy: &Policy, has_trust: bool) -> Vec<(String, String)> {
    let proxy = format!("http://127.0.0.1:{PROXY_PORT}");
    // If the host's loopback is allowed, it is the proxy that tells it from the session's own.
    let direct: &[&str] = if policy.host_rules().any(HostRule::is_loopback) {
        &[]
    } else {
        &["localhost", "127.0.0.1", "::1", "0.0.0.0"]
    };
    let mut variables = Vec::new();
    for (name, value) in [("HTTP_PROXY", proxy.clone()), ("HTTPS_PROXY", proxy), ("NO_PROXY", direct.join(","))] {
        variables.extend([(name.to_lowercase(), value.clone()), (name.into(), value)]);
    }
    // The JVM announces this variable on every start, so it is set only where it can be of use.
    if policy.host_rules().next().is_some() {
        let for_scheme = |scheme| format!("-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={PROXY_PORT}");
        let (direct, store) = (direct.join("|"), has_trust.then(trust::java_options).unwrap_or_default());
        let java = format!(
            "{} {} -Dhttp.nonProxyHosts={direct} -Daether.connector.http.useSystemProperties=true{store}",
            for_scheme("http"),
            for_scheme("https")
        );
        variables.extend([("JAVA_TOOL_OPTIONS".into(), java), ("NODE_USE_ENV_PROXY".into(), "1".into())]);
    }
    variables.extend(has_trust.then(trust::variables).into_iter().flatten());
    variables.extend(policy.secrets.keys().map(|name| (name.clone(), secrets::placeholder(name))));
    variables
}
