//! Shares out the supervisor's descriptors, so that callers never take those that a checkpoint or the trace needs.

use tokio::sync::watch;

/// A call's standard streams.
const PER_JOB: usize = 3;
/// Calls leave room for this many more clients, so that a stop or an approval gets through.
const SPARE_CLIENTS: usize = 4;

pub struct Descriptors {
    most_clients: usize,
    most_jobs: usize,
    used: watch::Sender<Used>,
}

#[derive(Default)]
struct Used {
    clients: usize,
    calls: usize,
    background_jobs: usize,
}

/// Descriptors that are in use until this is dropped.
pub struct Share {
    used: watch::Sender<Used>,
    count: fn(&mut Used) -> &mut usize,
}

impl Share {
    /// For a call whose processes outlive it.
    pub fn into_background(self) -> Self {
        Self::new(&self.used, |used| &mut used.background_jobs)
    }

    fn new(used: &watch::Sender<Used>, count: fn(&mut Used) -> &mut usize) -> Self {
        used.send_modify(|used| *count(used) += 1);
        Self { used: used.clone(), count }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.used.send_modify(|used| *(self.count)(used) -= 1);
    }
}

impl Descriptors {
    /// `limit` is that of the process. Three eighths stay for the store, the workspace and the proxy.
    pub fn new(limit: usize) -> Self {
        Self {
            most_clients: limit / 16 * 7,
            most_jobs: (limit / 16 * 3 / PER_JOB).max(1),
            used: watch::Sender::default(),
        }
    }

    /// Waits until another client can be accepted.
    pub async fn until_room_for_client(&self) {
        let _ = self.used.subscribe().wait_for(|used| used.clients < self.most_clients).await;
    }

    pub fn for_client(&self) -> Share {
        Share::new(&self.used, |used| &mut used.clients)
    }

    /// Waits for other calls to end, if need be. `None` if that would not help, or would keep the last clients out.
    pub async fn for_call(&self) -> Option<Share> {
        let fits = |used: &Used| used.calls + used.background_jobs < self.most_jobs;
        let mut used = self.used.subscribe();
        if !fits(&used.borrow()) && used.borrow().clients + SPARE_CLIENTS > self.most_clients {
            return None;
        }
        let has_room = used.wait_for(|used| fits(used) || used.calls == 0).await.is_ok_and(|used| fits(&used));
        has_room.then(|| Share::new(&self.used, |used| &mut used.calls))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_call_waits_for_other_calls_and_never_for_background_jobs() {
        let descriptors = Descriptors::new(256);
        let mut calls: Vec<_> = std::iter::from_fn(|| descriptors.for_call().now_or_never().flatten()).collect();
        assert_eq!(calls.len(), 16);
        let mut waiting = std::pin::pin!(descriptors.for_call());
        assert!(waiting.as_mut().now_or_never().is_none());
        calls.pop();
        calls.push(waiting.await.unwrap());
        let _jobs: Vec<_> = calls.into_iter().map(Share::into_background).collect();
        assert!(descriptors.for_call().await.is_none());
    }
}
