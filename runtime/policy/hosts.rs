//! Which hosts and ports a session may reach, and which addresses are the public internet's.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// The ports of a rule that names none.
const WEB_PORTS: [u16; 2] = [80, 443];
/// Of a name in the DNS.
const MOST_LABELS: usize = 127;

/// Loopback, private, link-local (where cloud metadata is), shared, reserved and multicast.
const NOT_PUBLIC_V4: [&str; 14] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.0.2.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    "224.0.0.0/3",
    // Azure's host agent has an address that looks public.
    "168.63.129.16/32",
];
/// Within global unicast: protocol assignments such as Teredo, documentation, and 6to4.
const NOT_PUBLIC_V6: [&str; 4] = ["2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20"];

pub fn is_public(address: IpAddr) -> bool {
    let is_within = |ranges: &[&str], address: IpAddr| {
        ranges.iter().any(|range| range.parse::<IpNet>().is_ok_and(|range| range.contains(&address)))
    };
    match address.to_canonical() {
        v4 @ IpAddr::V4(_) => !is_within(&NOT_PUBLIC_V4, v4),
        // NAT64 carries an IPv4 address in its last 32 bits.
        IpAddr::V6(v6) if is_within(&["64:ff9b::/96"], v6.into()) => {
            is_public(Ipv4Addr::from(v6.to_bits() as u32).into())
        }
        v6 => is_within(&["2000::/3"], v6) && !is_within(&NOT_PUBLIC_V6, v6),
    }
}

/// A host, by name or address, and a port.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    pub fn new(host: &str, port: u16) -> Self {
        Self { host: host.trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase(), port }
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.host.parse::<IpAddr>().ok().map(|address| address.to_canonical())
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.address().is_some_and(|address| address.is_loopback())
    }

    /// The shortest rule that allows it.
    pub fn as_rule(&self) -> String {
        if WEB_PORTS.contains(&self.port) { self.host.clone() } else { self.to_string() }
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(HostRule { hosts: Hosts::Named(host), ports: Ports::One(port), .. }) => Ok(Self { host, port }),
            Ok(HostRule { hosts: Hosts::Range(range), ports: Ports::One(port), .. }) if !text.contains('/') => {
                Ok(Self { host: range.addr().to_string(), port })
            }
            _ => Err(format!("`{text}` is not one host and one port, such as \"127.0.0.1:5432\"")),
        }
    }
}

impl Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

/// `example.com`, `*.example.com:8443`, `10.1.0.0/16:443` or `*`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct HostRule {
    text: String,
    hosts: Hosts,
    ports: Ports,
}

#[derive(Debug, Clone, PartialEq)]
enum Hosts {
    Any,
    Named(String),
    /// The suffix, with its dot.
    Beneath(String),
    Range(IpNet),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Ports {
    Web,
    One(u16),
    All,
}

impl HostRule {
    pub fn allows(&self, target: &Endpoint) -> bool {
        let has_host = match &self.hosts {
            Hosts::Any => true,
            Hosts::Named(name) => *name == target.host,
            Hosts::Beneath(suffix) => target.host.ends_with(suffix) && target.address().is_none(),
            Hosts::Range(range) => target.address().is_some_and(|address| range.contains(&address)),
        };
        has_host && self.has_port(target.port)
    }

    /// Whether it names this address outright, which is what opens one that is not public.
    pub fn names(&self, address: IpAddr, port: u16) -> bool {
        matches!(self.hosts, Hosts::Range(range) if range.contains(&address.to_canonical()))
            && (self.ports == Ports::Web || self.has_port(port))
    }

    pub fn is_loopback(&self) -> bool {
        match &self.hosts {
            Hosts::Named(name) => name == "localhost",
            Hosts::Range(range) => range.addr().is_loopback(),
            _ => false,
        }
    }

    pub fn is_everything(&self) -> bool {
        self.hosts == Hosts::Any
    }

    /// Whether it allows all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let has_hosts = match (&self.hosts, &other.hosts) {
            (Hosts::Range(outer), Hosts::Range(inner)) => outer.contains(inner),
            (Hosts::Beneath(outer), Hosts::Named(inner) | Hosts::Beneath(inner)) => inner.ends_with(outer),
            (outer, inner) => outer == inner || (*outer == Hosts::Any && !matches!(inner, Hosts::Range(_))),
        };
        has_hosts
            && (self.ports == Ports::All
                || self.ports == other.ports
                || matches!(other.ports, Ports::One(port) if self.has_port(port)))
    }

    /// Its hosts without the port, and then each wider set of hosts that a rule could name.
    pub(super) fn widenings(&self) -> Vec<String> {
        match &self.hosts {
            Hosts::Any => vec!["*".into()],
            Hosts::Range(range) => {
                std::iter::successors(Some(range.trunc()), IpNet::supernet).map(|range| range.to_string()).collect()
            }
            Hosts::Named(name) | Hosts::Beneath(name) => {
                let suffixes = name.rmatch_indices('.').take(MOST_LABELS).map(|(at, _)| &name[at..]);
                [name.as_str()].into_iter().chain(suffixes).chain(["*"]).map(String::from).collect()
            }
        }
    }

    fn has_port(&self, port: u16) -> bool {
        match self.ports {
            Ports::Web => WEB_PORTS.contains(&port),
            Ports::One(one) => one == port,
            Ports::All => true,
        }
    }
}

impl FromStr for HostRule {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let wrong = || {
            format!("`{written}` is not a host, such as \"example.com\", \"*.example.com:8443\" or \"10.1.0.0/16:443\"")
        };
        // People paste addresses. One with a path would promise more than a host rule can hold to.
        let text = written.trim().to_ascii_lowercase();
        let text = text.trim_start_matches("https://").trim_start_matches("http://").trim_end_matches('/');
        let range = |text: &str| {
            let text = text.replace(['[', ']'], "");
            text.parse::<IpNet>().ok().or_else(|| Some(text.parse::<IpAddr>().ok()?.to_canonical().into()))
        };
        let (host, ports) = match text.rsplit_once(':').filter(|_| text.contains("]:") || range(text).is_none()) {
            None => (text, Ports::Web),
            Some((host, "*")) => (host, Ports::All),
            Some((host, port)) => (host, Ports::One(port.parse().ok().filter(|&port| port > 0).ok_or_else(wrong)?)),
        };
        let name = |name: &str| {
            let is_label = |label: &str| {
                !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
            };
            Some(name.trim_end_matches('.').to_owned()).filter(|name| name.split('.').all(is_label)).ok_or_else(wrong)
        };
        let hosts = match (range(host), host.strip_prefix("*.")) {
            (Some(range), _) => Hosts::Range(range),
            (_, Some(parent)) => Hosts::Beneath(format!(".{}", name(parent)?)),
            _ if host == "*" => Hosts::Any,
            _ => Hosts::Named(name(host)?),
        };
        Ok(Self { text: text.into(), hosts, ports })
    }
}

impl TryFrom<String> for HostRule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<HostRule> for String {
    fn from(rule: HostRule) -> Self {
        rule.text
    }
}

impl Display for HostRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_public_internet_is_public() {
        for address in ["8.8.8.8", "172.32.0.1", "100.128.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"] {
            assert!(is_public(address.parse().unwrap()), "{address}");
        }
        for address in [
            "127.0.0.1",
            "127.9.9.9",
            "0.0.0.0",
            "10.1.2.3",
            "172.16.0.1",
            "172.31.255.255",
            "192.168.1.1",
            "169.254.169.254",
            "100.100.100.200",
            "224.0.0.1",
            "255.255.255.255",
            "::1",
            "::",
            "fe80::1",
            "fd00:ec2::254",
            "ff02::1",
            "::ffff:127.0.0.1",
            "::10.0.0.1",
            "64:ff9b::a00:1",
            "2002:a00:1::",
        ] {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
    }

    #[test]
    fn a_rule_allows_its_own_hosts_and_ports() {
        let allows = |rule: &str, target: &str| rule.parse::<HostRule>().unwrap().allows(&target.parse().unwrap());
        for (rule, target) in [
            ("Example.com", "example.COM.:443"),
            ("https://example.com/", "example.com:80"),
            ("*.example.com", "a.b.example.com:443"),
            ("example.com:*", "example.com:22"),
            ("10.1.0.0/16:443", "10.1.2.3:443"),
            ("::1", "[::1]:80"),
            ("[::1]:8080", "[::1]:8080"),
        ] {
            assert!(allows(rule, target), "{rule} {target}");
        }
        for (rule, target) in [
            ("example.com", "example.com:22"),
            ("example.com", "a.example.com:443"),
            ("*.example.com", "example.com:443"),
            ("*.example.com", "badexample.com:443"),
            ("10.1.0.0/16:443", "10.2.0.1:443"),
            ("10.1.0.0/16:443", "10.1.0.1:80"),
        ] {
            assert!(!allows(rule, target), "{rule} {target}");
        }
        for rule in
            ["", "a b", "example.com:0", "example.com:99999", "ex*.com", "https://example.com/path", "user@example.com"]
        {
            assert!(rule.parse::<HostRule>().is_err(), "{rule}");
        }
    }
}
