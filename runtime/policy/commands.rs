//! Whether a program may start: deny beats ask, ask beats allow, and what no rule allows is denied.

use serde::{Deserialize, Serialize};

use super::programs::{Programs, any_matches, glob_matches};
use super::rule::{Reading, Rule};
use super::{Denial, DenialKind, Policy};
use crate::text::quote;

/// How the trace names `workspace` as a deciding rule.
pub const WORKSPACE_RULE: &str = "commands.workspace";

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

/// All that the exec gate needs from a policy.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct CommandRules {
    pub own: Commands,
    /// Each with its name. A program must get past these too.
    pub ceilings: Vec<(String, Commands)>,
    /// Execs that match these spend from a budget.
    pub counted: Vec<Rule>,
    /// Execs by an agent that match these open a call.
    pub agent_calls: Vec<Rule>,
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

/// From the mildest to the strictest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    Allow,
    Ask,
    Deny,
}

#[derive(Debug, Clone, Copy)]
pub struct Verdict<'a> {
    pub ground: Ground<'a>,
    /// The ceiling that decided, if one did.
    pub ceiling: Option<&'a str>,
}

#[derive(Debug, Clone, Copy)]
pub enum Ground<'a> {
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
    /// A program of the image that is known only by its command line.
    pub fn named(words: &[String]) -> Self {
        let name = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
        let forms = words
            .split_first()
            .into_iter()
            .flat_map(|(path, args)| [name(path), path.clone()].map(|name| Form { name, args: args.to_vec() }));
        Self { path: words.first().cloned().unwrap_or_default(), forms: forms.collect(), ..Self::default() }
    }

    /// Whether a rule that counts commands, or opens calls, takes it in.
    pub fn is_counted_by(&self, rule: &Rule) -> bool {
        self.form_matching(rule, Reading::Possible).is_some()
    }

    /// The narrowest readable rule that allows it.
    pub fn needed_rule(&self) -> String {
        let Some(form) = self.forms.first() else { return WORKSPACE_RULE.into() };
        let subcommand = super::rule::subcommand(&form.name, &form.args);
        subcommand.map_or_else(|| quote(form.name.as_bytes()), |word| format!("{} {word}", form.name))
    }

    fn form_matching(&self, rule: &Rule, reading: Reading) -> Option<&Form> {
        self.forms.iter().chain(&self.lookalikes).find(|form| rule.matches(&form.name, &form.args, reading))
    }

    fn surely_matches(&self, rule: &Rule) -> bool {
        self.forms.iter().any(|form| rule.matches(&form.name, &form.args, Reading::Certain))
    }
}

impl Policy {
    pub fn command_rules(&self) -> CommandRules {
        CommandRules {
            own: self.commands.clone(),
            ceilings: self
                .ceilings
                .iter()
                .map(|ceiling| (ceiling.name().into(), ceiling.policy.commands.clone()))
                .collect(),
            counted: self.budget.capped(&self.budget_cap()).counted_commands(),
            agent_calls: self.agent.calls.clone(),
        }
    }
}

impl CommandRules {
    /// Every set of rules, the policy's own first.
    pub fn sets(&self) -> impl Iterator<Item = (Option<&str>, &Commands)> {
        [(None, &self.own)]
            .into_iter()
            .chain(self.ceilings.iter().map(|(name, commands)| (Some(name.as_str()), commands)))
    }

    /// The strictest verdict on any of `programs`. `bystanders` need no rule, but one can object to them.
    pub fn decide<'p>(&self, programs: &'p [Program], bystanders: &'p [Program]) -> Option<(Verdict<'_>, &'p Program)> {
        let verdicts = self.sets().flat_map(|(ceiling, commands)| {
            let objections = bystanders.iter().filter_map(|program| Some((commands.objection(program)?, program)));
            programs
                .iter()
                .map(|program| (commands.decide(program), program))
                .chain(objections)
                .map(move |(ground, program)| (Verdict { ground, ceiling }, program))
        });
        // A ceiling's refusal comes before the policy's, since no change to the policy would help, and a
        // rule that objects explains more than the lack of one.
        verdicts.min_by_key(|(verdict, _)| {
            let decision = verdict.decision();
            (
                std::cmp::Reverse(decision),
                verdict.ceiling.is_some() == (decision == Decision::Allow),
                matches!(verdict.ground, Ground::Unlisted),
            )
        })
    }

    /// Every `ask` rule that might match, with the arguments that it matched.
    pub fn questions<'p>(&self, programs: impl Iterator<Item = &'p Program> + Clone) -> Vec<(&Rule, &'p [String])> {
        let rules = self.sets().flat_map(|(_, commands)| &commands.ask);
        rules
            .filter_map(|rule| {
                Some((
                    rule,
                    &programs.clone().find_map(|program| program.form_matching(rule, Reading::Suspicious))?.args[..],
                ))
            })
            .collect()
    }
}

impl Commands {
    pub fn decide(&self, program: &Program) -> Ground<'_> {
        if let Some(ground) = self.objection(program) {
            // Asking opens a door for a name, and a file that the session can write may take any name.
            return if program.writable && !self.workspace && matches!(ground, Ground::Asks(_)) {
                Ground::WorkspaceClosed
            } else {
                ground
            };
        }
        if program.writable {
            return if self.workspace { Ground::Workspace } else { Ground::WorkspaceClosed };
        }
        match self.allow.iter().find(|rule| program.surely_matches(rule)) {
            Some(rule) => Ground::Allowed(rule),
            None => self.rule_that_needs(program).map_or(Ground::Unlisted, Ground::Helper),
        }
    }

    /// The `deny` or `ask` rule that might match.
    fn objection<'a>(&'a self, program: &Program) -> Option<Ground<'a>> {
        let first =
            |rules: &'a [Rule]| rules.iter().find(|rule| program.form_matching(rule, Reading::Suspicious).is_some());
        first(&self.deny).map(Ground::Denied).or_else(|| first(&self.ask).map(Ground::Asks))
    }

    fn rule_that_needs(&self, program: &Program) -> Option<&Rule> {
        let is_command =
            |text: &String| Rule::new(text, String::new(), None).is_ok_and(|rule| program.surely_matches(&rule));
        let groups = Programs::known().helpers.iter();
        groups
            .filter(|group| any_matches(&group.paths, &program.path) || group.commands.iter().any(is_command))
            .find_map(|group| {
                self.allow.iter().chain(&self.ask).find(|rule| {
                    let name = rule.program().rsplit('/').next().unwrap_or_default();
                    group.of.iter().any(|owner| glob_matches(owner, name))
                })
            })
    }
}

impl<'a> Verdict<'a> {
    pub fn decision(self) -> Decision {
        match self.ground {
            Ground::Allowed(_) | Ground::Helper(_) | Ground::Workspace => Decision::Allow,
            Ground::Asks(_) => Decision::Ask,
            Ground::Denied(_) | Ground::WorkspaceClosed | Ground::Unlisted => Decision::Deny,
        }
    }

    pub fn written_rule(self) -> Option<&'a Rule> {
        match self.ground {
            Ground::Allowed(rule) | Ground::Helper(rule) | Ground::Asks(rule) | Ground::Denied(rule) => Some(rule),
            _ => None,
        }
    }

    /// The deciding rule, as the trace names it.
    pub fn rule(self) -> Option<String> {
        let is_workspace = matches!(self.ground, Ground::Workspace | Ground::WorkspaceClosed);
        self.written_rule().map(|rule| rule.text().into()).or(is_workspace.then(|| WORKSPACE_RULE.into()))
    }

    /// Why `program` may not simply start. Its subject is left for the caller to fill in.
    pub fn denial(self, program: &Program) -> Option<Denial> {
        let allow = |rule: &str| format!("start the session with --allow {}", quote(rule.as_bytes()));
        let (reason, hint) = match self.ground {
            Ground::Allowed(_) | Ground::Helper(_) | Ground::Workspace => return None,
            Ground::Asks(rule) => (
                rule.reason.clone().unwrap_or_else(|| "it needs a person's approval".into()),
                format!("to run it unasked, {}", allow(rule.text())),
            ),
            Ground::Denied(rule) => (
                rule.reason.clone().unwrap_or_else(|| "a rule denies it".into()),
                format!("to allow it, {}", allow(rule.text())),
            ),
            Ground::WorkspaceClosed => (
                format!("{} is a file that the session can write", program.path),
                "set `workspace = true` under [commands] to run such programs".into(),
            ),
            Ground::Unlisted => {
                let name = program.forms.first().map_or(&program.path, |form| &form.name);
                (
                    format!("no rule allows `{name}` with these arguments"),
                    format!("{}, or add it to `allow` under [commands]", allow(name)),
                )
            }
        };
        let origin = self.written_rule().map(|rule| rule.origin.clone());
        let denial = Denial { rule: self.rule(), origin, ..Denial::new(DenialKind::Command, "", reason).hint(hint) };
        Some(self.ceiling.into_iter().fold(denial, Denial::by_ceiling))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(texts: &[&str]) -> Vec<Rule> {
        texts.iter().map(|text| Rule::new(text, String::new(), None).unwrap()).collect()
    }

    fn named(command: &str) -> Program {
        Program::named(&shlex::split(command).unwrap())
    }

    fn decide(own: &Commands, ceiling: Option<&Commands>, program: &Program) -> Decision {
        let ceilings = ceiling.into_iter().map(|ceiling| (String::new(), ceiling.clone())).collect();
        CommandRules { own: own.clone(), ceilings, ..CommandRules::default() }
            .decide(std::slice::from_ref(program), &[])
            .unwrap()
            .0
            .decision()
    }

    #[test]
    fn deny_beats_ask_and_ask_beats_allow() {
        let commands = Commands {
            allow: rules(&["npm"]),
            ask: rules(&["npm publish", "npm owner"]),
            deny: rules(&["npm owner"]),
            ..Commands::default()
        };
        let decisions =
            ["npm test", "npm publish", "npm owner", "curl"].map(|command| decide(&commands, None, &named(command)));
        assert_eq!(decisions, [Decision::Allow, Decision::Ask, Decision::Deny, Decision::Deny]);
    }

    #[test]
    fn a_command_must_get_past_both_the_policy_and_the_ceiling() {
        let own = Commands { allow: rules(&["git", "curl"]), ..Commands::default() };
        let ceiling = Commands { allow: rules(&["git", "jq"]), ask: rules(&["git tag", "ssh"]), ..Commands::default() };
        let decisions =
            ["git log", "git tag", "curl", "jq", "ssh"].map(|command| decide(&own, Some(&ceiling), &named(command)));
        assert_eq!(decisions, [Decision::Allow, Decision::Ask, Decision::Deny, Decision::Deny, Decision::Deny]);
    }

    #[test]
    fn a_compiler_brings_its_helpers() {
        let cc1 = named("/usr/lib/gcc/x86_64-linux-gnu/12/cc1");
        let allowing = |name| Commands { allow: rules(&[name]), ..Commands::default() };
        assert_eq!(
            [decide(&allowing("gcc"), None, &cc1), decide(&allowing("git"), None, &cc1)],
            [Decision::Allow, Decision::Deny]
        );
    }

    #[test]
    fn a_name_can_refuse_a_writable_program_but_not_allow_it() {
        let planted = Program { lookalikes: named("./ls").forms, writable: true, ..Program::default() };
        let mut commands = Commands { allow: rules(&["ls"]), ask: rules(&["ls"]), ..Commands::default() };
        assert_eq!(decide(&commands, None, &planted), Decision::Deny);
        (commands.workspace, commands.ask) = (true, Vec::new());
        assert_eq!(decide(&commands, None, &planted), Decision::Allow);
        commands.deny = rules(&["ls"]);
        assert_eq!(decide(&commands, None, &planted), Decision::Deny);
    }
}
