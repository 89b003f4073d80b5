//! Removing a session, unless that would lose work.

use super::Session;
use super::stopped::Access;
use crate::error::{Context, Error, Result};
use crate::sys::fs;
use crate::sys::lock::Lock;
use crate::text::count;
use crate::trace::{Header, Standing};
use crate::workspace::git::refs;

impl Session {
    /// Stops and removes the session. Without `force`, changes that were not applied prevent that.
    pub fn remove(&self, force: bool) -> Result<()> {
        let _stopped = loop {
            if !force {
                self.check_nothing_unapplied()?;
            }
            match self.access() {
                Ok(Access::Running(client)) => drop(client.stop(false)),
                Ok(Access::Stopped(stopped)) => break Some(stopped),
                // Even a session whose trace is damaged, or whose Job no batch follows, can be removed.
                Err(_) if force && !Lock::is_held(&self.trace_path()) => break None,
                Err(error) => return Err(error),
            }
        };
        self.settle_with_sinks().or_else(|error| if force { Ok(()) } else { Err(error) })?;
        self.erase().with_context(|| format!("cannot remove {}", self.name))
    }

    /// Says no unless all that the session delivers is in the source, or in a branch.
    pub fn check_nothing_unapplied(&self) -> Result<()> {
        self.check_here()?;
        let (name, standing) = (self.reference(), self.standing()?);
        if standing.unsaved {
            return Err(Error::declined(format!("{name} was cut short, and may have changes that no step holds"))
                .hint(format!("`pinfold resume {name}` recovers them; `pinfold rm --force {name}` discards them")));
        }
        let header = self.header()?;
        let since = |tree| self.delivery(&header, tree, standing.tree).map(|delivery| delivery.changes.len());
        let mut set_aside = self.set_aside(&header, &standing)?.into_iter();
        if let Some((reference, _)) =
            set_aside.find(|(_, commit)| standing.branches.iter().all(|(branch, _)| branch.commit != *commit))
        {
            let way = match reference.strip_prefix("refs/heads/") {
                Some(branch) => {
                    format!("`pinfold apply {name} --branch {}` brings them out", crate::text::quote(branch.as_bytes()))
                }
                None => format!("`pinfold exec {name} -- git stash pop` brings them back"),
            };
            return Err(Error::declined(format!("{name} has commits that only its {reference} holds"))
                .hint(format!("{way}; `pinfold rm --force {name}` discards them")));
        }
        if standing.branches.iter().any(|&(_, tree)| since(tree).is_ok_and(|changes| changes == 0)) {
            return Ok(());
        }
        let way = if header.foreign { "diff" } else { "apply" };
        match since(standing.applied)? {
            0 => Ok(()),
            changes => Err(Error::declined(format!("{name} has {}", count(changes, "unapplied change")))
                .hint(format!("`pinfold {way} {name}` brings them out; `pinfold rm --force {name}` discards them"))),
        }
    }

    /// The branches and the stash whose commits are not checked out, and so are in no delivery.
    pub fn set_aside(
        &self,
        header: &Header,
        standing: &Standing,
    ) -> Result<std::collections::BTreeMap<String, String>> {
        if standing.tree == header.tree {
            return Ok(Default::default());
        }
        let contents = self.contents(header)?;
        let [start, now] = [header.tree, standing.tree].map(|tree| contents.store.root_of(tree));
        start.and_then(|start| refs::set_aside(&contents, &start, &now?)).context("cannot read the session's branches")
    }

    /// Deletes the session's folder. The trace goes last, since it holds the lock.
    pub(super) fn erase(&self) -> std::io::Result<()> {
        self.remove_remains()?;
        let folder = fs::open_trusted_folder(&self.folder())?;
        fs::list(&folder)?
            .iter()
            .filter(|name| &name[..] != b"trace.jsonl")
            .try_for_each(|name| fs::remove(&folder, name))?;
        fs::remove_path(&self.marker())?;
        fs::remove_path(&self.away_path())?;
        fs::remove_path(&self.folder())
    }
}
