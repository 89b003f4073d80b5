//! A session's cgroups. Each limit is set and then read back, since a write can be lost silently.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cgroups_rs::fs::MaxValue;
use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::memory::MemController;
use cgroups_rs::fs::pid::PidController;
use serde::{Deserialize, Serialize};

use super::hierarchy::Hierarchy;
use crate::error::{Context, Error};
use crate::policy::Limits;
use crate::trace::Enforcer;
use crate::wire::{self, Inbox};

const CPU_PERIOD_MICROS: u64 = 100_000;
/// How long the kernel may take to finish killing a container's processes.
const EMPTYING: Duration = Duration::from_secs(5);

type Failure = Box<dyn std::error::Error>;

#[derive(Default)]
pub struct Cgroups {
    is_v2: bool,
    /// Each controller that is wanted and available, with its folder. On v2 they share one.
    folders: Vec<(&'static str, PathBuf)>,
    /// The controllers whose limits another program has set, in cgroups of its own.
    given: Vec<&'static str>,
    memory_events: Option<File>,
    pids_events: Option<File>,
    cpu_use: Option<File>,
}

impl Cgroups {
    /// Chooses folders, and makes nothing yet.
    pub(super) fn plan(hierarchy: &Hierarchy, name: &str, wanted: impl Fn(&str) -> bool) -> Self {
        let controllers = ["memory", "pids", "cpu", "cpuacct"].into_iter().filter(|controller| wanted(controller));
        let folders =
            controllers.filter_map(|controller| Some((controller, hierarchy.parent(controller)?.join(name)))).collect();
        let mut cgroups = Self::default();
        (cgroups.is_v2, cgroups.folders) = (matches!(hierarchy, Hierarchy::V2(_)), folders);
        cgroups
    }

    pub fn folders(&self) -> Vec<PathBuf> {
        let distinct: std::collections::BTreeSet<_> = self.folders.iter().map(|(_, folder)| folder.clone()).collect();
        distinct.into_iter().collect()
    }

    /// Makes the cgroups, and returns the files through which a process joins them by writing `0`.
    /// A controller that can't be set up is dropped, and its limit is left to another mechanism.
    pub(super) fn create(&mut self, limits: &Limits) -> io::Result<Vec<File>> {
        let planned = self.folders();
        for (controller, folder) in std::mem::take(&mut self.folders) {
            match self.set_up(controller, &folder, limits) {
                Ok(()) => self.folders.push((controller, folder)),
                Err(error) => tracing::warn!("the {controller} cgroup at {} is unusable: {error}", folder.display()),
            }
        }
        let used = self.folders();
        remove_cgroups(&planned.into_iter().filter(|folder| !used.contains(folder)).collect::<Vec<_>>())?;
        // Moving one thread through `tasks` avoids a global lock, and milliseconds of waiting for it.
        used.iter()
            .map(|folder| {
                File::options().write(true).open(folder.join(if self.is_v2 { "cgroup.procs" } else { "tasks" }))
            })
            .collect()
    }

    pub(super) fn enforcer(&self, controller: &str) -> Option<Enforcer> {
        let version = if self.is_v2 { Enforcer::CgroupV2 } else { Enforcer::CgroupV1 };
        (self.given.contains(&controller) || self.folders.iter().any(|(name, _)| *name == controller))
            .then_some(version)
    }

    /// Changes one controller's limit. Returns whether that worked.
    pub(super) fn limit(&self, controller: &str, limits: &Limits) -> bool {
        let mut scratch = Self::default();
        scratch.is_v2 = self.is_v2;
        let mut folders = self.folders.iter().filter(|(name, _)| *name == controller);
        folders.any(|(_, folder)| scratch.set_up(controller, folder, limits).is_ok())
    }

    /// How many processes the kernel has killed for memory.
    pub fn memory_kills(&self) -> u64 {
        read_counter(self.memory_events.as_ref(), "oom_kill ").unwrap_or(0)
    }

    /// How many forks the kernel has refused.
    pub fn refused_forks(&self) -> u64 {
        read_counter(self.pids_events.as_ref(), "max ").unwrap_or(0)
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        match self.is_v2 {
            true => read_counter(self.cpu_use.as_ref(), "usage_usec ").map(Duration::from_micros),
            false => read_counter(self.cpu_use.as_ref(), "").map(Duration::from_nanos),
        }
    }

    fn set_up(&mut self, controller: &str, folder: &Path, limits: &Limits) -> Result<(), Failure> {
        std::fs::create_dir(folder).or_else(|error| if folder.is_dir() { Ok(()) } else { Err(error) })?;
        let (path, is_v2) = (folder.to_owned(), self.is_v2);
        let open = |v1: &str, v2: &str| File::open(folder.join(if is_v2 { v2 } else { v1 }));
        let confirm = |held: bool| if held { Ok(()) } else { Err(Failure::from("the limit did not take")) };
        match controller {
            "memory" => {
                let (memory, bytes) = (MemController::new(path.clone(), path, is_v2), limits.memory.0);
                memory.set_limit(bytes as i64)?;
                confirm(
                    read_counter(Some(&open("memory.limit_in_bytes", "memory.max")?), "")
                        .is_some_and(|limit| limit <= bytes),
                )?;
                // Swap would be a way round the limit. On v1 the figure is memory and swap together.
                if memory.set_memswap_limit(if is_v2 { 0 } else { bytes as i64 }).is_err() && !is_v2 {
                    memory.set_swappiness(0)?;
                }
                self.memory_events = Some(open("memory.oom_control", "memory.events")?);
            }
            "pids" => {
                // One more, for the guest.
                let (pids, most) =
                    (PidController::new(path.clone(), path, is_v2), MaxValue::Value(limits.processes as i64 + 1));
                pids.set_pid_max(most)?;
                confirm(pids.get_pid_max()? == most)?;
                self.pids_events = Some(open("pids.events", "pids.events")?);
            }
            "cpu" => {
                let (cpu, quota) =
                    (CpuController::new(path.clone(), path, is_v2), (limits.cpus * CPU_PERIOD_MICROS as f64) as i64);
                cpu.set_cfs_quota_and_period(Some(quota), Some(CPU_PERIOD_MICROS))?;
                confirm(cpu.cfs_quota()? == quota)?;
            }
            _ => self.cpu_use = Some(open("cpuacct.usage", "cpu.stat")?),
        }
        Ok(())
    }
}

/// The limits of a container that an engine or a kubelet made, as its first process reads them.
#[derive(Serialize, Deserialize)]
pub(super) struct Given {
    is_v2: bool,
    memory: Option<u64>,
    processes: Option<u64>,
    cpus: Option<f64>,
    /// Which of the three counters come with it, as descriptors.
    counters: [bool; 3],
}

impl Cgroups {
    /// Tells a supervisor of the cgroups that this process's container has.
    pub(super) fn report(socket: &UnixStream) -> io::Result<()> {
        let is_v2 = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
        let open = |v1: &str, v2: &str| File::open(Path::new("/sys/fs/cgroup").join(if is_v2 { v2 } else { v1 })).ok();
        let number =
            |v1, v2, word| io::read_to_string(open(v1, v2)?).ok()?.split_whitespace().nth(word)?.parse::<u64>().ok();
        let cpus = number("cpu/cpu.cfs_quota_us", "cpu.max", 0).zip(number(
            "cpu/cpu.cfs_period_us",
            "cpu.max",
            usize::from(is_v2),
        ));
        let counters = [
            open("memory/memory.oom_control", "memory.events"),
            open("pids/pids.events", "pids.events"),
            open("cpuacct/cpuacct.usage", "cpu.stat"),
        ];
        let given = Given {
            is_v2,
            memory: number("memory/memory.limit_in_bytes", "memory.max", 0),
            processes: number("pids/pids.max", "pids.max", 0),
            cpus: cpus.map(|(quota, period)| quota as f64 / period as f64),
            counters: counters.each_ref().map(Option::is_some),
        };
        wire::send(socket, &Ok::<_, Error>(given), &[], &counters.iter().flatten().map(AsFd::as_fd).collect::<Vec<_>>())
    }

    /// Only a limit that was read back counts as held.
    pub(super) fn reported(given: Given, inbox: &mut Inbox, limits: &Limits) -> crate::error::Result<Self> {
        let mut cgroups = Self::default();
        for (counter, is_sent) in
            [&mut cgroups.memory_events, &mut cgroups.pids_events, &mut cgroups.cpu_use].into_iter().zip(given.counters)
        {
            *counter = is_sent
                .then(|| inbox.take_fd())
                .transpose()
                .context("cannot read the container's cgroups")?
                .map(File::from);
        }
        let held = [
            ("memory", given.memory.is_some_and(|most| most <= limits.memory.0)),
            ("pids", given.processes.is_some_and(|most| most <= limits.processes + 1)),
            ("cpu", given.cpus.is_some_and(|most| most <= limits.cpus + 0.001)),
        ];
        (cgroups.is_v2, cgroups.given) =
            (given.is_v2, held.into_iter().filter(|(_, is_held)| *is_held).map(|(name, _)| name).collect());
        Ok(cgroups)
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        if let Err(error) = remove_cgroups(&self.folders()) {
            tracing::warn!("cannot remove a cgroup: {error}");
        }
    }
}

/// Removes cgroups whose processes have been killed.
pub fn remove_cgroups(folders: &[PathBuf]) -> io::Result<()> {
    let began = Instant::now();
    folders.iter().try_for_each(|folder| {
        loop {
            match std::fs::remove_dir(folder) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy && began.elapsed() < EMPTYING => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => return Ok(()),
            }
        }
    })
}

fn read_counter(file: Option<&File>, key: &str) -> Option<u64> {
    let mut buffer = [0; 512];
    let length = file?.read_at(&mut buffer, 0).ok()?;
    str::from_utf8(&buffer[..length]).ok()?.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
}
