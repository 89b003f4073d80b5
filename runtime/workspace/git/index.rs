//! The paths in git's index, in versions 2 to 4 of its format.

use std::collections::HashSet;

use crate::text::Text;

#[derive(Default)]
pub struct Tracked(HashSet<Text>, blake3::Hasher);

impl Tracked {
    /// `file` reads a file of the git folder by name. An index that can't be read tracks nothing.
    pub fn read(file: impl Fn(&str) -> Option<Vec<u8>>) -> Self {
        let config = String::from_utf8_lossy(&file("config").unwrap_or_default()).into_owned();
        let is_sha256 = super::config::settings(&config)
            .any(|setting| setting.is("extensions", "objectformat") && setting.value == "sha256");
        let hash_length = if is_sha256 { 32 } else { 20 };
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

    /// Returns what follows the entries.
    fn add_entries<'a>(&mut self, index: &'a [u8], hash_length: usize) -> Option<&'a [u8]> {
        const STAT_LENGTH: usize = 40;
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
            const MODE: std::ops::Range<usize> = 24..28;
            self.1.update(&rest[MODE]).update(&rest[STAT_LENGTH..flags_at + 2]).update(&path);
            self.0.insert(Text(path.clone()));
            let length = at + name.len() + 1;
            rest = rest.get(if shares_prefixes { length } else { length.next_multiple_of(8) }..)?;
        }
        Some(rest)
    }
}
