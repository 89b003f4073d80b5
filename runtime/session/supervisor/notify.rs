//! Runs the hook commands, on the host, for an approval or a budget that is running out.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io::{Seek, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::state::Supervisor;
use crate::policy::{Account, Ledger};
use crate::text::Text;

const HOOK_TIMEOUT: Duration = Duration::from_secs(60);
const WARNING_PERCENT: u128 = 80;

pub struct Notifier {
    /// That of whoever started the session.
    environment: Arc<Vec<(Text, Text)>>,
    /// Each budget is announced once, and again if it is extended and runs low again.
    announced: RefCell<BTreeSet<(Account, u64)>>,
}

impl Notifier {
    pub fn new(environment: Vec<(Text, Text)>, ledger: &Ledger) -> Self {
        Self { environment: environment.into(), announced: running_low(ledger).collect::<BTreeSet<_>>().into() }
    }
}

fn running_low(ledger: &Ledger) -> impl Iterator<Item = (Account, u64)> {
    let is_low = |(account, most): &(&Account, &u64)| {
        u128::from(ledger.spent.of(account)) * 100 >= u128::from(**most) * WARNING_PERCENT
    };
    ledger.budget.0.iter().filter(is_low).map(|(account, &most)| (account.clone(), most))
}

impl Supervisor {
    pub fn announce_budgets(&self) {
        if self.policy().hooks().next().is_none() {
            return;
        }
        let low: Vec<_> = self.ledger(|ledger| {
            running_low(ledger).map(|(account, most)| (ledger.spent.of(&account), account, most)).collect()
        });
        for (spent, account, most) in low
            .into_iter()
            .filter(|(_, account, most)| self.notifier.announced.borrow_mut().insert((account.clone(), *most)))
        {
            let message = format!(
                "{} has spent {} of its {} for {account}",
                self.session.name,
                account.show_amount(spent),
                account.show_amount(most)
            );
            self.notify("budget", &message, serde_json::json!({ "budget": account, "spent": spent, "of": most }));
        }
    }

    /// With the environment of whoever started the session.
    pub fn host_command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        let variables = self
            .notifier
            .environment
            .iter()
            .map(|(name, value)| (name.as_path().as_os_str(), value.as_path().as_os_str()));
        command.env_clear().envs(variables).env("PINFOLD_HOME", self.session.home.root());
        command
    }

    /// The session's own text reaches a hook only on its input and in variables, never in its command.
    pub fn notify(&self, event: &str, message: &str, mut details: serde_json::Value) {
        (details["event"], details["session"], details["message"]) =
            (event.into(), self.session.name.as_str().into(), message.into());
        for hook in self.policy().hooks() {
            let mut command = self.host_command("/bin/sh");
            self.policy().secret_variables().for_each(|name| _ = command.env_remove(name));
            command.args(["-c", hook]).stdout(Stdio::null());
            command.envs([
                ("PINFOLD_EVENT", event),
                ("PINFOLD_SESSION", self.session.name.as_str()),
                ("PINFOLD_MESSAGE", message),
            ]);
            command.envs(details["id"].as_str().map(|id| ("PINFOLD_APPROVAL", id)));
            // Started here, so that it runs even if the session stops at once.
            let started = input(&details).and_then(|input| command.stdin(input).spawn());
            match started {
                Ok(hook) => drop(tokio::task::spawn_local(outlast(hook))),
                Err(error) => tracing::warn!("cannot run the notify command: {error}"),
            }
        }
    }
}

fn input(details: &serde_json::Value) -> std::io::Result<std::fs::File> {
    let mut file = std::fs::File::from(rustix::fs::memfd_create("event", rustix::fs::MemfdFlags::CLOEXEC)?);
    writeln!(file, "{details}").and_then(|()| file.rewind()).map(|()| file)
}

async fn outlast(mut hook: std::process::Child) {
    let began = Instant::now();
    loop {
        match hook.try_wait() {
            Ok(Some(status)) if !status.success() => return tracing::warn!("the notify command failed: {status}"),
            Ok(None) if began.elapsed() > HOOK_TIMEOUT => drop(hook.kill()),
            Ok(None) => {}
            _ => return,
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
