//! `pinfold` inside a task's session, and the process outside that answers it. Only a [`Verb`] can cross.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use clap::Parser;

use super::task::{Said, Verb};
use crate::error::{Context, Error, Result};
use crate::policy::TASK_PORT;
use crate::session::Home;

const LONGEST_REQUEST: u64 = 128 << 10;

/// Asks for what this session's task needs from outside
#[derive(Parser)]
#[command(name = "pinfold")]
pub struct Inside {
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    verb: Verb,
}

impl Inside {
    pub fn ask(&self) -> Result<u8> {
        let mut answer = Vec::new();
        let asked = TcpStream::connect((Ipv4Addr::LOCALHOST, TASK_PORT)).and_then(|mut stream| {
            stream.write_all(&serde_json::to_vec(&self.verb)?)?;
            stream.read_to_end(&mut answer)
        });
        asked.context("cannot reach the session's supervisor")?;
        let said: Result<Said> =
            serde_json::from_slice(&answer).map_err(|_| Error::new("the session's supervisor gave no answer"))?;
        Ok(super::task::print(&said?, self.json))
    }
}

/// The request is on standard input, and is not to be trusted.
pub fn answer(session: &str) {
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    let mut input = serde_json::Deserializer::from_reader(std::io::stdin().take(LONGEST_REQUEST));
    let verb = serde::Deserialize::deserialize(&mut input).context("cannot read the request");
    let options = crate::session::StartOptions { via: "agent".into(), ..super::start::spawning_options() };
    let said = verb.and_then(|verb: Verb| verb.carry_out(&Home::from_env()?.exact_session(session)?, &options));
    let _ = serde_json::to_vec(&said)
        .map(|answer| std::io::stdout().write_all(&answer).and_then(|()| std::io::stdout().flush()));
}
