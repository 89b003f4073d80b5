//! `pinfold fork`.

use super::{Context, start};
use crate::error::Result;
use crate::session::StartOptions;
use crate::task;

#[derive(clap::Args)]
pub struct Args {
    session: String,
    /// The step to begin at [default: the last]
    #[arg(long, value_name = "N")]
    at: Option<u64>,
    /// The new session's name
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    /// A label to add to those of the session
    #[arg(long, value_name = "KEY=VALUE", value_parser = super::pair)]
    label: Vec<(String, String)>,
    /// Give the fork this task, with nothing approved or verified yet
    #[arg(long, value_name = "FILE")]
    task: Option<std::path::PathBuf>,
    #[command(flatten)]
    place: start::ContainerArgs,
}

pub fn fork(context: &Context, args: Args) -> Result<()> {
    let (name, labels) = (args.name.map(|name| name.parse()).transpose()?, args.label.into_iter().collect());
    let task = args.task.as_deref().map(task::load_one).transpose()?;
    let started = context
        .home
        .session(&args.session)?
        .fork(args.at, &StartOptions { name, labels, task, ..args.place.options(super::start::own_options()) })?;
    start::note_ports(&started)?;
    start::announce(context, &started.session)
}
