//! Git's index, in versions 2 to 4 of its format.

use std::collections::HashSet;

use rustix::fs::Stat;

use crate::text::Text;

/// An entry begins with ten numbers from `stat`, in this order.
#[derive(Clone, Copy)]
enum Field {
    Changed,
    ChangedNanos,
    Modified,
    ModifiedNanos,
    Device,
    Inode,
    Mode,
    User,
    Group,
    Size,
}

const STAT_LENGTH: usize = 40;

impl Field {
    fn of(self, entry: usize) -> std::ops::Range<usize> {
        entry + 4 * self as usize..entry + 4 * (self as usize + 1)
    }
}

#[derive(Default)]
pub struct Tracked(HashSet<Text>, blake3::Hasher);

impl Tracked {
    /// `file` reads a file of the git folder by name. An index that can't be read tracks nothing.
    pub fn read(file: impl Fn(&str) -> Option<Vec<u8>>) -> Self {
        let hash_length = hash_length(&file("config").unwrap_or_default());
        let mut tracked = Self::default();
        let index = file("index").unwrap_or_default();
        // A split index keeps most of its entries in a second file, which its first extension names.
        let extensions = tracked.add_entries(&index, hash_length);
        let shared = extensions.and_then(|rest| rest.strip_prefix(b"link")?.get(4..4 + hash_length));
        if let Some(shared) = shared.and_then(|hash| file(&format!("sharedindex.{}", hex::encode(hash)))) {
            tracked.add_entries(&shared, hash_length);
        }
        tracked
    }

    pub fn contains(&self, path: &[u8]) -> bool {
        self.0.contains(path)
    }

    /// The same for indexes that differ only in their files' times.
    pub fn staged(&self) -> blake3::Hash {
        self.1.finalize()
    }

    fn add_entries<'a>(&mut self, index: &'a [u8], hash_length: usize) -> Option<&'a [u8]> {
        each_entry(index, hash_length, |entry, path| {
            let hash_and_flags = &index[entry + STAT_LENGTH..][..hash_length + 2];
            self.1.update(&index[Field::Mode.of(entry)]).update(hash_and_flags).update(path);
            self.0.insert(Text(path.to_vec()));
        })
    }
}

/// An index whose entries can be moved from files to copies of them.
pub struct Index {
    bytes: Vec<u8>,
    hash_length: usize,
}

impl Index {
    pub fn new(bytes: Vec<u8>, config: &[u8]) -> Self {
        Self { bytes, hash_length: hash_length(config) }
    }

    /// Where each of the first `most` entries begins, and its path. A damaged index has none.
    pub fn entries(&self, most: usize) -> Vec<(usize, Text)> {
        let (body, checksum) = self.bytes.split_at(self.bytes.len().saturating_sub(self.hash_length));
        // `index.skipHash` leaves zeros.
        let is_whole = checksum.iter().all(|&byte| byte == 0) || checksum == self.checksum(body);
        let mut entries = Vec::new();
        let add = |entry, path: &[u8]| entries.extend((entries.len() < most).then(|| (entry, Text(path.to_vec()))));
        if is_whole && each_entry(body, self.hash_length, add).is_some() { entries } else { Vec::new() }
    }

    /// Whether the file is just as git last saw it.
    pub fn describes(&self, entry: usize, file: &Stat) -> bool {
        let fields = [
            (Field::Changed, file.st_ctime as u32),
            (Field::ChangedNanos, file.st_ctime_nsec as u32),
            (Field::Modified, file.st_mtime as u32),
            (Field::ModifiedNanos, file.st_mtime_nsec as u32),
            (Field::Inode, file.st_ino as u32),
            (Field::Size, file.st_size as u32),
        ];
        fields.into_iter().all(|(field, value)| self.bytes[field.of(entry)] == value.to_be_bytes())
    }

    /// Changes only the numbers that a copy can't share with its original.
    pub fn point_at(&mut self, entry: usize, copy: &Stat, (uid, gid): (u32, u32)) {
        let fields = [
            (Field::Changed, copy.st_ctime as u32),
            (Field::ChangedNanos, copy.st_ctime_nsec as u32),
            (Field::Device, copy.st_dev as u32),
            (Field::Inode, copy.st_ino as u32),
            (Field::User, uid),
            (Field::Group, gid),
        ];
        for (field, value) in fields {
            self.bytes[field.of(entry)].copy_from_slice(&value.to_be_bytes());
        }
    }

    /// With a new checksum. It must have had entries.
    pub fn into_bytes(mut self) -> Vec<u8> {
        self.bytes.truncate(self.bytes.len() - self.hash_length);
        self.bytes.extend(self.checksum(&self.bytes));
        self.bytes
    }

    fn checksum(&self, body: &[u8]) -> Vec<u8> {
        match self.hash_length {
            SHA1_LENGTH => sha1_smol::Sha1::from(body).digest().bytes().into(),
            _ => ring::digest::digest(&ring::digest::SHA256, body).as_ref().into(),
        }
    }
}

const SHA1_LENGTH: usize = 20;

fn hash_length(config: &[u8]) -> usize {
    let is_sha256 = super::config::settings(&String::from_utf8_lossy(config))
        .any(|setting| setting.is("extensions", "objectformat") && setting.value == "sha256");
    if is_sha256 { 32 } else { SHA1_LENGTH }
}

/// Gives `each` where an entry begins, and its path. Returns what follows the entries.
fn each_entry(index: &[u8], hash_length: usize, mut each: impl FnMut(usize, &[u8])) -> Option<&[u8]> {
    const EXTENDED: u8 = 0x40;
    let (version, rest) = index.strip_prefix(b"DIRC")?.split_first_chunk()?;
    let (entries, mut rest) = rest.split_first_chunk()?;
    let shares_prefixes = u32::from_be_bytes(*version) == 4;
    let mut path = Vec::new();
    for _ in 0..u32::from_be_bytes(*entries) {
        let flags_at = STAT_LENGTH + hash_length;
        let mut at = flags_at + if rest.get(flags_at)? & EXTENDED != 0 { 4 } else { 2 };
        let mut kept = 0;
        if shares_prefixes {
            let mut dropped = usize::from(rest.get(at)? & 0x7f);
            while rest.get(at)? & 0x80 != 0 {
                at += 1;
                dropped = dropped.checked_add(1)?.checked_mul(128)? | usize::from(rest.get(at)? & 0x7f);
            }
            at += 1;
            kept = path.len().checked_sub(dropped)?;
        }
        let name = std::ffi::CStr::from_bytes_until_nul(rest.get(at..)?).ok()?.to_bytes();
        path.truncate(kept);
        path.extend_from_slice(name);
        // Entries share prefixes, so a small index could name gigabytes of paths.
        if path.len() > libc::PATH_MAX as usize {
            return None;
        }
        each(index.len() - rest.len(), &path);
        let length = at + name.len() + 1;
        rest = rest.get(if shares_prefixes { length } else { length.next_multiple_of(8) }..)?;
    }
    Some(rest)
}
