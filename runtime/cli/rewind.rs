//! `pinfold rollback` and `pinfold undo`.

use super::output::{Out, note};
use super::{Context, start};
use crate::error::Result;
use crate::session::{Rewound, Session};
use crate::text::{count, some_of};

#[derive(clap::Args)]
pub struct Args {
    session: String,
    /// The step's number, from `pinfold log`; 0 is the start
    step: u64,
}

pub fn rollback(context: &Context, args: Args) -> Result<()> {
    let session = context.home.session(&args.session)?;
    report(context, &session, &session.rollback(args.step, &start::own_options())?, "back at");
    Ok(())
}

pub fn undo(context: &Context, args: Args) -> Result<()> {
    let session = context.home.session(&args.session)?;
    report(context, &session, &session.undo(args.step, &start::own_options())?, "undid");
    Ok(())
}

fn report(context: &Context, session: &Session, rewound: &Rewound, verb: &str) {
    let (name, step, what) = (session.reference(), rewound.step, &rewound.what);
    if context.json {
        let mut json = serde_json::json!(rewound);
        json["session"] = name.as_str().into();
        return Out::new().json(&json);
    }
    let changes = count(rewound.changes.len(), "change");
    Out::new().line(format_args!(
        "step {step}: {verb} step {}, {changes}. `pinfold rollback {name} {}` takes this back",
        what.target,
        step - 1
    ));
    if !what.kept.is_empty() {
        note(format_args!("kept ignored files that later steps changed too: {}", some_of(&what.kept)));
    }
    if !rewound.restarted.is_empty() {
        note(format_args!("restarted the task's services: {}", some_of(&rewound.restarted)));
    }
    rewound.warnings.iter().for_each(note);
}
