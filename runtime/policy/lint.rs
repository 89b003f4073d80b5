//! Rules that can never match, or that add nothing.

use super::commands::Ground;
use super::rule::Reading;
use super::{Commands, Policy, Program, Rule};

/// Warnings about the rules that are written in the policy's own file. `is_installed` looks a program up.
pub fn warnings(policy: &Policy, is_installed: impl Fn(&str) -> bool) -> Vec<String> {
    let commands = &policy.commands;
    let is_own = |rule: &&Rule| rule.origin.rsplit_once(':').is_some_and(|(file, _)| file == policy.name);
    let mut warnings = Vec::new();
    for (list, stricter) in [
        (&commands.allow, &[&commands.deny, &commands.ask][..]),
        (&commands.ask, &[&commands.deny]),
        (&commands.deny, &[]),
    ] {
        for (index, rule) in list.iter().enumerate().filter(|(_, rule)| is_own(rule)) {
            let (words, program) = (rule.words(), rule.program());
            let covers = |other: &Rule| other.matches(program, &words[1..], Reading::Certain) || other.text() == "*";
            // Of two that cover each other, only the later adds nothing.
            let broader = list
                .iter()
                .enumerate()
                .find(|&(at, other)| covers(other) && (at < index || (at > index && other.text() != rule.text())));
            let problem = if let Some(word) =
                words.iter().find(|word| ["|", "||", "&&", ";", ">", ">>", "<"].contains(&word.as_str()))
            {
                format!("can never match: `{word}` is shell syntax, and a rule sees one program's arguments")
            } else if let Some(other) = stricter.iter().copied().flatten().find(|other| covers(other)) {
                format!("can never decide: \"{}\" ({}) is stricter, and covers it", other.text(), other.origin)
            } else if let Some((_, other)) = broader {
                format!("adds nothing: \"{}\" ({}) covers it", other.text(), other.origin)
            } else if std::ptr::eq(list, &commands.allow) && program.contains('/') && !program.starts_with(['/', '*']) {
                "can never match: a file in the workspace is allowed by `workspace = true`, not by a rule".into()
            } else if !program.contains(['*', '?']) && !program.starts_with('.') && !is_installed(program) {
                format!("can't match a program of this machine: `{program}` is not on PATH")
            } else {
                continue;
            };
            warnings.push(format!("{}: \"{}\" {problem}", rule.origin, rule.text()));
        }
    }
    for rule in policy.budget.counted_commands().iter().filter(|rule| is_denied(commands, rule)) {
        warnings.push(format!(
            "{}: the budget for \"{}\" can never be spent, since a rule denies it",
            policy.name,
            rule.text()
        ));
    }
    let hosts = &policy.network.allow;
    for (index, host) in hosts.iter().enumerate() {
        let broader = hosts
            .iter()
            .enumerate()
            .find(|&(at, other)| other.covers(host) && (at < index || (at > index && !host.covers(other))));
        warnings.extend(
            broader
                .map(|(_, other)| format!("{}: the host \"{host}\" adds nothing: \"{other}\" covers it", policy.name)),
        );
    }
    warnings
}

fn is_denied(commands: &Commands, rule: &Rule) -> bool {
    matches!(commands.decide(&Program::named(&rule.words())), Ground::Denied(_))
}
