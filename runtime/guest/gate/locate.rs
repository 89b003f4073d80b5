//! Finds the file that a path names, and whether the session could have written it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, StatVfsMountFlags, Statx, StatxFlags};
use rustix::io::Errno;

use crate::guest::task::{PathAt, Task};
use crate::store::Time;
use crate::sys::fs;
use crate::text::Text;

const MOST_LINKS: usize = 40;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileId(u32, u32, u64);

impl FileId {
    pub fn of(status: &Statx) -> Self {
        Self(status.stx_dev_major, status.stx_dev_minor, status.stx_ino)
    }
}

pub struct Located {
    handle: OwnedFd,
    pub id: FileId,
    pub size: u64,
    pub changed: Time,
    /// Part of the image, which the session can't write.
    pub in_image: bool,
    /// The names that the image gives it: those of the links that led here without leaving the image.
    pub names: Vec<String>,
    /// The other names on the way, which the session could have chosen.
    pub chosen_names: Vec<String>,
}

impl Located {
    pub fn path(&self) -> io::Result<Text> {
        last_path(&self.handle)
    }

    /// Does not wait for a process that holds a lease on the file.
    pub fn open(&self) -> io::Result<File> {
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open(fs::fd_path(&self.handle))
    }

    pub fn is_executable(&self) -> bool {
        rustix::fs::access(fs::fd_path(&self.handle), rustix::fs::Access::EXEC_OK).is_ok()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Mount {
    Image,
    Proc,
    Other,
}

pub struct Locator {
    mounts: RefCell<HashMap<u64, Mount>>,
    /// Outside a container, paths must say what mounts say inside one.
    on_host: Option<IsImage>,
}

pub type IsImage = Box<dyn Fn(&std::path::Path) -> bool>;

pub fn status(file: impl AsFd, path: &[u8], flags: AtFlags) -> io::Result<Statx> {
    Ok(rustix::fs::statx(file, path, flags | AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)?)
}

/// Where an open file is, or was before it was deleted or replaced.
fn last_path(file: &OwnedFd) -> io::Result<Text> {
    let path = Text::from(fs::path_of(file)?);
    Ok(match path.strip_suffix(b" (deleted)") {
        Some(last) if !path.as_path().exists() => last.into(),
        _ => path,
    })
}

pub fn file_type(status: &Statx) -> FileType {
    FileType::from_raw_mode(status.stx_mode.into())
}

impl Locator {
    pub fn new(workspace_mounts: &[u64]) -> Self {
        Self { mounts: RefCell::new(workspace_mounts.iter().map(|&id| (id, Mount::Other)).collect()), on_host: None }
    }

    pub fn on_host(is_image: IsImage) -> Self {
        Self { on_host: Some(is_image), ..Self::new(&[]) }
    }

    pub fn is_in_image(&self, file: BorrowedFd, status: &Statx) -> bool {
        match &self.on_host {
            Some(is_image) => fs::path_of(file).is_ok_and(|path| is_image(&path)),
            None => self.mount(file, status) == Mount::Image,
        }
    }

    /// Follows links one at a time, so that each name is known to be the image's or not. Anything but
    /// a regular file gives `EACCES`, as it would from `execve`.
    pub fn locate(&self, task: &Task, at: &PathAt) -> io::Result<Located> {
        let open = |folder: BorrowedFd, path: &[u8], flags| {
            rustix::fs::openat(folder, path, OFlags::PATH | OFlags::CLOEXEC | flags, Mode::empty())
        };
        let (mut names, mut chosen_names) = (Vec::new(), Vec::new());
        let (mut folder, mut path): (Option<OwnedFd>, Text) = (None, task.reach(at));
        for _ in 0..MOST_LINKS {
            let start = folder.as_ref().map_or(CWD, AsFd::as_fd);
            let mut handle = open(start, &path, OFlags::NOFOLLOW)?;
            let mut found = status(&handle, b"", AtFlags::empty())?;
            let mut name = path.file_name().to_vec();
            // These links lead to an open file, not to a path.
            if self.mount(handle.as_fd(), &found) == Mount::Proc {
                handle = open(start, &path, OFlags::empty())?;
                found = status(&handle, b"", AtFlags::empty())?;
                name = last_path(&handle)?.file_name().to_vec();
            }
            let in_image = self.is_in_image(handle.as_fd(), &found);
            names.push(String::from_utf8_lossy(&name).into_owned());
            if !in_image {
                chosen_names.append(&mut names);
            }
            match file_type(&found) {
                FileType::RegularFile => {
                    return Ok(Located {
                        handle,
                        id: FileId::of(&found),
                        size: found.stx_size,
                        changed: Time(found.stx_ctime.tv_sec, found.stx_ctime.tv_nsec),
                        in_image,
                        names,
                        chosen_names,
                    });
                }
                FileType::Symlink => {
                    let target = fs::read_link(&handle, b"")?;
                    if target.starts_with(b"/") {
                        path = task.reach(&PathAt { folder: libc::AT_FDCWD, path: target });
                    } else {
                        let parent = [&path[..path.len() - path.file_name().len()], b"."].concat();
                        (folder, path) = (Some(open(start, &parent, OFlags::DIRECTORY)?), target);
                    }
                }
                _ => return Err(Errno::ACCESS.into()),
            }
        }
        Err(Errno::LOOP.into())
    }

    /// [`Self::locate`], for a path of the guest's own.
    pub fn locate_own(&self, path: &Text) -> io::Result<Located> {
        self.locate(&Task::own(), &PathAt { folder: libc::AT_FDCWD, path: path.clone() })
    }

    /// Mounts never change once the guest has started.
    fn mount(&self, file: BorrowedFd, status: &Statx) -> Mount {
        *self.mounts.borrow_mut().entry(status.stx_mnt_id).or_insert_with(|| {
            let is_read_only =
                rustix::fs::fstatvfs(file).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY));
            if rustix::fs::fstatfs(file).is_ok_and(|mount| mount.f_type == rustix::fs::PROC_SUPER_MAGIC) {
                Mount::Proc
            } else if is_read_only {
                Mount::Image
            } else {
                Mount::Other
            }
        })
    }
}
