//! `pinfold report`.

use std::path::PathBuf;

use super::output::{Out, note, write_whole};
use super::{Context, DECLINED};
use crate::error::Result;
use crate::review::{self, Evidence};
use crate::text::Text;

#[derive(clap::Args)]
pub struct Args {
    /// Sessions, bundles, or the .toml file of a batch that has run
    #[arg(required = true, value_name = "SESSION|BUNDLE|FILE")]
    evidence: Vec<PathBuf>,
    /// The file to write
    #[arg(short, long, value_name = "FILE", default_value = "report.html")]
    output: PathBuf,
}

pub fn report(context: &Context, args: Args) -> Result<u8> {
    let mut evidence = Vec::new();
    for reference in &args.evidence {
        if reference.extension().is_some_and(|extension| extension == "toml") && reference.is_file() {
            evidence.extend(crate::task::sessions_of(&context.home, reference)?.into_iter().map(Evidence::Stored));
        } else {
            evidence.push(Evidence::find(&context.home, reference, true)?);
        }
    }
    let (audits, path) = (write_whole(&args.output, |out| review::report(out, &evidence))?, Text::from(args.output));
    for (audit, fault) in audits.iter().filter_map(|audit| Some((audit, audit.first_bad.as_ref()?))) {
        note(format_args!("{} fails its audit, and the page says so: {fault}", audit.session));
    }
    let ok = audits.iter().all(|audit| audit.ok);
    if context.json {
        Out::new().json(&serde_json::json!({ "report": path, "sessions": audits.len(), "ok": ok }));
    } else {
        note(format_args!("wrote {path}"));
    }
    Ok(if ok { 0 } else { DECLINED })
}
