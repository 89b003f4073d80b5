//! The workspace of a running session.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use super::checkpoint::{Pass, Room};
use super::filter::Patterns;
use super::leases::Leases;
use super::restore::Restorer;
use super::watch::{Doubt, Watcher};
use super::workers::Workers;
use crate::store::{Change, Contents, Entry, Id, Time, TreeId};
use crate::sys::fs::{self, Owner};
use crate::text::Text;

/// A checkpoint looks again if its first pass left something in doubt.
const MOST_PASSES: u32 = 3;

pub struct Workspace {
    /// The root of the session's own mount. Everything is read and written through it.
    view: OwnedFd,
    contents: Contents,
    owner: Owner,
    root: Entry,
    tree: TreeId,
    watcher: Watcher,
    since: Time,
    /// Files that could be written through a mapping at the last checkpoint. That sends no event.
    mapped: Vec<Text>,
    /// Whether processes were alive when the last checkpoint began. One can map a file just after it was surveyed.
    is_busy: bool,
    /// What was read for the first time then. It is read once more.
    read: Vec<Text>,
    protected: Patterns,
    is_incomplete: bool,
}

#[derive(Default)]
pub struct Checkpoint {
    pub changes: Vec<Change>,
    /// Paths that were put back as they were, because they were too large or too deep to store.
    pub discarded: Vec<Text>,
    /// Protected paths that were put back as they were.
    pub reverted: Vec<Text>,
    /// Files that a job's lease kept from being read. They keep their last content, until a later checkpoint.
    pub leased: Vec<Text>,
}

impl Workspace {
    /// Takes over a view that holds `tree`.
    pub fn new(view: OwnedFd, contents: Contents, tree: TreeId, owner: Owner, protected: Patterns) -> io::Result<Self> {
        let (root, mut watcher) = (contents.store.root_of(tree)?, Watcher::new());
        watch_all(&contents, &mut watcher, view.as_fd(), &Text::default(), &root)?;
        contents.store.forget_nodes();
        Ok(Self {
            view,
            contents,
            owner,
            root,
            tree,
            watcher,
            since: Time::now(),
            mapped: Vec::new(),
            is_busy: false,
            read: Vec::new(),
            protected,
            is_incomplete: false,
        })
    }

    pub fn protect(&mut self, patterns: Patterns) {
        self.protected = patterns;
    }

    pub fn tree(&self) -> TreeId {
        self.tree
    }

    pub fn contents(&self) -> &Contents {
        &self.contents
    }

    /// The same for workspaces that differ only in their times.
    pub fn content(&self) -> Id {
        self.root.content().2
    }

    /// Whether changes are found by notification, rather than by a scan at each checkpoint.
    pub fn is_notified(&self) -> bool {
        self.watcher.is_notified()
    }

    /// Whether the last checkpoint had to leave a file out. See [`Checkpoint::leased`].
    pub fn is_incomplete(&self) -> bool {
        self.is_incomplete
    }

    /// Makes the next checkpoint read every file.
    pub fn distrust(&mut self) {
        self.watcher.suspects.doubt_all(Doubt::Full);
    }

    /// Makes the next checkpoint read this path.
    pub fn touch(&mut self, path: &Text) {
        self.watcher.touch(path);
    }

    pub fn drain_events(&mut self) {
        self.watcher.drain();
    }

    /// Gathers what a checkpoint must look at, given the files that processes could be writing
    /// through a mapping now. Returns whether there is anything.
    pub fn prepare(&mut self, mapped: Vec<Text>, is_busy: bool) -> bool {
        self.is_busy = is_busy;
        let earlier = std::mem::replace(&mut self.mapped, mapped);
        earlier.iter().chain(&self.mapped).for_each(|path| self.watcher.touch(path));
        self.read.drain(..).for_each(|path| self.watcher.suspects.mark(&path, Doubt::Again));
        self.watcher.drain();
        !self.watcher.suspects.is_empty()
    }

    /// Stores what has changed, and puts back what is protected.
    pub fn checkpoint(&mut self, room: &dyn Room) -> io::Result<Checkpoint> {
        let before = self.root.clone();
        let checkpoint = self.store_changes(room)?;
        let Some((reverted, tree)) =
            super::protect::reverted(&self.contents, &before, &self.root, &checkpoint.changes, &self.protected)?
        else {
            return Ok(checkpoint);
        };
        // A job that goes on writing is caught at the next checkpoint, which compares with this tree.
        let (written, wanted) = (self.root.clone(), self.contents.store.root_of(tree)?);
        let restored = Restorer::new(&self.contents, self.owner).folder(
            self.view.as_fd(),
            &Text::default(),
            Some(&written),
            &wanted,
        );
        restored.or_else(|error| if self.is_busy { Ok(()) } else { Err(error) })?;
        reverted.iter().for_each(|path| self.watcher.touch(path));
        (self.tree, self.root) = (tree, wanted);
        Ok(Checkpoint { changes: self.contents.store.changes(&before, &self.root)?, reverted, ..checkpoint })
    }

    fn store_changes(&mut self, room: &dyn Room) -> io::Result<Checkpoint> {
        let began = Time::now();
        let (mut root, mut discarded) = (self.root.clone(), Vec::new());
        let leases = Leases::default();
        for round in 1..=MOST_PASSES {
            let (mut unstored, is_settled) = self.pass(&mut root, room, &leases).inspect_err(|_| self.distrust())?;
            if unstored.is_empty() && is_settled {
                break;
            }
            // What can't be stored can't stay, or the step would not be the truth. The largest go
            // first, which may leave room for the rest.
            unstored.sort();
            let mut needed: u128 = unstored.iter().map(|&(size, _)| u128::from(size)).sum();
            while let Some((size, path)) = unstored.pop() {
                if round > 1 || !u64::try_from(needed).is_ok_and(|needed| room.has(needed)) {
                    room.release(self.put_back(&root, &path)?);
                    needed -= u128::from(size);
                    discarded.push(path.clone());
                }
                self.watcher.touch(&path);
            }
        }
        let store = &self.contents.store;
        let changes = store.changes(&self.root, &root)?;
        if root != self.root {
            (self.tree, self.root) = (store.commit(&root)?, root);
        }
        self.since = began;
        store.forget_nodes();
        let leased = leases.into_held();
        self.is_incomplete = !leased.is_empty();
        leased.iter().for_each(|path| self.watcher.touch(path));
        Ok(Checkpoint { changes, discarded, reverted: Vec::new(), leased })
    }

    /// Makes the view hold exactly `target`. Nothing else may be writing to it.
    pub fn move_to(&mut self, target: TreeId, room: &dyn Room) -> io::Result<Checkpoint> {
        let (before, wanted) = (self.root.clone(), self.contents.store.root_of(target)?);
        // The checkpoint reads back what was written, so the step is what is really there.
        for _ in 0..MOST_PASSES {
            Restorer::new(&self.contents, self.owner).folder(
                self.view.as_fd(),
                &Text::default(),
                Some(&self.root),
                &wanted,
            )?;
            self.store_changes(&Unbounded(room))?;
            if self.tree == target {
                return Ok(Checkpoint {
                    changes: self.contents.store.changes(&before, &wanted)?,
                    ..Checkpoint::default()
                });
            }
        }
        Err(io::Error::other("it keeps changing"))
    }

    /// Brings `root` up to date. Returns what did not fit, and whether the rest can be relied on.
    fn pass(&mut self, root: &mut Entry, room: &dyn Room, leases: &Leases) -> io::Result<(Vec<(u64, Text)>, bool)> {
        self.watcher.drain();
        let suspects = std::mem::take(&mut self.watcher.suspects);
        let pass = Pass {
            contents: &self.contents,
            watcher: Mutex::new(&mut self.watcher),
            since: self.since,
            room,
            workers: Workers::new(),
            leases,
            unstored: Mutex::default(),
            linked: Mutex::default(),
            read: Mutex::default(),
            raced: false.into(),
        };
        *root = pass.folder(self.view.as_fd(), &Text::default(), Some(root), &suspects.marks, suspects.all)?;
        let Pass { unstored, linked, raced, read, .. } = pass;
        if self.is_busy {
            self.read.extend(read.into_inner().expect("no panic while locked"));
        }
        let linked = linked.into_inner().expect("no panic while locked");
        let must_scan = suspects.all == Doubt::None
            && (!self.watcher.is_notified()
                || linked.iter().any(|&(inode, names)| self.watcher.known_names(inode) < names));
        if must_scan {
            self.watcher.suspects.doubt_all(Doubt::Some);
        }
        Ok((unstored.into_inner().expect("no panic while locked"), !must_scan && !raced.into_inner()))
    }

    /// Makes one path as it is in `root`. Returns the disk space that this freed.
    fn put_back(&self, root: &Entry, path: &Text) -> io::Result<u64> {
        let parent = path.parent().components().try_fold(self.view.try_clone()?, fs::open_folder);
        let Ok(parent) = parent else { return Ok(0) };
        let old = self.contents.store.lookup(root, path)?;
        let taken = fs::stat(&parent, path.file_name())?.map_or(0, |stat| stat.st_blocks as u64 * 512);
        Restorer::new(&self.contents, self.owner).entry(parent.as_fd(), path, None, old.as_ref())?;
        Ok(taken.saturating_sub(old.map_or(0, |old| old.bytes())))
    }

    /// Makes sure that the folder at `path` can be renamed. See [`super::renames`].
    pub fn make_renamable(&self, path: &Text) -> io::Result<()> {
        super::renames::make_renamable(fs::open_folder(&self.view, &path.parent())?.as_fd(), path.file_name())
    }

    /// Whether the base has a folder at `path`. No other folder can be stuck in a lower layer.
    pub fn is_base_folder(&self, path: &Text) -> bool {
        let entry = self.contents.store.lookup(&self.contents.base, path);
        !path.is_empty() && entry.is_ok_and(|entry| entry.is_some_and(|entry| entry.folder().is_some()))
    }
}

/// The room for a tree that is stored already, however large its sparse files are.
struct Unbounded<'a>(&'a dyn Room);

impl Room for Unbounded<'_> {
    fn has(&self, _: u64) -> bool {
        true
    }

    fn take(&self, bytes: u64) -> bool {
        self.0.take(bytes)
    }

    fn release(&self, bytes: u64) {
        self.0.release(bytes);
    }
}

fn watch_all(
    contents: &Contents,
    watcher: &mut Watcher,
    folder: BorrowedFd,
    path: &Text,
    entry: &Entry,
) -> io::Result<()> {
    watcher.watch(path, folder, rustix::fs::fstat(folder)?.st_ino);
    for (name, child) in entry.folder().map(|tree| contents.store.subfolders(tree)).transpose()?.unwrap_or_default() {
        match fs::open_folder(folder, &name) {
            // Only a view that outlived a crash differs from its tree, and that is read in full.
            Err(error) if fs::is_gone(&error) => {}
            opened => watch_all(contents, watcher, opened?.as_fd(), &path.join(&name), &child)?,
        }
    }
    Ok(())
}
