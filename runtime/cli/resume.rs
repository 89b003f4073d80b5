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
    let has_new_home = !session.has_home();
    let (was_running, mut client) = session.resume_once(&args.place.options(super::start::own_options()))?;
    if !was_running {
        crate::task::prepare(&session, &session.header()?, &mut client, has_new_home)?;
    }
    if context.json {
        Out::new().json(&session.status()?);
    }
    Ok(())
}
