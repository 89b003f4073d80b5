//! Warnings about what a policy's own file says in vain.

mod overlap;
mod spelling;

use std::path::Path;

use super::{Notes, Policy, Rule};
use overlap::RuleIndex;

/// What the warnings need to know about the machine.
pub struct Surroundings<'a> {
    pub is_installed: &'a dyn Fn(&str) -> bool,
    /// The source that a session started here would have.
    pub source: Option<&'a Path>,
}

pub fn warnings(policy: &Policy, notes: &Notes, around: &Surroundings) -> Vec<String> {
    let is_own = |origin: &str| origin.rsplit_once(':').is_some_and(|(file, _)| file == policy.name);
    let mut warnings = Vec::new();
    let mut warn = |origin: &str, text: &str, problem: Option<String>| {
        if let Some(problem) = problem {
            warnings.push(format!("{origin}: \"{text}\" {problem}"));
        }
    };
    let commands = &policy.commands;
    let [allow, ask, deny] = [&commands.allow, &commands.ask, &commands.deny].map(|rules| RuleIndex::new(rules));
    for (list, stricter) in [(&allow, &[&deny, &ask][..]), (&ask, &[&deny]), (&deny, &[])] {
        for (place, rule) in list.rules.iter().enumerate().filter(|(_, rule)| is_own(&rule.origin)) {
            let mut problem = spelling::of_rule(rule).or_else(|| overruled(rule, stricter));
            // Taking away an inherited `deny` or `ask` is an effect, even where a broader rule then decides.
            if problem.is_none() && !notes.lifted.contains(rule.text()) {
                problem = list.broader(place).map(|other| format!("adds nothing: {} covers it", cite(other)));
            }
            let is_allow = std::ptr::eq(list, &allow);
            warn(&rule.origin, rule.text(), problem.or_else(|| missing_program(rule, is_allow, around)));
        }
    }
    for rule in policy.agent.calls.iter().filter(|rule| is_own(&rule.origin)) {
        warn(&rule.origin, rule.text(), spelling::of_rule(rule));
    }
    for (key, origin) in notes.origins.iter().filter(|(_, origin)| is_own(origin)) {
        match key.split_once('=') {
            Some(("env.pass", name)) => warn(origin, name, spelling::of_variable(name)),
            Some((list, pattern)) if list.starts_with("workspace.") => {
                warn(origin, pattern, spelling::of_pattern(pattern, around.source))
            }
            _ => {}
        }
    }
    for rule in policy.budget.counted_commands() {
        let denied = deny.covering(&rule).map(|other| format!("can never be spent, since {} denies it", cite(other)));
        let problem = spelling::of_rule(&rule).or(denied);
        warnings
            .extend(problem.map(|problem| format!("{}: the budget for \"{}\" {problem}", policy.name, rule.text())));
    }
    for (host, other) in overlap::covered_hosts(&policy.network.allow) {
        warnings.push(format!("{}: the host \"{host}\" adds nothing: \"{other}\" covers it", policy.name));
    }
    warnings
}

fn overruled(rule: &Rule, stricter: &[&RuleIndex]) -> Option<String> {
    let other = stricter.iter().find_map(|list| list.covering(rule))?;
    Some(format!("can never decide: {} is stricter, and covers it", cite(other)))
}

fn missing_program(rule: &Rule, is_allow: bool, around: &Surroundings) -> Option<String> {
    let program = rule.program();
    if is_allow && program.contains('/') && !program.starts_with(['/', '*']) {
        return Some("can never match: a file in the workspace is allowed by `workspace = true`, not by a rule".into());
    }
    if program.contains(['*', '?']) || program.starts_with('.') || (around.is_installed)(program) {
        return None;
    }
    Some(format!("can't match a program of this machine: `{program}` is not on PATH"))
}

fn cite(rule: &Rule) -> String {
    format!("\"{}\" ({})", rule.text(), rule.origin)
}
