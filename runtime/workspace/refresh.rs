//! Points a base's git index at the base's files. Git knows a file by its inode and ctime, so it would
//! otherwise read every copy again in each session.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::fs::{OFlags, Stat};

use super::git::{self, Index};
use super::restore::finish;
use super::scan::Found;
use super::workers::Workers;
use crate::store::{Entry, Id, Kind, Store, Time};
use crate::sys::fs::{self, Owner};
use crate::text::Text;

/// Git reads fewer files than this again in less time than a wait for them would take.
const WORTH_A_WAIT: usize = 10_000;

pub struct Refresh<'a> {
    pub store: &'a Store,
    pub workers: &'a Workers,
    pub source: BorrowedFd<'a>,
    pub found: &'a Found,
    /// Just before the scan.
    pub began: Time,
    pub owner: Owner,
    /// The owner's uid and gid, as a session sees them.
    pub inner_ids: (u32, u32),
}

impl Refresh<'_> {
    /// Does so if the first of `layers`, which no session has yet, has the index. Returns the root as it then is.
    pub fn index(&self, layers: &[String], root: Entry) -> io::Result<Entry> {
        let git_folder = self.store.child(Some(&root), b".git")?;
        let entry = self.store.child(git_folder.as_ref(), b"index")?.filter(|entry| entry.mode & 0o200 != 0);
        let (Some(git_folder), Some(entry)) = (git_folder, entry) else { return Ok(root) };
        let read = |layer: &String, path| git::read(&self.store.layer_files(layer), path);
        let Some(bytes) = read(&layers[0], ".git/index") else { return Ok(root) };
        let config = layers.iter().find_map(|layer| read(layer, ".git/config")).unwrap_or_default();

        let layers = layers.iter().map(|layer| fs::open_trusted_folder(&self.store.layer_files(layer)));
        let (layers, mut index) = (layers.collect::<io::Result<Vec<_>>>()?, Index::new(bytes, &config));
        let copies = self.workers.map(index.entries(self.found.count() as usize), |(at, path)| {
            let copy = || layers.iter().find_map(|layer| fs::stat(layer, &path).ok()?);
            Ok(self.is_unchanged(&index, at, &path).then(copy).flatten().map(|copy| (at, copy)))
        })?;
        let copies = settled(copies.into_iter().flatten().collect());
        if copies.is_empty() {
            return Ok(root);
        }
        copies.iter().for_each(|(at, copy)| index.point_at(*at, copy, self.inner_ids));

        let bytes = index.into_bytes();
        let entry = Entry { kind: Kind::File { blob: Id::of(&bytes), size: bytes.len() as u64 }, ..entry };
        let file = std::fs::File::from(fs::open_beneath(&layers[0], b".git/index", OFlags::WRONLY)?);
        io::Write::write_all(&mut &file, &bytes)?;
        // Git doubts any file that is as new as its index, so that keeps its time.
        finish(file.as_fd(), &entry, self.owner)?;
        let with = |folder: Entry, name: &str, child| {
            let tree = self.store.update(folder.folder(), vec![(name.into(), Some(child))])?;
            Ok::<_, io::Error>(Entry { kind: Kind::Folder(tree), ..folder })
        };
        with(root, ".git", with(git_folder, "index", entry)?)
    }

    /// Whether the original has been as git last saw it from before the scan until now, and so the copy is too.
    fn is_unchanged(&self, index: &Index, at: usize, path: &Text) -> bool {
        // An index can name any path, and only those that the scan found stay in the source.
        path.is_plain_relative()
            && path.components().try_fold(self.found, Found::child).is_some()
            && fs::stat(self.source, path).ok().flatten().is_some_and(|original| {
                index.describes(at, &original) && Time::changed(&original).is_surely_before(self.began)
            })
    }
}

/// Git compares whole seconds, so it could miss a change made in the second of the copying. These copies are older.
fn settled(mut copies: Vec<(usize, Stat)>) -> Vec<(usize, Stat)> {
    let mut now = Time::now();
    if copies.iter().filter(|(_, copy)| copy.st_ctime == now.0).count() >= WORTH_A_WAIT {
        let second = now.0;
        while now.0 == second {
            std::thread::sleep(Duration::from_millis(5));
            now = Time::now();
        }
    }
    copies.retain(|(_, copy)| copy.st_ctime < now.0);
    copies
}
