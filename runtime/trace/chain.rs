//! Checks a trace's chain and signatures, and finds the first record that is wrong.
//!
//! A good signature covers every record before it, so only some are checked until something is wrong.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Head, Line, Position, PublicKey, Reader, Record};
use crate::error::{ErrorKind, Result};
use crate::store::Id;

/// Bounds how many signatures must be checked singly to find a bad one.
const CHECKED_EVERY: u64 = 512;

#[derive(Debug, Default, Serialize)]
pub struct Chain {
    pub records: u64,
    pub signers: Vec<Signer>,
    /// Whether the last record is a stop, or ends what was added after one.
    #[serde(skip)]
    pub is_sealed: bool,
    /// Whether half a line follows the last record.
    #[serde(skip)]
    pub is_ragged: bool,
    #[serde(skip)]
    pub end: Position,
    pub fault: Option<Fault>,
}

/// A key, and the first and last record that it signed.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Signer {
    pub key: PublicKey,
    pub from: u64,
    pub to: u64,
}

#[derive(Debug, Clone, Serialize)]
pub struct Fault {
    /// Its `seq`, which is one less than its line.
    pub record: u64,
    pub line: u64,
    pub reason: String,
}

impl Fault {
    pub fn at(record: u64, reason: impl Into<String>) -> Self {
        Self { record, line: record + 1, reason: reason.into() }
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "record {} (line {}): {}", self.record, self.line, self.reason)
    }
}

impl Chain {
    /// The trace must pass through each of `heads`. `each` sees every record, and may find fault with it.
    pub fn check(
        trace: &Path,
        mut heads: Vec<Head>,
        mut each: impl FnMut(Line<Record>) -> Result<(), String>,
    ) -> Result<Self> {
        heads.sort_by_key(|head| std::cmp::Reverse(head.records));
        let (mut reader, mut chain) = (Reader::open(trace)?, Self::default());
        let (mut trusted, mut last_line, mut failure) = (Position::default(), Vec::new(), None);
        // Only the place before the first record has no signer.
        let is_signed = |at: Position, line: &[u8]| at.signer.is_none_or(|key| key.has_signed(line));
        let mut is_suspect = false;
        while let Some(line) = reader.next().and_then(|line| line.map_err(|error| failure = Some(error)).ok()) {
            let (seq, now) = (line.seq, reader.position());
            if now.signer != chain.end.signer || seq % CHECKED_EVERY == 0 {
                is_suspect = !is_signed(chain.end, &last_line);
                if is_suspect {
                    break;
                }
                trusted = chain.end;
            }
            match (chain.signers.last_mut().filter(|last| Some(last.key) == now.signer), now.signer) {
                (Some(last), _) => last.to = seq,
                (None, key) => chain.signers.extend(key.map(|key| Signer { key, from: seq, to: seq })),
            }
            (chain.end, chain.records) = (now, now.records);
            chain.is_sealed = matches!(line.record, Record::Stop(_) | Record::Summary(_));
            std::mem::swap(&mut last_line, &mut reader.line);
            let mut reached = std::iter::from_fn(|| heads.pop_if(|head| head.records <= now.records));
            let seen = match reached.all(|head| head.hash == now.hash) {
                true => each(line),
                false => Err("it, or a record before it, is not the one that a signed head names".into()),
            };
            if let Err(reason) = seen {
                chain.fault = Some(Fault::at(seq, reason));
                break;
            }
        }
        chain.is_ragged = chain.fault.is_none() && !reader.line.is_empty();
        if is_suspect || failure.is_some() || !is_signed(chain.end, &last_line) {
            chain.fault = first_fault(trace, trusted, chain.records)?.or(chain.fault);
        }
        match failure.filter(|_| chain.fault.is_none()) {
            Some(error) if error.kind == ErrorKind::Failed => return Err(error),
            Some(error) => chain.fault = Some(Fault::at(chain.records, error.message)),
            None => {}
        }
        if let Some(head) = heads.first().filter(|_| chain.fault.is_none()) {
            let reason =
                format!("it is missing: the end was cut off, since a signed head has {} records", head.records);
            chain.fault = Some(Fault::at(chain.records, reason));
        }
        Ok(chain)
    }
}

/// Checks each line from `trusted` up to the record `last`.
fn first_fault(trace: &Path, trusted: Position, last: u64) -> Result<Option<Fault>> {
    #[derive(Deserialize)]
    struct Link {
        seq: u64,
        prev: Id,
        signer: Option<PublicKey>,
    }
    let (mut reader, mut at) = (Reader::open_at(trace, trusted)?, trusted);
    while at.records <= last && reader.read_line()? {
        let fault = |reason: &str| Ok(Some(Fault::at(at.records, reason)));
        let Ok(link) = serde_json::from_slice::<Link>(&reader.line) else { return fault("it is not a record") };
        let Some(key) = link.signer.or(at.signer) else { return fault("it is not signed") };
        if !key.has_signed(&reader.line) {
            return fault("it was changed: its signature does not fit it");
        }
        if link.seq != at.records {
            return fault(&format!("it was removed or moved: record {} is in its place", link.seq));
        }
        if link.prev != at.hash {
            return fault("it does not follow the record before it");
        }
        at = at.after(&reader.line, link.signer);
    }
    Ok(None)
}
