//! How many entries a policy may have. Every exec, connection and changed file is checked against them.

use super::Policy;

/// Of each kind, with those of the policies that it extends.
pub const MOST_ENTRIES: usize = 10_000;
/// Of all pools together.
pub(super) const MOST_POOL_ITEMS: usize = 100_000;

pub fn check_count(count: usize, what: &str) -> Result<(), String> {
    if count > MOST_ENTRIES {
        return Err(format!("it has {count} {what}, and the limit is {MOST_ENTRIES}"));
    }
    Ok(())
}

impl Policy {
    pub(super) fn check_counts(&self) -> Result<(), String> {
        let Self { commands, workspace, filesystem, .. } = self;
        let rules = commands.allow.len() + commands.ask.len() + commands.deny.len() + self.agent.calls.len();
        check_count(rules, "command rules")?;
        check_count(self.budget.0.len(), "budgets")?;
        let patterns = [&workspace.hide, &workspace.show, &workspace.exclude, &workspace.protect];
        check_count(patterns.iter().map(|list| list.len()).sum(), "patterns under [workspace]")?;
        check_count(
            filesystem.read.len() + filesystem.home.len() + filesystem.files.len(),
            "paths under [filesystem]",
        )?;
        check_count(self.env.pass.len() + self.env.set.len(), "variables under [env]")?;
        check_count(self.host_rules().count() + self.network.forward.len(), "hosts")
    }
}
