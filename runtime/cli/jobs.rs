//! `pinfold jobs`.

use std::io::{IsTerminal, Write};

use super::Context;
use super::output::{Out, inert};
use crate::error::Result;
use crate::text::command_line;
use crate::trace::CallId;

#[derive(clap::Args)]
pub struct Args {
    session: String,
    /// List the jobs that have ended too
    #[arg(long, short)]
    all: bool,
    /// Print what a job has written since its call ended
    #[arg(long, value_name = "JOB", conflicts_with = "kill")]
    output: Option<CallId>,
    /// End every process of a job
    #[arg(long, value_name = "JOB")]
    kill: Option<CallId>,
}

pub fn jobs(context: &Context, args: Args) -> Result<()> {
    let (session, mut out) = (context.home.session(&args.session)?, Out::new());
    if let Some(job) = args.output {
        let [stdout, stderr] = session.job_output(job)?;
        if context.json {
            out.json(&serde_json::json!({ "job": job, "stdout": String::from_utf8_lossy(&stdout), "stderr": String::from_utf8_lossy(&stderr) }));
        } else {
            out.content(&stdout);
            drop(out);
            let _ = std::io::stderr().write_all(&if std::io::stderr().is_terminal() {
                inert(&stderr).into()
            } else {
                stderr
            });
        }
        return Ok(());
    }
    if let Some(job) = args.kill {
        session.connect()?.kill_job(job)?;
        context.json.then(|| out.json(&serde_json::json!({ "killed": job })));
        return Ok(());
    }
    let jobs = session.jobs(args.all)?;
    if context.json {
        out.json(&jobs);
    } else if !jobs.is_empty() {
        let rows = jobs.iter().map(|job| {
            let pids: Vec<_> =
                job.processes.iter().map(|process| format!("{} ({})", process.pid, process.name)).collect();
            vec![job.job.to_string(), job.ending.to_string(), command_line(&job.argv), crate::text::some_of(&pids)]
        });
        out.table(
            &[["JOB", "STATE", "COMMAND", "PROCESSES"].map(String::from).into()]
                .into_iter()
                .chain(rows)
                .collect::<Vec<_>>(),
        );
    }
    Ok(())
}
