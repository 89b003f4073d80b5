//! `pinfold run`: start, one call, stop.

use super::output::{describe_duration, note};
use super::{Context, call, exec, start};
use crate::error::Result;
use crate::session::Started;
use crate::text::{count, some_of};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    start: start::Args,
    #[command(flatten)]
    command: exec::Command,
}

pub fn run(context: &Context, args: Args) -> Result<u8> {
    let request = args.command.request(context)?;
    let Started { session, header, mut client } = args.start.start(context, true)?;
    let made = call::make(context, &mut client, request)?;
    let standing = client.stop(false);
    let status = made.report(context);
    let standing = standing?;
    if !context.json {
        let (name, delivery) = (session.name(), session.delivery(&header, header.tree, standing.tree)?);
        let changed = match (delivery.changes.len(), delivery.ignored.len()) {
            (0, 0) => "no changes".into(),
            (changes, 0) => count(changes, "change"),
            (changes, ignored) => format!("{} ({ignored} more in ignored files)", count(changes, "change")),
        };
        let set_aside: Vec<_> = session.set_aside(&header, &standing)?.into_keys().collect();
        if !set_aside.is_empty() {
            note(format_args!("commits that are not checked out are in no diff: {}", some_of(&set_aside)));
        }
        let next = if delivery.changes.is_empty() {
            format!("pinfold show {name} {}", made.answer.step)
        } else if header.foreign {
            format!("pinfold diff {name}")
        } else if header.task.is_some() {
            format!("pinfold verify {name}, then pinfold apply {name}")
        } else {
            format!("pinfold diff {name}, then pinfold apply {name}")
        };
        let (ending, time) = (made.answer.ending.to_string(), describe_duration(made.answer.duration_ms));
        note(format_args!("{name}: {ending} after {time}, {changed}. Next: {next}"));
    }
    Ok(status)
}
