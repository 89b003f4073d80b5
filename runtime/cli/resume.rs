//! `pinfold resume`.

use super::output::Out;
use super::{Context, start};
use crate::error::Result;

#[derive(clap::Args)]
pub struct Args {
    session: String,
    #[command(flatten)]
    place: start::ContainerArgs,
}

pub fn resume(context: &Context, args: Args) -> Result<()> {
    let session = context.home.session(&args.session)?;
    session.resume(&args.place.options(start::own_options()))?;
    if context.json {
        Out::new().json(&session.status()?);
    }
    Ok(())
}
