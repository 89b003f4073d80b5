//! Runs jobs a few at a time, each after those that it needs.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex, OnceLock};

struct Queue {
    /// Each job after whether it can wait.
    ready: BTreeSet<(bool, usize)>,
    unmet: Vec<usize>,
    unfinished: usize,
}

/// `needs` has, for each job, the indexes of those that come before it. Of those that are ready, any in `first` go first.
/// `work` can see every result so far.
pub fn schedule<T: Send + Sync>(
    needs: &[Vec<usize>],
    first: &BTreeSet<usize>,
    at_once: usize,
    work: impl Fn(usize, &[OnceLock<T>]) -> T + Sync,
) -> Vec<T> {
    let results: Vec<_> = needs.iter().map(|_| OnceLock::new()).collect();
    let mut needed_by = vec![Vec::new(); needs.len()];
    needs.iter().enumerate().for_each(|(job, own)| own.iter().for_each(|&need| needed_by[need].push(job)));
    let ranked = |job| (!first.contains(&job), job);
    let ready = (0..needs.len()).filter(|&job| needs[job].is_empty()).map(ranked).collect();
    let (queue, changed) = (
        Mutex::new(Queue { ready, unmet: needs.iter().map(Vec::len).collect(), unfinished: needs.len() }),
        Condvar::new(),
    );
    let lock = || queue.lock().expect("no panic while locked");
    let next =
        || changed.wait_while(lock(), |queue| queue.ready.is_empty() && queue.unfinished > 0).ok()?.ready.pop_first();
    let worker = || {
        while let Some((_, job)) = next() {
            results[job].get_or_init(|| work(job, &results));
            let mut queue = lock();
            queue.unfinished -= 1;
            for &later in &needed_by[job] {
                queue.unmet[later] -= 1;
                if queue.unmet[later] == 0 {
                    queue.ready.insert(ranked(later));
                }
            }
            changed.notify_all();
        }
    };
    std::thread::scope(|scope| (0..at_once.clamp(1, needs.len().max(1))).for_each(|_| drop(scope.spawn(worker))));
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}
