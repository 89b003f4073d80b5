//! Tidies up after a supervisor that was killed. Its processes and mounts died with it.

use std::io;
use std::path::PathBuf;

use super::{Home, Session};
use crate::error::{Context, Result};
use crate::sandbox;
use crate::sys::lock::Lock;
use crate::sys::{self, fs};
use crate::text::Text;
use crate::trace::{Ending, Outcome, Record, Step, Stop, Writer};

impl Home {
    /// Recovers every session whose supervisor was killed.
    pub fn reclaim(&self) {
        for session in self.active_sessions().iter().filter(|session| !Lock::is_held(&session.trace_path())) {
            let recovered = match Lock::try_take(&session.trace_path()) {
                Ok(Some(lock)) => session.recover(&lock),
                Ok(None) => Ok(()),
                // Its folder was deleted by hand.
                Err(_) => session
                    .reclaim_cgroups()
                    .and_then(|()| fs::remove_path(&session.marker()))
                    .context("cannot tidy up"),
            };
            if let Err(error) = recovered {
                tracing::warn!("cannot recover {}: {error}", session.name);
            }
        }
    }
}

impl Session {
    /// Does what a stop would have done, if the last one never finished.
    pub(super) fn recover(&self, lock: &Lock) -> Result<()> {
        if !self.marker().exists() {
            return Ok(());
        }
        self.reclaim_cgroups().context("cannot remove the session's cgroups")?;
        if !self.exists() {
            return self.erase().context("cannot remove a session that never started");
        }
        let mut trace = Writer::open(&self.trace_path(), Lock(lock.0.try_clone().context("cannot open the trace")?))?;
        if trace.length() == 0 {
            return self.erase().context("cannot remove a session that never started");
        }
        let header = self.header()?;
        let store = self.home.store();
        if trace.progress().running {
            let standing = trace.progress().standing.clone();
            let content = store.root_of(standing.tree).context("cannot read the last step")?.content().2;
            let calls = trace.progress().open.clone();
            for (step, call) in (standing.step + 1..).zip(calls.values()) {
                let overlaps = calls.keys().copied().filter(|&other| other != call.call).collect();
                let ending = Ending::imposed(Outcome::Interrupted);
                let (tree, meters) = (standing.tree, standing.meters);
                let step = Step {
                    step,
                    call: Some(call.call),
                    overlaps,
                    tree,
                    content,
                    meters,
                    ..Step::new(call.tool, ending)
                };
                trace.append(&Record::Step(Box::new(step)))?;
            }
            // The working copy was never synced, so it can be trusted only in the boot that wrote it.
            let is_same_boot = standing.start.is_some_and(|start| sys::boot_id().is_ok_and(|boot| boot == start.boot));
            let standing = crate::trace::Standing { unsaved: is_same_boot, ..trace.progress().standing.clone() };
            trace.append(&Record::Stop(Stop { reason: "the supervisor was killed".into(), standing }))?;
        }
        let folders = self.folders();
        if !trace.progress().standing.unsaved {
            fs::remove_path(&folders.view).context("cannot remove the working copy")?;
        }
        sandbox::remove_copied(&folders.home, &header.policy.filesystem.home)
            .and_then(|()| fs::remove_path(&self.folder().join("socket")))
            .and_then(|()| store.sync_file_system())
            .and_then(|()| store.sync_base(&header.base))
            .and_then(|()| fs::remove_path(&self.marker()))
            .context("cannot tidy up the session")
    }

    pub(super) fn note_cgroups(&self, cgroups: &[PathBuf]) -> io::Result<()> {
        let paths: Vec<Text> = cgroups.iter().map(|path| path.as_path().into()).collect();
        // Appended, since replacing a file's content makes ext4 write it out.
        io::Write::write_all(
            &mut std::fs::File::options().append(true).create(true).open(self.marker())?,
            &serde_json::to_vec(&paths)?,
        )
    }

    pub(super) fn reclaim_cgroups(&self) -> io::Result<()> {
        let paths: Vec<Text> =
            serde_json::from_slice(&std::fs::read(self.marker()).unwrap_or_default()).unwrap_or_default();
        sandbox::remove_cgroups(&paths.iter().map(|path| path.as_path().to_owned()).collect::<Vec<_>>())
    }
}
