//! `pinfold apply`.

use std::path::PathBuf;

use super::output::{Out, note};
use super::{Context, start};
use crate::error::Result;
use crate::session::{Applied, ApplyOptions};
use crate::text::Text;
use crate::text::{count, some_of};
use crate::trace::Header;

#[derive(clap::Args)]
pub struct Args {
    session: String,
    /// Make a git branch with the session's commits and any uncommitted rest, and leave the checkout alone
    #[arg(long, value_name = "NAME")]
    branch: Option<String>,
    /// Bring this ignored file or folder too. It is relative to the source's root, as `diff` prints it
    #[arg(long, value_name = "PATH")]
    include: Vec<PathBuf>,
    /// Bring what earlier applies brought too, for a source that has lost it
    #[arg(long, conflicts_with = "branch")]
    again: bool,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Apply a task that is not verified, or with --branch, replace a branch that has other commits. It never overrides a conflict
    #[arg(long)]
    force: bool,
}

pub fn apply(context: &Context, args: Args) -> Result<()> {
    let session = context.home.session(&args.session)?;
    let header = session.header()?;
    let include = args.include.iter().map(|path| Text::within(header.source.as_path(), path)).collect::<Result<_>>()?;
    let options =
        ApplyOptions { include, dry_run: args.dry_run, again: args.again, force: args.force, via: "cli".into() };
    let applied = match &args.branch {
        Some(branch) => session.apply_to_branch(branch, &options, &start::spawning_options())?,
        None => session.apply(&options, &start::own_options())?,
    };
    if context.json {
        Out::new().json(&applied)
    } else {
        report(context, &header, &applied)
    }
    if args.dry_run && !args.force && header.task.is_some() {
        let judgement = crate::task::judge(&session)?;
        if !judgement.passed {
            note(format_args!("it has not passed, so only --force applies it: {}", judgement.reasons.join("; ")));
        }
    }
    Ok(())
}

fn report(context: &Context, header: &Header, applied: &Applied) {
    let mut out = Out::new();
    applied.changes.iter().for_each(|change| out.line(format_args!("{}\t{}", change.kind.letter(), change.path)));
    drop(out);
    applied.hazards.iter().for_each(|hazard| note(format_args!("look at {}: {}", hazard.path, hazard.reason)));
    applied.squashed.iter().for_each(|path| {
        note(format_args!("made one commit of the work, since the session's own commits change the protected {path}"))
    });
    if applied.ignored > 0 {
        note(format_args!("left out {} to ignored files; --include PATH brings one", count(applied.ignored, "change")));
    }
    if !applied.withheld.is_empty() {
        note(format_args!(
            "left out changes to files that are hidden, excluded, protected or in another repository: {}",
            some_of(&applied.withheld)
        ));
    }
    if let Some(origin) = header.from.as_ref().filter(|_| applied.branch.is_none())
        && let Ok(parent) = context.home.exact_session(&origin.session)
        && parent.check_nothing_unapplied().is_err()
    {
        note(format_args!(
            "it began with the work of {0}, which this leaves out; `pinfold apply {0}` brings that",
            parent.reference()
        ));
    }
    let (changes, source) = (count(applied.changes.len(), "change"), &header.source);
    note(match (&applied.branch, &applied.commit) {
        (Some(branch), Some(commit)) => format!("the branch {branch} is at {commit:.12}; your checkout is untouched"),
        (Some(branch), None) => format!("would bring {changes} to the branch {branch}"),
        _ if applied.changes.is_empty() => "nothing new to apply; --again brings what was applied before".into(),
        _ => format!("{} {changes} to {source}", if applied.dry_run { "would apply" } else { "applied" }),
    });
}
