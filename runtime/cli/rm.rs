//! `pinfold rm`.

use super::Context;
use super::output::Out;
use crate::error::Result;

#[derive(clap::Args)]
pub struct Args {
    #[arg(required = true, value_name = "SESSION")]
    sessions: Vec<String>,
    /// Remove it even if it has changes that were not applied
    #[arg(long, short)]
    force: bool,
}

pub fn rm(context: &Context, args: Args) -> Result<()> {
    let mut sessions = args.sessions.iter().map(|name| context.home.session(name)).collect::<Result<Vec<_>>>()?;
    sessions.sort_by(|a, b| a.name().cmp(b.name()));
    sessions.dedup_by(|a, b| a.name() == b.name());
    sessions.iter().try_for_each(|session| session.remove(args.force))?;
    context.home.prune_layers()?;
    if context.json {
        Out::new().json(&serde_json::json!({ "removed": sessions.iter().map(|session| session.name().as_str()).collect::<Vec<_>>() }));
    }
    Ok(())
}
