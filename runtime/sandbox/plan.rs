//! What a container is to have, whichever backend makes it.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Folders, User};
use crate::guest::protocol::Setup;
use crate::policy::Limits;
use crate::sys::fs::{self, Owner};
use crate::text::Text;
use crate::trace::{Image, View};

#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub user: User,
    pub image: Image,
    /// The unpacked files of an image other than `host`.
    pub image_root: Option<PathBuf>,
    pub limits: Limits,
    pub folders: Folders,
    /// The base, newest layer first.
    pub layers: Vec<PathBuf>,
    /// `None` prefers an overlay.
    pub view: Option<View>,
    pub readonly: bool,
    /// Whether the guest is to wait for a list of protected paths.
    pub protects: bool,
    /// Host paths that are Pinfold's own, each with where the session can read it.
    pub extras: Vec<(PathBuf, PathBuf)>,
    /// Files to add to `/etc`, by their paths there.
    pub etc: Vec<(Text, String)>,
    /// To listen on, on the session's loopback.
    pub ports: Vec<u16>,
    /// Whether there is a budget for CPU time, which is worth a cgroup.
    pub meters_cpu: bool,
    /// In a pod, the socket of the container that is to run the guest.
    pub slot: Option<PathBuf>,
    /// The backend fills in the parts that depend on what the host can enforce.
    pub setup: Setup,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part<'a> {
    /// The host's own, at the same path.
    ReadOnly,
    Cache(usize),
    Private(&'a Path),
    Masked,
    Workspace,
}

impl Plan {
    /// What is mounted where, each after those above it.
    pub(super) fn parts(&self) -> Vec<(&Path, Part<'_>)> {
        let (image, folders) = (&self.image, &self.folders);
        let mut parts: BTreeMap<&Path, Part> =
            image.read_only.iter().map(|path| (path.as_path(), Part::ReadOnly)).collect();
        parts.extend(image.masked.iter().map(|path| (path.as_path(), Part::Masked)));
        parts.extend(image.caches.iter().enumerate().map(|(index, path)| (path.as_path(), Part::Cache(index))));
        parts.extend([
            ("/tmp".as_ref(), Part::Private(&folders.tmp)),
            ("/var/tmp".as_ref(), Part::Private(&folders.tmp)),
            (image.home.as_path(), Part::Private(&folders.home)),
        ]);
        parts.insert(self.setup.workspace.as_path(), Part::Workspace);
        let mut needed = Vec::<(&Path, Part)>::new();
        for (path, part) in parts {
            let above = needed.iter().rfind(|(other, _)| path.starts_with(other)).map(|(_, part)| *part);
            match (part, matches!(above, Some(Part::ReadOnly | Part::Cache(_)))) {
                (Part::ReadOnly, true) | (Part::Masked, false) => {}
                _ => needed.push((path, part)),
            }
        }
        needed
    }

    /// Writes the session's own part of `/etc` into a folder, and returns the paths there.
    pub(super) fn write_etc(&self, etc: BorrowedFd) -> io::Result<Vec<Text>> {
        let (user, home, host) = (&self.user, self.image.home.lossy(), &self.setup.session);
        let (name, uid, gid) = (user.name(), user.uid, user.gid);
        let nobody = if uid == 65534 { "" } else { "nobody:x:65534:65534::/nonexistent:/usr/sbin/nologin\n" };
        let files = [
            (
                "passwd",
                format!("root:x:0:0::/nonexistent:/usr/sbin/nologin\n{name}:x:{uid}:{gid}::{home}:/bin/sh\n{nobody}"),
            ),
            ("group", format!("root:x:0:\n{name}:x:{gid}:\nnogroup:x:65534:\n")),
            ("hostname", format!("{host}\n")),
            ("hosts", format!("127.0.0.1 localhost {host}\n::1 localhost ip6-localhost\n")),
            // Nothing listens there, so a lookup fails at once.
            ("resolv.conf", "nameserver 127.0.0.1\n".into()),
        ];
        let write = |(path, text): (Text, String)| write_file(etc, &path, &text, 0o644).map(|()| path);
        files.into_iter().map(|(name, text)| (name.into(), text)).chain(self.etc.clone()).map(write).collect()
    }
}

/// In place of whatever is there.
pub(super) fn write_file(root: BorrowedFd, path: &Text, text: &str, mode: u32) -> io::Result<()> {
    let folder = fs::make_folders(root, &path.parent(), Owner(None))?;
    fs::remove(&folder, path.file_name())?;
    let mut file = fs::create_file(folder, path.file_name())?;
    file.write_all(text.as_bytes())?;
    Ok(rustix::fs::fchmod(file, mode.into())?)
}
