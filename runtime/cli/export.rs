//! `pinfold export`.

use std::path::PathBuf;

use super::Context;
use super::output::{Out, note, write_whole};
use crate::error::Result;
use crate::policy::Size;
use crate::text::Text;

#[derive(clap::Args)]
pub struct Args {
    session: String,
    /// The file to write [default: SESSION.tar.zst]
    #[arg(short, long, value_name = "BUNDLE")]
    output: Option<PathBuf>,
}

pub fn export(context: &Context, args: Args) -> Result<()> {
    let session = context.home.session(&args.session)?;
    let path = args.output.unwrap_or_else(|| format!("{}.tar.zst", session.name()).into());
    write_whole(&path, |out| session.export(out))?;
    let (bytes, path) = (std::fs::metadata(&path).map_or(0, |file| file.len()), Text::from(path));
    if context.json {
        let key = context.home.public_key()?;
        Out::new().json(
            &serde_json::json!({ "session": session.name().as_str(), "bundle": path, "bytes": bytes, "key": key }),
        );
    } else {
        note(format_args!(
            "wrote {path} ({}), with the source's files and git history, and all input and output",
            Size(bytes)
        ));
    }
    Ok(())
}
