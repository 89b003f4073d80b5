//! One rule: a program, then words that its arguments start with.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::programs::{Programs, Syntax, any_matches, glob_matches};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Rule {
    #[serde(rename = "rule")]
    text: String,
    /// Where it is written, such as `team.toml:4`.
    pub origin: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// How to read arguments whose meaning is not known.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reading {
    /// For `allow`: only a sure match counts.
    Certain,
    /// For counted rules: whatever might be the subcommand, under any of its spellings.
    Possible,
    /// For `deny` and `ask`: also the subcommands that do its job for it.
    Suspicious,
}

impl PartialEq for Rule {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Rule {
    pub fn new(text: &str, origin: String, reason: Option<String>) -> Result<Self, String> {
        // Most rules are one word.
        if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"'\\#".contains(&byte)) {
            return Ok(Self { text: text.into(), origin, reason });
        }
        let words = shlex::split(text).ok_or_else(|| format!("the rule `{text}` has an unclosed quote"))?;
        if words.first().is_none_or(|program| program.is_empty() || program.contains(char::is_whitespace)) {
            return Err(format!("the rule `{text}` does not begin with a program"));
        }
        let text = if text.contains(['"', '\'', '\\']) { text.trim().to_owned() } else { words.join(" ") };
        Ok(Self { text, origin, reason })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn words(&self) -> Vec<String> {
        shlex::split(&self.text).unwrap_or_default()
    }

    /// A name, a path or a glob.
    pub fn program(&self) -> &str {
        self.text.split(' ').next().unwrap_or_default().trim_matches(['"', '\''])
    }

    pub(super) fn matches(&self, name: &str, args: &[String], reading: Reading) -> bool {
        // A rule names a program either by name or by path. The first test is only there to be quick.
        let could_start_so = matches!(self.text.bytes().next(), Some(b'*' | b'?' | b'"' | b'\''))
            || self.text.bytes().next() == name.bytes().next();
        if !could_start_so || !glob_matches(self.program(), name) || self.program().contains('/') != name.contains('/')
        {
            return false;
        }
        if !self.text.contains(' ') {
            return true;
        }
        let words = self.words();
        let mut words = words.get(1..).unwrap_or_default();
        // A final `*` also stands for no arguments at all.
        while let [rest @ .., last] = words
            && last == "*"
        {
            words = rest;
        }
        let syntax = Programs::known().syntax(name.rsplit('/').next().unwrap_or(name));
        let mut positions = BTreeSet::from([0]);
        for (index, word) in words.iter().enumerate() {
            if index == 0 || reading != Reading::Certain {
                skip_options(&mut positions, args, syntax, reading);
            }
            let spelled_as = |table: &std::collections::BTreeMap<String, Vec<String>>, arg: &String| {
                index == 0 && table.get(word).is_some_and(|others| others.contains(arg))
            };
            let fits = |arg: &String| {
                // An option is not the subcommand that a glob stands for.
                let is_stray_option = index == 0
                    && reading == Reading::Certain
                    && syntax.subcommands
                    && arg.starts_with('-')
                    && !word.starts_with('-');
                (glob_matches(word, arg) && !is_stray_option)
                    || (reading != Reading::Certain && spelled_as(&syntax.aliases, arg))
                    || (reading == Reading::Suspicious && spelled_as(&syntax.parts, arg))
            };
            positions = positions.into_iter().filter(|&at| args.get(at).is_some_and(fits)).map(|at| at + 1).collect();
        }
        !positions.is_empty()
    }
}

/// The subcommand, for a program that is known to have them.
pub(super) fn subcommand<'a>(name: &str, args: &'a [String]) -> Option<&'a String> {
    let (syntax, mut positions) = (Programs::known().syntax(name), BTreeSet::from([0]));
    skip_options(&mut positions, args, syntax, Reading::Certain);
    let is_word =
        |arg: &&String| !arg.is_empty() && arg.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    args.get(*positions.last()?).filter(is_word).filter(|_| syntax.subcommands)
}

/// Adds every position that can be reached from `positions` by stepping over options.
fn skip_options(positions: &mut BTreeSet<usize>, args: &[String], syntax: &Syntax, reading: Reading) {
    let mut next = 0;
    while let Some(&at) = positions.range(next..args.len().max(next)).next() {
        let arg = &args[at];
        let has_value_attached = (arg.starts_with("--") && arg.contains('='))
            || syntax.valued.iter().any(|option| option.len() == 2 && arg.starts_with(option));
        if syntax.valued.contains(arg) {
            positions.insert(at + 2);
        } else if has_value_attached || any_matches(&syntax.plain, arg) {
            positions.insert(at + 1);
        } else if arg.starts_with('-') && reading != Reading::Certain {
            positions.extend([at + 1, at + 2]);
        }
        next = at + 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(rule: &str, command: &str, reading: Reading) -> bool {
        let argv = shlex::split(command).unwrap();
        Rule::new(rule, String::new(), None).unwrap().matches(&argv[0], &argv[1..], reading)
    }

    #[test]
    fn options_before_the_subcommand_are_stepped_over() {
        for command in ["git push", "git -C . push origin", "git -c a=b --no-pager push", "git --git-dir=x push"] {
            assert!(matches("git push", command, Reading::Certain), "{command}");
        }
        for command in ["git commit -m push", "git stash push", "git -C push status", "git"] {
            assert!(!matches("git push", command, Reading::Suspicious), "{command}");
        }
    }

    #[test]
    fn an_unknown_option_counts_against_the_command() {
        for command in ["tool --x deploy", "tool --x value deploy"] {
            assert!(matches("tool deploy", command, Reading::Suspicious), "{command}");
            assert!(!matches("tool deploy", command, Reading::Certain), "{command}");
        }
        assert!(!matches("python3 safe.py", "python3 -c code safe.py", Reading::Certain));
    }

    #[test]
    fn other_spellings_of_a_subcommand_are_refused_and_counted() {
        assert!(matches("cargo test", "cargo +nightly t", Reading::Possible));
        assert!(matches("git push", "git send-pack", Reading::Suspicious));
        assert!(!matches("git push", "git send-pack", Reading::Possible));
    }

    #[test]
    fn words_are_globs() {
        assert!(matches("npm run test:*", "npm run test:unit", Reading::Certain));
        assert!(!matches("npm run test:*", "npm run deploy", Reading::Certain));
        assert!(matches("npm run *", "npm run", Reading::Certain));
        assert!(matches("sh -c 'make all'", "sh -c 'make all'", Reading::Certain));
        assert!(matches("*", "anything at all", Reading::Certain));
    }
}
