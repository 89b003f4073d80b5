//! Where an apply keeps new and replaced files. A rename can't leave a mount, so each mount that it writes to gets a
//! staging folder of its own.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, FileType, StatxFlags};
use serde::{Deserialize, Serialize};

use super::target::SourceTarget;
use crate::store::Kind;
use crate::store::merge::{Edit, Present};
use crate::sys::fs;
use crate::text::Text;

/// How one edit is made.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Route {
    /// The number of its staging folder.
    pub staging: usize,
    /// The file is itself a mount, and so can be written to, but not replaced.
    pub in_place: bool,
}

/// The staging folders, which have yet to be made, and the route of each edit.
pub struct Plan {
    pub folders: Vec<PathBuf>,
    pub routes: Vec<Route>,
}

/// What a rename stays within. A btrfs subvolume is on its parent's mount, but has a device number of its own.
#[derive(Clone, Copy, PartialEq)]
struct Volume {
    mount: u64,
    device: (u32, u32),
}

/// What is known of a folder of the source.
#[derive(Clone)]
struct Folder {
    volume: Volume,
    /// The highest writable folder above it on its volume. No edit removes that, since its own parent is out of reach.
    top: Option<Text>,
}

struct Planner<'a> {
    target: &'a SourceTarget,
    known: HashMap<Text, Folder>,
    /// The number of the staging folder for each `top`.
    numbers: HashMap<Text, usize>,
    folders: Vec<PathBuf>,
}

/// `journal` is the apply's folder in the state folder.
pub fn plan(journal: &Path, target: &SourceTarget, edits: &[Edit]) -> io::Result<Plan> {
    let volume = volume_of(&target.root, Path::new("."))?;
    // The state folder is best, since nothing shows in the source meanwhile.
    let candidates = [journal.to_owned(), target.path.join(".git")];
    let is_fit = |path: &&PathBuf| {
        path.is_dir() && !path.is_symlink() && volume_of(rustix::fs::CWD, path).is_ok_and(|other| other == volume)
    };
    let first = new_name(candidates.iter().find(is_fit).unwrap_or(&target.path))?;
    let root = Text::default();
    let mut planner = Planner {
        target,
        known: HashMap::from([(root.clone(), Folder { volume, top: Some(root.clone()) })]),
        numbers: HashMap::from([(root, 0)]),
        folders: vec![first],
    };
    let route = |edit: &Edit| planner.route(edit).map_err(|error| io::Error::other(format!("{}: {error}", edit.path)));
    let routes = edits.iter().map(route).collect::<io::Result<_>>()?;
    Ok(Plan { folders: planner.folders, routes })
}

impl Planner<'_> {
    fn route(&mut self, edit: &Edit) -> io::Result<Route> {
        let (parent, after) = (self.folder(&edit.path.parent())?, edit.after.as_ref().map(|entry| &entry.kind));
        // Only its mode changes.
        if matches!((&edit.before, after), (Some(Present::Folder { .. }), Some(Kind::Folder(_)))) {
            return Ok(Route::default());
        }
        if edit.before.is_some() && volume_of(&self.target.root, edit.path.as_path())?.mount != parent.volume.mount {
            let was_file = matches!(&edit.before, Some(Present::Leaf(old)) if matches!(old.kind, Kind::File { .. }));
            if was_file && matches!(after, Some(Kind::File { .. })) {
                return Ok(Route { staging: 0, in_place: true });
            }
            return Err(io::Error::other("it is a mount point, which can't be removed until it is unmounted"));
        }
        let top = parent.top.ok_or_else(|| io::Error::other("its folder is on a mount that you can't write to"))?;
        if !self.numbers.contains_key(&top) {
            self.numbers.insert(top.clone(), self.folders.len());
            self.folders.push(new_name(&self.target.path.join(top.as_path()))?);
        }
        Ok(Route { staging: self.numbers[&top], in_place: false })
    }

    /// A folder that the edits will make is like its parent.
    fn folder(&mut self, path: &Text) -> io::Result<Folder> {
        if let Some(known) = self.known.get(path) {
            return Ok(known.clone());
        }
        let mut folder = self.folder(&path.parent())?;
        if self.target.seen.borrow().get(path).is_some_and(|stat| fs::file_type(stat) == FileType::Directory) {
            let volume = volume_of(&self.target.root, path.as_path())?;
            if volume != folder.volume || folder.top.is_none() {
                let access =
                    rustix::fs::accessat(&self.target.root, path.as_path(), Access::WRITE_OK, AtFlags::empty());
                folder = Folder { volume, top: access.ok().map(|()| path.clone()) };
            }
        }
        self.known.insert(path.clone(), folder.clone());
        Ok(folder)
    }
}

fn volume_of(folder: impl AsFd, path: &Path) -> io::Result<Volume> {
    let found = rustix::fs::statx(folder, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::MNT_ID)?;
    Ok(Volume { mount: found.stx_mnt_id, device: (found.stx_dev_major, found.stx_dev_minor) })
}

fn new_name(parent: &Path) -> io::Result<PathBuf> {
    Ok(parent.join(format!(".pinfold-apply-{}", fs::random_hex(8)?)))
}
