//! A signed statement of how far a trace had got. Kept apart from the trace, it shows a cut-off end.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::PublicKey;
use crate::error::{Context, Error, Result};
use crate::store::Id;
use crate::text::Text;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Head {
    pub session: String,
    /// Tells the session from an earlier one with the same name.
    pub created: String,
    pub records: u64,
    /// Of the last of those records.
    pub hash: Id,
    pub signer: PublicKey,
}

impl Head {
    /// Where the head of what has been synced is kept.
    pub(super) fn path(trace: &Path) -> PathBuf {
        trace.with_extension("head")
    }

    pub fn parse(line: &[u8]) -> Result<Self> {
        let line = [line.trim_ascii(), b"\n"].concat();
        let head: Self = serde_json::from_slice(&line).context("it is not a signed head")?;
        head.signer.has_signed(&line).then_some(head).ok_or_else(|| Error::new("its signature is wrong"))
    }

    /// `None` if there is none, or a power cut has emptied it.
    pub fn beside(trace: &Path) -> Result<Option<Self>> {
        let path = Self::path(trace);
        let line = std::fs::read(&path).ok().filter(|line| line.iter().any(|&byte| byte != 0));
        let head = line.map(|line| Self::parse(&line)).transpose();
        head.map_err(|error| Error::declined(format!("{} is damaged: {error}", Text::from(path))))
    }
}
