//! How much disk a session takes: its working copy, `$HOME`, `/tmp`, caches, trace and stored objects.
//!
//! Counting means a walk, so it is done only when it could matter. In between, whatever the file
//! system as a whole has grown by is assumed to be this session's.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crate::store::Store;
use crate::sys::fs;
use crate::workspace::Room;

/// What a session that is over its limit may still write, so that it can clean up.
const SLACK: u64 = 1 << 20;
/// Others can free space as fast as a session takes it, so it is also counted this often...
const RECOUNT_AFTER: Duration = Duration::from_secs(1);
/// ...but for no more than this share of the time.
const RECOUNT_SHARE: u32 = 20;

pub struct Disk {
    session: OwnedFd,
    counted: Vec<PathBuf>,
    /// The part of the working copy that is the base's.
    uncounted: u64,
    store: Arc<Store>,
    stored_before: u64,
    tally: Mutex<Tally>,
    /// Held during a count, so that an older one never replaces the result of a newer.
    counting: Mutex<()>,
}

struct Tally {
    limit: u64,
    /// Whether `used` has space in it that was set aside, and may since have been freed.
    is_estimate: bool,
    used: u64,
    /// What the file system has grown by since `used` was counted.
    growth: u64,
    free: u64,
    unlinked: u64,
    /// What the session's processes had written, in all, when it was last counted.
    written: u64,
    last_count_took: Duration,
    next_count: Instant,
    /// How often in a row the session has been stopped for being over, and what it had the last time.
    overruns: u32,
    overrun: u64,
}

impl Disk {
    pub fn new(
        limit: u64,
        session: OwnedFd,
        counted: Vec<PathBuf>,
        uncounted: u64,
        store: Arc<Store>,
        stored_before: u64,
    ) -> io::Result<Self> {
        let (free, next_count) = (free_space(&session)?, Instant::now() + RECOUNT_AFTER);
        let tally = Mutex::new(Tally {
            limit,
            is_estimate: false,
            used: 0,
            growth: 0,
            free,
            unlinked: 0,
            written: 0,
            last_count_took: Duration::ZERO,
            next_count,
            overruns: 0,
            overrun: 0,
        });
        Ok(Self { session, counted, uncounted, store, stored_before, tally, counting: Mutex::default() })
    }

    pub fn set_limit(&self, limit: u64) {
        self.tally().limit = limit;
    }

    pub fn stored(&self) -> u64 {
        self.stored_before + self.store.added_bytes()
    }

    /// The least that the session can have left. This is cheap.
    pub fn poll(&self) -> u64 {
        let mut tally = self.tally();
        let free = free_space(&self.session).unwrap_or(tally.free);
        tally.growth += tally.free.saturating_sub(free);
        tally.free = free;
        self.left(&tally)
    }

    pub fn is_due(&self) -> bool {
        self.tally().next_count <= Instant::now()
    }

    pub fn is_overrun(&self) -> bool {
        self.tally().overruns > 0
    }

    pub fn last_count_took(&self) -> Duration {
        self.tally().last_count_took
    }

    /// Whether the file system has grown by all that was left, and the session's processes may be why. `written` is
    /// their total so far, which is 0 where the kernel keeps no such count, as on tmpfs.
    pub fn may_be_filled_by(&self, written: u64) -> bool {
        let is_filled = self.poll() == 0;
        let tally = self.tally();
        let was_left = self.allowance(&tally).saturating_sub(tally.used);
        // Half, since folders and what a step stores take room too.
        is_filled && (written == 0 || written.saturating_sub(tally.written) >= was_left / 2)
    }

    /// Counts. `unlinked` is what open files with no name hold, and `written` is as for [`Self::may_be_filled_by`].
    pub fn is_over(&self, unlinked: u64, written: u64) -> bool {
        self.tally().unlinked = unlinked;
        self.count();
        let mut tally = self.tally();
        tally.written = tally.written.max(written);
        tally.used > self.allowance(&tally)
    }

    /// [`Self::is_over`], for a session that is stopped if it is.
    pub fn check(&self, unlinked: u64, written: u64) -> bool {
        let is_over = self.is_over(unlinked, written);
        if is_over {
            let mut tally = self.tally();
            (tally.overruns, tally.overrun) = (tally.overruns + 1, tally.used);
        }
        is_over
    }

    /// After a count during which the session stood still, so that any growth was another's.
    pub fn forget_growth(&self) {
        self.poll();
        self.tally().growth = 0;
    }

    /// Notes what the session had once its processes were stopped, which is a little more than when it was caught.
    pub fn settle(&self) {
        self.tally().unlinked = 0;
        self.count();
        let mut tally = self.tally();
        if tally.overruns > 0 {
            tally.overrun = tally.used;
        }
    }

    /// The largest file that a new call may write. Without this, each call could overshoot a little more.
    pub fn largest_file(&self) -> u64 {
        let tally = self.tally();
        match tally.overruns {
            0 => tally.limit,
            1 => SLACK.min(tally.limit),
            _ => 0,
        }
    }

    fn count(&self) {
        let _turn = self.counting.lock().expect("no panic while locked");
        let began = Instant::now();
        self.poll();
        let known_growth = self.tally().growth;
        let sizes = self.counted.iter().map(|path| match fs::open_trusted_folder(path) {
            Ok(folder) => fs::disk_use(folder),
            Err(_) => std::fs::metadata(path).map_or(0, |file| file.len()),
        });
        let on_disk =
            crate::sys::rights::borrowing(|| sizes.fold(0u64, u64::saturating_add)).saturating_sub(self.uncounted);
        let mut tally = self.tally();
        tally.used = on_disk.saturating_add(self.stored()).saturating_add(tally.unlinked);
        tally.growth = tally.growth.saturating_sub(known_growth);
        tally.last_count_took = began.elapsed();
        tally.next_count = Instant::now() + RECOUNT_AFTER.max(began.elapsed() * RECOUNT_SHARE);
        if tally.used <= tally.limit {
            tally.overruns = 0;
        }
    }

    fn allowance(&self, tally: &Tally) -> u64 {
        if tally.overruns == 0 { tally.limit } else { tally.overrun.saturating_add(SLACK) }
    }

    fn left(&self, tally: &Tally) -> u64 {
        self.allowance(tally).saturating_sub(tally.used).saturating_sub(tally.growth)
    }

    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().expect("no panic while locked")
    }
}

impl Room for Disk {
    /// It never says no on a guess.
    fn has(&self, bytes: u64) -> bool {
        let fits = || self.left(&self.tally()) >= bytes;
        let is_guess = |tally: MutexGuard<Tally>| tally.growth > 0 || tally.is_estimate;
        if !fits() && is_guess(self.tally()) {
            self.count();
            let mut tally = self.tally();
            (tally.growth, tally.is_estimate) = (0, false);
        }
        fits()
    }

    fn take(&self, bytes: u64) -> bool {
        let fits = self.has(bytes);
        if fits {
            let mut tally = self.tally();
            (tally.used, tally.is_estimate) = (tally.used + bytes, true);
        }
        fits
    }

    fn release(&self, bytes: u64) {
        let mut tally = self.tally();
        tally.used = tally.used.saturating_sub(bytes);
        if tally.used <= tally.limit {
            tally.overruns = 0;
        }
    }
}

fn free_space(folder: &OwnedFd) -> io::Result<u64> {
    let space = rustix::fs::fstatvfs(folder)?;
    Ok(space.f_bfree * space.f_frsize)
}
