//! The little that Pinfold reads from git's own files. It never runs git on them: a repository's
//! configuration can name programs.

pub mod config;
mod index;
pub mod refs;

use std::io::Read;
use std::path::{Path, PathBuf};

pub use index::{Index, Tracked};

use crate::sys::fs;

/// Several times the index of the largest source.
const LARGEST_FILE: u64 = 1 << 30;

/// Where a working folder's git files are on the host.
#[derive(Clone)]
pub struct Repository {
    /// Holds `HEAD` and the index.
    pub own: PathBuf,
    /// Holds objects, refs and configuration. It differs from `own` in a linked worktree.
    pub common: PathBuf,
}

impl Repository {
    pub fn at(folder: &Path) -> Option<Self> {
        let dot_git = folder.join(".git");
        let own = if dot_git.is_dir() { dot_git } else { folder.join(first_line(&dot_git)?.strip_prefix("gitdir: ")?) };
        let own = own.canonicalize().ok().filter(|own| own.join("HEAD").is_file())?;
        let common = match first_line(&own.join("commondir")) {
            Some(common) => own.join(common).canonicalize().ok()?,
            None => own.clone(),
        };
        common.join("objects").is_dir().then_some(Self { own, common })
    }

    /// The commit that is checked out.
    pub fn commit(&self) -> Option<String> {
        let text = |folder, name: &str| String::from_utf8(read(folder, name)?).ok();
        let head = text(&self.own, "HEAD")?.trim_end().to_owned();
        let commit = match head.strip_prefix("ref: ") {
            None => head,
            Some(branch) => text(&self.common, branch).map(|line| line.trim_end().to_owned()).or_else(|| {
                text(&self.common, "packed-refs")?
                    .lines()
                    .find_map(|line| Some(line.split_once(' ').filter(|(_, name)| *name == branch)?.0.to_owned()))
            })?,
        };
        (matches!(commit.len(), 40 | 64) && commit.bytes().all(|digit| digit.is_ascii_hexdigit())).then_some(commit)
    }

    pub fn tracked(&self) -> Tracked {
        Tracked::read(|name| read(if name == "config" { &self.common } else { &self.own }, name))
    }
}

/// A git folder may come from an image, so no name or link in it leads to another file of the host.
pub(super) fn read(folder: &Path, name: &str) -> Option<Vec<u8>> {
    let ((file, _), mut bytes) =
        (fs::open_file(fs::open_trusted_folder(folder).ok()?, name.as_bytes()).ok()?, Vec::new());
    file.take(LARGEST_FILE).read_to_end(&mut bytes).ok().map(|_| bytes)
}

fn first_line(path: &Path) -> Option<String> {
    let mut text = String::new();
    path.is_file().then(|| std::fs::File::open(path).ok())??.take(8192).read_to_string(&mut text).ok()?;
    Some(text.lines().next()?.to_owned())
}
