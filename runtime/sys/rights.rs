//! For a supervisor that has neither root nor a user namespace to override modes with. It owns the
//! session's files, so it can lend itself the rights that a mode leaves out, and then put the mode back.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use rustix::fs::{FileType, Stat};

use super::fs::{fd_path, file_type};

static LACKS_OVERRIDE: AtomicBool = AtomicBool::new(false);
static LOANS: Mutex<Loans> = Mutex::new(Loans { borrowers: 0, files: BTreeMap::new() });

struct Loans {
    borrowers: usize,
    /// By device and inode: a handle, the file's own mode, and the one that it has been lent.
    files: BTreeMap<(u64, u64), (OwnedFd, u32, u32)>,
}

fn loans() -> Option<MutexGuard<'static, Loans>> {
    LACKS_OVERRIDE.load(Relaxed).then(|| LOANS.lock().expect("no panic while locked"))
}

pub fn lack_override() {
    LACKS_OVERRIDE.store(true, Relaxed);
}

/// Rights are lent only during this, and go back when the last borrower is done.
pub fn borrowing<T>(work: impl FnOnce() -> T) -> T {
    loans().into_iter().for_each(|mut loans| loans.borrowers += 1);
    let done = work();
    if let Some(mut loans) = loans() {
        loans.borrowers -= 1;
        let due = if loans.borrowers == 0 { std::mem::take(&mut loans.files) } else { BTreeMap::new() };
        // A mode that the session has set since is its own.
        let is_lent = |(file, _, lent): &(OwnedFd, u32, u32)| {
            rustix::fs::fstat(file).is_ok_and(|now| now.st_mode & 0o7777 == *lent)
        };
        due.into_values().filter(is_lent).for_each(|(file, own, _)| _ = rustix::fs::chmod(fd_path(&file), own.into()));
    }
    done
}

/// Makes a file readable, or a folder usable in every way. Returns whether rights can be lent at all.
pub fn lend(file: impl AsFd) -> bool {
    let Some(mut loans) = loans().filter(|loans| loans.borrowers > 0) else { return false };
    let lent = rustix::fs::fstat(&file).ok().and_then(|stat| {
        let (own, key) = (stat.st_mode & 0o7777, (stat.st_dev, stat.st_ino));
        let lent = own
            | match file_type(&stat) {
                FileType::Directory => 0o700,
                FileType::RegularFile => 0o400,
                _ => 0,
            };
        let handle = (lent != own).then(|| file.as_fd().try_clone_to_owned().ok())??;
        rustix::fs::chmod(fd_path(&handle), lent.into()).ok().map(|()| (key, (handle, own, lent)))
    });
    loans.files.extend(lent);
    true
}

/// The permission bits, without any that have been lent.
pub fn own_mode(stat: &Stat) -> u32 {
    let mode = stat.st_mode & 0o7777;
    let loan =
        loans().and_then(|loans| loans.files.get(&(stat.st_dev, stat.st_ino)).map(|&(_, own, lent)| (own, lent)));
    loan.filter(|&(_, lent)| lent == mode).map_or(mode, |(own, _)| own)
}

/// Sets a file's own mode, and so ends any loan on it.
pub fn set_mode(file: impl AsFd, mode: u32) -> rustix::io::Result<()> {
    if let Some(mut loans) = loans() {
        let stat = rustix::fs::fstat(&file)?;
        loans.files.remove(&(stat.st_dev, stat.st_ino));
    }
    rustix::fs::fchmod(file, mode.into())
}
