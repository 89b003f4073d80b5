//! A new session on the trees of a recorded one, which may come from a bundle.

use std::path::Component;

use super::fork::SCRATCH;
use super::rewind::Rewind;
use super::spawn::Supervisor;
use super::{Client, Home, Session, StartOptions, Started, bounds};
use crate::error::{Context, Error, Result};
use crate::policy::Policy;
use crate::sandbox::{self, User};
use crate::store::{Base, Pin, TreeId};
use crate::trace::{self, Header};
use crate::workspace;

impl Home {
    /// Starts a session at step 0 of `recorded`. Of what that was granted, it gets only `policy`. The
    /// recorded trees must have been checked, and stay in the store for as long as the pin is held.
    pub(crate) fn start_replica(
        &self,
        recorded: &Session,
        policy: Policy,
        options: &StartOptions,
    ) -> Result<(Started, Pin)> {
        let supervisor = Supervisor::spawn(
            options,
            if recorded.home.is_unpacked() { trace::Backend::Native } else { recorded.header()?.backend },
        )?;
        let (old, user, store) = (recorded.header()?, User::current()?, self.store());
        let source = old.source.as_path();
        let is_plain = source.components().skip(1).all(|part| matches!(part, Component::Normal(_)));
        if !source.is_absolute() || source.parent().is_none() || !is_plain {
            return Err(Error::new(format!("the recorded source {} is not a plain absolute path", old.source)));
        }
        let pin = store.pin().context("cannot lock the store")?;
        let (base, ceilings) = if recorded.home.is_unpacked() {
            let made = store.adopt(&recorded.home.store()).and_then(|()| {
                let base = Base { layers: vec![crate::sys::fs::random_hex(8)?], tree: old.tree };
                workspace::build_layer(&store, &base, user.owner()).map(|()| base)
            });
            (made.context("cannot copy the bundle's files")?, bounds::ceilings(None)?)
        } else {
            (old.base.clone(), bounds::ceilings(Some(&recorded.standing()?))?)
        };
        let (policy, mut labels) = (policy.under(ceilings.clone()), options.labels.clone());
        labels.extend(options.tied.then(|| (SCRATCH.into(), old.session.clone())));
        let claim = self.claim(options.name.clone(), if options.tied { "scratch" } else { "replay" })?;
        let header = Header {
            pinfold: env!("CARGO_PKG_VERSION").into(),
            session: claim.name().to_string(),
            created: trace::now(),
            user: user.login.clone(),
            host: sandbox::host::name(),
            labels,
            image: self.describe_image(self.choose_image(options, Some(&old.image))?.as_ref(), source, &policy)?,
            policy,
            base,
            publish: Vec::new(),
            from: None,
            task: None,
            after: Vec::new(),
            ..old.clone()
        };
        let started = claim.launch(supervisor, header, ceilings, user, options)?;
        Ok((if options.tied { started } else { started.made_last()? }, pin))
    }
}

impl Client {
    /// Makes the workspace hold `tree`, which a recorded session had after `step`.
    pub(crate) fn restore(&mut self, step: u64, tree: TreeId) -> Result<()> {
        self.rewind(Rewind::Rollback { step, tree }, "replay").map(drop)
    }
}
