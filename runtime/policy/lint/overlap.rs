//! Finds the rule or the host that covers another, without comparing each with every other.

use std::collections::{BTreeSet, HashMap};

use crate::policy::rule::{Reading, subcommand};
use crate::policy::{HostRule, Rule};

/// How many entries that begin alike are tried. A warning that is missed beyond that does no harm.
const MOST_ALIKE: usize = 64;

/// Rules by their text up to the first wildcard. A rule can only cover one that begins with that text.
pub struct RuleIndex<'a> {
    pub rules: &'a [Rule],
    places: HashMap<String, Vec<usize>>,
    lengths: BTreeSet<usize>,
}

impl<'a> RuleIndex<'a> {
    pub fn new(rules: &'a [Rule]) -> Self {
        let mut places: HashMap<_, Vec<_>> = HashMap::new();
        for (place, rule) in rules.iter().enumerate() {
            let text = rule.words().join(" ");
            let start = text.split(['*', '?']).next().unwrap_or_default().trim_end();
            places.entry(start.to_owned()).or_default().push(place);
        }
        let lengths = places.keys().map(String::len).collect();
        Self { rules, places, lengths }
    }

    /// The first that covers `rule`.
    pub fn covering(&self, rule: &Rule) -> Option<&'a Rule> {
        self.all_covering(rule).first().map(|&place| &self.rules[place])
    }

    /// Another rule of this list that covers the one at `place`. Of two that are the same, only the later has one.
    pub fn broader(&self, place: usize) -> Option<&'a Rule> {
        let rule = &self.rules[place];
        let other = self.all_covering(rule).into_iter().find(|&other| other < place || self.rules[other] != *rule)?;
        Some(&self.rules[other])
    }

    fn all_covering(&self, rule: &Rule) -> BTreeSet<usize> {
        let (program, words) = (rule.program(), rule.words());
        let args = words.get(1..).unwrap_or_default();
        // `git push` covers `git -C . push` too.
        let without_options = subcommand(program, args).map(|word| format!("{program} {word}"));
        let mut found = BTreeSet::new();
        for text in [words.join(" ")].into_iter().chain(without_options) {
            let alike = self.lengths.range(..=text.len()).filter_map(|&length| self.places.get(text.get(..length)?));
            for &place in alike.flat_map(|places| places.iter().take(MOST_ALIKE)) {
                let other = &self.rules[place];
                if other.text() == "*" || other.matches(program, args, Reading::Certain) {
                    found.insert(place);
                }
            }
        }
        found
    }
}

/// Each host that adds nothing, with the one that covers it. Of two that cover each other, that is the later.
pub fn covered_hosts(hosts: &[HostRule]) -> Vec<(&HostRule, &HostRule)> {
    let mut places: HashMap<_, Vec<_>> = HashMap::new();
    for (place, host) in hosts.iter().enumerate() {
        places.entry(host.widenings().swap_remove(0)).or_default().push(place);
    }
    let mut covered = Vec::new();
    for (place, host) in hosts.iter().enumerate() {
        let alike = host.widenings().into_iter().filter_map(|wider| places.get(&wider));
        let broader = alike
            .flat_map(|places| places.iter().take(MOST_ALIKE))
            .find(|&&other| hosts[other].covers(host) && (other < place || !host.covers(&hosts[other])));
        covered.extend(broader.map(|&other| (host, &hosts[other])));
    }
    covered
}
