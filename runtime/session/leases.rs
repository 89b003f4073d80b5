//! Pools lend each of their items to one session at a time. A lease is a file lock, which the
//! supervisor holds, so the kernel returns it after a crash. A pod outlives whoever holds its lock, so its item has a
//! file too, which names its Job.

use std::io;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::Home;
use crate::error::{Context, Error, Result};
use crate::policy::{Policy, Pool};
use crate::sys::fs;
use crate::sys::lock::Lock;
use crate::sys::pod::Given;
use crate::trace::Lease;

const LONGEST_NAP: Duration = Duration::from_millis(50);
/// How long a batch may need to take up the Jobs of an earlier run.
const TAKING_UP: Duration = Duration::from_secs(30);

impl Home {
    /// Keeps an item from being lent again, even if the session that has it stops.
    pub(super) fn borrow(&self, lease: &Lease) -> Result<Lock> {
        Lock::take(&self.root().join(format!("pools/{}/{}.borrowed", lease.pool, lease.item)))
            .context("cannot share a lease")
    }

    /// Waits for one item of each pool. Everyone takes pools in the same order, so there is no deadlock.
    pub(super) fn lease(
        &self,
        policy: &Policy,
        names: &[String],
        waiting: &dyn Fn(&str),
    ) -> Result<Vec<(Lease, Lock)>> {
        let given: Option<Vec<Lease>> = Given::Leases.read().context("cannot read the pod's leases")?;
        let lease = |(name, pool): (&String, &Pool)| {
            // A pod has one item of each pool, which its sender holds and has reset.
            if let Some(lease) = given.iter().flatten().find(|lease| lease.pool == *name) {
                let taken = take(&self.root().join("pools").join(name), 1, || ());
                return Ok((lease.clone(), taken.context("cannot take the pod's lease")?.1));
            }
            let (item, lock) = take(&self.root().join("pools").join(name), pool.items.len(), || waiting(name))
                .with_context(|| format!("cannot lease from the pool {name}"))?;
            // Before each loan and not after, so that a crash can't skip it.
            if let Some(reset) = &pool.reset {
                let output = Command::new("/bin/sh")
                    .args(["-c", reset])
                    .envs(&pool.items[item])
                    .current_dir("/")
                    .stdin(Stdio::null())
                    .output()
                    .context("cannot run a pool's reset")?;
                if !output.status.success() {
                    return Err(Error::new(format!(
                        "the reset of the pool {name} failed: {}",
                        String::from_utf8_lossy(&output.stderr).trim()
                    )));
                }
            }
            Ok((Lease { pool: name.clone(), item }, lock))
        };
        policy.pools.iter().filter(|(name, _)| names.contains(name)).map(lease).collect()
    }
}

/// First come, first served: only the holder of the oldest live ticket may take an item.
fn take(folder: &Path, items: usize, waiting: impl FnOnce()) -> io::Result<(usize, Lock)> {
    let (queue, began, mut waiting) = (folder.join("queue"), Instant::now(), Some(waiting));
    std::fs::create_dir_all(&queue)?;
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    let name = format!("{:020}.{:09}-{}", now.tv_sec, now.tv_nsec, fs::random_hex(4)?);
    // It is locked before it joins the queue, where an unlocked one is thrown away.
    let (ticket, _place) = (queue.join(&name), Lock::try_take(&folder.join(&name))?);
    std::fs::rename(folder.join(&name), &ticket)?;
    let mut last_hope = began;
    loop {
        let away = |item: usize| folder.join(format!("{item}.away"));
        if (0..items).any(|item| !away(item).exists() || Lock::is_held(&folder.join(item.to_string()))) {
            last_hope = Instant::now();
        } else if last_hope.elapsed() > TAKING_UP {
            let (holder, file) = (std::fs::read_to_string(away(0))?, crate::text::Text::from(away(0)));
            return Err(io::Error::other(format!(
                "its items are with Jobs that no batch follows, such as {holder}. Run that batch again, or once the Job has gone, remove {file}"
            )));
        }
        let mut ahead = std::fs::read_dir(&queue)?.flatten().map(|entry| entry.path()).filter(|other| *other < ticket);
        if ahead.all(|other| !Lock::is_held(&other) && fs::remove_path(&other).is_ok()) {
            for item in 0..items {
                // First, so that looking never keeps an item from being taken back.
                if !away(item).exists()
                    && let Some(lock) = Lock::try_take(&folder.join(item.to_string()))?
                    && !Lock::is_held(&folder.join(format!("{item}.borrowed")))
                    && !away(item).exists()
                {
                    return std::fs::remove_file(ticket).map(|()| (item, lock));
                }
            }
        }
        waiting.take_if(|_| began.elapsed() > 10 * LONGEST_NAP).into_iter().for_each(|tell| tell());
        std::thread::sleep((began.elapsed() / 8).clamp(Duration::from_millis(1), LONGEST_NAP));
    }
}
