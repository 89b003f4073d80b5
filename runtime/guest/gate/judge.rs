//! Identifies what an exec would run, and asks the rules about it. It holds no process, so
//! `pinfold policy explain` uses it too.

use std::io;

use serde::Serialize;

use super::attempt::{Attempt, OpenedFiles, Request};
use super::catalog::Catalog;
use super::identify::Identifier;
use super::locate::{IsImage, Locator};
use crate::guest::task::{PathAt, Task};
use crate::policy::{CommandRules, Decision, Denial, Ground, Program, Verdict};
use crate::text::Text;

pub struct Judge {
    pub rules: CommandRules,
    pub(super) locator: Locator,
    pub(super) catalog: Catalog,
    opened: OpenedFiles,
}

/// What would become of a command.
#[derive(Debug, Serialize)]
pub struct Explanation {
    pub decision: Decision,
    pub rule: Option<String>,
    pub origin: Option<String>,
    /// The file that would run. `None` if it is not installed, and was judged by its name.
    pub exe: Option<Text>,
    pub interpreter: Option<Text>,
    /// The counted rules that it would spend from.
    pub counted: Vec<String>,
    pub denial: Option<Denial>,
}

impl Judge {
    pub(super) fn new(rules: CommandRules, locator: Locator, search_path: &Text, home: &Text) -> Self {
        Self {
            catalog: Catalog::new(&rules, &locator, search_path, home),
            rules,
            locator,
            opened: OpenedFiles::default(),
        }
    }

    /// Outside any container. `is_image` says which paths a session could not write.
    pub fn on_host(rules: CommandRules, is_image: IsImage, search_path: &Text, home: &Text) -> Self {
        Self::new(rules, Locator::on_host(is_image), search_path, home)
    }

    pub fn set_rules(&mut self, rules: CommandRules) {
        self.catalog.watch(&rules, &self.locator);
        self.rules = rules;
    }

    pub(super) fn examine(&self, task: &Task, request: &Request) -> io::Result<Attempt> {
        let examine = |thorough| {
            Attempt::examine(
                &Identifier { locator: &self.locator, catalog: &self.catalog, thorough },
                &self.opened,
                task,
                request,
            )
        };
        let attempt = examine(false)?;
        // It may have another name, which a rule allows.
        if self.verdict(&attempt).is_some_and(|(verdict, _)| matches!(verdict.ground, Ground::Unlisted)) {
            examine(true)
        } else {
            Ok(attempt)
        }
    }

    pub(super) fn verdict<'p>(&self, attempt: &'p Attempt) -> Option<(Verdict<'_>, &'p Program)> {
        self.rules.decide(&attempt.programs, &attempt.bystanders)
    }

    pub(super) fn counted(&self, attempt: &Attempt) -> impl Iterator<Item = String> {
        let counted =
            self.rules.counted.iter().filter(|rule| attempt.everyone().any(|program| program.is_counted_by(rule)));
        counted.map(|rule| rule.text().to_owned())
    }

    /// `find` looks a program up as a shell would.
    pub fn explain(&self, argv: &[Text], find: &dyn Fn(&Text) -> Option<Text>) -> Explanation {
        let examine = |argv: &[Text]| {
            let at = PathAt { folder: libc::AT_FDCWD, path: find(&argv[0])? };
            self.examine(&Task::own(), &Request { at, argv: argv.to_vec() }).ok()
        };
        let by_name = |argv: &[Text]| {
            let named = Program::named(&argv.iter().map(|word| word.lossy().into_owned()).collect::<Vec<_>>());
            let is_in_workspace = argv[0].contains(&b'/') && !argv[0].starts_with(b"/");
            let program = if is_in_workspace {
                Program { lookalikes: named.forms, forms: Vec::new(), writable: true, ..named }
            } else {
                named
            };
            Attempt { programs: vec![program], ..Attempt::default() }
        };
        let mut attempt = examine(argv).unwrap_or_else(|| by_name(argv));
        // `#!/usr/bin/env node` leads straight to another exec.
        let through_env = attempt.interpreter.as_ref().is_some_and(|interpreter| interpreter.file_name() == b"env");
        if let Some(next) = attempt
            .expected
            .as_ref()
            .map(|expected| &expected.argv[1..])
            .filter(|next| through_env && !next[0].starts_with(b"-"))
        {
            let next = examine(next).unwrap_or_else(|| by_name(next));
            attempt.interpreter = Some(next.exe).filter(|exe| !exe.is_empty());
            attempt.programs.extend(next.programs);
        }
        let verdict = self.verdict(&attempt);
        let denial =
            attempt.unknowable.map(super::unchecked).or(verdict.and_then(|(verdict, program)| verdict.denial(program)));
        let verdict = verdict.map(|(verdict, _)| verdict).filter(|_| attempt.unknowable.is_none());
        Explanation {
            decision: verdict.map_or(Decision::Deny, Verdict::decision),
            rule: verdict.and_then(Verdict::rule),
            origin: verdict.and_then(Verdict::written_rule).map(|rule| rule.origin.clone()),
            exe: Some(attempt.exe.clone()).filter(|exe| !exe.is_empty()),
            interpreter: attempt.interpreter.clone(),
            counted: self.counted(&attempt).collect(),
            denial: denial.map(|denial| Denial {
                subject: crate::text::command_line(argv),
                reason: denial.reason.replace("{session}", "SESSION"),
                ..denial
            }),
        }
    }
}
