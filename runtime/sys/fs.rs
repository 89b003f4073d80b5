//! Working in folders that a session can write: by descriptor, and never through a link.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, RawDir, ResolveFlags, Stat, Uid};
use rustix::io::Errno;

use super::rights;
use crate::text::Text;

/// How deep the walks here go, which bounds their stack and their descriptors.
pub const DEEPEST: usize = 256;

/// A path that names an open file, for calls that take no descriptor.
pub fn fd_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Where an open file is now.
pub fn path_of(fd: impl AsFd) -> io::Result<PathBuf> {
    std::fs::read_link(fd_path(&fd))
}

/// Opens a folder by a path that is ours, so links in it are followed.
pub fn open_trusted_folder(path: &Path) -> io::Result<OwnedFd> {
    let open = |flags| rustix::fs::open(path, flags | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    match open(OFlags::empty()) {
        Err(Errno::ACCESS) if open(OFlags::PATH).is_ok_and(rights::lend) => Ok(open(OFlags::empty())?),
        opened => Ok(opened?),
    }
}

/// Opens `path` beneath `root`. The empty path is `root` itself.
pub fn open_beneath(root: impl AsFd, path: &[u8], flags: OFlags) -> io::Result<OwnedFd> {
    let path = if path.is_empty() { b"." } else { path };
    let mode = if flags.contains(OFlags::CREATE) { Mode::from(0o600) } else { Mode::empty() };
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    let open = |path: &[u8], flags, mode| rustix::fs::openat2(&root, path, flags | OFlags::CLOEXEC, mode, resolve);
    match open(path, flags, mode) {
        Err(Errno::ACCESS) if rights::lend(&root) => {
            let ends = memchr::memchr_iter(b'/', path).chain([path.len()]);
            ends.for_each(|end| _ = open(&path[..end], OFlags::PATH, Mode::empty()).map(rights::lend));
            Ok(open(path, flags, mode)?)
        }
        opened => Ok(opened?),
    }
}

pub fn open_folder(root: impl AsFd, path: &[u8]) -> io::Result<OwnedFd> {
    open_beneath(root, path, OFlags::DIRECTORY)
}

/// Opens a regular file for reading. A FIFO swapped in for it is an error, not a hang.
pub fn open_file(root: impl AsFd, path: &[u8]) -> io::Result<(File, Stat)> {
    let file = open_beneath(root, path, OFlags::NONBLOCK | OFlags::NOCTTY)?;
    let stat = rustix::fs::fstat(&file)?;
    if file_type(&stat) != FileType::RegularFile {
        return Err(Errno::NXIO.into());
    }
    Ok((file.into(), stat))
}

pub fn create_file(folder: impl AsFd, name: &[u8]) -> io::Result<File> {
    Ok(open_beneath(folder, name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)?.into())
}

/// Whether an open failed because the name is gone, or is no longer the kind of thing that it was.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NXIO))
}

pub fn stat(folder: impl AsFd, name: &[u8]) -> io::Result<Option<Stat>> {
    let look = || rustix::fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW);
    match look().or_else(|errno| if errno == Errno::ACCESS && rights::lend(&folder) { look() } else { Err(errno) }) {
        Err(Errno::NOENT) => Ok(None),
        result => Ok(Some(result?)),
    }
}

pub fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub fn read_link(folder: impl AsFd, name: &[u8]) -> io::Result<Text> {
    Ok(Text(rustix::fs::readlinkat(folder, name, Vec::new())?.into_bytes()))
}

/// The names in a folder, sorted.
pub fn list(folder: impl AsFd) -> io::Result<Vec<Text>> {
    rustix::fs::seek(&folder, rustix::fs::SeekFrom::Start(0))?;
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut entries = RawDir::new(folder, &mut buffer);
    let mut names = Vec::new();
    while let Some(entry) = entries.next() {
        match entry {
            Ok(entry) if matches!(entry.file_name().to_bytes(), b"." | b"..") => {}
            Ok(entry) => names.push(Text::from(entry.file_name().to_bytes())),
            Err(Errno::NOENT) => break,
            Err(errno) => return Err(errno.into()),
        }
    }
    names.sort_unstable();
    Ok(names)
}

/// Who new files are given to. `None` leaves them with whoever made them.
#[derive(Clone, Copy)]
pub struct Owner(pub Option<u32>);

impl Owner {
    /// Gives away `name` in `folder`, or with an empty name, `folder` itself, which may be any open file.
    pub fn give(self, folder: impl AsFd, name: &[u8]) -> io::Result<()> {
        let Some(id) = self.0 else { return Ok(()) };
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        Ok(rustix::fs::chownat(folder, name, Some(Uid::from_raw(id)), Some(Gid::from_raw(id)), flags)?)
    }
}

/// Opens the folder at `path`, making each part that is missing and replacing any that is not a folder.
pub fn make_folders(root: impl AsFd, path: &Text, owner: Owner) -> io::Result<OwnedFd> {
    let mut opened: Option<OwnedFd> = None;
    for name in path.components() {
        let parent = opened.as_ref().map_or(root.as_fd(), AsFd::as_fd);
        opened = Some(match open_folder(parent, name) {
            Err(error) if is_gone(&error) => {
                if error.kind() != io::ErrorKind::NotFound {
                    remove(parent, name)?;
                }
                rustix::fs::mkdirat(parent, name, Mode::from(0o755))?;
                owner.give(parent, name)?;
                open_folder(parent, name)?
            }
            result => result?,
        });
    }
    opened.map_or_else(|| open_folder(root, b""), Ok)
}

/// Removes whatever is at `name`, with all that is beneath it, whatever its modes or depth.
pub fn remove(folder: impl AsFd, name: &[u8]) -> io::Result<()> {
    let mut hoisted = vec![Text::from(name)];
    while let Some(name) = hoisted.pop() {
        remove_or_hoist(folder.as_fd(), folder.as_fd(), &name, 0, &mut hoisted)?;
    }
    Ok(())
}

/// What lies too deep is moved up into `top`, to be removed from there.
fn remove_or_hoist(
    top: BorrowedFd,
    parent: BorrowedFd,
    name: &[u8],
    depth: usize,
    hoisted: &mut Vec<Text>,
) -> io::Result<()> {
    match rustix::fs::unlinkat(parent, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => return Ok(()),
        Err(Errno::ISDIR) => {}
        Err(errno) => return Err(errno.into()),
    }
    if rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR).is_ok() {
        return Ok(());
    }
    let handle = open_beneath(parent, name, OFlags::PATH | OFlags::DIRECTORY)?;
    if rustix::fs::fstat(&handle)?.st_mode & 0o700 != 0o700 {
        rustix::fs::chmod(fd_path(&handle), Mode::RWXU)?;
    }
    if depth == DEEPEST {
        let spare = format!(".pinfold-removing-{}", random_hex(8)?);
        rustix::fs::renameat(parent, name, top, &spare)?;
        hoisted.push(spare.as_str().into());
        return Ok(());
    }
    let folder = open_folder(handle, b"")?;
    for child in list(&folder)? {
        remove_or_hoist(top, folder.as_fd(), &child, depth + 1, hoisted)?;
    }
    Ok(rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

/// [`remove`], by a path whose parent is ours.
pub fn remove_path(path: &Path) -> io::Result<()> {
    let path = Text::from(path);
    match open_trusted_folder(path.parent().as_path()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        parent => remove(parent?, path.file_name()),
    }
}

/// The disk space that a folder takes, with each file counted once. A folder is held open only while some of its own
/// are still to be entered, so depth alone costs nothing. What branches too deeply to count counts as everything, so
/// that it can't hide anything.
pub fn disk_use(folder: OwnedFd) -> u64 {
    let (mut total, mut linked, mut next) = (0u64, HashSet::new(), Some(folder));
    let mut above: Vec<(OwnedFd, Vec<Text>)> = Vec::new();
    loop {
        if let Some(folder) = next {
            let mut folders = list(&folder).unwrap_or_default();
            folders.retain(|name| {
                let Ok(Some(stat)) = stat(&folder, name) else { return false };
                let is_folder = file_type(&stat) == FileType::Directory;
                if is_folder || stat.st_nlink == 1 || linked.insert(stat.st_ino) {
                    // An empty file takes an inode, so a flood of them counts too.
                    total = total.saturating_add(stat.st_blocks.max(1) as u64 * 512);
                }
                is_folder
            });
            above.push((folder, folders));
        }
        if above.len() > 2 * DEEPEST {
            return u64::MAX;
        }
        let Some((folder, folders)) = above.last_mut() else { return total };
        next = folders.pop().and_then(|name| open_folder(&*folder, &name).ok());
        above.pop_if(|(_, folders)| folders.is_empty());
    }
}

/// Twice `bytes` random hex digits, for names that must not collide.
pub fn random_hex(bytes: usize) -> io::Result<String> {
    let mut random = vec![0; bytes];
    rustix::rand::getrandom(&mut random[..], rustix::rand::GetRandomFlags::empty())?;
    Ok(hex::encode(random))
}

/// The one word in a file. A missing file is made, with 32 random bytes in hexadecimal; of several makers, the first wins.
pub fn read_or_make_secret(path: &Path) -> io::Result<String> {
    if !path.try_exists()? {
        let mut draft = tempfile::NamedTempFile::new_in(path.with_file_name("."))?;
        io::Write::write_all(&mut draft, format!("{}\n", random_hex(32)?).as_bytes())?;
        draft.as_file().sync_all()?;
        match draft.persist_noclobber(path) {
            Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => return Err(lost.error),
            _ => {}
        }
    }
    Ok(std::fs::read_to_string(path)?.trim_start_matches('\u{feff}').trim().into())
}
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_of_any_depth_and_mode_is_counted_and_removed() {
        let scratch = tempfile::tempdir().unwrap();
        let root = open_trusted_folder(scratch.path()).unwrap();
        let deepest = make_folders(&root, &"d/".repeat(3 * DEEPEST).as_str().into(), Owner(None)).unwrap();
        let before = disk_use(open_trusted_folder(scratch.path()).unwrap());
        io::Write::write_all(&mut create_file(&deepest, b"file").unwrap(), &[1; 1 << 20]).unwrap();
        assert!(disk_use(open_trusted_folder(scratch.path()).unwrap()) - before >= 1 << 20);
        rustix::fs::fchmod(deepest, Mode::empty()).unwrap();
        remove(&root, b"d").unwrap();
        assert_eq!(list(&root).unwrap(), []);
    }

    #[test]
    fn making_folders_replaces_a_link_instead_of_following_it() {
        let (scratch, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        std::os::unix::fs::symlink(outside.path(), scratch.path().join("a")).unwrap();
        make_folders(open_trusted_folder(scratch.path()).unwrap(), &"a/b".into(), Owner(None)).unwrap();
        assert!(scratch.path().join("a/b").is_dir());
        assert!(!outside.path().join("b").exists());
    }
}
