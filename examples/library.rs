//! Edits a file in a session, is refused a command, and goes back. The current folder is not touched.
//!
//! `cargo build && cargo run --example library -- target/debug/pinfold`

use pinfold::error::Result;
use pinfold::session::{Action, CallRequest, Home, StartOptions, Started};

fn main() -> Result<()> {
    // Each session's supervisor is the `pinfold` binary.
    let program = std::env::args_os().nth(1).unwrap_or_else(|| "pinfold".into());
    let options = StartOptions { tied: true, ..StartOptions::new(program) };
    let Started { session, mut client, .. } = Home::from_env()?.start(&options)?;

    let (written, _) = client.call(CallRequest::new(Action::Write("greeting".into())), b"hello\n")?;
    println!("step {} added {}", written.step, written.changes[0].path);
    let (_, [stdout, _]) = client.call(CallRequest::exec(["cat", "greeting"]), &[])?;
    print!("{}", String::from_utf8_lossy(&stdout));
    let (pushed, _) = client.call(CallRequest::exec(["git", "push"]), &[])?;
    println!("{}", pushed.denials[0]);

    session.rollback(0, &options)?;
    for step in session.steps()? {
        println!("{}", step?.title());
    }
    session.remove(false)
}
