//! Lists what a source holds, by `stat` alone.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use rustix::fs::{Access, AtFlags, FileType, Stat};
use serde::{Deserialize, Serialize};

use super::credentials::is_credential;
use super::filter::Filter;
use super::git::{Repository, Tracked};
use super::workers::Workers;
use crate::error::{Context, Error, Result};
use crate::policy::Size;
use crate::store::{Id, Time};
use crate::sys::fs;
use crate::text::Text;
use crate::trace::LeftOut;

const MOST_FILES: u64 = 1_000_000;
const MOST_BYTES: Size = Size(20 << 30);
/// What a linked worktree shares with the repository that it came from.
const SHARED_BY_WORKTREES: [&[u8]; 8] =
    [b"config", b"hooks", b"info", b"lfs", b"objects", b"packed-refs", b"refs", b"shallow"];
/// What ties a git folder to its place. Submodules are brought in where they are checked out.
const TIED_TO_PLACE: [&[u8]; 6] = [b"commondir", b"config.worktree", b"gitdir", b"locked", b"modules", b"worktrees"];

#[derive(Serialize, Deserialize)]
pub struct Found {
    pub name: Text,
    /// Covers all that `stat` says of it and of everything beneath it. While it stays the same, so has the content.
    pub stamp: [u8; 16],
    pub children: Vec<Found>,
    #[serde(skip)]
    pub detail: Detail,
}

/// What an import needs to know, and the next one does not.
#[derive(Default)]
pub struct Detail {
    /// With the file type.
    pub mode: u32,
    pub modified: Time,
    /// Of everything beneath it too.
    pub bytes: u64,
    /// The folder that it is really in, for the parts of a git folder that is outside the source.
    pub moved_from: Option<Box<Path>>,
}

pub fn scan(root: &Path, state: &Path, filter: &Filter, workers: &Workers) -> Result<(Found, LeftOut)> {
    let folder = fs::open_trusted_folder(root).with_context(|| format!("cannot read {}", Text::from(root)))?;
    let step = || format!("cannot scan {}", Text::from(root));
    let stat = rustix::fs::fstat(&folder).with_context(step)?;
    let scanner = Scanner {
        root,
        filter,
        workers,
        state: state.strip_prefix(root).ok().map(Text::from),
        top: Repository::at(root),
        began: Time::now(),
        user: rustix::process::geteuid().as_raw(),
        files: AtomicU64::new(0),
        bytes: AtomicU64::new(0),
        left_out: Mutex::default(),
    };
    let children = scanner.children(folder.as_fd(), &Text::default(), None, |_| true).with_context(step)?;
    if scanner.is_too_large() {
        return Err(too_large(root, &children));
    }
    let found = scanner.found(Text::default(), &stat, children);
    let mut left_out = scanner.left_out.into_inner().expect("no panic while locked");
    left_out.state = scanner.state;
    left_out.credentials.sort();
    left_out.skipped.sort();
    Ok((found, left_out))
}

fn too_large(root: &Path, children: &[Found]) -> Error {
    // Whichever limit was passed, the folders with the largest share of a limit come first.
    let share = |found: &Found| found.detail.bytes.max(found.count() * (MOST_BYTES.0 / MOST_FILES));
    let mut largest: Vec<_> = children.iter().collect();
    largest.sort_by_key(|found| std::cmp::Reverse(share(found)));
    let label = |found: &Found| format!("{}{}", found.name, if found.is_folder() { "/" } else { "" });
    let lines = largest
        .iter()
        .take(5)
        .map(|found| format!("\n  {:>10} {:>9} files  {}", Size(found.detail.bytes), found.count(), label(found)));
    Error::new(format!(
        "{} is too large to bring into a session: it has over {MOST_BYTES} or {MOST_FILES} files. The largest parts seen:{}",
        Text::from(root),
        lines.collect::<String>()
    ))
    .hint(format!(
        "use --dir to name the project, or leave parts out in a policy: [workspace] exclude = [\"/{}\"]",
        largest.first().map(|found| label(found)).unwrap_or_default()
    ))
}

impl Found {
    pub fn is_folder(&self) -> bool {
        FileType::from_raw_mode(self.detail.mode) == FileType::Directory
    }

    pub fn count(&self) -> u64 {
        1 + self.children.iter().map(Self::count).sum::<u64>()
    }

    pub fn child(&self, name: &[u8]) -> Option<&Self> {
        self.children.binary_search_by(|child| child.name[..].cmp(name)).ok().map(|index| &self.children[index])
    }
}

/// The repository that a folder is in. Its index is read only if a name looks like a credential.
struct Enclosing {
    repository: Repository,
    prefix_length: usize,
    tracked: OnceLock<Tracked>,
}

struct Scanner<'a> {
    root: &'a Path,
    filter: &'a Filter,
    workers: &'a Workers,
    /// Pinfold's state folder, if it is inside the source.
    state: Option<Text>,
    top: Option<Repository>,
    began: Time,
    user: u32,
    files: AtomicU64,
    bytes: AtomicU64,
    left_out: Mutex<LeftOut>,
}

impl Scanner<'_> {
    fn is_too_large(&self) -> bool {
        self.files.load(Relaxed) > MOST_FILES || self.bytes.load(Relaxed) > MOST_BYTES.0
    }

    fn children(
        &self,
        folder: BorrowedFd,
        path: &Text,
        enclosing: Option<&Enclosing>,
        wanted: impl Fn(&[u8]) -> bool,
    ) -> io::Result<Vec<Found>> {
        let mut names = fs::list(folder)?;
        names.retain(|name| wanted(name));
        let has_git = names.binary_search(&".git".into()).is_ok();
        let own =
            has_git.then(|| Repository::at(&self.root.join(path.as_path()))).flatten().map(|repository| Enclosing {
                repository,
                prefix_length: if path.is_empty() { 0 } else { path.len() + 1 },
                tracked: OnceLock::new(),
            });
        let found = self.workers.map(names, |name| match &own {
            Some(own) if &name[..] == b".git" && self.is_elsewhere(&own.repository, path) => {
                self.bring_in(&own.repository, path)
            }
            _ => self.entry(folder, path, name, own.as_ref().or(enclosing)),
        })?;
        let found: Vec<Found> = found.into_iter().flatten().collect();
        self.files.fetch_add(found.len() as u64, Relaxed);
        self.bytes
            .fetch_add(found.iter().filter(|found| !found.is_folder()).map(|found| found.detail.bytes).sum(), Relaxed);
        Ok(found)
    }

    fn entry(
        &self,
        folder: BorrowedFd,
        parent: &Text,
        name: Text,
        enclosing: Option<&Enclosing>,
    ) -> io::Result<Option<Found>> {
        let path = parent.join(&name);
        let stat = match fs::stat(folder, &name) {
            Ok(Some(stat)) if !self.is_too_large() => stat,
            Ok(_) => return Ok(None),
            Err(_) => return self.skip(path),
        };
        let is_folder = fs::file_type(&stat) == FileType::Directory;
        let hidden = self.filter.hides(&path, is_folder);
        if self.filter.excludes(&path, is_folder) || self.state.as_ref() == Some(&path) {
            return Ok(None);
        }
        if hidden && !(is_folder && self.filter.has_exceptions()) {
            return Ok(None);
        }
        let mut children = Vec::new();
        match fs::file_type(&stat) {
            FileType::Symlink => {}
            FileType::RegularFile if is_credential(parent, &name) && !self.is_meant_to_be_seen(&path, enclosing) => {
                self.left_out.lock().expect("no panic while locked").credentials.push(path);
                return Ok(None);
            }
            FileType::RegularFile if self.can_read(folder, &name, &stat) => {}
            // The copy keeps the mode, so its owner must be able to get at what is inside.
            FileType::Directory if stat.st_mode & 0o500 == 0o500 && path.components().count() < fs::DEEPEST => {
                let Ok(opened) = fs::open_folder(folder, &name) else { return self.skip(path) };
                children = self.children(opened.as_fd(), &path, enclosing, |_| true)?;
            }
            _ => return self.skip(path),
        }
        Ok((!hidden || !children.is_empty()).then(|| self.found(name, &stat, children)))
    }

    fn is_meant_to_be_seen(&self, path: &Text, enclosing: Option<&Enclosing>) -> bool {
        let is_tracked =
            |own: &Enclosing| own.tracked.get_or_init(|| own.repository.tracked()).contains(&path[own.prefix_length..]);
        self.filter.shows(path, false) || enclosing.is_some_and(is_tracked)
    }

    fn can_read(&self, folder: BorrowedFd, name: &[u8], stat: &Stat) -> bool {
        let has_access = || rustix::fs::accessat(folder, name, Access::READ_OK, AtFlags::empty()).is_ok();
        stat.st_mode & 0o400 != 0 && (stat.st_uid == self.user || self.user == 0 || has_access())
    }

    fn skip(&self, path: Text) -> io::Result<Option<Found>> {
        self.left_out.lock().expect("no panic while locked").skipped.push(path);
        Ok(None)
    }

    /// Whether this is the source's own git folder, or one of its submodules', and lies outside it.
    /// A `.git` file deeper in the source can't pull in any other repository.
    fn is_elsewhere(&self, repository: &Repository, path: &Text) -> bool {
        let is_ours = path.is_empty() || self.top.as_ref().is_some_and(|top| repository.own.starts_with(&top.own));
        is_ours && !repository.own.starts_with(self.root)
    }

    /// Presents a git folder that is outside the source as an ordinary `.git` inside it.
    fn bring_in(&self, repository: &Repository, parent: &Text) -> io::Result<Option<Found>> {
        let path = parent.join(b".git");
        let part = |from: &PathBuf, wanted: &dyn Fn(&[u8]) -> bool| -> io::Result<Vec<Found>> {
            let mut children = self.children(fs::open_trusted_folder(from)?.as_fd(), &path, None, wanted)?;
            children.iter_mut().for_each(|child| child.detail.moved_from = Some(from.as_path().into()));
            Ok(children)
        };
        let mut children = part(&repository.common, &|name| SHARED_BY_WORKTREES.contains(&name))?;
        children.extend(part(&repository.own, &|name| {
            !SHARED_BY_WORKTREES.contains(&name) && !TIED_TO_PLACE.contains(&name)
        })?);
        children.sort_by(|a, b| a.name.cmp(&b.name));
        let mut found = self.found(".git".into(), &rustix::fs::stat(&repository.own)?, children);
        found.detail.moved_from = Some(repository.own.as_path().into());
        Ok(Some(found))
    }

    fn found(&self, name: Text, stat: &Stat, children: Vec<Found>) -> Found {
        let is_folder = fs::file_type(stat) == FileType::Directory;
        let (modified, changed) = (Time::modified(stat), Time::changed(stat));
        let stamp = if is_folder {
            Id::of_value(&(
                stat.st_mode,
                modified,
                children.iter().map(|child| (&child.name, child.stamp)).collect::<Vec<_>>(),
            ))
        } else if changed.is_surely_before(self.began) {
            Id::of_value(&(stat.st_mode, modified, changed, stat.st_ino, stat.st_size))
        } else {
            // It could change again within the same tick of the clock, so its stamp must never match.
            Id::of_value(&std::time::SystemTime::now())
        };
        let bytes = if is_folder { children.iter().map(|child| child.detail.bytes).sum() } else { stat.st_size as u64 };
        let detail = Detail { mode: stat.st_mode, modified, bytes, moved_from: None };
        Found { name, stamp: *stamp.0.first_chunk().expect("an id is longer than a stamp"), children, detail }
    }
}
