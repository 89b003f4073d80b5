//! Mount attributes, and the table of mounts.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::PathBuf;

use rustix::mount::MountAttrFlags;

use super::check;
use crate::text::Text;

/// Adds attributes to a mount. With `id_map`, a user namespace, its files' owners are translated.
pub fn set_attributes(mount: BorrowedFd, flags: MountAttrFlags, id_map: Option<BorrowedFd>) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: u64::from(flags.bits()) | id_map.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: 0,
        userns_fd: id_map.map_or(0, |fd| fd.as_raw_fd() as u64),
    };
    let (fd, size) = (mount.as_raw_fd(), size_of_val(&attributes));
    // SAFETY: the path is a C string, and `size` is the size of `attributes`, which is only read.
    check(unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), libc::AT_EMPTY_PATH, &attributes, size) })
        .map(drop)
}

pub struct Mounted {
    pub id: u64,
    /// The folder of the file system that appears at `point`.
    pub root: PathBuf,
    pub point: PathBuf,
    pub file_system: String,
    pub options: String,
}

pub fn table() -> io::Result<Vec<Mounted>> {
    let text = std::fs::read("/proc/self/mountinfo")?;
    let parse = |line: &[u8]| {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let separator = fields.iter().position(|field| field == b"-")?;
        let word = |index: usize| Some(String::from_utf8_lossy(fields.get(index)?).into_owned());
        Some(Mounted {
            id: word(0)?.parse().ok()?,
            root: unescape(fields.get(3)?),
            point: unescape(fields.get(4)?),
            file_system: word(separator + 1)?,
            options: word(separator + 3)?,
        })
    };
    Ok(text.split(|&byte| byte == b'\n').filter_map(parse).collect())
}

/// The kernel writes spaces and backslashes in paths as three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.len().min(3));
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | (digit & 7)));
        path.extend(rest);
    }
    Text(path).as_path().to_owned()
}

/// Changes a mount of another namespace. Only a process with one thread can enter that, so a child does it.
pub fn set_read_only_in(namespace: BorrowedFd, mount: &std::path::Path, read_only: bool) -> io::Result<()> {
    let path = std::ffi::CString::new(mount.as_os_str().as_encoded_bytes())?;
    let (attr_set, attr_clr) = if read_only { (libc::MOUNT_ATTR_RDONLY, 0) } else { (0, libc::MOUNT_ATTR_RDONLY) };
    let change = libc::mount_attr { attr_set, attr_clr, propagation: 0, userns_fd: 0 };
    // SAFETY: the child makes only plain syscalls, on values that were made before the fork, and then exits.
    let child = check(unsafe {
        let child = libc::fork();
        if child == 0 {
            let failed = libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNS) != 0
                || libc::syscall(
                    libc::SYS_mount_setattr,
                    libc::AT_FDCWD,
                    path.as_ptr(),
                    libc::AT_SYMLINK_NOFOLLOW,
                    &change,
                    size_of_val(&change),
                ) != 0;
            libc::_exit(if failed { *libc::__errno_location() } else { 0 });
        }
        child
    })?;
    match super::process::wait(child as i32, 0).map(|waited| waited.event) {
        Some(super::process::Event::Exited(0)) => Ok(()),
        Some(super::process::Event::Exited(errno)) => Err(io::Error::from_raw_os_error(errno)),
        _ => Err(io::Error::other("it was interrupted")),
    }
}
