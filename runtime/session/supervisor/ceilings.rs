//! Keeps a running session within its ceilings, as they are at each call.

use std::rc::Rc;
use std::time::Duration;

use super::state::Supervisor;
use crate::error::{Context, Error, Result};
use crate::guest::protocol::Order;
use crate::policy::{Ceiling, Policy};
use crate::trace::Record;
use crate::workspace::{Patterns, Workspace};

/// While there are jobs. Otherwise the next call is soon enough.
const LOOK_EVERY: Duration = Duration::from_millis(100);

impl Supervisor {
    pub async fn watch_ceilings(self: Rc<Self>) {
        loop {
            self.until_busy().await;
            tokio::time::sleep(LOOK_EVERY).await;
            if self.is_running()
                && let Ok(mut workspace) = self.workspace.try_lock()
            {
                // If one can't be read, the last stays in force for jobs, and the next call says why.
                let _ = self.heed_ceilings(&mut workspace).await;
            }
        }
    }

    /// Takes in any change to the ceilings. One that can't be read lets nothing run.
    pub async fn heed_ceilings(&self, workspace: &mut Workspace) -> Result<()> {
        let old = self.policy();
        if Ceiling::are_current(&old.ceilings) {
            return Ok(());
        }
        let ceilings = Ceiling::load_all(&old.ceilings.iter().map(|ceiling| ceiling.path.clone()).collect::<Vec<_>>())?;
        let new = Policy::clone(&old).under(ceilings);
        let passed = self.standing().start.map(|start| start.env_passed).unwrap_or_default();
        let mut fixed = fixed_at_start(&old, &new, &passed);
        if !self.container.limit(&old.limits, &new.limits).await {
            fixed = fixed.or(Some("[limits]"));
        }
        if let Some(what) = fixed {
            let (name, reason) = (
                &self.session.name,
                format!("a ceiling has tightened {what}, which a running container can't take in"),
            );
            self.request_stop(&reason, true);
            return Err(Error::new(reason).hint(format!(
                "the session has stopped, and its steps are kept; `pinfold resume {name}` goes on under the new ceiling"
            )));
        }
        workspace.protect(
            Patterns::new(&new.workspace.protect, self.header.source.as_path())
                .context("cannot use the ceiling's patterns")?,
        );
        self.disk.set_limit(new.limits.disk.0);
        self.order(&Order::Rules(Box::new(new.command_rules())));
        self.policy.replace(Rc::new(new));
        self.record_ceilings();
        Ok(())
    }

    pub fn record_ceilings(&self) {
        let policy = self.policy();
        if policy.ceilings.iter().map(Ceiling::identity).eq(self.recorder.progress().standing.ceilings.iter().cloned())
        {
            return;
        }
        self.record(Record::Ceilings { ceilings: policy.ceilings.clone() });
    }
}

/// The first thing that has changed and is part of how the container was made.
fn fixed_at_start(old: &Policy, new: &Policy, passed: &[String]) -> Option<&'static str> {
    let seen = |policy: &Policy| (policy.workspace.kept_out(), policy.workspace.readonly);
    let changes = [
        ("[workspace]", seen(old) != seen(new)),
        ("[filesystem]", (&old.filesystem.read, &old.filesystem.home) != (&new.filesystem.read, &new.filesystem.home)),
        ("[env] pass", passed.iter().any(|name| old.passes(name) && !new.passes(name))),
        ("[secrets]", new.secret_files().any(|file| old.secret_files().all(|known| known != file))),
        ("[env] set", old.env.set != new.env.set),
        ("`debug`", old.commands.debug != new.commands.debug),
        ("`strict`", old.limits.strict != new.limits.strict),
        (
            "forwarded or published ports",
            (&old.network.forward, old.network.unpublished) != (&new.network.forward, new.network.unpublished),
        ),
    ];
    changes.into_iter().find(|(_, has_changed)| *has_changed).map(|(what, _)| what)
}
