//! The record of an exec.

use serde::{Deserialize, Serialize};

use super::CallId;
use super::record::is_default;
use crate::policy::{Decision, Denial, Form, Program};
use crate::store::Id;
use crate::text::Text;

/// One exec, allowed or not.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Process {
    pub call: CallId,
    pub id: u64,
    /// The exec that started it: the same process's last one, or its nearest ancestor's.
    pub parent: Option<u64>,
    pub pid: i32,
    pub ppid: i32,
    pub exe: Text,
    pub argv: Vec<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interpreter: Option<Text>,
    pub decision: Decision,
    pub rule: Option<String>,
    /// The narrowest rules that allow it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub needs: Vec<String>,
    /// What the gate took it for, so that another policy can be tried on it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub identity: Vec<Identity>,
    /// The request that a person was asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<Script>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub denial: Option<Denial>,
}

/// A script run from a place that the session can write, as it was then.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Script {
    pub path: Text,
    pub blob: Id,
    /// Of the whole file. The blob holds the start of a very large one.
    pub size: u64,
}

/// A [`Program`], without repeating the exec's arguments.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    path: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    forms: Vec<Spelling>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    lookalikes: Vec<Spelling>,
    #[serde(default, skip_serializing_if = "is_default")]
    writable: bool,
    /// It needs no rule of its own, but one can object to it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bystander: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged)]
enum Spelling {
    /// With the exec's own arguments.
    Name(String),
    /// With these words, and then `argv` from this index on.
    Shifted(String, Vec<String>, usize),
}

impl Identity {
    pub fn of(program: Program, argv: &[Text], bystander: bool) -> Self {
        let spell = |Form { name, mut args }| {
            let shared = args.iter().rev().zip(argv.iter().rev()).take_while(|(ours, word)| **ours == word.lossy());
            let shared = shared.count().min(argv.len().saturating_sub(1));
            args.truncate(args.len() - shared);
            match argv.len() - shared {
                1 if args.is_empty() => Spelling::Name(name),
                from => Spelling::Shifted(name, args, from),
            }
        };
        let [forms, lookalikes] = [program.forms, program.lookalikes].map(|list| list.into_iter().map(spell).collect());
        Self { path: program.path, forms, lookalikes, writable: program.writable, bystander }
    }

    pub fn program(&self, argv: &[Text]) -> Program {
        let form = |spelling: &Spelling| {
            let (name, words, from) = match spelling {
                Spelling::Name(name) => (name, &[][..], 1),
                Spelling::Shifted(name, words, from) => (name, &words[..], *from),
            };
            let rest = argv.iter().skip(from).map(|word| word.lossy().into_owned());
            Form { name: name.clone(), args: words.iter().cloned().chain(rest).collect() }
        };
        let [forms, lookalikes] = [&self.forms, &self.lookalikes].map(|list| list.iter().map(form).collect());
        Program { path: self.path.clone(), forms, lookalikes, writable: self.writable }
    }
}
