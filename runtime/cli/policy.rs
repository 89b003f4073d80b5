//! `pinfold policy`.

use std::ffi::OsString;

use serde::Serialize;

use super::output::{Out, one_line};
use super::{Context, DECLINED};
use crate::error::{Error, Result};
use crate::policy::{self, Ceiling, Decision, Notes, Policy, Surroundings};
use crate::session::{self, Explanation};
use crate::text::name_of;
use crate::text::{Text, command_line, count};
use crate::workspace::Source;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a policy's syntax and its examples, and warn of rules that do nothing
    Check {
        /// A file, or a built-in policy
        policy: String,
        /// The file is a ceiling
        #[arg(long)]
        ceiling: bool,
    },
    /// Print a policy as it applies here, under the ceilings, with where each value comes from
    Show {
        #[arg(default_value = "default")]
        policy: String,
    },
    /// Say what would become of a command, and why, without running it
    Explain {
        #[arg(long, value_name = "NAME|FILE", default_value = "default")]
        policy: String,
        /// Allow a command on top of the policy
        #[arg(long, value_name = "RULE")]
        allow: Vec<String>,
        #[arg(required = true, last = true, value_name = "COMMAND")]
        argv: Vec<OsString>,
    },
    /// Print the smallest policy under which these sessions' work would have run
    Learn {
        #[arg(required = true, value_name = "SESSION")]
        sessions: Vec<String>,
    },
    /// Print the JSON Schema of a policy file, for editors
    Schema,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Serialize)]
struct Tried {
    origin: String,
    command: String,
    expected: Decision,
    #[serde(flatten)]
    got: Explanation,
}

pub fn policy(context: &Context, args: Args) -> Result<u8> {
    match args.command {
        Command::Check { policy, ceiling: false } => return check(context, Policy::load_with_notes(&policy)?),
        Command::Check { policy, ceiling: true } => {
            return check(context, Ceiling::load(policy.as_ref()).map(|(ceiling, notes)| (ceiling.policy, notes))?);
        }
        Command::Explain { policy, allow, argv } => {
            return explain(context, &policy, &allow, &argv.into_iter().map(Text::from).collect::<Vec<_>>());
        }
        Command::Show { policy } => show(context, &policy)?,
        Command::Learn { sessions } => {
            let text =
                session::learn(&sessions.iter().map(|name| context.home.session(name)).collect::<Result<Vec<_>>>()?)?;
            if context.json {
                Out::new().json(&serde_json::json!({ "policy": text }))
            } else {
                Out::new().content(text.as_bytes())
            }
        }
        Command::Schema => Out::new().line(format_args!("{:#}", policy::schema())),
    }
    Ok(0)
}

/// The policy is checked by itself, so that the result is the same on any machine's ceiling.
fn check(context: &Context, (policy, notes): (Policy, Notes)) -> Result<u8> {
    let explainer = context.home.explainer(&Policy { filesystem: Default::default(), ..policy.clone() })?;
    let is_installed = |program: &str| Policy::is_built_in(&policy.name) || explainer.find(&program.into()).is_some();
    let source = Source::of(".".as_ref()).ok().map(|source| source.root).filter(|root| root.parent().is_some());
    let warnings =
        policy::warnings(&policy, &notes, &Surroundings { is_installed: &is_installed, source: source.as_deref() });
    let tried = notes.examples.into_iter().map(|example| {
        let argv: Vec<_> = example.argv.iter().map(|word| Text::from(word.as_str())).collect();
        Tried {
            origin: example.origin,
            command: command_line(&argv),
            expected: example.decision,
            got: explainer.explain(&argv),
        }
    });
    let (passed, failed): (Vec<_>, Vec<_>) = tried.partition(|tried| tried.expected == tried.got.decision);
    let mut out = Out::new();
    if context.json {
        out.json(&serde_json::json!({ "ok": failed.is_empty(), "warnings": warnings, "examples_passed": passed.len(), "failures": failed }));
    } else {
        warnings.iter().for_each(|warning| out.line(format_args!("warning: {}", one_line(warning))));
        for tried in &failed {
            out.line(format_args!(
                "failed: {}: `{}` should be {}, but is {}",
                tried.origin,
                tried.command,
                name_of(tried.expected),
                describe(&tried.got)
            ));
        }
        out.line(format_args!(
            "{}: {} of {} passed, {}",
            policy.name,
            passed.len(),
            count(passed.len() + failed.len(), "example"),
            count(warnings.len(), "warning")
        ));
    }
    Ok(if failed.is_empty() { 0 } else { DECLINED })
}

fn show(context: &Context, reference: &str) -> Result<()> {
    let (policy, notes) = Policy::load_with_notes(reference)?;
    let named = Ceiling::named_by_environment()?;
    let ceilings = Ceiling::present(named.as_slice())
        .map(|path| Ceiling::load(&path).map(|(ceiling, notes)| (ceiling, notes.origins)));
    let ceilings: Vec<_> = ceilings.collect::<Result<_>>()?;
    let (values, mut out) = (policy::listing(&policy, &notes.origins, &ceilings), Out::new());
    if context.json {
        out.json(&serde_json::json!({ "policy": policy.name, "ceilings": ceilings.iter().map(|(ceiling, _)| ceiling.name()).collect::<Vec<_>>(), "values": values }));
        return Ok(());
    }
    // Items of a list that are written on one line are shown on one.
    for group in
        values.chunk_by(|a, b| a.is_item && (&a.key, &a.origin, &a.removed_by) == (&b.key, &b.origin, &b.removed_by))
    {
        let (first, items) =
            (&group[0], group.iter().map(|listed| listed.value.to_string()).collect::<Vec<_>>().join(", "));
        let line = format!("{} {} {items}", first.key, if first.is_item { "+=" } else { "=" });
        match &first.removed_by {
            Some(ceiling) => out.line(format_args!("# {line:<46}  # {}; taken away by {ceiling}", first.origin)),
            None => out.line(format_args!("{line:<48}  # {}", first.origin)),
        }
    }
    Ok(())
}

fn explain(context: &Context, reference: &str, allow: &[String], argv: &[Text]) -> Result<u8> {
    if argv[0].is_empty() {
        return Err(Error::new("the command is empty"));
    }
    let mut policy = Policy::load(reference)?;
    allow.iter().try_for_each(|rule| policy.allow(rule, "--allow"))?;
    let policy = policy.under(Ceiling::load_all(Ceiling::named_by_environment()?.as_slice())?);
    let (explanation, mut out) = (context.home.explainer(&policy)?.explain(argv), Out::new());
    if context.json {
        out.json(&explanation);
    } else {
        out.field("command", command_line(argv));
        out.field("decision", describe(&explanation));
        out.field(
            "program",
            explanation.exe.as_ref().map_or("not installed here, so judged by its name".into(), Text::to_string),
        );
        explanation.interpreter.iter().for_each(|interpreter| out.field("run by", interpreter));
        explanation.counted.iter().for_each(|rule| out.field("counted as", rule));
        explanation.denial.iter().for_each(|denial| out.field("reason", &denial.reason));
        explanation.denial.iter().flat_map(|denial| &denial.hint).for_each(|hint| out.field("hint", hint));
    }
    Ok(if explanation.decision == Decision::Deny { DECLINED } else { 0 })
}

fn describe(explanation: &Explanation) -> String {
    let origin = explanation.origin.as_ref().map(|origin| format!(" ({origin})")).unwrap_or_default();
    let rule = explanation.rule.as_ref().map_or("no rule allows it".into(), |rule| format!("by \"{rule}\"{origin}"));
    format!("{}: {rule}", name_of(explanation.decision))
}
