//! Threads that exist only for work that turns out to be long.

use std::io;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rayon::prelude::*;

/// Shorter work is over before threads could have started.
const ALONE_FOR: Duration = Duration::from_millis(5);

pub struct Workers {
    since: Instant,
    pool: OnceLock<Option<rayon::ThreadPool>>,
}

impl Workers {
    pub fn new() -> Self {
        Self { since: Instant::now(), pool: OnceLock::new() }
    }

    /// Maps `items` in order.
    pub fn map<T: Send, R: Send>(
        &self,
        items: Vec<T>,
        each: impl Fn(T) -> io::Result<R> + Sync + Send,
    ) -> io::Result<Vec<R>> {
        let mut results = Vec::with_capacity(items.len());
        let mut items = items.into_iter();
        while items.len() > 0 {
            if items.len() > 1
                && let Some(pool) = self.pool()
            {
                let rest: Vec<T> = items.collect();
                results.append(&mut pool.install(|| rest.into_par_iter().map(each).collect::<io::Result<_>>())?);
                break;
            }
            results.extend(items.next().map(&each).transpose()?);
        }
        Ok(results)
    }

    fn pool(&self) -> Option<&rayon::ThreadPool> {
        if self.pool.get().is_none() && self.since.elapsed() < ALONE_FOR {
            return None;
        }
        let start = || {
            // More threads than cores, since many of them will be waiting for the disk.
            let threads = std::thread::available_parallelism().map_or(4, |cores| (2 * cores.get()).min(32));
            // Each holds a descriptor for every folder above the one that it is in.
            let threads = threads.min(crate::sys::process::open_file_limit() / 64).max(1);
            // Deep folders make deep stacks, and stolen work piles on top.
            rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(64 << 20).build().ok()
        };
        self.pool.get_or_init(start).as_ref()
    }
}
