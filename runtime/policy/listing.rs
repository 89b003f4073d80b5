//! Every value of a policy, with where it comes from.

use std::collections::{BTreeMap, HashMap, VecDeque};

use serde::Serialize;
use serde_json::{Value, json};

use super::{Ceiling, HostRule, Policy, Rule};
use crate::text::Text;

/// For each key, and each text in a list as `key=text`: the file and line that it is written at.
pub type Origins = BTreeMap<String, String>;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Listed {
    pub key: String,
    /// A list has one entry for each of its items.
    pub value: Value,
    pub is_item: bool,
    pub origin: String,
    /// The ceiling that takes this item away.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub removed_by: Option<String>,
}

impl Listed {
    /// What stays the same when a ceiling lowers it: the key, and for an item of a list, the item.
    fn identity(&self) -> (String, Option<String>) {
        (self.key.clone(), self.is_item.then(|| self.value.to_string()))
    }
}

/// The values of `policy` under `ceilings`, and then the lists that each ceiling checks for itself.
pub fn listing(policy: &Policy, origins: &Origins, ceilings: &[(Ceiling, Origins)]) -> Vec<Listed> {
    let (mut listed, mut so_far) = (values(policy, origins), policy.clone());
    let mut checked_apart = Vec::new();
    for (ceiling, origins) in ceilings {
        so_far = so_far.under(vec![ceiling.clone()]);
        so_far.budget = so_far.budget.capped(&ceiling.policy.budget);
        so_far.commands.workspace &= ceiling.policy.commands.workspace;
        let overlaps =
            |host: &HostRule| ceiling.policy.host_rules().any(|other| other.covers(host) || host.covers(other));
        let is_open = |host: &HostRule| !ceiling.mentions("network.allow") || overlaps(host);
        so_far.network.allow.retain(is_open);
        so_far.secrets.retain(|_, secret| secret.hosts.iter().any(is_open));
        let mut now: Vec<_> = values(&so_far, origins).into_iter().map(Some).collect();
        let mut places: HashMap<_, VecDeque<_>> = HashMap::new();
        for (place, entry) in now.iter().flatten().enumerate() {
            places.entry(entry.identity()).or_default().push_back(place);
        }
        for entry in listed.iter_mut().filter(|entry| entry.removed_by.is_none()) {
            let place = places.get_mut(&entry.identity()).and_then(VecDeque::pop_front);
            match place.and_then(|place| now[place].take()) {
                Some(new) if new.value != entry.value => *entry = new,
                Some(_) => {}
                None => entry.removed_by = Some(ceiling.name().into()),
            }
        }
        listed.extend(now.into_iter().flatten());
        let is_list = |entry: &Listed| {
            ["commands.allow", "commands.ask", "commands.deny", "network.allow", "env.pass", "notify.command"]
                .contains(&entry.key.as_str())
        };
        let own =
            values(&ceiling.policy, origins).into_iter().filter(|entry| is_list(entry) && ceiling.mentions(&entry.key));
        let sessions = ceiling.sessions.map(|most| entry("limits.sessions", json!(most), false, origins));
        let sink = ceiling.sink.as_ref().map(|command| entry("audit.sink", json!(command), false, origins));
        checked_apart.extend(
            own.chain(sessions).chain(sink).map(|entry| Listed { key: format!("ceiling.{}", entry.key), ..entry }),
        );
    }
    listed.sort_by(|a, b| a.key.cmp(&b.key));
    listed.extend(checked_apart);
    listed
}

fn entry(key: &str, value: Value, is_item: bool, origins: &Origins) -> Listed {
    let item = value.as_str().and_then(|text| origins.get(&format!("{key}={text}")));
    let origin = item.or_else(|| origins.get(key)).cloned().unwrap_or_else(|| "built in".into());
    Listed { key: key.into(), value, is_item, origin, removed_by: None }
}

fn values(policy: &Policy, origins: &Origins) -> Vec<Listed> {
    let (commands, limits, workspace) = (&policy.commands, &policy.limits, &policy.workspace);
    let mut listed = Vec::new();
    let rules: [(_, &[Rule]); 4] = [
        ("commands.allow", &commands.allow),
        ("commands.ask", &commands.ask),
        ("commands.deny", &commands.deny),
        ("agent.calls", &policy.agent.calls),
    ];
    for (key, rules) in rules {
        listed.extend(
            rules
                .iter()
                .map(|rule| Listed { origin: rule.origin.clone(), ..entry(key, rule.text().into(), true, origins) }),
        );
    }
    let paths = |paths: &[Text]| paths.iter().map(Text::to_string).collect::<Vec<_>>();
    let lists = [
        ("workspace.hide", [&workspace.hide[..], &workspace.forbid].concat()),
        ("workspace.show", workspace.show.clone()),
        ("workspace.exclude", workspace.exclude.clone()),
        ("workspace.protect", workspace.protect.clone()),
        ("filesystem.read", paths(&policy.filesystem.read)),
        ("filesystem.home", paths(&policy.filesystem.home)),
        ("env.pass", policy.env.pass.clone()),
        ("network.allow", policy.network.allow.iter().map(ToString::to_string).collect()),
    ];
    listed.extend(
        lists
            .into_iter()
            .flat_map(|(key, items)| items.into_iter().map(move |item| entry(key, item.into(), true, origins))),
    );

    let singles = [
        ("commands.workspace", json!(commands.workspace)),
        ("commands.debug", json!(commands.debug)),
        ("limits.memory", json!(limits.memory.to_string())),
        ("limits.cpus", json!(limits.cpus)),
        ("limits.processes", json!(limits.processes)),
        ("limits.disk", json!(limits.disk.to_string())),
        ("limits.timeout", json!(limits.timeout.to_string())),
        ("limits.output", json!(limits.output.to_string())),
        ("limits.strict", json!(limits.strict)),
        ("workspace.readonly", json!(workspace.readonly)),
        ("network.publish", json!(!policy.network.unpublished)),
        ("approvals.timeout", json!(policy.approvals.timeout.to_string())),
    ];
    let budgets = policy.budget.0.iter().map(|(account, &most)| {
        (format!("budget.{account}"), if account.is_time() { json!(account.show_amount(most)) } else { json!(most) })
    });
    let variables = policy.env.set.iter().map(|(name, value)| (format!("env.set.{name}"), json!(value)));
    let forwards = policy
        .network
        .forward
        .iter()
        .map(|forward| (format!("network.forward.{}", forward.port), json!(forward.to.to_string())));
    let secrets = policy.secrets.iter().map(|(name, secret)| (format!("secrets.{name}.hosts"), json!(secret.hosts)));
    let hook = policy.notify.iter().map(|command| ("notify.command".to_owned(), json!(command)));
    let named = budgets
        .chain(variables)
        .chain(forwards)
        .chain(secrets)
        .chain(hook)
        .chain(policy.filesystem.files.iter().map(|(path, text)| (format!("filesystem.files.{path}"), json!(text))))
        .chain(policy.pools.iter().map(|(name, pool)| (format!("pools.{name}"), json!(pool))));
    listed.extend(
        singles
            .into_iter()
            .map(|(key, value)| (key.to_owned(), value))
            .chain(named)
            .map(|(key, value)| entry(&key, value, false, origins)),
    );
    listed
}
