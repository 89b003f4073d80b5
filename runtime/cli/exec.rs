//! `pinfold exec`, and the options that it shares with `run`.

use std::ffi::OsString;
use std::io::IsTerminal;

use super::output::note;
use super::{Context, call, relay};
use crate::error::Result;
use crate::policy::Span;
use crate::session::CallRequest;
use crate::text::Text;

#[derive(clap::Args)]
pub struct Args {
    session: String,
    /// Answer once the command has started, and keep its output for `pinfold jobs`
    #[arg(long)]
    background: bool,
    #[command(flatten)]
    command: Command,
}

#[derive(clap::Args)]
pub struct Command {
    /// End the command after this long, such as 30s. It can't be longer than the policy's
    #[arg(long, value_name = "TIME")]
    timeout: Option<Span>,
    /// Run the command in this folder, relative to where commands start
    #[arg(long, value_name = "FOLDER")]
    cwd: Option<OsString>,
    /// Set a variable for this command. The trace records its value
    #[arg(long, value_name = "NAME=VALUE")]
    env: Vec<OsString>,
    /// The program is an agent: each command that it launches becomes a call of its own
    #[arg(long)]
    agent: bool,
    /// The program and its arguments, passed unchanged
    #[arg(required = true, last = true, value_name = "COMMAND")]
    argv: Vec<OsString>,
}

impl Command {
    pub fn request(self, context: &Context) -> Result<CallRequest> {
        let is_interactive = !context.json && std::io::stdout().is_terminal();
        let terminal = if is_interactive { relay::own_terminal() } else { None };
        let request = CallRequest {
            cwd: self.cwd.map(Text::from),
            env: self.env.into_iter().map(Text::from).collect(),
            timeout: self.timeout,
            agent: self.agent,
            terminal,
            merge_output: !context.json && terminal.is_none() && relay::has_one_output(),
            has_input: relay::has_input(context.json),
            ..call::request(context, CallRequest::exec(self.argv).action)
        };
        request.check().map(|()| request)
    }
}

pub fn exec(context: &Context, args: Args) -> Result<u8> {
    let mut request = args.command.request(context)?;
    if args.background {
        request = CallRequest { background: true, terminal: None, merge_output: false, has_input: false, ..request };
    }
    let mut client = context.home.session(&args.session)?.connect()?;
    let made = call::make(context, &mut client, request)?;
    let status = made.report(context);
    if made.answer.has_job && !context.json {
        let (name, job) = (client.name(), made.answer.call);
        note(format_args!("job {job} runs in the background; `pinfold jobs {name} --output {job}` shows its output"));
    }
    Ok(status)
}
