//! `pinfold approvals`, `approve` and `deny`.

use super::Context;
use super::output::{Out, one_line};
use crate::error::Result;
use crate::task;
use crate::text::quote;
use crate::trace::Asked;

#[derive(clap::Args)]
pub struct ListArgs {
    /// Only this session's
    session: Option<String>,
}

#[derive(clap::Args)]
pub struct AnswerArgs {
    /// From `pinfold approvals`
    id: String,
    /// Give the same answer to every later request under the same rule, for the rest of the session
    #[arg(long)]
    session: bool,
    /// A note for the trace, and for a refusal's message
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

pub fn approvals(context: &Context, args: ListArgs) -> Result<()> {
    let sessions = args
        .session
        .map_or_else(|| Ok(context.home.sessions()), |name| context.home.session(&name).map(|session| vec![session]))?;
    let waiting: Vec<_> =
        sessions.iter().flat_map(|session| [session.approvals(), task::waiting(session)].concat()).collect();
    let mut out = Out::new();
    if context.json {
        out.json(&waiting)
    } else {
        waiting.iter().for_each(|asked| out.line(describe(asked)))
    }
    Ok(())
}

pub fn answer(context: &Context, args: AnswerArgs, approved: bool) -> Result<()> {
    match args.id.rsplit_once(':') {
        Some((session, what @ ("plan" | "harness"))) => {
            task::answer(&context.home.session(session)?, what, approved, args.reason, "cli")
        }
        _ => context.home.answer(&args.id, approved, args.session, args.reason, "cli"),
    }?;
    if context.json {
        Out::new().json(&serde_json::json!({ "id": args.id, "approved": approved, "for_session": args.session }));
    }
    Ok(())
}

/// With every argument, however long: a person must see all that they approve.
pub fn describe(asked: &Asked) -> String {
    if asked.argv.is_empty() {
        return format!(
            "{} asks for approval of {}:\n  {}",
            asked.id,
            asked.subject,
            asked.reason.replace('\n', "\n  ")
        );
    }
    let command = asked.argv.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" ");
    let fields = [
        ("program", Some(asked.exe.to_string())),
        ("started by", asked.started_by.clone()),
        ("rule", Some(asked.rules.join(", "))),
        ("reason", Some(asked.reason.clone())),
        ("until", Some(asked.expires.clone())),
    ];
    let lines = fields
        .into_iter()
        .filter_map(|(name, value)| Some(format!("\n  {:<12}{}", format!("{name}:"), one_line(&value?))));
    format!("{} asks to run: {command}{}", asked.id, lines.collect::<String>())
}
