//! Tidies up after a Pinfold process that was killed, or a power cut. A killed supervisor's
//! processes and mounts died with it.

use std::io::{self, Write};

use super::{Home, Session};
use crate::error::{Context, Result};
use crate::policy::Tool;
use crate::sandbox;
use crate::sandbox::Remains;
use crate::store::{Store, TreeId};
use crate::sys::lock::Lock;
use crate::sys::{self, fs};
use crate::trace::{self, Ending, FileChange, Header, Outcome, Reader, Record, Standing, Step, Stop, Writer};
use crate::workspace::apply::Journal;

impl Home {
    /// Recovers every session whose supervisor was killed, and every source whose apply was.
    pub fn reclaim(&self) -> Vec<crate::error::Error> {
        let mut failures = Vec::new();
        for session in self.active_sessions().iter().filter(|session| !Lock::is_held(&session.trace_path())) {
            let recovered = match Lock::try_take(&session.trace_path()) {
                Ok(lock) => lock.map_or(Ok(()), |lock| session.recover(&lock)),
                // Its folder was deleted by hand.
                Err(_) => {
                    session.remove_remains().and_then(|()| fs::remove_path(&session.marker())).context("cannot tidy up")
                }
            };
            failures.extend(recovered.with_context(|| format!("cannot recover {}", session.name)).err());
        }
        failures.extend(Journal::unfinished(&self.journals()).filter_map(|journal| self.settle(&journal).err()));
        failures
    }
}

impl Session {
    /// Notes, until a stop is complete, that the session is running in this boot.
    pub(super) fn mark_running(&self) -> io::Result<()> {
        std::fs::write(self.marker(), format!("{}\n", sys::boot_id()?))
    }

    pub(super) fn note_remains(&self, remains: &Remains) -> io::Result<()> {
        std::fs::File::options().append(true).open(self.marker())?.write_all(&serde_json::to_vec(remains)?)
    }

    pub(super) fn remove_remains(&self) -> io::Result<()> {
        let marker = std::fs::read_to_string(self.marker()).unwrap_or_default();
        marker
            .lines()
            .nth(1)
            .and_then(|line| serde_json::from_str::<Remains>(line).ok())
            .map_or(Ok(()), |remains| remains.remove())
    }

    /// Does what a stop would have done, if the last one never finished.
    pub(super) fn recover(&self, lock: &Lock) -> Result<()> {
        // A power cut can take the marker too.
        let marker = std::fs::read_to_string(self.marker()).ok();
        if marker.is_none() && Standing::at_stop(&self.trace_path()).is_some() {
            return Ok(());
        }
        self.remove_remains().context("cannot remove the session's cgroups")?;
        let is_same_boot = marker.is_some_and(|marker| sys::boot_id().is_ok_and(|boot| marker.starts_with(&boot)));
        if !is_same_boot {
            trace::set_aside_damage(&self.trace_path(), lock)?;
        }
        let mut trace = self.writer(Lock(lock.0.try_clone().context("cannot open the trace")?))?;
        if trace.progress().standing.start.is_none() && is_same_boot || trace.length() == 0 {
            return self.erase().context("cannot remove a session that never started");
        }
        let (header, store, folders) = (self.header()?, self.home.store(), self.folders());
        let _pin = store.pin().context("cannot lock the store")?;
        let progress = trace.progress().clone();
        let mut standing = progress.standing;
        if !is_same_boot {
            // These were never synced.
            fs::remove_path(&folders.caches).context("cannot remove the session's caches")?;
            let whole = self.last_whole_tree(&header)?;
            if whole != standing.tree {
                let ending = Ending::imposed(Outcome::Interrupted);
                append_step(&mut trace, &store, whole, Step::new(Tool::Background, ending))?;
            }
        }
        for call in progress.open.values() {
            let overlaps = progress.open.keys().copied().filter(|&other| other != call.call).collect();
            let step =
                Step { call: Some(call.call), overlaps, ..Step::new(call.tool, Ending::imposed(Outcome::Interrupted)) };
            let tree = trace.progress().standing.tree;
            append_step(&mut trace, &store, tree, step)?;
        }
        // The working copy was never synced, so it can be trusted only in the boot that wrote it.
        let was_busy = !progress.open.is_empty() || !progress.jobs.is_empty();
        standing.unsaved = is_same_boot && if progress.running { was_busy } else { standing.unsaved };
        let standing = Standing { unsaved: standing.unsaved, ..trace.progress().standing.clone() };
        if !standing.unsaved {
            fs::remove_path(&folders.view).context("cannot remove the working copy")?;
        }
        let reason = if is_same_boot { "the supervisor was killed" } else { "the machine went down" }.into();
        trace.append(&if progress.running {
            Record::Stop(Stop { reason, crashed: true, standing })
        } else {
            Record::Summary(standing)
        })?;
        sandbox::remove_copied(&folders.home, &header.policy.filesystem.home)
            .and_then(|()| fs::remove_path(&self.folder().join("socket")))
            .and_then(|()| store.sync_file_system())
            .and_then(|()| store.sync_base(&header.base))
            .and_then(|()| trace.sync())
            .and_then(|()| fs::remove_path(&self.marker()))
            .context("cannot tidy up the session")?;
        self.hand_in_stopped(&trace)
    }

    /// The newest tree whose every byte reached the disk.
    fn last_whole_tree(&self, header: &Header) -> Result<TreeId> {
        let lost = || {
            crate::error::Error::new(format!(
                "the copy of the source that {} began with did not survive a power cut",
                self.name
            ))
            .hint(format!("the source itself is untouched; `pinfold rm --force {}` removes the session", self.name))
        };
        let contents = self.contents(header).map_err(|_| lost())?;
        if !header.base.layers.iter().all(|layer| contents.store.is_synced(layer))
            && !contents.is_whole(header.base.tree, None)
        {
            return Err(lost());
        }
        let mut trees = vec![header.base.tree, header.tree];
        for line in Reader::open(&self.trace_path())? {
            if let Record::Step(step) = line?.record {
                trees.push(step.tree);
            }
        }
        trees.dedup();
        trees.into_iter().rfind(|&tree| contents.is_whole(tree, Some(&contents.base))).ok_or_else(lost)
    }
}

fn append_step(trace: &mut Writer, store: &Store, tree: TreeId, step: Step) -> Result<()> {
    let standing = &trace.progress().standing;
    let root = store.root_of(tree).context("cannot read the last step")?;
    // A tree that did not survive may not be readable enough to compare.
    let changes = store.root_of(standing.tree).and_then(|last| store.changes(&last, &root)).unwrap_or_default();
    let changes = changes.iter().map(FileChange::from).collect();
    trace.append(&Record::Step(Box::new(Step {
        step: standing.step + 1,
        tree,
        content: root.content().2,
        changes,
        meters: standing.meters,
        ..step
    })))
}
