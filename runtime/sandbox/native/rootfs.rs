//! Builds a container's root, in its own mount namespace, and moves into it.
//!
//! This runs in the guest before it gives up its privileges: as root, or with every capability in
//! the supervisor's user namespace.

use std::collections::BTreeMap;
use std::io::{self};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags};
use rustix::mount::{MountAttrFlags, MountFlags, MountPropagationFlags, UnmountFlags};

use super::mounts::{self, READ_ONLY, WRITABLE, handle};
use crate::error::{Context, Result};
use crate::sandbox::plan::{Part, Plan};
use crate::sys::fs::{self, Owner};
use crate::sys::mount::{self, Mounted};
use crate::text::Text;
use crate::trace::View;

const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];
/// Runtimes count CPUs here.
const CPU_TOPOLOGY: &str = "/sys/devices/system/cpu";

struct Builder<'a> {
    plan: &'a Plan,
    host_mounts: &'a [Mounted],
    /// A tmpfs for what the root is made from.
    stage: OwnedFd,
    root: OwnedFd,
    proc: OwnedFd,
    /// An overlay needs two layers.
    empty: OwnedFd,
    id_maps: BTreeMap<(u32, u32), OwnedFd>,
}

/// Returns the kind of view, and a writable handle on it.
pub fn enter(plan: &Plan, host_mounts: &[Mounted]) -> Result<(View, OwnedFd)> {
    let mut builder = Builder::new(plan, host_mounts)
        .context("cannot mount the container's root")
        .map_err(crate::sandbox::host::explain_namespaces)?;
    builder.devices().context("cannot mount /dev")?;
    let mut view = None;
    for (path, part) in plan.parts() {
        let result = match part {
            Part::ReadOnly => builder.expose(path),
            Part::Masked => builder.mask(path),
            Part::Cache(index) => builder.cache(path, index),
            Part::Private(folder) => builder.bind(folder, path, WRITABLE),
            Part::Workspace => builder.workspace(path).map(|made| view = Some(made)),
        };
        result.with_context(|| format!("cannot mount {} in the container", Text::from(path)))?;
    }
    builder.pivot().context("cannot enter the container's root")?;
    Ok(view.expect("the workspace is one of the parts"))
}

impl<'a> Builder<'a> {
    fn new(plan: &'a Plan, host_mounts: &'a [Mounted]) -> io::Result<Self> {
        rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        mounts::file_system("tmpfs", handle(&plan.folders.stage)?.as_fd(), MountFlags::NODEV, "mode=755")?;
        let stage = fs::open_trusted_folder(&plan.folders.stage)?;
        let staged = |name: &str| fs::make_folders(&stage, &name.into(), Owner(None));
        let (empty, root) = (staged("empty")?, staged("root")?);
        let root = match &plan.image_root {
            // It is written to only while the mount points are made.
            Some(files) => {
                let (files, upper) = (handle(files)?, [staged("upper")?, staged("work")?]);
                mounts::overlay(
                    &[files.as_fd()],
                    Some(upper.each_ref().map(AsFd::as_fd)),
                    root.as_fd(),
                    plan.user.is_root,
                )?;
                let root = staged("root")?;
                plan.write_etc(fs::make_folders(&root, &"etc".into(), Owner(None))?.as_fd()).map(|_| root)?
            }
            None => mounts::bind(root.as_fd(), root.as_fd(), WRITABLE, None)?,
        };
        let proc = fs::make_folders(&root, &"proc".into(), Owner(None))?;
        match plan.slot {
            Some(_) => rustix::mount::mount_bind_recursive("/proc", fs::fd_path(&proc))?,
            None => mounts::file_system("proc", proc.as_fd(), MountFlags::NODEV | MountFlags::NOEXEC, "")?,
        }
        let proc = fs::open_folder(&root, b"proc")?;
        Ok(Self { plan, host_mounts, stage, root, proc, empty, id_maps: BTreeMap::new() })
    }

    fn devices(&self) -> io::Result<()> {
        for device in DEVICES {
            let path = Path::new("/dev").join(device);
            self.bind(&path, &path, READ_ONLY - MountAttrFlags::MOUNT_ATTR_NODEV)?;
        }
        for (path, target) in LINKS {
            self.link(path.as_ref(), target.as_ref())?;
        }
        let options = "newinstance,ptmxmode=0666,mode=0620,max=256";
        mounts::file_system("devpts", self.folder("/dev/pts".as_ref())?.as_fd(), MountFlags::NOEXEC, options)?;
        // Its files count as memory that killing can't free, so they can't have all of it.
        let size = self.plan.limits.memory.0 / 2;
        let options = format!("mode=1777,size={size},nr_inodes={}", size / 16_384);
        mounts::file_system("tmpfs", self.folder("/dev/shm".as_ref())?.as_fd(), MountFlags::NODEV, &options)?;
        self.folder(if self.plan.protects { super::protect::PINS } else { "/run" }.as_ref())?;
        self.plan.extras.iter().try_for_each(|(source, path)| self.bind(source, path, READ_ONLY))?;
        let _ = self.bind(CPU_TOPOLOGY.as_ref(), CPU_TOPOLOGY.as_ref(), READ_ONLY);
        Ok(())
    }

    /// Shows a host path, read-only. It is an overlay because a socket can be reached through a bind.
    fn expose(&self, path: &Path) -> io::Result<()> {
        if path.parent() == Some("/".as_ref()) && path.is_symlink() && path.canonicalize()?.starts_with("/usr") {
            return self.link(path, &path.read_link()?);
        }
        // It may be gone by the time that a session is resumed.
        let Ok(source) = handle(path) else { return Ok(()) };
        match fs::file_type(&rustix::fs::fstat(&source)?) {
            FileType::RegularFile => self.bind(path, path, READ_ONLY),
            FileType::Directory => self.expose_folder(path, source.as_fd()),
            _ => Ok(()),
        }
    }

    fn expose_folder(&self, path: &Path, source: BorrowedFd) -> io::Result<()> {
        let target = self.folder(path)?;
        let own_files = (path == "/etc").then(|| self.staged("etc")).transpose()?;
        // A replayed workspace, or the home folder in a pod, may be at a path that this host does not have.
        let points = [self.plan.setup.workspace.as_path(), self.plan.image.home.as_path(), "/var/tmp".as_ref()];
        let missing: Vec<_> =
            points.iter().filter_map(|point| point.strip_prefix(path).ok().filter(|_| !point.exists())).collect();
        let mut ways = None;
        for &rest in &missing {
            let layer = self.staged(&format!("ways-{:.16}", crate::store::Id::of(&Text::from(path))))?;
            fs::make_folders(&*ways.insert(layer), &rest.into(), Owner(None))?;
        }
        let layers = match &own_files {
            Some(own) => self.plan.write_etc(own.as_fd()).map(|_| [own.as_fd(), source])?,
            None if let Some(ways) = &ways => [source, ways.as_fd()],
            None => [source, self.empty.as_fd()],
        };
        // An overlay does not reach into mounts beneath its layers.
        let real = fs::path_of(source)?;
        let is_hidden = |point: &Path| own_files.is_some() && self.plan.user.is_root && point.is_file();
        let has_mounts = self
            .host_mounts
            .iter()
            .any(|mount| mount.point != real && mount.point.starts_with(&real) && !is_hidden(&mount.point));
        if !has_mounts && mounts::overlay(&layers, None, target.as_fd(), self.plan.user.is_root).is_ok() {
            return Ok(());
        }
        // So such a folder is rebuilt from its entries.
        let mode = rustix::fs::fstat(source)?.st_mode & 0o777;
        mounts::file_system("tmpfs", target.as_fd(), MountFlags::NODEV, &format!("mode={mode:o}"))?;
        let target = self.folder(path)?;
        if own_files.is_some() {
            self.plan.write_etc(target.as_fd())?;
        }
        let is_own =
            |entry: &std::fs::DirEntry| matches!(fs::stat(&target, &Text::from(entry.file_name())), Ok(Some(_)));
        for entry in std::fs::read_dir(path).into_iter().flatten().flatten().filter(|entry| !is_own(entry)) {
            match entry.path().read_link() {
                Ok(link) => self.link(&entry.path(), &link)?,
                Err(_) => self.expose(&entry.path())?,
            }
        }
        for rest in
            missing.into_iter().filter(|rest| rest.iter().next().is_some_and(|first| !path.join(first).exists()))
        {
            fs::make_folders(&target, &rest.into(), Owner(None))?;
        }
        mount::set_attributes(target.as_fd(), READ_ONLY, None)
    }

    fn mask(&self, path: &Path) -> io::Result<()> {
        let how = rustix::fs::ResolveFlags::IN_ROOT;
        let Ok(target) = rustix::fs::openat2(&self.root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), how)
        else {
            return Ok(());
        };
        let blank = match fs::file_type(&rustix::fs::fstat(&target)?) {
            FileType::Directory => self.empty.try_clone()?,
            _ => rustix::fs::openat(&self.stage, "blank", OFlags::CREATE | OFlags::CLOEXEC, Mode::from(0o444))?,
        };
        mounts::bind(blank.as_fd(), target.as_fd(), READ_ONLY, None).map(drop)
    }

    /// Shows a package cache copy-on-write, or where that can't be done, read-only.
    fn cache(&mut self, path: &Path, index: usize) -> io::Result<()> {
        let Ok(mut source) = handle(path) else { return Ok(()) };
        if let Owner(Some(id)) = self.plan.user.owner() {
            source = self.owned_by(source.as_fd(), id, index).unwrap_or(source);
        }
        let [files, work] = self.plan.folders.cache(index).map(|folder| handle(&folder));
        let (upper, target) = ([files?, work?], self.folder(path)?);
        mounts::overlay(
            &[source.as_fd()],
            Some(upper.each_ref().map(AsFd::as_fd)),
            target.as_fd(),
            self.plan.user.is_root,
        )
        .or_else(|_| self.expose(path))
    }

    /// A mount of `folder` in which its owner's files belong to `id`.
    fn owned_by(&mut self, folder: BorrowedFd, id: u32, index: usize) -> io::Result<OwnedFd> {
        let stat = rustix::fs::fstat(folder)?;
        let key = (stat.st_uid, stat.st_gid);
        if !self.id_maps.contains_key(&key) {
            self.id_maps.insert(key, mounts::id_map(self.proc.as_fd(), key.0, key.1, id)?);
        }
        mounts::bind(folder, self.staged(&index.to_string())?.as_fd(), READ_ONLY, Some(self.id_maps[&key].as_fd()))
    }

    fn workspace(&self, path: &Path) -> io::Result<(View, OwnedFd)> {
        let (plan, target) = (self.plan, self.folder(path)?);
        let files = handle(&plan.folders.files())?;
        let overlay = || {
            let layers = plan.layers.iter().map(|layer| handle(layer)).collect::<io::Result<Vec<_>>>()?;
            let (layers, work): (Vec<_>, _) = (layers.iter().map(AsFd::as_fd).collect(), handle(&plan.folders.work())?);
            // An overlay mounts without extended attributes, and then can't replace a folder.
            rustix::fs::setxattr(
                fs::fd_path(&work),
                if plan.user.is_root { "trusted.probe" } else { "user.probe" },
                b"",
                rustix::fs::XattrFlags::empty(),
            )?;
            mounts::overlay(&layers, Some([files.as_fd(), work.as_fd()]), target.as_fd(), plan.user.is_root)
                .map(|()| View::Overlay)
        };
        let folder = || mounts::bind(files.as_fd(), target.as_fd(), WRITABLE, None).map(|_| View::Folder);
        let view = match plan.view {
            Some(View::Overlay) => overlay(),
            Some(View::Folder) => folder(),
            None => overlay().or_else(|_| folder()),
        }?;
        let mounted = self.folder(path)?;
        let writable = fs::open_folder(mounts::detached(mounted.as_fd())?, b"")?;
        if plan.readonly {
            mount::set_attributes(mounted.as_fd(), READ_ONLY, None)?;
        }
        Ok((view, writable))
    }

    fn pivot(self) -> io::Result<()> {
        mount::set_attributes(self.root.as_fd(), READ_ONLY, None)?;
        rustix::process::fchdir(&self.root)?;
        // This stacks the old root on the new one, from where it is dropped.
        rustix::process::pivot_root(".", ".")?;
        rustix::mount::unmount(".", UnmountFlags::DETACH)?;
        std::env::set_current_dir("/")
    }

    fn bind(&self, source: &Path, path: &Path, attributes: MountAttrFlags) -> io::Result<()> {
        let target = if source.is_dir() {
            self.folder(path)?
        } else {
            let (parent, name) = self.vacancy(path)?;
            fs::create_file(parent, &name)?.into()
        };
        mounts::bind(handle(source)?.as_fd(), target.as_fd(), attributes, None).map(drop)
    }

    fn link(&self, path: &Path, target: &Path) -> io::Result<()> {
        let (parent, name) = self.vacancy(path)?;
        Ok(rustix::fs::symlinkat(target, parent, &name[..])?)
    }

    /// The folder that holds `path` in the new root, and the name there, which is free.
    fn vacancy(&self, path: &Path) -> io::Result<(OwnedFd, Text)> {
        let path = Text::from(path);
        let parent = self.folder(path.parent().as_path())?;
        fs::remove(&parent, path.file_name())?;
        Ok((parent, path.file_name().into()))
    }

    fn folder(&self, path: &Path) -> io::Result<OwnedFd> {
        fs::make_folders(&self.root, &path.into(), self.plan.user.owner())
    }

    fn staged(&self, name: &str) -> io::Result<OwnedFd> {
        fs::make_folders(&self.stage, &name.into(), Owner(None))
    }
}
