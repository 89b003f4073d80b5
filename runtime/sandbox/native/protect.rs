//! Makes paths of the workspace read-only, and keeps the folders above them from being moved.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{AtFlags, OFlags, StatxFlags};
use rustix::mount::MountFlags;

use super::mounts::{self, READ_ONLY};
use crate::sys::fs;
use crate::text::Text;

/// An empty folder of the container's root, under which the pins are hidden.
pub const PINS: &str = "/run/pins";

/// Runs in the guest, inside its root, while it can still mount. Returns the id of each mount in the workspace.
pub fn protect(workspace: &Path, paths: &[Text]) -> io::Result<Vec<u64>> {
    let root = fs::open_trusted_folder(workspace)?;
    let mut ids = vec![mount_id(root.as_fd())?];
    let cover = |root: BorrowedFd, path: &Text| {
        let place = fs::open_beneath(root, path, OFlags::PATH)?;
        mounts::bind(place.as_fd(), place.as_fd(), READ_ONLY, None)
    };
    // A folder that is a mount point anywhere in the namespace can't be renamed or removed. Mounting on
    // it in the workspace itself would also make every rename into it fail, so that is done out of sight.
    let parents: BTreeSet<&Path> = paths
        .iter()
        .flat_map(|path| path.as_path().ancestors().skip(1))
        .filter(|parent| parent.file_name().is_some())
        .collect();
    if !parents.is_empty() {
        let twin = mounts::bind(root.as_fd(), mounts::handle(PINS.as_ref())?.as_fd(), READ_ONLY, None)?;
        parents.into_iter().rev().try_for_each(|parent| cover(twin.as_fd(), &parent.into()).map(drop))?;
        ids.push(mount_id(twin.as_fd())?);
        mounts::file_system("tmpfs", twin.as_fd(), MountFlags::RDONLY, "mode=0")?;
    }
    for path in paths {
        ids.push(mount_id(cover(root.as_fd(), path)?.as_fd())?);
    }
    Ok(ids)
}

fn mount_id(file: BorrowedFd) -> io::Result<u64> {
    Ok(rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id)
}
