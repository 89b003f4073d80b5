//! `pinfold gc`.

use super::Context;
use super::output::Out;
use crate::error::Result;
use crate::policy::{Size, Span};
use crate::text::{count, some_of};

#[derive(clap::Args)]
pub struct Args {
    /// Also remove stopped sessions, with their traces, that have nothing unapplied and were last used this long ago
    #[arg(long, value_name = "TIME")]
    older_than: Option<Span>,
    /// Say what would be freed, and free nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn gc(context: &Context, args: Args) -> Result<()> {
    let (collected, mut out) = (context.home.collect(args.older_than.map(|age| age.0), args.dry_run)?, Out::new());
    if context.json {
        out.json(&collected);
        return Ok(());
    }
    let sessions = if collected.sessions.is_empty() {
        String::new()
    } else {
        format!(", and the sessions {}", some_of(&collected.sessions))
    };
    let (verb, objects, layers) = (
        if args.dry_run { "would free" } else { "freed" },
        count(collected.objects, "object"),
        count(collected.layers, "base layer"),
    );
    out.line(format_args!("{verb} {}: {objects}, {layers}{sessions}", Size(collected.freed_bytes)));
    Ok(())
}
