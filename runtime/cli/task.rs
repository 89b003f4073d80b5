//! `pinfold verify`, `note`, `plan`, `block` and `handoff`. The same verbs work inside a task's session.

use super::output::Out;
use super::{Context, DECLINED, start};
use crate::error::Result;
pub use crate::task::verbs::{Note, Recheck, Said, Verb, Verify, Words};

#[derive(clap::Args)]
pub struct Args<T: clap::Args> {
    session: String,
    #[command(flatten)]
    verb: T,
}

pub fn task<T: clap::Args>(context: &Context, args: Args<T>, verb: fn(T) -> Verb) -> Result<u8> {
    let said = verb(args.verb).carry_out(&context.home.session(&args.session)?, &start::spawning_options())?;
    Ok(print(&said, context.json))
}

/// Returns the exit status.
pub fn print(said: &Said, json: bool) -> u8 {
    if json {
        Out::new().json(&said.json)
    } else {
        said.text.lines().for_each(|line| Out::new().line(line))
    }
    if said.is_yes { 0 } else { DECLINED }
}
