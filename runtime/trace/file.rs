//! Reading a trace. Each line holds the hash of the line before it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Header, PublicKey, Record, Step, VERSION};
use crate::error::{Context, Error, Result};
use crate::store::Id;
use crate::text::Text;

/// More than a step that changes every file of the largest source needs.
const LONGEST_LINE: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
pub struct Line<R> {
    pub seq: u64,
    pub prev: Id,
    pub time: String,
    #[serde(flatten)]
    pub record: R,
    /// The key that signs the records from here on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signer: Option<PublicKey>,
}

/// A place in the chain.
#[derive(Debug, Clone, Copy, Default)]
pub struct Position {
    pub(super) records: u64,
    pub(super) hash: Id,
    pub(super) signer: Option<PublicKey>,
    length: u64,
}

impl Position {
    pub fn length(self) -> u64 {
        self.length
    }

    /// The place after `line`, which includes its newline. The hash does not.
    pub(super) fn after(self, line: &[u8], signer: Option<PublicKey>) -> Self {
        Self {
            signer: signer.or(self.signer),
            records: self.records + 1,
            hash: Id::of(&line[..line.len() - 1]),
            length: self.length + line.len() as u64,
        }
    }
}

/// Reads records in order, checking the chain. It stops at a last line that is still being written,
/// and can be asked again.
pub struct Reader {
    file: BufReader<File>,
    head: Position,
    pub(super) line: Vec<u8>,
    name: Text,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_at(path, Position::default())
    }

    /// Goes on from where an earlier reader got to.
    pub fn open_at(path: &Path, head: Position) -> Result<Self> {
        let name = Text::from(path);
        let step = || format!("cannot read {name}");
        let mut file = File::open(path).with_context(step)?;
        file.seek(SeekFrom::Start(head.length)).with_context(step)?;
        Ok(Self { file: BufReader::with_capacity(32 << 10, file), head, line: Vec::new(), name })
    }

    pub fn position(&self) -> Position {
        self.head
    }

    /// Returns whether there was a whole line. Half a line is read again the next time.
    pub(super) fn read_line(&mut self) -> Result<bool> {
        self.line.clear();
        let read = (&mut self.file).take(LONGEST_LINE).read_until(b'\n', &mut self.line);
        let is_whole = self.line.ends_with(b"\n");
        read.and_then(|length| match length as u64 {
            _ if is_whole => Ok(()),
            LONGEST_LINE => Err(io::Error::other("a record is too long")),
            _ => self.file.seek_relative(-(length as i64)),
        })
        .with_context(|| format!("cannot read {}", self.name))?;
        Ok(is_whole)
    }

    fn read(&mut self) -> Result<Option<Line<Record>>> {
        if !self.read_line()? {
            return Ok(None);
        }
        let broken = |why: String| Error::declined(format!("{}:{}: {why}", self.name, self.head.records + 1));
        let line: Line<Record> = serde_json::from_slice(&self.line).map_err(|error| {
            self.version_error().unwrap_or_else(|| broken(format!("the trace is damaged: {error}")))
        })?;
        if matches!(&line.record, Record::Session(header) if header.version != VERSION) {
            return Err(self.version_error().unwrap_or_else(|| broken("the trace is damaged".into())));
        }
        if line.seq != self.head.records || line.prev != self.head.hash {
            return Err(broken("the trace is damaged: this record does not follow the one before it".into()));
        }
        if line.signer.is_none() && self.head.signer.is_none() {
            return Err(broken("the trace is damaged: this record is not signed".into()));
        }
        self.head = self.head.after(&self.line, line.signer);
        Ok(Some(line))
    }

    fn version_error(&self) -> Option<Error> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let Versioned { version } = serde_json::from_slice(&self.line).ok()?;
        (version != u64::from(VERSION)).then(|| {
            Error::new(format!("{} has format {version}, and this Pinfold reads format {VERSION}", self.name))
                .hint("upgrade Pinfold")
        })
    }
}

impl Iterator for Reader {
    type Item = Result<Line<Record>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

pub fn header(path: &Path) -> Result<Header> {
    match Reader::open(path)?.next().transpose()? {
        Some(Line { record: Record::Session(header), .. }) => Ok(*header),
        _ => Err(Error::new(format!("{} is empty: the session has not finished starting", Text::from(path)))),
    }
}

/// Finds a step by bisecting the file, since steps are in order. The chain is not checked.
pub fn find_step(path: &Path, number: u64) -> io::Result<Option<Step>> {
    // Quotes inside strings are escaped, so this can only be the record's own type.
    const TYPE: &[u8] = br#""type":"step","step":"#;
    let mut file = BufReader::new(File::open(path)?);
    let (mut low, mut high, mut line) = (0, file.get_ref().metadata()?.len(), Vec::new());
    while low < high {
        // The first step on a line that starts after `middle`.
        let middle = low.midpoint(high);
        file.seek(SeekFrom::Start(middle))?;
        let (mut at, mut found) = (middle + file.skip_until(b'\n')? as u64, None);
        while found.is_none() && at <= high {
            line.clear();
            at += file.read_until(b'\n', &mut line)? as u64;
            if !line.ends_with(b"\n") {
                break;
            }
            let digits = memchr::memmem::find(&line[..line.len().min(256)], TYPE)
                .and_then(|start| line[start + TYPE.len()..].split(|&byte| byte == b',').next());
            found = digits.and_then(|digits| str::from_utf8(digits).ok()?.parse::<u64>().ok());
        }
        match found {
            Some(step) if step == number => return Ok(Some(serde_json::from_slice(&line)?)),
            Some(step) if step < number => low = at - 1,
            _ => high = middle,
        }
    }
    Ok(None)
}

/// The last record, if it is a short one.
pub fn last_record(path: &Path) -> Option<Record> {
    let file = File::open(path).ok()?;
    let length = file.metadata().ok()?.len();
    let mut tail = vec![0; length.min(16 << 10) as usize];
    let offset = length - tail.len() as u64;
    file.read_exact_at(&mut tail, offset).ok()?;
    let line = tail.strip_suffix(b"\n")?.rsplit(|&byte| byte == b'\n').next()?;
    serde_json::from_slice::<Line<Record>>(line).ok().map(|line| line.record)
}

/// The time, as records have it.
pub fn now() -> String {
    humantime::format_rfc3339_micros(SystemTime::now()).to_string()
}
