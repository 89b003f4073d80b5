//! `pinfold audit` and `pinfold key`.

use std::path::PathBuf;

use super::output::{Out, one_line};
use super::{Context, DECLINED};
use crate::error::{Context as _, Result};
use crate::review::{Audit, Closure, Demands, Evidence};
use crate::text::{Text, count, name_of, some_of};
use crate::trace::{Head, PublicKey};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "SESSION|BUNDLE")]
    evidence: PathBuf,
    /// Demand this signer: a key as `pinfold key` prints it, or a file with one
    #[arg(long, value_name = "KEY")]
    key: Option<String>,
    /// Demand that the trace agrees with these heads, one a line, as a sink received them
    #[arg(long, value_name = "FILE")]
    heads: Option<PathBuf>,
}

pub fn key(context: &Context) -> Result<()> {
    let key = context.home.public_key()?;
    if context.json {
        Out::new().json(&serde_json::json!({ "key": key }))
    } else {
        Out::new().line(key)
    }
    Ok(())
}

pub fn audit(context: &Context, args: Args) -> Result<u8> {
    let key = args.key.map(|key| std::fs::read_to_string(&key).unwrap_or(key).parse::<PublicKey>()).transpose()?;
    let demands = Demands { key, heads: args.heads.map(read_heads).transpose()?.unwrap_or_default() };
    let audit = Evidence::find(&context.home, &args.evidence, true)?.audit(&demands)?;
    if context.json {
        Out::new().json(&audit)
    } else {
        print(&audit, key.is_some())
    }
    Ok(if audit.ok { 0 } else { DECLINED })
}

fn read_heads(path: PathBuf) -> Result<Vec<Head>> {
    let name = Text::from(path.as_path());
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {name}"))?;
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines()).filter(|(_, line)| !line.trim().is_empty());
    let heads = lines.map(|(number, line)| Head::parse(line.as_bytes()).with_context(|| format!("{name}:{number}")));
    Some(heads.collect::<Result<Vec<_>>>()?)
        .filter(|heads| !heads.is_empty())
        .ok_or("it is empty")
        .with_context(|| name)
}

fn print(audit: &Audit, was_key_given: bool) {
    let (mut out, name) = (Out::new(), &audit.session);
    let size = format!("{}, {}", count(audit.records as usize, "record"), count(audit.steps as usize, "step"));
    out.line(match (&audit.first_bad, audit.closure) {
        (Some(fault), _) => format!("{name}: FAILED at {}", one_line(&fault.to_string())),
        (None, Closure::Running) => {
            format!("{name}: whole so far, and not sealed, since it was still running ({size})")
        }
        (None, Closure::Crashed) => {
            format!("{name}: whole, and sealed after a crash, which may have cost its last records ({size})")
        }
        (None, _) => format!("{name}: whole and sealed ({size})"),
    });
    audit.started_by.iter().for_each(|who| out.field("started by", one_line(who)));
    for signer in &audit.signers {
        let is_own = audit.is_own_key && audit.signers.last().is_some_and(|last| last.key == signer.key);
        let whose = if is_own { ", this state folder's key" } else { "" };
        out.field("signed by", format_args!("{} (records {} to {}{whose})", signer.key, signer.from, signer.to));
    }
    if audit.ok && !audit.is_own_key && !was_key_given {
        out.line("Anyone can make a key; --key demands the one that you expect.");
    }
    let extent = if audit.closure == Closure::Broken { " up to there" } else { "" };
    out.line(if audit.findings.is_empty() {
        format!("\nNo findings{extent}.")
    } else {
        format!("\nFindings{extent}:")
    });
    for finding in &audit.findings {
        let times = if finding.count > 1 { format!(", {} times", finding.count) } else { String::new() };
        let detail = if finding.detail.is_empty() { String::new() } else { format!(" ({})", finding.detail) };
        let (kind, steps) = (name_of(finding.kind), some_of(&finding.steps));
        out.line(one_line(&format!("  {kind:<14}{}{times}, at step {steps}{detail}", finding.subject)));
    }
}
