//! `pinfold read`, `write` and `edit`.

use std::ffi::OsString;

use super::{Context, call};
use crate::error::Result;
use crate::session::{Action, CallRequest};

#[derive(clap::Args)]
pub struct PathArgs {
    session: String,
    /// Relative to where commands start
    path: OsString,
}

#[derive(clap::Args)]
pub struct EditArgs {
    #[command(flatten)]
    file: PathArgs,
    /// The text to replace. It must be in the file exactly once
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    old: OsString,
    /// What to put in its place
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    new: OsString,
    /// Replace it wherever it is
    #[arg(long)]
    all: bool,
}

pub fn read(context: &Context, args: PathArgs) -> Result<u8> {
    make(context, &args.session, Action::Read(args.path.into()))
}

pub fn write(context: &Context, args: PathArgs) -> Result<u8> {
    make(context, &args.session, Action::Write(args.path.into()))
}

pub fn edit(context: &Context, EditArgs { file, old, new, all }: EditArgs) -> Result<u8> {
    make(context, &file.session, Action::Edit { path: file.path.into(), old: old.into(), new: new.into(), all })
}

fn make(context: &Context, session: &str, action: Action) -> Result<u8> {
    let request = CallRequest { has_input: matches!(action, Action::Write(_)), ..call::request(context, action) };
    Ok(call::make(context, &mut context.home.session(session)?.connect()?, request)?.report(context))
}
