//! The kinds of mount that a container's root is made of. Sources and targets are descriptors, so
//! no path needs escaping and no link that a session left behind is followed.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountAttrFlags, MountFlags, MoveMountFlags, OpenTreeFlags};

use crate::sys::process::{self, CloneFlags};
use crate::sys::{fs, mount};

pub const WRITABLE: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
pub const READ_ONLY: MountAttrFlags = WRITABLE.union(MountAttrFlags::MOUNT_ATTR_RDONLY);

/// Opens a host path without reading it.
pub fn handle(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

pub fn file_system(kind: &str, target: BorrowedFd, flags: MountFlags, options: &str) -> io::Result<()> {
    Ok(rustix::mount::mount(
        kind,
        fs::fd_path(target),
        kind,
        flags | MountFlags::NOSUID,
        CString::new(options)?.as_c_str(),
    )?)
}

/// A mount of `source` alone, attached nowhere.
pub fn detached(source: BorrowedFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    Ok(rustix::mount::open_tree(source, "", flags)?)
}

/// Returns the root of the new mount.
pub fn bind(
    source: BorrowedFd,
    target: BorrowedFd,
    attributes: MountAttrFlags,
    id_map: Option<BorrowedFd>,
) -> io::Result<OwnedFd> {
    let tree = detached(source)?;
    mount::set_attributes(tree.as_fd(), attributes, id_map)?;
    rustix::mount::move_mount(
        &tree,
        "",
        target,
        "",
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH,
    )?;
    Ok(tree)
}

/// With `upper`, a folder for changes and a work folder beside it, the overlay is writable.
pub fn overlay(
    lower: &[BorrowedFd],
    upper: Option<[BorrowedFd; 2]>,
    target: BorrowedFd,
    is_root: bool,
) -> io::Result<()> {
    let path = |fd: &BorrowedFd| fs::fd_path(fd).display().to_string();
    let mut options = format!("lowerdir={}", lower.iter().map(path).collect::<Vec<_>>().join(":"));
    let mut flags = MountFlags::NODEV | MountFlags::RDONLY;
    if let Some([files, work]) = &upper {
        // Without `volatile`, unmounting would sync the whole of the host's file system.
        options += &format!(",upperdir={},workdir={},volatile,index=off", path(files), path(work));
        // Only root may have folders of a lower layer renamed.
        options += if is_root { ",redirect_dir=on,metacopy=off" } else { "" };
        flags = MountFlags::NODEV | MountFlags::NOATIME;
    }
    options += if is_root { "" } else { ",userxattr" };
    file_system("overlay", target, flags, &options)
}

/// A user namespace that makes a mount show the files of `uid` and `gid` as those of `id`.
pub fn id_map(proc: BorrowedFd, uid: u32, gid: u32, id: u32) -> io::Result<OwnedFd> {
    // A namespace can only be made with a process in it.
    let holder = process::Idler::spawn(CloneFlags::CLONE_NEWUSER)?;
    let open = |name: &str, flags| {
        rustix::fs::openat(proc, format!("{}/{name}", holder.pid), flags | OFlags::CLOEXEC, Mode::empty())
    };
    let map =
        |name: &str, from: u32| rustix::io::write(open(name, OFlags::WRONLY)?, format!("{from} {id} 1").as_bytes());
    Ok(map("uid_map", uid).and_then(|_| map("gid_map", gid)).and_then(|_| open("ns/user", OFlags::RDONLY))?)
}
