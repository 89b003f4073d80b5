//! `pinfold stop`.

use super::Context;
use super::output::Out;
use crate::error::Result;

#[derive(clap::Args)]
pub struct Args {
    #[arg(required_unless_present = "all", conflicts_with = "all", value_name = "SESSION")]
    sessions: Vec<String>,
    /// Stop every running session
    #[arg(long)]
    all: bool,
}

pub fn stop(context: &Context, args: Args) -> Result<()> {
    let mut sessions = args.sessions.iter().map(|name| context.home.session(name)).collect::<Result<Vec<_>>>()?;
    if args.all {
        sessions = context.home.active_sessions();
    }
    // Together, since each may wait for its jobs and for the disk. One that fails does not spare the others.
    let results: Vec<_> = std::thread::scope(|scope| {
        let stopping: Vec<_> = sessions.iter().map(|session| scope.spawn(|| session.stop())).collect();
        stopping.into_iter().map(|thread| thread.join().expect("a stop does not panic")).collect()
    });
    results.into_iter().collect::<Result<()>>()?;
    if context.json {
        Out::new().json(&serde_json::json!({ "stopped": sessions.iter().map(|session| session.name().as_str()).collect::<Vec<_>>() }));
    }
    Ok(())
}
