//! The command line: one short file for each command, over the session client.

mod apply;
mod approvals;
mod audit;
mod batch;
mod budget;
mod call;
mod cluster;
mod diff;
mod doctor;
mod exec;
mod export;
mod files;
mod fork;
mod gc;
mod image;
mod input;
mod inside;
mod jobs;
mod log;
mod ls;
mod manual;
mod mcp;
mod output;
mod policy;
mod prompt;
mod relay;
mod replay;
mod report;
mod resume;
mod rewind;
mod rm;
mod roles;
mod run;
mod serve;
mod show;
mod start;
mod status;
mod stop;
mod task;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::error::{Error, ErrorKind, Result};
use crate::session::{self, Home};

/// The exit status when the answer is no.
const DECLINED: u8 = 1;
/// The exit status when Pinfold itself failed or was misused.
const FAILED: u8 = 125;

/// Runs a coding agent's commands in an isolated container, under rules, limits and budgets, and records every action
#[derive(Parser)]
#[command(name = "pinfold", version, after_help = "SESSION is a session's name, or `last`.")]
struct Cli {
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run one command in a new session, and keep its trace and its changes
    Run(run::Args),
    /// Start a session, and print its name
    Start(start::Args),
    /// Run a command in a session
    Exec(exec::Args),
    /// Print a file of a session
    Read(files::PathArgs),
    /// Write standard input to a file of a session
    Write(files::PathArgs),
    /// Replace text in a file of a session
    Edit(files::EditArgs),
    /// List, read or end a session's background jobs
    Jobs(jobs::Args),
    /// List sessions
    Ls(ls::Args),
    /// Show a session's state, limits and budget
    Status(status::Args),
    /// Stop a session, and keep its work
    Stop(stop::Args),
    /// Start a stopped session again
    Resume(resume::Args),
    /// Remove a session and its trace
    Rm(rm::Args),
    /// List a session's steps
    Log(log::Args),
    /// Show one step in full
    Show(show::Args),
    /// Print a session's changes as a patch
    Diff(diff::Args),
    /// Make the workspace as it was after a step
    Rollback(rewind::Args),
    /// Take back one step, and keep the later ones
    Undo(rewind::Args),
    /// Start a new session from a step of another, and print its name
    Fork(fork::Args),
    /// Merge a session's changes into its source, or make them a git branch there
    Apply(apply::Args),
    /// Free the disk space that no session needs
    Gc(gc::Args),
    /// Spend from a session's counters, such as tokens
    Charge(budget::Args),
    /// Add to a session's budget
    Extend(budget::Args),
    /// Run a task's checks on what its session would deliver, in a new container
    Verify(task::Args<task::Verify>),
    /// Keep a decision, a failed attempt, a blocker or a next step with a session
    Note(task::Args<task::Note>),
    /// Submit a task's plan for approval
    Plan(task::Args<task::Words>),
    /// Stop a task until it is resumed
    Block(task::Args<task::Words>),
    /// Print what a new context needs to go on with a task
    Handoff(task::Args<task::Recheck>),
    /// Run the tasks of a file, several at a time
    Batch(batch::Args),
    /// List the commands that wait for a person's answer
    Approvals(approvals::ListArgs),
    /// Let a waiting command run
    Approve(approvals::AnswerArgs),
    /// Refuse a waiting command
    Deny(approvals::AnswerArgs),
    /// Check that a session's or a bundle's record is whole, and list what a reviewer should look at
    Audit(audit::Args),
    /// Print the public key that signs this state folder's traces
    Key,
    /// Write a session's whole record to one file
    Export(export::Args),
    /// Run a recorded session's calls again, and show where they differ
    Replay(replay::Args),
    /// Write one HTML page that shows sessions, bundles or a batch
    Report(report::Args),
    /// Serve one session's tools to an MCP client, on standard input and output
    Mcp(mcp::Args),
    /// Serve sessions over HTTP
    Serve(serve::Args),
    /// Build, import, pull, list or remove images
    Image(image::Args),
    /// Check, show, explain or learn a policy
    Policy(policy::Args),
    /// Check what this host can enforce, and how to fix what it can't
    Doctor(start::ContainerArgs),
    /// Print a shell's completion script
    Completions(manual::CompletionsArgs),
    /// Print the man page
    Man(manual::ManArgs),
}

/// What every command is given.
struct Context {
    home: Home,
    json: bool,
}

pub fn main() -> ExitCode {
    if let Some(status) = roles::play() {
        return status.into();
    }
    if let Some(level) = std::env::var("PINFOLD_LOG").ok().and_then(|level| level.parse::<tracing::Level>().ok()) {
        tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).init();
    }
    let parsed = match std::env::var_os(session::INSIDE) {
        Some(_) => inside::Inside::try_parse().map(|inside| (inside.json, inside.ask())),
        None => Cli::try_parse().map(|cli| (cli.json, dispatch(cli))),
    };
    let (json, result) = match parsed {
        Ok(done) => done,
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() && std::env::args_os().take_while(|arg| arg != "--").any(|arg| arg == "--json") {
                let message = error.to_string().lines().take_while(|line| !line.is_empty()).collect::<String>();
                output::Out::new()
                    .json(&serde_json::json!({ "error": Error::new(message.trim_start_matches("error: ")) }));
            }
            return if error.use_stderr() { FAILED.into() } else { ExitCode::SUCCESS };
        }
    };
    let status = result.unwrap_or_else(|error| {
        output::error(&error, json);
        if error.kind == ErrorKind::Declined { DECLINED } else { FAILED }
    });
    status.into()
}

fn dispatch(Cli { json, command }: Cli) -> Result<u8> {
    // These need no state folder, so that they work where a package is built.
    match &command {
        Command::Completions(args) => return manual::completions(Cli::command(), args).map(|()| 0),
        Command::Man(args) => return manual::man(Cli::command(), args).map(|()| 0),
        _ => {}
    }
    let context = Context { home: Home::from_env()?, json };
    // A call recovers its own session if need be, and must not pay for looking at all the others.
    if !matches!(command, Command::Exec(_) | Command::Read(_) | Command::Write(_) | Command::Edit(_)) {
        context.home.reclaim().iter().for_each(output::note);
    }
    match command {
        Command::Run(args) => return run::run(&context, args),
        Command::Exec(args) => return exec::exec(&context, args),
        Command::Read(args) => return files::read(&context, args),
        Command::Write(args) => return files::write(&context, args),
        Command::Edit(args) => return files::edit(&context, args),
        Command::Doctor(args) => return doctor::doctor(&context, &args),
        Command::Verify(args) => return task::task(&context, args, task::Verb::Verify),
        Command::Note(args) => return task::task(&context, args, task::Verb::Note),
        Command::Plan(args) => return task::task(&context, args, task::Verb::Plan),
        Command::Block(args) => return task::task(&context, args, task::Verb::Block),
        Command::Handoff(args) => return task::task(&context, args, task::Verb::Handoff),
        Command::Batch(args) => return batch::batch(&context, args),
        Command::Policy(args) => return policy::policy(&context, args),
        Command::Audit(args) => return audit::audit(&context, args),
        Command::Replay(args) => return replay::replay(&context, args),
        Command::Report(args) => return report::report(&context, args),
        Command::Mcp(args) => mcp::mcp(&context, args),
        Command::Serve(args) => serve::serve(&context, args),
        Command::Image(args) => image::image(&context, args),
        Command::Completions(_) | Command::Man(_) => Ok(()),
        Command::Key => audit::key(&context),
        Command::Export(args) => export::export(&context, args),
        Command::Approvals(args) => approvals::approvals(&context, args),
        Command::Approve(args) => approvals::answer(&context, args, true),
        Command::Deny(args) => approvals::answer(&context, args, false),
        Command::Start(args) => start::start(&context, args),
        Command::Jobs(args) => jobs::jobs(&context, args),
        Command::Ls(args) => ls::ls(&context, args),
        Command::Status(args) => status::status(&context, args),
        Command::Stop(args) => stop::stop(&context, args),
        Command::Resume(args) => resume::resume(&context, args),
        Command::Rm(args) => rm::rm(&context, args),
        Command::Log(args) => log::log(&context, args),
        Command::Show(args) => show::show(&context, args),
        Command::Diff(args) => diff::diff(&context, args),
        Command::Rollback(args) => rewind::rollback(&context, args),
        Command::Undo(args) => rewind::undo(&context, args),
        Command::Fork(args) => fork::fork(&context, args),
        Command::Apply(args) => apply::apply(&context, args),
        Command::Gc(args) => gc::gc(&context, args),
        Command::Charge(args) => budget::post(&context, args, false),
        Command::Extend(args) => budget::post(&context, args, true),
    }
    .map(|()| 0)
}

/// Reads `KEY=VALUE`.
fn pair(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.into(), value.into())).ok_or_else(|| "expected NAME=VALUE".into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_commands_are_well_formed() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
