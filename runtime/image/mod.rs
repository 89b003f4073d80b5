//! OCI images, unpacked once into the state folder: from archives, an engine or a registry.

mod archive;
mod build;
mod digest;
mod layer;
mod rationed;
mod registry;
mod spool;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use futures_util::StreamExt;
use serde::{Deserialize, Serialize};

pub use build::BuildOptions;
pub use digest::Digest;

use crate::engine::Engine;
use crate::error::{Context, Error, Result};
use crate::store::Id;
use crate::sys::fs::{self, Owner};
use crate::sys::lock::Lock;
use crate::text::{Text, count};

/// The name that stands for the host's own files.
pub const HOST: &str = "host";

/// Hears what is being done, a line at a time.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);

pub struct Images {
    root: PathBuf,
    owner: Owner,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Stored {
    /// Empty for one whose name has gone to another.
    pub name: String,
    pub digest: Digest,
    /// The engine's id for it, if it came from there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    engine_id: Option<String>,
    #[serde(skip)]
    folder: PathBuf,
}

#[derive(Deserialize)]
struct Config {
    #[serde(default)]
    architecture: String,
    config: Option<Settings>,
    rootfs: Layers,
}

#[derive(Deserialize)]
struct Settings {
    #[serde(rename = "Env")]
    env: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Layers {
    diff_ids: Vec<Digest>,
}

/// The processor, as images name it.
fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// With the tag that is meant when there is none.
fn full_name(reference: &str) -> Result<String> {
    let is_fit = reference.len() <= 255
        && reference.starts_with(|first: char| first.is_ascii_alphanumeric())
        && reference.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/:@".contains(&byte));
    if !is_fit || reference == HOST {
        return Err(Error::new(format!("{} can't be an image's name", crate::text::quote(reference.as_bytes())))
            .hint("`pinfold image import FILE --name NAME` brings in an archive"));
    }
    let has_tag = reference.rsplit('/').next().is_some_and(|last| last.contains(':'));
    Ok(if has_tag { reference.into() } else { format!("{reference}:latest") })
}

impl Stored {
    pub fn files(&self) -> PathBuf {
        self.folder.join("rootfs")
    }

    pub fn env(&self) -> Result<BTreeMap<String, String>> {
        let step = || format!("cannot read the settings of the image {}", self.name);
        let config: Config =
            serde_json::from_slice(&std::fs::read(self.folder.join("config.json")).with_context(step)?)
                .with_context(step)?;
        let variables = config.config.and_then(|settings| settings.env).unwrap_or_default();
        let pairs = variables
            .iter()
            .filter(|variable| !variable.contains('\0'))
            .filter_map(|variable| variable.split_once('='));
        Ok(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// A folder of the image: its path there, with links followed as a session would, and its path on the host.
    pub fn folder_at(&self, path: &Path) -> Result<(PathBuf, PathBuf)> {
        use rustix::fs::{Mode, OFlags, ResolveFlags};
        let found = fs::open_trusted_folder(&self.files()).and_then(|root| {
            let folder = rustix::fs::openat2(
                &root,
                path,
                OFlags::DIRECTORY | OFlags::CLOEXEC,
                Mode::empty(),
                ResolveFlags::IN_ROOT,
            )?;
            Ok((fs::path_of(root)?, fs::path_of(folder)?))
        });
        let (root, real) =
            found.with_context(|| format!("the image {} has no folder {}", self.name, Text::from(path)))?;
        let inside = real.strip_prefix(root).ok().filter(|inside| inside.file_name().is_some());
        let inside = inside.ok_or_else(|| Error::new("the whole of an image can't be the workspace"))?;
        // A `.git` that is a file or a link would be followed on the host.
        let is_plain = |path: PathBuf| path.symlink_metadata().map_or(true, |found| found.is_dir());
        if !is_plain(real.join(".git")) || real.join(".git/commondir").symlink_metadata().is_ok() {
            return Err(Error::new(format!("the .git in {} of the image leads elsewhere", Text::from(path))));
        }
        Ok((Path::new("/").join(inside), real))
    }

    pub fn disk_bytes(&self) -> u64 {
        fs::open_trusted_folder(&self.folder).map_or(0, fs::disk_use)
    }
}

impl Images {
    pub(crate) fn at(root: PathBuf, owner: Owner) -> Self {
        Self { root, owner }
    }

    /// By its name or its digest.
    pub fn stored(&self, reference: &str) -> Result<Option<Stored>> {
        let found = match reference.parse::<Digest>() {
            Ok(digest) => Some(Stored { name: reference.into(), digest, engine_id: None, folder: PathBuf::new() }),
            Err(_) => std::fs::read(self.name_path(&full_name(reference)?))
                .ok()
                .and_then(|text| serde_json::from_slice(&text).ok()),
        };
        Ok(found.map(|found| self.placed(found)).filter(|found| found.folder.exists()))
    }

    /// Looks in the state folder, then in the local engine, and then in a registry.
    pub fn resolve(&self, reference: &str, progress: Progress) -> Result<Stored> {
        let known = self.stored(reference)?;
        if let Some(known) = known.clone().filter(|known| known.engine_id.is_none()) {
            return Ok(known);
        }
        // One that came from the engine may have been built again there.
        let in_engine = Engine::find().ok().and_then(|engine| Some((engine.image_id(reference).ok()??, engine)));
        match (known, in_engine) {
            (known, Some((id, engine))) if known.as_ref().is_none_or(|known| known.engine_id.as_ref() != Some(&id)) => self.copy_from(&engine, id, reference, progress),
            (Some(known), _) => Ok(known),
            (None, _) if reference.parse::<Digest>().is_ok() => Err(Error::new(format!("there is no image {reference} here"))),
            (None, _) => self.pull(reference, progress).map_err(|error| {
                error.hint("it is neither in `pinfold image ls` nor in a local engine; `pinfold image import` takes an archive")
            }),
        }
    }

    /// From `docker save`, an OCI archive, or a tar archive of a root file system.
    pub fn import(&self, path: &Path, name: &str, progress: Progress) -> Result<Stored> {
        let (name, step) = (full_name(name)?, || format!("cannot import {}", Text::from(path)));
        let digest = archive::unpack(self, File::open(path).with_context(step)?, &name, progress).with_context(step)?;
        self.name(name, digest, None)
    }

    pub fn pull(&self, reference: &str, progress: Progress) -> Result<Stored> {
        let name = full_name(reference)?;
        let digest = registry::pull(self, &name, progress).with_context(|| format!("cannot pull {name}"))?;
        self.name(name, digest, None)
    }

    /// Each name, and each image that has none.
    pub fn list(&self) -> Vec<Stored> {
        let paths = |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten();
        let read = |entry: std::fs::DirEntry| serde_json::from_slice(&std::fs::read(entry.path()).ok()?).ok();
        let mut all: Vec<Stored> = paths(self.root.join("names")).filter_map(read).collect();
        let digests =
            paths(self.root.clone()).filter_map(|entry| format!("sha256:{}", entry.file_name().display()).parse().ok());
        let nameless: Vec<_> = digests.filter(|digest| all.iter().all(|named| named.digest != *digest)).collect();
        all.extend(nameless.into_iter().map(|digest| Stored {
            name: String::new(),
            digest,
            engine_id: None,
            folder: PathBuf::new(),
        }));
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all.into_iter().map(|one| self.placed(one)).filter(|one| one.folder.exists()).collect()
    }

    /// Removes a name, or with a digest all of them, and then the files if no name is left. `may_go` is asked first.
    pub fn remove(&self, reference: &str, may_go: impl FnOnce(&Stored) -> Result<()>) -> Result<()> {
        let found = self.stored(reference)?.ok_or_else(|| Error::new(format!("there is no image {reference}")))?;
        let (_lock, is_digest) = (self.lock()?, reference.parse::<Digest>().is_ok());
        let same = self.list().into_iter().filter(|other| other.digest == found.digest);
        let (going, staying): (Vec<_>, Vec<_>) = same.partition(|other| is_digest || other.name == found.name);
        staying.is_empty().then(|| may_go(&found)).transpose()?;
        let removed = going.iter().try_for_each(|one| fs::remove_path(&self.name_path(&one.name))).and_then(|()| {
            let draft = self.root.join("draft");
            fs::remove_path(&draft)?;
            staying.is_empty().then(|| std::fs::rename(&found.folder, &draft)).transpose()?;
            fs::remove_path(&draft)
        });
        removed.with_context(|| format!("cannot remove {reference}"))
    }

    fn copy_from(&self, engine: &Engine, id: String, reference: &str, progress: Progress) -> Result<Stored> {
        progress(&format!("copying {reference} from the engine"));
        let (name, step) = (full_name(reference)?, || format!("cannot copy {reference} from the engine"));
        let mut file = self.scratch_file().with_context(step)?;
        engine.run(async |docker| {
            let mut pieces =
                std::pin::pin!(docker.export_image(&id, None::<bollard::query_parameters::ExportImageOptions>));
            while let Some(piece) = pieces.next().await {
                file.write_all(&piece.with_context(step)?).with_context(step)?;
            }
            Ok(())
        })?;
        self.name(name.clone(), archive::unpack(self, file, &name, progress).with_context(step)?, Some(id))
    }

    /// Unpacks the image that `config` describes, unless it is here. `layer` opens each, packed or not.
    fn install(
        &self,
        config: &[u8],
        mut layer: impl FnMut(usize) -> io::Result<Box<dyn io::Read>>,
        progress: Progress,
    ) -> io::Result<Digest> {
        let (digest, parsed) = (Digest::of(config), serde_json::from_slice::<Config>(config)?);
        if !["", architecture()].contains(&parsed.architecture.as_str()) {
            return Err(io::Error::other(format!(
                "it is for {}, and this machine is {}",
                parsed.architecture,
                architecture()
            )));
        }
        let (_lock, folder, draft) =
            (self.lock().map_err(io::Error::other)?, self.root.join(digest.hex()), self.root.join("draft"));
        if folder.exists() {
            return Ok(digest);
        }
        fs::remove_path(&draft)?;
        let mut fill = || {
            std::fs::create_dir(&draft)?;
            let root = fs::make_folders(fs::open_trusted_folder(&draft)?, &"rootfs".into(), self.owner)?;
            let (mut unpacker, layers) = (layer::Unpacker::new(root.as_fd(), self.owner), &parsed.rootfs.diff_ids);
            for (index, expected) in layers.iter().enumerate() {
                progress(&format!("unpacking {} of {}", index + 1, count(layers.len(), "layer")));
                let added = layer(index).and_then(|packed| unpacker.add(packed, expected));
                added.map_err(|error| io::Error::other(format!("layer {}: {error}", index + 1)))?;
            }
            std::fs::write(draft.join("config.json"), config)?;
            rustix::fs::syncfs(&root)?;
            std::fs::rename(&draft, &folder)
        };
        fill().inspect_err(|_| drop(fs::remove_path(&draft))).map(|()| digest)
    }

    fn name(&self, name: String, digest: Digest, engine_id: Option<String>) -> Result<Stored> {
        let stored = self.placed(Stored { name, digest, engine_id, folder: PathBuf::new() });
        let named = tempfile::NamedTempFile::new_in(&self.root).and_then(|draft| {
            std::fs::create_dir_all(self.root.join("names"))?;
            serde_json::to_writer(draft.as_file(), &stored)?;
            Ok(draft.persist(self.name_path(&stored.name))?)
        });
        named.context("cannot name the image").map(|_| stored)
    }

    fn placed(&self, stored: Stored) -> Stored {
        Stored { folder: self.root.join(stored.digest.hex()), ..stored }
    }

    fn name_path(&self, name: &str) -> PathBuf {
        self.root.join(format!("names/{:.32}.json", Id::of(name.as_bytes())))
    }

    fn scratch_file(&self) -> io::Result<File> {
        std::fs::create_dir_all(&self.root).and_then(|()| tempfile::tempfile_in(&self.root))
    }

    fn lock(&self) -> Result<Lock> {
        std::fs::create_dir_all(&self.root)
            .and_then(|()| Lock::take(&self.root.join("lock")))
            .context("cannot lock the images")
    }
}
