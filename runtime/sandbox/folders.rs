//! A session's folders on the host.

use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::sys::fs::{self, Owner};
use crate::text::Text;
use crate::trace::Image;

/// The host folders behind what a session can write.
#[derive(Clone, Serialize, Deserialize)]
pub struct Folders {
    pub home: PathBuf,
    pub tmp: PathBuf,
    /// Certificate authorities, which the session can only read.
    pub trust: PathBuf,
    /// Changes to package caches.
    pub caches: PathBuf,
    /// The working copy, and what overlays need while they are mounted.
    pub view: PathBuf,
    /// An empty folder, which each container mounts over in its own namespace.
    pub stage: PathBuf,
}

impl Folders {
    /// The overlay's upper layer, or the whole of a plain folder.
    pub fn files(&self) -> PathBuf {
        self.view.join("files")
    }

    /// Exists while the working copy is being rearranged, and can't be used again after a crash.
    pub fn unsound(&self) -> PathBuf {
        self.view.join("unsound")
    }

    /// What Pinfold itself shows to a container. It is made anew for each.
    pub(super) fn own(&self) -> PathBuf {
        self.view.join("own")
    }

    pub(super) fn work(&self) -> PathBuf {
        self.view.join("work")
    }

    pub(super) fn cache(&self, index: usize) -> [PathBuf; 2] {
        [self.caches.join(index.to_string()), self.view.join(format!("work{index}"))]
    }

    /// Makes those that are missing.
    pub fn prepare(&self, image: &Image, owner: Owner, has_trust: bool) -> io::Result<()> {
        let caches: Vec<_> = (0..image.caches.len()).map(|index| self.cache(index)).collect();
        // A volatile overlay won't mount on a work folder that has been used.
        let works: Vec<_> = caches.iter().map(|[_, work]| work.clone()).chain([self.work()]).collect();
        if self.view.exists() {
            works.iter().chain([&self.own()]).try_for_each(|work| fs::remove_path(work))?;
        }
        let make = |path: &Path| std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
        for folder in [&self.home, &self.tmp, &self.files()].into_iter().chain(caches.iter().map(|[files, _]| files)) {
            make(folder)?;
            owner.give(rustix::fs::CWD, &Text::from(folder.as_path()))?;
        }
        if has_trust {
            make(&self.trust)?;
            rustix::fs::chmod(&self.trust, 0o755.into())?;
        }
        rustix::fs::chmod(&self.tmp, 0o1777.into())?;
        works.iter().try_for_each(|work| make(work))
    }
}
