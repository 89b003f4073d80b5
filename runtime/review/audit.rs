//! Whether a record is whole: its chain, its signatures, its end, and the content that it names.

use std::io;
use std::sync::mpsc;

use serde::Serialize;

use super::Evidence;
use super::findings::{Finding, Findings};
use crate::error::{Context, Error, Result};
use crate::policy::Size;
use crate::store::{Blob, Contents, Id, Object, TreeId, Walk, hash_file};
use crate::trace::{Chain, Fault, Head, Header, Line, PublicKey, Record, Signer, bundle};

const CHECKS_AHEAD: usize = 4096;
/// Enough for the deepest tree that is well formed.
const STACK: usize = 32 << 20;

#[derive(Default)]
pub struct Demands {
    /// The key that must have signed the last record, and so vouches for all of them.
    pub key: Option<PublicKey>,
    /// As a sink received them. Those of other sessions are passed over.
    pub heads: Vec<Head>,
}

#[derive(Debug, Serialize)]
pub struct Audit {
    pub session: String,
    pub ok: bool,
    pub closure: Closure,
    pub records: u64,
    pub steps: u64,
    /// Who the first record says started it, as `user@host`.
    pub started_by: Option<String>,
    pub signers: Vec<Signer>,
    /// Whether the last signer is this state folder's key.
    pub is_own_key: bool,
    pub first_bad: Option<Fault>,
    pub findings: Vec<Finding>,
}

/// How the record ends.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Closure {
    Sealed,
    Running,
    /// Its supervisor died, and a later command sealed it.
    Crashed,
    Broken,
}

impl Evidence {
    /// It mends nothing, so that what it reports is what was there.
    pub fn audit(&self, demands: &Demands) -> Result<Audit> {
        let (session, bundle) = (self.session(), self.bundle());
        let (trace, was_running) = (session.trace_path(), session.is_in_use());
        let header = session.header().ok();
        let is_of_this = |head: &&Head| {
            header.as_ref().is_none_or(|own| (&own.session, &own.created) == (&head.session, &head.created))
        };
        let mut heads: Vec<_> = demands.heads.iter().filter(is_of_this).cloned().collect();
        if heads.is_empty() && !demands.heads.is_empty() {
            return Err(Error::declined(format!("none of the heads is of this session, {}", session.name())));
        }
        let own_head = bundle.map_or_else(|| Head::beside(&trace), |bundle| Ok(Some(bundle.manifest.head.clone())))?;
        let has_head = own_head.is_some();
        heads.extend(own_head);

        let has_content = bundle.is_none_or(|bundle| bundle.objects.is_some());
        let contents = header.as_ref().filter(|_| has_content).map(|header| session.contents(header));
        let readable = contents.as_ref().and_then(|contents| contents.as_ref().ok());
        let (mut findings, mut has_crashed) = (Findings::new(header.as_ref(), readable), false);
        let (named, to_check) = mpsc::sync_channel(CHECKS_AHEAD);
        let (findings_so_far, crashed, contents) = (&mut findings, &mut has_crashed, &contents);
        let see = move |line: Line<Record>| {
            if let Some(Err(error)) = &contents {
                return Err(error.message.clone());
            }
            let references = line.record.references();
            if !references.0.is_empty() || !references.1.is_empty() {
                // The checker has stopped at a fault, or has no content to check.
                let _ = named.send((line.seq, references));
            }
            match &line.record {
                Record::Stop(stop) => *crashed = stop.crashed,
                Record::Start(_) => *crashed = false,
                _ => {}
            }
            findings_so_far.add(&line.record);
            Ok(())
        };
        let (chain, checked) = std::thread::scope(|scope| {
            let check = move || readable.map(|contents| Checker::check_all(contents, to_check));
            let checker = std::thread::Builder::new()
                .stack_size(STACK)
                .spawn_scoped(scope, check)
                .context("cannot start a thread")?;
            let chain = Chain::check(&trace, heads, see);
            Ok::<_, Error>((chain?, checker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))))
        })?;
        let (mut chain, (largest, damage)) = (chain, checked.unwrap_or_default());
        chain.fault = chain.fault.into_iter().chain(damage).min_by_key(|fault| fault.record);
        if let Some(bundle) = bundle
            && Size(largest) > bundle.limit
        {
            return Err(bundle::too_large(bundle.limit));
        }

        let is_running = bundle.map_or(was_running || session.is_in_use(), |bundle| bundle.manifest.running);
        let own_key = self.own_key();
        let mut first_bad = chain.fault.clone().or_else(|| self.fault_at_end(&chain, is_running));
        let expected = demands.key.or(own_key.filter(|_| bundle.is_none()));
        let closure = match () {
            () if first_bad.is_some() => Closure::Broken,
            () if !chain.is_sealed => Closure::Running,
            () if has_crashed => Closure::Crashed,
            () => Closure::Sealed,
        };
        if !has_head && !is_running && chain.records > 0 {
            let detail = || "later starts could have been cut off without a sign".into();
            findings.note(super::findings::Kind::NoHead, "trace.head is missing", findings.last_step(), detail);
        }
        first_bad = first_bad.or_else(|| wrong_signer(&chain.signers, expected));
        if first_bad.is_none() && header.is_none() {
            return Err(Error::declined("the trace does not begin with a session"));
        }
        Ok(Audit {
            session: session.name().to_string(),
            ok: first_bad.is_none(),
            closure,
            records: chain.records,
            steps: findings.last_step(),
            started_by: header.as_ref().map(|Header { user, host, .. }| format!("{user}@{host}")),
            is_own_key: own_key.is_some() && own_key == chain.signers.last().map(|signer| signer.key),
            signers: chain.signers,
            first_bad,
            findings: findings.finish(),
        })
    }

    fn own_key(&self) -> Option<PublicKey> {
        self.bundle().map_or_else(|| self.session().home().own_key(), |bundle| bundle.opened_by.own_key())
    }

    fn fault_at_end(&self, chain: &Chain, is_running: bool) -> Option<Fault> {
        let last = chain.records.saturating_sub(1);
        if let Some(bundle) = self.bundle() {
            let manifest = &bundle.manifest;
            if chain.records > manifest.head.records || chain.is_ragged {
                return Some(Fault::at(manifest.head.records, "it was added after the export"));
            }
            if chain.signers.last().is_some_and(|signer| signer.key != manifest.head.signer) {
                return Some(Fault::at(
                    last,
                    "the bundle was signed by another key than its trace, and may be cut short",
                ));
            }
            if bundle.objects.is_some_and(|objects| objects != manifest.objects) {
                return Some(Fault::at(last, "the bundle's objects are not those that were exported"));
            }
        }
        let reason = match (chain.is_sealed, chain.is_ragged) {
            _ if is_running => return None,
            (true, false) => return None,
            (true, true) => "it is half a record, after the seal",
            // A crash leaves a mark, and the next command then writes the stop.
            (false, _) => "it is missing: there is no seal, so the end was cut off, or lost in a power cut",
        };
        Some(Fault::at(chain.records, reason))
    }
}

fn wrong_signer(signers: &[Signer], expected: Option<PublicKey>) -> Option<Fault> {
    let last = signers.last()?;
    let expected = expected.filter(|&key| key != last.key)?;
    let from = signers.iter().rfind(|signer| signer.key == expected).map_or(0, |signer| signer.to + 1);
    Some(Fault::at(from, format!("it is not signed by {expected}; the last record is signed by {}", last.key)))
}

type References = (Vec<TreeId>, Vec<Id>);

/// Reads the content, on a thread of its own, while the trace is being read.
struct Checker<'a> {
    contents: &'a Contents,
    walk: Walk<'a>,
    largest: u64,
}

impl Checker<'_> {
    /// Returns the most bytes in any one tree, and the first record whose content is damaged.
    fn check_all(contents: &Contents, records: mpsc::Receiver<(u64, References)>) -> (u64, Option<Fault>) {
        let mut checker = Checker { contents, walk: Walk::new(&contents.store), largest: 0 };
        let damage =
            records.into_iter().find_map(|(seq, named)| Some(Fault::at(seq, checker.check(named).err()?.to_string())));
        (checker.largest, damage)
    }

    fn check(&mut self, (trees, blobs): References) -> io::Result<()> {
        let contents = self.contents;
        for tree in trees {
            let extent = self.walk.tree(tree, &mut |object| match object {
                Object::File { path, blob, size } => fits(contents.open(path, blob, size)?, blob, path),
                Object::Node(_) => Ok(()),
            })?;
            self.largest = self.largest.max(extent.bytes.saturating_add(extent.entries * bundle::ENTRY_COST));
        }
        let mut new = blobs.into_iter().filter(|&blob| self.walk.is_new(blob, None));
        new.try_for_each(|blob| fits(contents.store.open(blob)?, blob, "its input, output or script"))
    }
}

fn fits(file: Blob, expected: Id, what: impl std::fmt::Display) -> io::Result<()> {
    let is_same = hash_file(&file, file.size()?)?.0 == expected;
    is_same.then_some(()).ok_or_else(|| io::Error::other(format!("the stored content of {what} was changed")))
}
