//! Whether a program may start: deny beats ask, ask beats allow, and what no rule allows is denied.

use serde::{Deserialize, Serialize};

use super::programs::{Programs, any_matches, glob_matches};
use super::rule::{Reading, Rule};
use super::{Denial, DenialKind};
use crate::text::quote;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Commands {
    pub allow: Vec<Rule>,
    pub ask: Vec<Rule>,
    pub deny: Vec<Rule>,
    /// Whether programs that the session can write may run.
    pub workspace: bool,
    /// Whether the session may use ptrace.
    pub debug: bool,
}

/// One way to spell a command.
#[derive(Debug, Clone)]
pub struct Form {
    pub name: String,
    pub args: Vec<String>,
}

/// A program about to start, as the gate has identified it.
#[derive(Debug, Clone, Default)]
pub struct Program {
    pub path: String,
    /// What it is known to be. A program that the session can write has no forms.
    pub forms: Vec<Form>,
    /// What it might be. These can refuse it or count it, but never allow it.
    pub lookalikes: Vec<Form>,
    pub writable: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    Allow,
    Ask,
    Deny,
}

#[derive(Debug, Clone, Copy)]
pub enum Verdict<'a> {
    Allowed(&'a Rule),
    /// A private helper of a program that this rule allows.
    Helper(&'a Rule),
    Workspace,
    Asks(&'a Rule),
    Denied(&'a Rule),
    WorkspaceClosed,
    Unlisted,
}

impl Program {
    /// Whether a rule that counts commands, or opens calls, takes it in.
    pub fn is_counted_by(&self, rule: &Rule) -> bool {
        self.might_match(rule, Reading::Possible)
    }

    fn might_match(&self, rule: &Rule, reading: Reading) -> bool {
        self.forms.iter().chain(&self.lookalikes).any(|form| rule.matches(&form.name, &form.args, reading))
    }

    fn surely_matches(&self, rule: &Rule) -> bool {
        self.forms.iter().any(|form| rule.matches(&form.name, &form.args, Reading::Certain))
    }
}

impl Commands {
    pub fn decide(&self, program: &Program) -> Verdict<'_> {
        if let Some(verdict) = self.objection(program) {
            return verdict;
        }
        if program.writable {
            return if self.workspace { Verdict::Workspace } else { Verdict::WorkspaceClosed };
        }
        match self.allow.iter().find(|rule| program.surely_matches(rule)) {
            Some(rule) => Verdict::Allowed(rule),
            None => self.rule_that_needs(program).map_or(Verdict::Unlisted, Verdict::Helper),
        }
    }

    /// The `deny` or `ask` rule that might match.
    pub fn objection<'a>(&'a self, program: &Program) -> Option<Verdict<'a>> {
        let first = |rules: &'a [Rule]| rules.iter().find(|rule| program.might_match(rule, Reading::Suspicious));
        first(&self.deny).map(Verdict::Denied).or_else(|| first(&self.ask).map(Verdict::Asks))
    }

    fn rule_that_needs(&self, program: &Program) -> Option<&Rule> {
        let is_command =
            |text: &String| Rule::new(text, String::new(), None).is_ok_and(|rule| program.surely_matches(&rule));
        let groups = Programs::known().helpers.iter();
        groups
            .filter(|group| any_matches(&group.paths, &program.path) || group.commands.iter().any(is_command))
            .find_map(|group| {
                self.allow.iter().find(|rule| {
                    let name = rule.program().rsplit('/').next().unwrap_or_default();
                    group.of.iter().any(|owner| glob_matches(owner, name))
                })
            })
    }
}

impl Verdict<'_> {
    pub fn decision(self) -> Decision {
        match self {
            Self::Allowed(_) | Self::Helper(_) | Self::Workspace => Decision::Allow,
            Self::Asks(_) => Decision::Ask,
            Self::Denied(_) | Self::WorkspaceClosed | Self::Unlisted => Decision::Deny,
        }
    }

    /// The deciding rule, as the trace names it.
    pub fn rule(self) -> Option<String> {
        match self {
            Self::Allowed(rule) | Self::Helper(rule) | Self::Asks(rule) | Self::Denied(rule) => {
                Some(rule.text().into())
            }
            Self::Workspace | Self::WorkspaceClosed => Some("commands.workspace".into()),
            Self::Unlisted => None,
        }
    }

    /// Explains a refusal of `program`, which was started as `subject`.
    pub fn denial(self, program: &Program, subject: String) -> Option<Denial> {
        let refusal =
            |reason: String| Denial { rule: self.rule(), ..Denial::new(DenialKind::Command, subject, reason) };
        Some(match self {
            Self::Allowed(_) | Self::Helper(_) | Self::Workspace => return None,
            Self::Asks(rule) | Self::Denied(rule) => {
                let fallback = match self {
                    Self::Asks(_) => "it needs a person's approval, and there is nobody to ask",
                    _ => "the policy denies it",
                };
                let denial = refusal(rule.reason.clone().unwrap_or_else(|| fallback.into()));
                Denial { origin: Some(rule.origin.clone()), ..denial }
                    .hint(format!("to allow it, start the session with --allow {}", quote(rule.text().as_bytes())))
            }
            Self::WorkspaceClosed => refusal(format!("{} is a file that the session can write", program.path))
                .hint("set `workspace = true` under [commands] to run such programs"),
            Self::Unlisted => {
                let name = program.forms.first().map_or(&program.path, |form| &form.name);
                refusal(format!("no rule allows `{name}` with these arguments")).hint(format!(
                    "start the session with --allow {}, or add it to `allow` under [commands]",
                    quote(name.as_bytes())
                ))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(texts: &[&str]) -> Vec<Rule> {
        texts.iter().map(|text| Rule::new(text, String::new(), None).unwrap()).collect()
    }

    fn program(path: &str, args: &[&str]) -> Program {
        let form =
            Form { name: path.rsplit('/').next().unwrap().into(), args: args.iter().map(|&arg| arg.into()).collect() };
        Program { path: path.into(), forms: vec![form], ..Program::default() }
    }

    #[test]
    fn deny_beats_ask_and_ask_beats_allow() {
        let commands = Commands {
            allow: rules(&["npm"]),
            ask: rules(&["npm publish", "npm owner"]),
            deny: rules(&["npm owner"]),
            ..Commands::default()
        };
        let decide = |path, args| commands.decide(&program(path, args)).decision();
        assert_eq!(decide("/bin/npm", &["test"]), Decision::Allow);
        assert_eq!(decide("/bin/npm", &["publish"]), Decision::Ask);
        assert_eq!(decide("/bin/npm", &["owner"]), Decision::Deny);
        assert_eq!(decide("/bin/curl", &[]), Decision::Deny);
    }

    #[test]
    fn a_compiler_brings_its_helpers() {
        let cc1 = program("/usr/lib/gcc/x86_64-linux-gnu/12/cc1", &[]);
        let allowing = |name| Commands { allow: rules(&[name]), ..Commands::default() };
        assert_eq!(allowing("gcc").decide(&cc1).decision(), Decision::Allow);
        assert_eq!(allowing("git").decide(&cc1).decision(), Decision::Deny);
    }

    #[test]
    fn a_name_can_refuse_a_writable_program_but_not_allow_it() {
        let planted = Program { lookalikes: program("./ls", &[]).forms, writable: true, ..Program::default() };
        let mut commands = Commands { allow: rules(&["ls"]), ..Commands::default() };
        assert_eq!(commands.decide(&planted).decision(), Decision::Deny);
        commands.workspace = true;
        assert_eq!(commands.decide(&planted).decision(), Decision::Allow);
        commands.deny = rules(&["ls"]);
        assert_eq!(commands.decide(&planted).decision(), Decision::Deny);
    }
}
