//! Images in tar archives: as `docker save` writes them, as OCI layouts, and as plain root file systems.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use serde::Deserialize;
use serde_json::json;

use super::digest::{Digest, Hashing};
use super::layer::unpacked;
use super::rationed::{Ration, Rationed};
use super::spool::{check_size, not_an_archive, spool};
use super::{Images, Progress, architecture};

const LARGEST_JSON: u64 = 16 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    layers: Vec<String>,
    repo_tags: Option<Vec<String>>,
}

/// An index, or an image's manifest.
#[derive(Deserialize)]
struct Manifest {
    #[serde(default)]
    manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    #[serde(default)]
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: Digest,
    platform: Option<HashMap<String, serde_json::Value>>,
}

impl Descriptor {
    fn path(&self) -> String {
        format!("blobs/sha256/{}", self.digest.hex())
    }
}

/// A plain tar archive, and where each of its files is.
struct Archive {
    file: File,
    places: HashMap<String, (u64, u64)>,
    links: HashMap<String, String>,
}

/// Of several saved images, it takes the one called `name`.
pub fn unpack(images: &Images, mut file: File, name: &str, progress: Progress) -> io::Result<Digest> {
    // A pipe, or a packed archive, can't be read out of order.
    let mut start = [0; 262];
    let is_plain = std::os::unix::fs::FileExt::read_exact_at(&file, &mut start, 0).is_ok() && start.ends_with(b"ustar");
    if is_plain {
        check_size(file.metadata()?.len())?;
    } else {
        let plain = images.scratch_file()?;
        let _ = file.rewind();
        spool(unpacked(file)?, &plain)?;
        file = plain;
    }
    let archive = Archive::read(file).map_err(|_| not_an_archive())?;
    let has = |name: &str| archive.places.contains_key(name);
    let saved = has("manifest.json")
        .then(|| serde_json::from_slice::<Vec<Saved>>(&archive.json("manifest.json").ok()?).ok())
        .flatten();
    let (config, layers) = match saved {
        Some(mut saved) => {
            if saved.len() > 1 {
                saved.retain(|one| one.repo_tags.iter().flatten().any(|tag| tag == name));
            }
            let one = saved
                .pop()
                .ok_or_else(|| io::Error::other(format!("it has no image, or several and none of them is {name}")))?;
            (one.config, one.layers)
        }
        None if has("oci-layout") => archive.in_layout()?,
        None => {
            let whole = || archive.span(0, u64::MAX);
            let layers = json!({ "type": "layers", "diff_ids": [Hashing::new(whole()?).finish()?] });
            let config = json!({ "architecture": architecture(), "os": "linux", "rootfs": layers });
            return images.install(config.to_string().as_bytes(), |_| whole(), progress);
        }
    };
    let layer = |index: usize| archive.open(layers.get(index).ok_or_else(|| io::Error::other("the archive lacks it"))?);
    images.install(&archive.json(&config)?, layer, progress)
}

impl Archive {
    fn read(mut file: File) -> io::Result<Self> {
        let (mut places, mut links) = (HashMap::new(), HashMap::new());
        file.rewind()?;
        let ration = Ration::default();
        let mut archive = tar::Archive::new(Rationed(&file, &ration));
        let mut entries = archive.entries_with_seek()?;
        while let Some(entry) = ration.next(&mut entries)? {
            let name = String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").to_owned();
            // A layer that comes twice is a link to the first.
            match entry.link_name_bytes() {
                Some(target) => {
                    drop(links.insert(name, String::from_utf8_lossy(&target).trim_start_matches("../").to_owned()))
                }
                None => drop(places.insert(name, (entry.raw_file_position(), entry.size()))),
            }
        }
        (places.len() + links.len() > 0)
            .then_some(Self { file, places, links })
            .ok_or(io::ErrorKind::InvalidData.into())
    }

    fn in_layout(&self) -> io::Result<(String, Vec<String>)> {
        let mut path = "index.json".to_owned();
        for _ in 0..4 {
            let Manifest { mut manifests, config, layers } = serde_json::from_slice(&self.json(&path)?)?;
            if let Some(config) = config {
                return Ok((config.path(), layers.iter().map(Descriptor::path).collect()));
            }
            manifests.retain(|one| {
                one.platform
                    .as_ref()
                    .is_none_or(|platform| platform.get("architecture").is_some_and(|its| its == architecture()))
            });
            let [one] = &manifests[..] else { break };
            path = one.path();
        }
        Err(io::Error::other(format!("it does not have exactly one image for {}", architecture())))
    }

    /// A file that is named after its digest must have it.
    fn json(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(name)?.take(LARGEST_JSON).read_to_end(&mut bytes)?;
        let stem = name.rsplit(['/', ':']).next().unwrap_or(name).trim_end_matches(".json");
        format!("sha256:{stem}")
            .parse()
            .iter()
            .try_for_each(|expected| Digest::of(&bytes).check(expected))
            .map(|()| bytes)
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Read>> {
        let place = self.places.get(self.links.get(name).map_or(name, String::as_str));
        let &(start, length) = place.ok_or_else(|| io::Error::other(format!("the archive lacks {name}")))?;
        self.span(start, length)
    }

    /// One at a time, since they share the file's position.
    fn span(&self, start: u64, length: u64) -> io::Result<Box<dyn Read>> {
        let mut file = self.file.try_clone()?;
        file.seek(SeekFrom::Start(start))?;
        Ok(Box::new(file.take(length)))
    }
}
