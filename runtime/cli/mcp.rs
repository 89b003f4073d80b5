//! `pinfold mcp`.

use super::output::{Out, note};
use super::{Context, start};
use crate::error::{Context as _, Error, Result};
use crate::mcp::{self, McpClient, Settings};
use crate::policy::{Policy, Span};
use crate::session::{StartOptions, Started};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    start: start::Args,
    /// If there is a stopped session of this name or task, go on with it, under its own policy and budget
    #[arg(long)]
    resume: bool,
    /// The shell that runs the model's commands
    #[arg(long, value_name = "PROGRAM", default_value = "sh")]
    shell: String,
    /// How long a command may take before the model gets a job to wait for
    #[arg(long, value_name = "TIME", default_value = "25s")]
    wait: Span,
    /// Print the settings that make this client use this command line, and start nothing
    #[arg(long, value_name = "CLIENT")]
    print_config: Option<McpClient>,
}

pub fn mcp(context: &Context, args: Args) -> Result<()> {
    if let Some(client) = args.print_config {
        return print_config(context, client);
    }
    let options = || StartOptions { via: "mcp".into(), ..start::spawning_options() };
    let earlier =
        args.resume.then(|| args.start.name()).transpose()?.flatten().and_then(|name| context.home.newest(name));
    let Started { session, header, client } = match earlier {
        Some(session) => {
            let (header, name) = (session.header()?, session.name());
            if let Some(reason) = session.task_state()?.blocked {
                return Err(Error::declined(format!("{name} is blocked: {reason}")).hint(format!(
                    "once that is dealt with, `pinfold resume {name} && pinfold stop {name}` lifts it"
                )));
            }
            if args.start.source()?.is_some_and(|source| source != header.source.as_path()) {
                return Err(Error::new(format!("{name} works on another source, {}", header.source))
                    .hint("choose another name"));
            }
            note(format_args!("going on with {name}, under its own policy, {}", header.policy.name));
            let (was_running, client) = session.resume_once(&StartOptions { tied: true, ..options() })?;
            if was_running {
                return Err(Error::new(format!("cannot take over {name}: it is running")));
            }
            Started { session, header, client }
        }
        None => args.start.start(context, true)?,
    };
    let name = session.name().clone();
    note(format_args!("serving the session {name}"));
    let served =
        mcp::serve(Settings { session: session.clone(), header, shell: args.shell, patience: args.wait.0, options });
    session.stop()?;
    drop(client);
    note(format_args!("stopped {name}. Next: pinfold diff {name}, then pinfold apply {name}"));
    served
}

fn print_config(context: &Context, client: McpClient) -> Result<()> {
    let (mut given, mut args) =
        (std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()), Vec::new());
    while let Some(word) = given.next() {
        let (flag, joined) =
            word.split_once('=').map_or((word.as_str(), None), |(flag, value)| (flag, Some(value.to_owned())));
        match flag {
            "--json" => {}
            "--print-config" => drop(joined.or_else(|| given.next())),
            // A client starts its servers in a folder of its own choosing.
            "--dir" | "--task" | "--policy" => {
                let value = joined.or_else(|| given.next()).unwrap_or_default();
                let is_name = flag == "--policy" && Policy::is_built_in(&value);
                let path = || std::fs::canonicalize(&value).with_context(|| format!("cannot use {value}"));
                args.extend([
                    flag.into(),
                    if is_name { value.clone() } else { path()?.to_string_lossy().into_owned() },
                ]);
            }
            _ => args.push(word),
        }
    }
    // Codex's settings are the user's, not one project's, and it starts servers in the project.
    if !matches!(client, McpClient::Codex)
        && !args.iter().any(|word| ["--dir", "--task", "--from"].contains(&word.as_str()))
    {
        let here = std::env::current_dir().context("cannot tell the current folder")?;
        args.extend(["--dir".into(), here.to_string_lossy().into_owned()]);
    }
    let program = std::env::current_exe().context("cannot find the pinfold binary")?;
    let ((files, remark), mut out) = (mcp::client_config(client, &program.to_string_lossy(), &args), Out::new());
    if context.json {
        out.json(&serde_json::json!({ "files": files, "note": remark }));
    } else {
        for file in &files {
            let place = file.place.map(|place| format!(", {place}")).unwrap_or_default();
            out.line(format_args!("# Add to {}{place}\n{}", file.path, file.content));
        }
        out.line(format_args!("# {remark}"));
    }
    Ok(())
}
