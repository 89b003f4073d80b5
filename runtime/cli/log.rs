//! `pinfold log`.

use super::Context;
use super::output::{Out, describe_call, describe_duration, describe_ending, describe_time, one_line};
use crate::error::Result;
use crate::policy::DenialKind;
use crate::text::count;

#[derive(clap::Args)]
pub struct Args {
    session: String,
}

pub fn log(context: &Context, args: Args) -> Result<()> {
    let mut out = Out::new();
    for view in context.home.session(&args.session)?.steps()? {
        let view = view?;
        if context.json {
            out.json(&view);
            continue;
        }
        let step = &view.step;
        let changes = if step.changes.is_empty() { String::new() } else { count(step.changes.len(), "change") };
        out.line(format_args!(
            "{:>4}  {}  {:<11} {:>7}  {changes:<12}  {}",
            step.step,
            describe_time(&view.time),
            describe_ending(step.ending),
            describe_duration(step.duration_ms),
            describe_call(&view),
        ));
        for denial in &step.denials {
            let what = if denial.kind == DenialKind::Limit {
                denial.reason.clone()
            } else {
                format!("refused: {}", denial.subject)
            };
            out.line(format_args!(
                "        {}",
                one_line(&format!("{what} ({})", denial.rule.as_deref().unwrap_or("no rule allows it")))
            ));
        }
    }
    Ok(())
}
