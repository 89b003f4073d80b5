//! The SHA-256 names that images give their parts.

use std::fmt::{self, Display};
use std::io::{self, Read};

use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::from(ring::digest::digest(&SHA256, bytes))
    }

    pub fn hex(self) -> String {
        hex::encode(self.0)
    }

    pub(super) fn check(self, expected: &Self) -> io::Result<()> {
        (self == *expected)
            .then_some(())
            .ok_or_else(|| io::Error::other(format!("wrong digest: it should be {expected}, and is {self}")))
    }
}

impl From<ring::digest::Digest> for Digest {
    fn from(digest: ring::digest::Digest) -> Self {
        Self(digest.as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

impl Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("sha256:{}", self.hex()))
    }
}

impl std::str::FromStr for Digest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = text.strip_prefix("sha256:").and_then(|digits| hex::decode(digits).ok()?.try_into().ok());
        bytes.map(Self).ok_or_else(|| format!("`{text}` is not a SHA-256 digest"))
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// Hashes what is read through it.
pub(super) struct Hashing<R>(R, Context);

impl<R: Read> Hashing<R> {
    pub fn new(reader: R) -> Self {
        Self(reader, Context::new(&SHA256))
    }

    /// Reads the rest too.
    pub fn finish(mut self) -> io::Result<Digest> {
        io::copy(&mut self, &mut io::sink()).map(|_| self.1.finish().into())
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&length| self.1.update(&buffer[..length]))
    }
}
