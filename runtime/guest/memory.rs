//! A session's memory, counted as a cgroup would charge it: each page once, and none that is only a file's cache.

use std::collections::HashMap;

use crate::sys::process;

pub struct Process {
    pub pid: i32,
    pub ppid: i32,
    /// A thread of it that is alive.
    pub tid: i32,
}

#[derive(Clone, Copy, Default)]
struct Use {
    /// Anonymous memory, in RAM or in swap.
    private: u64,
    shared: u64,
}

/// Where to read a [`Use`]: a file under `/proc/PID`, and its keys.
struct Source {
    file: &'static str,
    private: [&'static str; 2],
    shared: &'static str,
}

/// Quick to read, but it counts a page again in each process that has it.
const RESIDENT: Source = Source { file: "status", private: ["RssAnon:", "VmSwap:"], shared: "RssShmem:" };
/// It divides each page among the processes that have it.
const PROPORTIONAL: Source = Source { file: "smaps_rollup", private: ["Pss_Anon:", "SwapPss:"], shared: "Pss_Shmem:" };

/// Returns the total, and each process's part. A total of up to `threshold` may be an overestimate.
/// `in_memfds` is what open memfds hold.
pub fn measure(processes: &[Process], in_memfds: u64, threshold: u64) -> (u64, Vec<u64>) {
    let in_shm = rustix::fs::statvfs("/dev/shm").map_or(0, |shm| (shm.f_blocks - shm.f_bfree) * shm.f_frsize);
    let total = |uses: &[Use]| {
        let shared: u64 = uses.iter().map(|used| used.shared).sum();
        uses.iter().map(|used| used.private).sum::<u64>() + shared.max(in_shm + in_memfds)
    };
    let mut uses: Vec<_> = processes.iter().map(|process| read(process, &RESIDENT)).collect();
    if total(&uses) > threshold {
        uses = read_shares(processes);
    }
    // Processes are read one after another. When one ends meanwhile, its share of a page goes to those read later, and
    // so is counted twice. The lesser of two readings is what each process held at one moment between them.
    if total(&uses) > threshold {
        for (first, second) in uses.iter_mut().zip(read_shares(processes)) {
            *first = Use { private: first.private.min(second.private), shared: first.shared.min(second.shared) };
        }
    }
    (total(&uses), uses.iter().map(|used| used.private + used.shared).collect())
}

fn read_shares(processes: &[Process]) -> Vec<Use> {
    let threads: HashMap<_, _> = processes.iter().map(|process| (process.pid, process.tid)).collect();
    let share = |process: &Process| {
        // Between a vfork and its exec, a child shows all of its parent's memory as its own. This is asked before the
        // reading, since the exec may come between the two.
        let is_borrowed = threads.get(&process.ppid).is_some_and(|&parent| process::share_memory(process.tid, parent));
        if is_borrowed { Use::default() } else { read(process, &PROPORTIONAL) }
    };
    processes.iter().map(share).collect()
}

fn read(process: &Process, source: &Source) -> Use {
    let text = std::fs::read(format!("/proc/{}/{}", process.tid, source.file)).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let bytes = |key: &str| {
        let kilobytes = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok());
        kilobytes.unwrap_or(0u64) * 1024
    };
    Use { private: source.private.into_iter().map(bytes).sum(), shared: bytes(source.shared) }
}
