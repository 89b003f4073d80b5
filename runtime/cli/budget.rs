//! `pinfold charge` and `pinfold extend`.

use super::Context;
use super::output::Out;
use crate::error::Result;

#[derive(clap::Args)]
pub struct Args {
    session: String,
    /// Such as tokens=1200, calls=50, wall=30m or 'cargo test=5'
    #[arg(required = true, value_name = "NAME=AMOUNT", value_parser = amount)]
    amounts: Vec<(String, String)>,
}

/// A counted rule can have `=` in it, and an amount can't.
fn amount(text: &str) -> Result<(String, String), String> {
    text.rsplit_once('=')
        .map(|(name, amount)| (name.into(), amount.into()))
        .ok_or_else(|| "expected NAME=AMOUNT".into())
}

pub fn post(context: &Context, args: Args, extends: bool) -> Result<()> {
    let session = context.home.session(&args.session)?;
    let left = session.post(extends, &args.amounts, "cli")?.ledger.left();
    if context.json {
        Out::new().json(&serde_json::json!({ "session": session.name().as_str(), "budget_left": left.to_table() }));
    } else {
        Out::new().line(format_args!("budget left: {left}"));
    }
    Ok(())
}
