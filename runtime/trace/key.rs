//! Ed25519 signatures on lines of JSON. A line's last field signs the hash of all that comes before it.

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::store::Id;
use crate::text::Text;

const FIELD: &[u8] = br#","signature":""#;
const END: &[u8] = b"\"}\n";
const DIGITS: usize = 128;

static WAS_LOADED: AtomicBool = AtomicBool::new(false);

pub struct Key(Ed25519KeyPair);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PublicKey(Id);

impl Key {
    /// Makes the key if there is none.
    pub fn load(path: &Path) -> Result<Self> {
        WAS_LOADED.store(true, Relaxed);
        let step = || format!("cannot use the signing key {}", Text::from(path));
        let seed = hex::decode(crate::sys::fs::read_or_make_secret(path).with_context(step)?).with_context(step)?;
        Ed25519KeyPair::from_seed_unchecked(&seed).map(Self).with_context(step)
    }

    /// Whether a key may be in this process's memory, and so in a fork's.
    pub fn was_loaded() -> bool {
        WAS_LOADED.load(Relaxed)
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(Id(self.0.public_key().as_ref().try_into().expect("a public key has 32 bytes")))
    }

    /// `object` as one signed line, with its newline.
    pub fn sign(&self, object: &impl Serialize) -> Result<Vec<u8>> {
        let mut line = Vec::with_capacity(1024);
        serde_json::to_writer(&mut line, object).context("cannot encode a record")?;
        line.pop();
        let signature = hex::encode(self.0.sign(&Id::of(&line).0));
        [FIELD, signature.as_bytes(), END].into_iter().for_each(|part| line.extend_from_slice(part));
        Ok(line)
    }
}

impl PublicKey {
    pub fn has_signed(self, line: &[u8]) -> bool {
        let check = || {
            let rest = line.strip_suffix(END)?;
            let (rest, digits) = rest.split_at(rest.len().checked_sub(DIGITS)?);
            // One spelling only, or the last line could be changed without notice.
            let signature = hex::decode(digits).ok().filter(|_| !digits.iter().any(u8::is_ascii_uppercase))?;
            UnparsedPublicKey::new(&ED25519, self.0.0).verify(&Id::of(rest.strip_suffix(FIELD)?).0, &signature).ok()
        };
        check().is_some()
    }
}

impl Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::str::FromStr for PublicKey {
    type Err = Error;

    fn from_str(digits: &str) -> Result<Self> {
        let key = digits.trim_start_matches('\u{feff}').trim().parse().map(Self);
        key.map_err(|_| Error::new("a public key is 64 hexadecimal digits, as `pinfold key` prints it"))
    }
}
