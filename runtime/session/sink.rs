//! Hands signed heads and final bundles to the commands that the ceilings name.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::fork::SCRATCH;
use super::{Session, bounds};
use crate::error::{Context, Error, Result};
use crate::policy::Ceiling;
use crate::sys::process;
use crate::trace::{Header, Standing, Writer};

const FOR_A_HEAD: Duration = Duration::from_secs(30);
const FOR_A_BUNDLE: Duration = Duration::from_secs(500);

pub(super) fn sinks_of(header: &Header, ceilings: &[Ceiling]) -> Vec<String> {
    // What a short-lived session does is thrown away with it, unless it can reach a host.
    let is_kept = !header.labels.contains_key(SCRATCH) || header.policy.has_network();
    // The machine that sent a pod its task hands in what comes back.
    ceilings
        .iter()
        .filter(|_| is_kept && !crate::sys::pod::is_here())
        .filter_map(|ceiling| ceiling.sink.clone())
        .collect()
}

impl Session {
    pub(super) fn sinks(&self, standing: &Standing) -> Result<Vec<String>> {
        Ok(sinks_of(&self.header()?, &bounds::ceilings(Some(standing))?))
    }

    /// A ceiling that can't be read may name a sink, and so is owed.
    pub(super) fn hand_in_stopped(&self, trace: &Writer) -> Result<()> {
        match self.sinks(&trace.progress().standing) {
            Ok(sinks) => self.hand_in(&sinks, &trace.signed_head()?),
            Err(_) => drop(std::fs::write(self.owed_path(), trace.signed_head()?)),
        }
        Ok(())
    }

    pub(super) fn send_head(&self, sinks: &[String], head: &[u8]) -> Result<()> {
        let mut input = self.scratch_file()?;
        input.write_all(head).context("cannot write a head")?;
        self.send(sinks, "head", input, FOR_A_HEAD)
    }

    /// Sends the last head and the bundle. What a sink does not take is owed.
    pub(super) fn hand_in(&self, sinks: &[String], head: &[u8]) {
        if !sinks.is_empty() {
            let _ = std::fs::write(self.owed_path(), head);
            self.pay(sinks).unwrap_or_else(|error| tracing::warn!("{error}"));
        }
    }

    /// Sends what the sinks are still owed, if anything.
    pub fn settle_with_sinks(&self) -> Result<()> {
        if !self.owed_path().exists() {
            return Ok(());
        }
        let sinks = self.sinks(&Standing::read(&self.trace_path())?)?;
        self.pay(&sinks).map_err(|error| error.hint(format!("`pinfold stop {}` tries again", self.name)))
    }

    fn pay(&self, sinks: &[String]) -> Result<()> {
        let head = std::fs::read(self.owed_path()).context("cannot read the last head")?;
        self.send_head(sinks, &head)?;
        // Written whole first, so that no sink gets half of one.
        let bundle = self.scratch_file()?;
        self.write_bundle(&bundle, true)?;
        self.send(sinks, "bundle", bundle, FOR_A_BUNDLE)?;
        // More may have come to be owed meanwhile.
        if std::fs::read(self.owed_path()).is_ok_and(|now| now != head) {
            return Ok(());
        }
        crate::sys::fs::remove_path(&self.owed_path()).context("cannot note that the bundle was sent")
    }

    fn send(&self, sinks: &[String], event: &str, mut input: File, patience: Duration) -> Result<()> {
        for sink in sinks {
            let mut errors = self.scratch_file()?;
            let mut run = || {
                input.rewind()?;
                // Not the caller's environment, with which they could steer it.
                let mut command = Command::new("/bin/sh");
                command
                    .args(["-c", sink])
                    .current_dir("/")
                    .process_group(0)
                    .env_clear()
                    .env("PATH", "/usr/local/bin:/usr/bin:/bin");
                command.envs([("PINFOLD_EVENT", event), ("PINFOLD_SESSION", self.name.as_str())]);
                let mut child =
                    command.stdin(input.try_clone()?).stdout(Stdio::null()).stderr(errors.try_clone()?).spawn()?;
                if !crate::sys::is_ready_within(process::handle(child.id() as i32)?, patience) {
                    process::signal(-(child.id() as i32), libc::SIGKILL)?;
                }
                let (status, mut said) = (child.wait()?, Vec::new());
                errors.rewind().and_then(|()| (&errors).take(500).read_to_end(&mut said))?;
                Ok::<_, std::io::Error>((status, String::from_utf8_lossy(&said).trim().to_owned()))
            };
            let (status, said) = run().context("cannot run a ceiling's audit sink")?;
            if !status.success() {
                let name = &self.name;
                return Err(Error::new(format!(
                    "a ceiling's audit sink did not take the {event} of {name} ({status}) {said}"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn scratch_file(&self) -> Result<File> {
        tempfile::tempfile_in(self.folder()).context("cannot write to the session's folder")
    }

    fn owed_path(&self) -> PathBuf {
        self.folder().join("owed.head")
    }
}
