//! A plan's files, as mounts on an image that holds only links. So an image is the same files, with the same
//! owner, on either backend.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use bollard::models::{Mount, MountBindOptions, MountType, MountVolumeOptions, MountVolumeOptionsDriverConfig};

use crate::sandbox::kit::{self, Kit};
use crate::sandbox::plan::{Part, Plan, write_file};
use crate::sys::fs::{self, Owner};
use crate::text::Text;

/// Holds the socket that the guest calls.
pub const DOOR: &str = "/run/door";
/// A read-only twin of the workspace, in which the folders above protected paths are mount points.
pub const PINS: &str = "/run/pins";
/// The engine or the plan has its own of these.
const NOT_FROM_AN_IMAGE: [&str; 5] = ["dev", "proc", "run", "sys", "tmp"];

pub struct Layout {
    /// The image, as a tar archive.
    pub root: Vec<u8>,
    pub mounts: Vec<Mount>,
    pub door: OwnedFd,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Writable,
    ReadOnly,
    /// A folder of an image, which gets a layer of mount points if it needs any.
    Image,
    /// A folder of the host. It always gets that layer, since a socket can be reached through a bind.
    Host,
}

#[derive(Default)]
struct Sources {
    /// By the path inside.
    mounts: BTreeMap<PathBuf, (PathBuf, Kind)>,
    links: BTreeMap<PathBuf, PathBuf>,
}

struct Host<'a> {
    mounts: &'a [crate::sys::mount::Mounted],
    parts: &'a [(&'a Path, Part<'a>)],
    /// Holds the layers of mount points.
    own: &'a Path,
}

pub fn lay_out(plan: &Plan, protected: &[Text], kit: &Kit) -> io::Result<Layout> {
    let own_path = plan.folders.own();
    let own = fs::make_folders(fs::open_trusted_folder(&plan.folders.view)?, &"own".into(), Owner(None))?;
    let own_folder = |name: &str| fs::make_folders(&own, &name.into(), Owner(None));
    let (door, mut sources) = (own_folder("door")?, Sources::default());
    own_folder("empty").and_then(|_| write_file(own.as_fd(), &"blank".into(), "", 0o444))?;
    plan.image_root.iter().try_for_each(|root| sources.add_image(root))?;
    let (host_mounts, parts) = (crate::sys::mount::table()?, plan.parts());
    for &(path, part) in &parts {
        match part {
            Part::ReadOnly => sources.add_host(path, &Host { mounts: &host_mounts, parts: &parts, own: &own_path })?,
            // The engine would leave files of root's in the copy's work folder.
            Part::Cache(_) => {}
            Part::Masked if path.exists() => {
                sources.add(path, own_path.join(if path.is_dir() { "empty" } else { "blank" }), Kind::ReadOnly)
            }
            Part::Masked => {}
            Part::Private(folder) => sources.add(path, folder, Kind::Writable),
            Part::Workspace => sources.add_workspace(path, plan, protected),
        }
    }
    for path in plan.write_etc(own_folder("etc")?.as_fd())? {
        sources.add(Path::new("/etc").join(path.as_path()), own_path.join("etc").join(path.as_path()), Kind::ReadOnly);
    }
    // The guest's loader would obey an image's.
    if plan.image_root.as_ref().is_some_and(|root| root.join("etc/ld.so.preload").symlink_metadata().is_ok()) {
        sources.add("/etc/ld.so.preload", own_path.join("blank"), Kind::ReadOnly);
    }
    // The loader looks in folders beneath the kit's too, so none of that may be the image's.
    let kit_folder = own_folder("kit")?;
    kit.files.iter().try_for_each(|(_, path)| {
        write_file(kit_folder.as_fd(), &Text::from(path.as_path()).file_name().into(), "", 0o444)
    })?;
    sources.add(kit::FOLDER, own_path.join("kit"), Kind::ReadOnly);
    kit.files.iter().chain(&plan.extras).for_each(|(source, path)| sources.add(path, source, Kind::ReadOnly));
    sources.add(DOOR, own_path.join("door"), Kind::ReadOnly);
    Ok(Layout { mounts: sources.mounts(plan, &own)?, root: sources.archive()?, door })
}

impl Sources {
    fn add(&mut self, path: impl Into<PathBuf>, source: impl Into<PathBuf>, kind: Kind) {
        self.mounts.insert(path.into(), (source.into(), kind));
    }

    fn add_image(&mut self, root: &Path) -> io::Result<()> {
        for entry in std::fs::read_dir(root)? {
            let entry = entry?;
            let (path, kind) = (Path::new("/").join(entry.file_name()), entry.file_type()?);
            match entry.path().read_link() {
                _ if NOT_FROM_AN_IMAGE.iter().any(|name| entry.file_name() == *name) => {}
                Ok(target) => drop(self.links.insert(path, target)),
                Err(_) => self.add(path, entry.path(), if kind.is_dir() { Kind::Image } else { Kind::ReadOnly }),
            }
        }
        Ok(())
    }

    fn add_host(&mut self, path: &Path, host: &Host) -> io::Result<()> {
        // It may be gone by the time that a session is resumed.
        let Ok(real) = path.canonicalize() else { return Ok(()) };
        if path.parent() == Some("/".as_ref()) && path.is_symlink() && real.starts_with("/usr") {
            self.links.insert(path.into(), path.read_link()?);
        } else if real.is_file() {
            self.add(path, real, Kind::ReadOnly);
        } else if host.own.starts_with(&real) {
            // One layer of an overlay can't be inside another, so this folder is rebuilt from its entries.
            let entries = std::fs::read_dir(path)?.flatten().map(|entry| entry.path());
            for entry in entries.filter(|entry| host.parts.iter().all(|(other, _)| other != entry)) {
                match entry.read_link() {
                    Ok(target) => drop(self.links.insert(entry, target)),
                    Err(_) => self.add_host(&entry, host)?,
                }
            }
        } else if real.is_dir() {
            // An overlay does not reach into mounts beneath its layers.
            let beneath = host.mounts.iter().map(|mount| &mount.point).filter(|point| point.is_dir()).chain([&real]);
            let beneath = beneath.filter_map(|point| Some((path.join(point.strip_prefix(&real).ok()?), point)));
            beneath.for_each(|(path, point)| self.add(path.components().collect::<PathBuf>(), point, Kind::Host));
        }
        Ok(())
    }

    /// No command is running, so the protected paths are the files and folders that the tree has there.
    fn add_workspace(&mut self, path: &Path, plan: &Plan, protected: &[Text]) {
        let files = plan.folders.files();
        self.add(path, &files, if plan.readonly { Kind::ReadOnly } else { Kind::Writable });
        protected.iter().for_each(|one| self.add(path.join(one.as_path()), files.join(one.as_path()), Kind::ReadOnly));
        // A folder that is a mount point anywhere in the namespace can't be renamed or removed.
        let parents: BTreeSet<&Path> = protected.iter().flat_map(|one| one.as_path().ancestors().skip(1)).collect();
        for parent in parents.iter().filter(|_| parents.len() > 1) {
            self.add(
                Path::new(PINS).join(parent).components().collect::<PathBuf>(),
                files.join(parent),
                Kind::ReadOnly,
            );
        }
    }

    /// Also makes each mount point, which the engine would make as root, or could not make at all.
    fn mounts(&self, plan: &Plan, own: &OwnedFd) -> io::Result<Vec<Mount>> {
        let layer = |path: &Path| Text(format!("layer-{:.16}", crate::store::Id::of(&Text::from(path))).into());
        let mut layered: BTreeSet<&Path> =
            self.mounts.iter().filter(|(_, (_, kind))| *kind == Kind::Host).map(|(path, _)| path.as_path()).collect();
        for (path, (source, _)) in &self.mounts {
            let Some((above, (folder, kind))) =
                path.ancestors().skip(1).find_map(|above| self.mounts.get_key_value(above))
            else {
                continue;
            };
            let (root, owner) = match kind {
                Kind::Image | Kind::Host => {
                    layered.insert(above);
                    (fs::make_folders(own, &layer(above), Owner(None))?, Owner(None))
                }
                Kind::Writable if !folder.starts_with(plan.folders.files()) => {
                    (fs::open_trusted_folder(folder)?, plan.user.owner())
                }
                _ => continue,
            };
            let rest = Text::from(path.strip_prefix(above).unwrap_or(path));
            if source.is_dir() {
                fs::make_folders(root, &rest, owner)?;
            } else {
                write_file(root.as_fd(), &rest, "", 0o444)?;
            }
        }
        let mount = |(path, (source, kind)): (&PathBuf, &(PathBuf, Kind))| {
            let target = Some(utf8(path)?);
            if !layered.contains(path.as_path()) {
                let bind_options = Some(MountBindOptions { non_recursive: Some(true), ..Default::default() });
                let (source, read_only) = (Some(utf8(source)?), Some(*kind != Kind::Writable));
                return Ok(Mount {
                    typ: Some(MountType::BIND),
                    target,
                    source,
                    read_only,
                    bind_options,
                    ..Default::default()
                });
            }
            fs::make_folders(own, &layer(path), Owner(None))?;
            let layers = [utf8(&plan.folders.own().join(layer(path).as_path()))?, utf8(source)?];
            let layers = layers.map(|layer| layer.replace('\\', "\\\\").replace(',', "\\,").replace(':', "\\:"));
            let options = [
                ("type", "overlay".into()),
                ("device", "overlay".into()),
                ("o", format!("nodev,nosuid,lowerdir={}", layers.join(":"))),
            ];
            let options = Some(HashMap::from(options.map(|(key, value)| (key.into(), value))));
            let driver_config = Some(MountVolumeOptionsDriverConfig { name: Some("local".into()), options });
            let volume_options = Some(MountVolumeOptions { no_copy: Some(true), driver_config, ..Default::default() });
            Ok(Mount { typ: Some(MountType::VOLUME), target, volume_options, ..Default::default() })
        };
        self.mounts.iter().map(mount).collect()
    }

    /// A link gives way to anything that is mounted at or beneath it.
    fn archive(&self) -> io::Result<Vec<u8>> {
        let mut archive = tar::Builder::new(Vec::new());
        for (path, target) in
            self.links.iter().filter(|(link, _)| !self.mounts.keys().any(|path| path.starts_with(link)))
        {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(tar::EntryType::Symlink);
            header.set_mode(0o777);
            header.set_size(0);
            header.set_uid(0);
            header.set_gid(0);
            archive.append_link(&mut header, path.strip_prefix("/").unwrap_or(path), target)?;
        }
        archive.into_inner()
    }
}

fn utf8(path: &Path) -> io::Result<String> {
    path.to_str()
        .map(Into::into)
        .ok_or_else(|| io::Error::other(format!("an engine can't mount {}, whose path is not UTF-8", Text::from(path))))
}
