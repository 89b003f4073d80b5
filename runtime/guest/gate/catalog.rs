//! The names that the image's `PATH` gives to its programs, and which program a file is a copy of.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{AtFlags, FileType};

use super::locate::{FileId, Located, Locator, file_type, status};
use crate::policy::{CommandRules, Programs};
use crate::sys::fs;
use crate::text::Text;

pub struct Catalog {
    /// Held open, so that renaming what is above them changes nothing.
    folders: Vec<OwnedFd>,
    home: Text,
    /// Where the names in deny, ask and counted rules lead, and those of multi-call programs. These
    /// must be known for every exec.
    watched: HashMap<FileId, Vec<String>>,
    /// Whether such a rule has a glob for its program, which only the full listing can answer.
    watches_globs: bool,
    /// Takes milliseconds to make, so it waits until a program needs it.
    listing: OnceCell<Listing>,
}

#[derive(Default)]
struct Listing {
    names: HashMap<FileId, Vec<String>>,
    /// Paths by way of `folders`.
    by_size: HashMap<u64, Vec<Text>>,
    folders: Vec<OwnedFd>,
}

impl Catalog {
    pub fn new(rules: &CommandRules, locator: &Locator, search_path: &Text, home: &Text) -> Self {
        let folders = image_folders(locator, search_path.split(|&byte| byte == b':').map(Text::from));
        let mut catalog = Self {
            folders,
            home: home.clone(),
            watched: HashMap::new(),
            watches_globs: false,
            listing: OnceCell::new(),
        };
        catalog.watch(rules, locator);
        catalog
    }

    pub fn watch(&mut self, rules: &CommandRules, locator: &Locator) {
        let (folders, sets) = (&self.folders, || rules.sets().map(|(_, commands)| commands));
        let restricting =
            || sets().flat_map(|set| set.deny.iter().chain(&set.ask)).chain(&rules.counted).map(|rule| rule.program());
        let by_path =
            sets().flat_map(|set| &set.allow).map(|rule| rule.program()).filter(|program| program.starts_with('/'));
        let mut watched: HashMap<_, Vec<String>> = HashMap::new();
        for name in restricting().chain(by_path).chain(Programs::known().multi_call.iter().map(String::as_str)) {
            let paths = match name.starts_with('/') {
                true => vec![Text::from(name)],
                false => folders
                    .iter()
                    .filter(|folder| matches!(fs::stat(folder, name.as_bytes()), Ok(Some(_))))
                    .map(|folder| inside(folder, name.as_bytes()))
                    .collect(),
            };
            for file in paths.iter().filter_map(|path| locator.locate_own(path).ok()).filter(is_wholly_in_image) {
                watched.entry(file.id).or_default().push(name.to_owned());
            }
        }
        self.watches_globs = restricting().any(|program| program != "*" && program.contains(['*', '?']));
        self.watched = watched;
    }

    /// Other names of a file in the image: those that could restrict it, or if `thorough`, all of them.
    pub fn names(&self, locator: &Locator, file: FileId, thorough: bool) -> impl Iterator<Item = &String> {
        let listed = (thorough || self.watches_globs).then(|| self.listing(locator).names.get(&file)).flatten();
        self.watched.get(&file).into_iter().chain(listed).flatten()
    }

    /// The program in the image that has exactly the same bytes.
    pub fn original(&self, locator: &Locator, copy: &Located) -> Option<Located> {
        let candidates = self.listing(locator).by_size.get(&copy.size).filter(|_| copy.size > 0)?;
        let mut originals =
            candidates.iter().filter_map(|path| locator.locate_own(path).ok()).filter(is_wholly_in_image);
        originals.find(|original| original.open().is_ok_and(|a| copy.open().is_ok_and(|b| have_same_bytes(a, b))))
    }

    fn listing(&self, locator: &Locator) -> &Listing {
        self.listing.get_or_init(|| {
            let known = Programs::known();
            let versions =
                known.version_folders.iter().flat_map(|folder| std::fs::read_dir(self.home.as_path().join(folder)));
            let shimmed =
                image_folders(locator, versions.flatten().flatten().map(|version| version.path().join("bin").into()));
            let libraries = image_folders(locator, ["/lib64", "/lib"].map(Text::from));
            let mut listing = Listing::default();
            for folder in self.folders.iter().chain(&shimmed) {
                listing.add(locator, folder, |_| true);
            }
            for folder in &libraries {
                listing.add(locator, folder, |name| known.is_loader(name));
            }
            listing.folders.extend(shimmed.into_iter().chain(libraries));
            listing
        })
    }
}

impl Listing {
    fn add(&mut self, locator: &Locator, folder: &OwnedFd, wanted: impl Fn(&str) -> bool) {
        for name in fs::list(folder).unwrap_or_default().iter().filter(|name| wanted(&name.lossy())) {
            let path = inside(folder, name);
            let (id, size) = match status(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(found) if file_type(&found) == FileType::RegularFile => (FileId::of(&found), found.stx_size),
                _ => match locator.locate_own(&path).ok().filter(is_wholly_in_image) {
                    Some(file) => (file.id, file.size),
                    None => continue,
                },
            };
            let names = self.names.entry(id).or_default();
            if names.is_empty() {
                self.by_size.entry(size).or_default().push(path);
            }
            names.push(name.lossy().into_owned());
        }
    }
}

/// Opens those of `paths` that are folders of the image, each once.
fn image_folders(locator: &Locator, paths: impl IntoIterator<Item = Text>) -> Vec<OwnedFd> {
    let mut seen = std::collections::HashSet::new();
    let folders = paths.into_iter().filter_map(|path| fs::open_trusted_folder(path.as_path()).ok());
    folders
        .filter(|folder| {
            status(folder, b"", AtFlags::empty())
                .is_ok_and(|found| locator.is_in_image(folder.as_fd(), &found) && seen.insert(FileId::of(&found)))
        })
        .collect()
}

fn inside(folder: &OwnedFd, name: &[u8]) -> Text {
    Text::from(fs::fd_path(folder)).join(name)
}

pub fn is_wholly_in_image(file: &Located) -> bool {
    file.in_image && file.chosen_names.is_empty()
}

fn have_same_bytes(a: File, b: File) -> bool {
    let next = |file: &File, length| {
        let mut piece = Vec::with_capacity(length);
        file.take(length as u64).read_to_end(&mut piece).ok().map(|_| piece)
    };
    // Programs of one size nearly always differ in their first page.
    let mut length = 4096;
    loop {
        match (next(&a, length), next(&b, length)) {
            (Some(left), Some(right)) if left == right && left.is_empty() => return true,
            (Some(left), Some(right)) if left == right => length = 64 << 10,
            _ => return false,
        }
    }
}
