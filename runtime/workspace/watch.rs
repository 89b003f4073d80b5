//! Which paths may have changed since the last checkpoint.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem::MaybeUninit;
use std::ops::Bound;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::sys::fs;
use crate::text::Text;

/// Past this many marks, a scan is cheaper than keeping them.
const MOST_MARKS: usize = 200_000;

/// How far a name's last record can be trusted, from most to least.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    #[default]
    None,
    /// Unchanged if `stat` says so.
    Some,
    /// It was read while a process could have been mapping it, and must be read once more.
    Again,
    /// It must be read again.
    Full,
}

/// The doubted names beneath a folder.
#[derive(Default)]
pub struct Marks {
    pub doubt: Doubt,
    pub children: BTreeMap<Text, Marks>,
}

/// Everything that a checkpoint must look at.
#[derive(Default)]
pub struct Suspects {
    /// The doubt that falls on every name, because events were lost.
    pub all: Doubt,
    pub marks: Marks,
    count: usize,
    /// The files whose every name is marked, and whether in full.
    inodes: HashSet<(u64, bool)>,
}

impl Suspects {
    pub fn mark(&mut self, path: &Text, doubt: Doubt) {
        let mut marks = &mut self.marks;
        for name in path.components() {
            if !marks.children.contains_key(name) {
                self.count += 1;
            }
            marks = marks.children.entry(name.into()).or_default();
        }
        marks.doubt = marks.doubt.max(doubt);
    }

    pub fn doubt_all(&mut self, doubt: Doubt) {
        self.all = self.all.max(doubt);
    }

    pub fn is_empty(&self) -> bool {
        self.all == Doubt::None && self.count == 0 && self.marks.doubt == Doubt::None
    }
}

/// The entries of a map by path that are at `path` or beneath it.
fn at_or_beneath<'a, V>(
    map: &'a BTreeMap<Text, V>,
    path: &Text,
) -> impl Iterator<Item = (&'a Text, &'a V)> + use<'a, V> {
    // `0` is the byte after `/`.
    let bound = |last: u8| Text([&path[..], &[last]].concat());
    map.get_key_value(path).into_iter().chain(map.range((Bound::Included(bound(b'/')), Bound::Excluded(bound(b'0')))))
}

pub struct Watcher {
    /// `None` where the host has run out of watches. Every checkpoint is then a scan.
    inotify: Option<OwnedFd>,
    /// Each folder's inode and watch.
    folders: BTreeMap<Text, (u64, i32)>,
    paths: HashMap<i32, Text>,
    /// The inode of each file with several names. A write through one name sends no event for the others.
    linked: BTreeMap<Text, u64>,
    names_of: HashMap<u64, HashSet<Text>>,
    pub suspects: Suspects,
}

impl Watcher {
    pub fn new() -> Self {
        Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            folders: BTreeMap::new(),
            paths: HashMap::new(),
            linked: BTreeMap::new(),
            names_of: HashMap::new(),
            suspects: Suspects::default(),
        }
    }

    pub fn is_notified(&self) -> bool {
        self.inotify.is_some()
    }

    /// Watches a folder. Returns whether it is the one that was at `path` before.
    pub fn watch(&mut self, path: &Text, folder: BorrowedFd, inode: u64) -> bool {
        let events = WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE;
        let watch = self.inotify.as_ref().map(|inotify| inotify::add_watch(inotify, fs::fd_path(folder), events));
        let Some(Ok(watch)) = watch else {
            self.inotify = None;
            return self.folders.insert(path.clone(), (inode, 0)).is_some_and(|(known, _)| known == inode);
        };
        self.paths.insert(watch, path.clone());
        // An inode's number can be used again, but a watch's is not.
        self.folders.insert(path.clone(), (inode, watch)).is_some_and(|(_, known)| known == watch)
    }

    /// Notes that there is no longer a folder or a file with several names at `path`.
    pub fn forget(&mut self, path: &Text) {
        let gone: Vec<_> =
            at_or_beneath(&self.folders, path).map(|(path, &(_, watch))| (path.clone(), watch)).collect();
        for (path, watch) in gone {
            self.folders.remove(&path);
            // A folder that was moved keeps its watch, which may already stand for its new path.
            if self.paths.get(&watch) == Some(&path) {
                self.paths.remove(&watch);
            }
        }
        let unlinked: Vec<_> = at_or_beneath(&self.linked, path).map(|(path, &inode)| (path.clone(), inode)).collect();
        for (path, inode) in unlinked {
            self.linked.remove(&path);
            let names = self.names_of.entry(inode).or_default();
            names.remove(&path);
            if names.is_empty() {
                self.names_of.remove(&inode);
            }
        }
    }

    pub fn note_linked(&mut self, path: &Text, inode: u64) {
        self.linked.insert(path.clone(), inode);
        self.names_of.entry(inode).or_default().insert(path.clone());
    }

    pub fn known_names(&self, inode: u64) -> u64 {
        self.names_of.get(&inode).map_or(0, HashSet::len) as u64
    }

    /// Doubts a path, and the other names of any file at or beneath it.
    pub fn touch(&mut self, path: &Text) {
        self.suspects.mark(path, Doubt::Full);
        if self.linked.is_empty() {
            return;
        }
        for (linked, inode) in at_or_beneath(&self.linked, path) {
            let doubt = if linked == path { Doubt::Full } else { Doubt::Some };
            // Once for each file, however many of its names have events.
            let is_new = self.suspects.inodes.insert((*inode, doubt == Doubt::Full));
            for name in self.names_of.get(inode).into_iter().flatten().take_while(|_| is_new) {
                self.suspects.mark(name, doubt);
            }
        }
    }

    /// Turns the queued events into marks. Done often enough, the queue never overflows.
    pub fn drain(&mut self) {
        let Some(inotify) = self.inotify.take() else { return self.suspects.doubt_all(Doubt::Some) };
        let mut buffer = [MaybeUninit::uninit(); 8 << 10];
        let mut events = inotify::Reader::new(&inotify, &mut buffer);
        // A bound, since a busy session can make events as fast as they are read.
        for read in 0.. {
            let Ok(event) = events.next() else { break };
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW)
                || read > MOST_MARKS
                || self.suspects.count > MOST_MARKS
            {
                self.suspects.doubt_all(Doubt::Some);
                if read > MOST_MARKS {
                    break;
                }
            } else if let Some(folder) = self.paths.get(&event.wd()) {
                match event.file_name() {
                    Some(name) => self.touch(&folder.join(name.to_bytes())),
                    None if event.events().contains(ReadFlags::IGNORED) => drop(self.paths.remove(&event.wd())),
                    None => self.suspects.mark(folder, Doubt::Some),
                }
            }
        }
        self.inotify = Some(inotify);
    }
}
