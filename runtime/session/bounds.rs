//! Keeping a session within the ceilings when it starts, and when its budget is extended.

use super::Session;
use crate::contract::Contract;
use crate::error::{Context, Error, Result};
use crate::policy::{Account, Ceiling, Policy};
use crate::store::TreeId;
use crate::text::Text;
use crate::trace::{Header, Standing};
use crate::workspace::{Filter, is_credential};

/// The machine's ceiling, the caller's, and those that an earlier session was under.
pub(super) fn ceilings(earlier: Option<&Standing>) -> Result<Vec<Ceiling>> {
    let mut paths: Vec<Text> =
        earlier.iter().flat_map(|standing| &standing.ceilings).map(|(path, _)| path.clone()).collect();
    paths.extend(Ceiling::named_by_environment()?.filter(|path| !paths.contains(path)));
    Ceiling::load_all(&paths)
}

/// Hides the files in the source that hold the policy's secrets.
pub(super) fn hide_secret_files(policy: &mut Policy, source: &std::path::Path) {
    let inside: Vec<_> =
        policy.secret_files().filter_map(|file| Some(literal(file.strip_prefix(source).ok()?))).collect();
    policy.workspace.forbid.extend(inside);
}

/// Adds what a task needs to its policy.
pub(super) fn bind_to_task(policy: &mut Policy, task: &Contract) -> Result<()> {
    if let Some(pool) = task.leases.iter().find(|pool| !policy.pools.contains_key(*pool)) {
        return Err(Error::new(format!(
            "the task {} leases `{pool}`, and the policy {} has no [pools.{pool}]",
            task.id, policy.name
        )));
    }
    let source = crate::workspace::Source::of(task.dir.as_ref())?.root;
    let features = task.features_path(&source).map(|path| literal(path.as_path()));
    policy.workspace.protect.extend(task.protect.iter().cloned().chain(features));
    policy.allow("pinfold", "the task")
}

/// The pattern for exactly this path from the root.
fn literal(path: &std::path::Path) -> String {
    let escaped = |letter| "\\*?[]{} ".contains(letter).then_some('\\').into_iter().chain([letter]);
    format!("/{}", path.to_string_lossy().chars().flat_map(escaped).collect::<String>())
}

impl Session {
    /// The header under the ceilings as they are now, which may protect more than when the work was done.
    pub(super) fn bounded(&self, header: &Header, standing: &Standing) -> Result<Header> {
        Ok(Header { policy: header.policy.clone().under(ceilings(Some(standing))?), ..header.clone() })
    }

    /// Refuses a workspace that has a file which `policy` keeps out, and the one that it was made under did not.
    pub(super) fn check_kept_out(&self, header: &Header, tree: TreeId, policy: &Policy) -> Result<()> {
        let (old, new) = (&header.policy.workspace, &policy.workspace);
        if old.kept_out() == new.kept_out() {
            return Ok(());
        }
        let (store, source) = (self.home.store(), header.source.as_path());
        let found = Filter::new(old, source).and_then(|old| {
            let was_shown = |path: &Text| old.shows(path, false) && is_credential(&path.parent(), path.file_name());
            let new = Filter::new(new, source)?;
            // A rollback could bring back what the session has deleted since its start.
            let first = |tree| new.first_kept_out(&store, &store.root_of(tree)?, &was_shown);
            Ok(first(tree)?.or(first(header.tree)?))
        });
        found.context("cannot read the workspace")?.map_or(Ok(()), |path| {
            Err(Error::new(format!(
                "the workspace of {} has {path}, which the policy or a ceiling now keeps out",
                self.name
            ))
            .hint(format!("bring its work home with `pinfold apply {}`, and start from the source", self.name)))
        })
    }
}

pub(super) fn check_extension(standing: &Standing, account: &Account, amount: u64) -> Result<()> {
    let wanted = standing.ledger.budget.of(account).saturating_add(amount);
    for ceiling in ceilings(Some(standing))? {
        if let Some(&most) = ceiling.policy.budget.0.get(account).filter(|&&most| wanted > most) {
            let (wanted, most) = (account.show_amount(wanted), account.show_amount(most));
            return Err(Error::declined(format!(
                "that would make {account} {wanted}, and the ceiling {} allows {most}",
                ceiling.name()
            )));
        }
    }
    Ok(())
}
