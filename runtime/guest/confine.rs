//! What the guest gives up before it starts anything. Every command inherits it.

use landlock::{ABI, AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr};
use rustix::process::DumpableBehavior;

use super::protocol::Setup;
use crate::error::{Context, Result};

pub fn confine(setup: &Setup) -> Result<()> {
    // This is what keeps commands out of the guest's memory and descriptors.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).context("cannot hide the guest")?;
    rustix::thread::set_no_new_privs(true).context("cannot set no_new_privs")?;
    restrict_writes(setup).context("cannot apply Landlock")
}

/// The mounts already make everything else read-only, so this is a second wall. All calls share one
/// domain, so that `lsof` or `pkill` in one call can see the servers of another.
fn restrict_writes(setup: &Setup) -> Result<(), Box<dyn std::error::Error>> {
    let writes = AccessFs::from_write(ABI::V2);
    let mut ruleset =
        Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(writes)?.create()?;
    let debuggable = setup.rules.own.debug.then_some("/proc".as_ref());
    for folder in
        [setup.workspace.as_path(), setup.home.as_path(), "/tmp".as_ref(), "/var/tmp".as_ref(), "/dev".as_ref()]
            .into_iter()
            .chain(debuggable)
            .chain(setup.caches.iter().map(|cache| cache.as_path()).filter(|cache| cache.exists()))
    {
        ruleset = ruleset.add_rule(PathBeneath::new(PathFd::new(folder)?, writes))?;
    }
    ruleset.restrict_self()?;
    Ok(())
}
