//! A session in one file: a tar archive, packed with zstd, of a manifest, the trace and the objects that it names.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Chain, Head, Header, Key, Record, TaskEvent};
use crate::error::{Context, Error, Result};
use crate::policy::Size;
use crate::store::{Blob, Contents, Id, Object, Store, Walk, hash_file};
use crate::text::Text;

/// The format of bundles. Every later release must open every earlier version.
const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.json";
const TRACE: &str = "trace.jsonl";
const LONGEST_MANIFEST: u64 = 16 << 20;
/// What an entry is charged besides its size, for the inode and the block that it takes.
pub const ENTRY_COST: u64 = 4096;
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

/// Signed, and so a [`Head`] too.
#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub bundle: u32,
    #[serde(flatten)]
    pub head: Head,
    /// Whether the session had yet to stop.
    pub running: bool,
    /// The hash of the sorted names of the objects.
    pub objects: Id,
}

/// Where the bytes of an object are.
enum Place {
    Store,
    Tree(Text, u64),
    Artifact(Text),
}

/// The objects that go into an archive.
pub struct Packing<'a> {
    contents: &'a Contents,
    walk: Walk<'a>,
    objects: BTreeMap<Id, Place>,
}

impl<'a> Packing<'a> {
    pub fn new(contents: &'a Contents) -> Self {
        Self { contents, walk: Walk::new(&contents.store), objects: BTreeMap::new() }
    }

    pub fn add(&mut self, record: &Record) -> io::Result<()> {
        let ((trees, blobs), objects) = (record.references(), &mut self.objects);
        for tree in trees {
            self.walk.tree(tree, &mut |object| {
                match object {
                    Object::Node(id) => objects.insert(id, Place::Store),
                    Object::File { path, blob, size } => objects.insert(blob, Place::Tree(path.clone(), size)),
                };
                Ok(())
            })?;
        }
        objects.extend(blobs.into_iter().map(|blob| (blob, Place::Store)));
        if let Record::Task(task) = record
            && let TaskEvent::Verified(verification) = &task.event
        {
            // A later verify of the same step may have written over one.
            let is_there = |path: &Text, hash| {
                File::open(path.as_path()).and_then(|file| hash_file(&file, u64::MAX)).is_ok_and(|(id, _)| id == hash)
            };
            let artifacts = verification.checks.iter().flat_map(|check| &check.artifacts);
            for artifact in artifacts {
                if self.contents.store.open(artifact.hash).is_ok() {
                    objects.insert(artifact.hash, Place::Store);
                } else if is_there(&artifact.path, artifact.hash) {
                    objects.entry(artifact.hash).or_insert_with(|| Place::Artifact(artifact.path.clone()));
                }
            }
        }
        Ok(())
    }

    /// Leaves out what has been added so far, for a reader who has it.
    pub fn forget(&mut self) {
        self.objects.clear();
    }

    /// Writes an archive of `manifest`, `length` bytes of `trace`, and the objects.
    pub fn write(&self, out: impl Write, manifest: &[u8], trace: impl Read, length: u64) -> io::Result<()> {
        let mut packer = zstd::Encoder::new(out, 0)?;
        packer.include_checksum(true)?;
        let mut archive = tar::Builder::new(packer);
        let mut append = |name: &str, size, bytes: &mut dyn Read| {
            let mut header = tar::Header::new_ustar();
            header.set_size(size);
            header.set_mode(0o600);
            header.set_mtime(0);
            archive.append_data(&mut header, name, bytes.take(size))
        };
        append(MANIFEST, manifest.len() as u64, &mut &*manifest)?;
        append(TRACE, length, &mut { trace })?;
        for (&id, place) in &self.objects {
            let mut file = match place {
                Place::Store => self.contents.store.open(id),
                Place::Tree(path, size) => self.contents.open(path, id, *size),
                Place::Artifact(path) => File::open(path.as_path()).map(Blob::Whole),
            }?;
            append(&format!("objects/{id}"), file.size()?, &mut file)?;
        }
        archive.into_inner()?.finish()?.flush()
    }
}

/// Writes the bundle of a trace, which must be whole. Without `with_base`, it lacks the source's own files.
pub fn pack(
    out: impl Write,
    trace: &Path,
    header: &Header,
    contents: &Contents,
    key: &Key,
    with_base: bool,
) -> Result<()> {
    let mut packing = Packing::new(contents);
    if !with_base {
        let base = Header { tree: header.base.tree, ..header.clone() };
        packing.add(&Record::Session(Box::new(base))).context("cannot read the base")?;
        packing.forget();
    }
    let heads = Head::beside(trace)?.into_iter().collect();
    let chain = Chain::check(trace, heads, |line| packing.add(&line.record).map_err(|error| error.to_string()))?;
    if let Some(fault) = chain.fault {
        return Err(Error::declined(format!("the trace of {} is not whole: {fault}", header.session)));
    }
    if let Some(signer) = chain.signers.last().filter(|signer| signer.key != key.public()) {
        let error = Error::declined(format!(
            "{} is signed by {}, which is not this state folder's key",
            header.session, signer.key
        ));
        return Err(
            error.hint("put that key back; or, if you trust the trace, resume and stop the session to sign it anew")
        );
    }
    let (session, created) = (header.session.clone(), header.created.clone());
    let head = Head { session, created, records: chain.records, hash: chain.end.hash, signer: key.public() };
    let objects = digest(packing.objects.keys());
    let manifest = key.sign(&Manifest { bundle: FORMAT, head, running: !chain.is_sealed, objects })?;
    File::open(trace)
        .and_then(|trace| packing.write(out, &manifest, trace, chain.end.length()))
        .context("cannot write the bundle")
}

fn digest<'a>(sorted: impl IntoIterator<Item = &'a Id>) -> Id {
    let mut hasher = blake3::Hasher::new();
    sorted.into_iter().for_each(|id| _ = hasher.update(&id.0));
    hasher.finalize().into()
}

/// What an archive held besides its trace.
pub struct Unpacked {
    pub manifest: Vec<u8>,
    /// As in [`Manifest::objects`], of those whose bytes fit their names.
    pub objects: Id,
}

/// Writes the trace to `trace`, and with a `store`, the objects there. No name in the archive becomes a path.
pub fn unpack(mut packed: impl Read, trace: &Path, store: Option<&Store>, limit: Size) -> Result<Unpacked> {
    let mut magic = [0; 4];
    if packed.read_exact(&mut magic).is_err() || magic != ZSTD_MAGIC {
        return Err(Error::declined("it is not a bundle: it does not begin as a zstd file does"));
    }
    // The system's own errors are about this machine, and the rest about the archive.
    let damaged = |error: io::Error| match error.raw_os_error() {
        Some(_) => Error::new(format!("cannot unpack it: {error}")),
        None => Error::declined(format!("it is damaged: {error}")),
    };
    let mut archive = tar::Archive::new(zstd::Decoder::new((&magic[..]).chain(packed)).map_err(damaged)?);
    let (mut manifest, mut has_trace, mut objects, mut total) = (None, false, BTreeSet::new(), 0u64);
    // Raw, or a long name would be read into memory whatever its size.
    for entry in archive.entries().map_err(damaged)?.raw(true) {
        let mut entry = entry.map_err(damaged)?;
        total = total.saturating_add(entry.size()).saturating_add(ENTRY_COST);
        if total > limit.0 {
            return Err(too_large(limit));
        }
        let (path, kind) = (Text::from(&*entry.path_bytes()), entry.header().entry_type());
        let name = path.lossy();
        match name.trim_start_matches("./") {
            "" | "objects/" if kind.is_dir() => {}
            MANIFEST if kind.is_file() && manifest.is_none() && entry.size() <= LONGEST_MANIFEST => {
                entry.read_to_end(manifest.insert(Vec::new())).map_err(damaged)?;
            }
            TRACE if kind.is_file() && !has_trace => {
                File::create(trace).and_then(|mut file| io::copy(&mut entry, &mut file)).map_err(damaged)?;
                has_trace = true;
            }
            name => {
                let id = name.strip_prefix("objects/").and_then(|id| id.parse().ok()).filter(|_| kind.is_file());
                let id = id.filter(|id| !objects.contains(id));
                let id = id.ok_or_else(|| Error::declined(format!("it holds {path}, which is no part of a bundle")))?;
                if store.map(|store| store.put_stream(&mut entry, id)).transpose().map_err(damaged)? == Some(true) {
                    objects.insert(id);
                }
            }
        }
        if store.is_none() && has_trace && manifest.is_some() {
            break;
        }
    }
    if store.is_some() {
        // The checksum comes last. An archive may be padded with zeroes, and with nothing else.
        let mut rest = Vec::new();
        archive.into_inner().take(1 << 20).read_to_end(&mut rest).map_err(damaged)?;
        if rest.len() == 1 << 20 || rest.iter().any(|&byte| byte != 0) {
            return Err(Error::declined("it is damaged: something follows the end of the archive"));
        }
    }
    let manifest = manifest.filter(|_| has_trace);
    let manifest = manifest.ok_or_else(|| Error::declined(format!("it lacks {MANIFEST} or {TRACE}")))?;
    Ok(Unpacked { manifest, objects: digest(&objects) })
}

pub fn too_large(limit: Size) -> Error {
    Error::new(format!("it would unpack to more than {limit}"))
        .hint("if you trust it, set PINFOLD_UNPACK_LIMIT to a larger size")
}

impl Manifest {
    pub fn parse(line: &[u8]) -> Result<Self> {
        let damaged = |why: String| Error::declined(format!("its {MANIFEST} is damaged: {why}"));
        Head::parse(line).map_err(|error| damaged(error.message))?;
        let manifest: Self = serde_json::from_slice(line).map_err(|error| damaged(error.to_string()))?;
        if manifest.bundle != FORMAT {
            let message = format!("it has format {}, and this Pinfold reads format {FORMAT}", manifest.bundle);
            return Err(Error::new(message).hint("upgrade Pinfold"));
        }
        Ok(manifest)
    }
}
