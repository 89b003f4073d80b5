//! The trace on disk. Each line holds the hash of the line before it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Header, Progress, Record, Step, VERSION};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::store::Id;
use crate::sys::lock::Lock;
use crate::text::Text;

#[derive(Serialize, Deserialize)]
pub struct Line<R> {
    pub seq: u64,
    pub prev: Id,
    pub time: String,
    #[serde(flatten)]
    pub record: R,
}

/// A place in the chain.
#[derive(Clone, Copy, Default)]
pub struct Position {
    records: u64,
    hash: Id,
    length: u64,
}

impl Position {
    pub fn length(self) -> u64 {
        self.length
    }

    /// The place after `line`, which includes its newline. The hash does not.
    fn after(self, line: &[u8]) -> Self {
        Self {
            records: self.records + 1,
            hash: Id::of(&line[..line.len() - 1]),
            length: self.length + line.len() as u64,
        }
    }
}

/// Reads records in order, checking the chain. It stops at a last line that is still being written.
pub struct Reader {
    file: BufReader<File>,
    head: Position,
    line: Vec<u8>,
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

    fn read(&mut self) -> Result<Option<Line<Record>>> {
        self.line.clear();
        self.file.read_until(b'\n', &mut self.line).with_context(|| format!("cannot read {}", self.name))?;
        if !self.line.ends_with(b"\n") {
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
        self.head = self.head.after(&self.line);
        Ok(Some(line))
    }

    fn version_error(&self) -> Option<Error> {
        let version = serde_json::from_slice::<serde_json::Value>(&self.line).ok()?["version"].as_u64()?;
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

/// After a power cut, moves the records from the first damaged one on to a file beside the trace.
pub fn set_aside_damage(path: &Path, Lock(file): &Lock) -> Result<()> {
    let mut reader = Reader::open(path)?;
    if !reader.any(|line| line.is_err_and(|error| error.kind == ErrorKind::Declined)) {
        return Ok(());
    }
    let moved = reader.file.seek(SeekFrom::Start(reader.head.length)).and_then(|_| {
        io::copy(
            &mut reader.file,
            &mut File::options().append(true).create(true).open(path.with_extension("damaged"))?,
        )?;
        file.set_len(reader.head.length)
    });
    moved.context("cannot mend the trace")
}

/// The last record, if it is a short one.
pub(super) fn last_record(path: &Path) -> Option<Record> {
    let file = File::open(path).ok()?;
    let length = file.metadata().ok()?.len();
    let mut tail = vec![0; length.min(16 << 10) as usize];
    let offset = length - tail.len() as u64;
    file.read_exact_at(&mut tail, offset).ok()?;
    let line = tail.strip_suffix(b"\n")?.rsplit(|&byte| byte == b'\n').next()?;
    serde_json::from_slice::<Line<Record>>(line).ok().map(|line| line.record)
}

/// Appends to a trace. Whoever holds the lock on the file is its only writer.
pub struct Writer {
    file: File,
    head: Position,
    progress: Progress,
}

impl Writer {
    /// Continues after the last whole record of the locked file at `path`.
    pub fn open(path: &Path, Lock(file): Lock) -> Result<Self> {
        let mut reader = Reader::open(path)?;
        let progress = Progress::of(&mut reader)?;
        // A kill can leave half a line, whose act never ran.
        if !reader.line.is_empty() {
            file.set_len(reader.head.length).context("cannot mend the trace")?;
        }
        Ok(Self { file, head: reader.head, progress })
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    pub fn length(&self) -> u64 {
        self.head.length
    }

    pub fn append(&mut self, record: &Record) -> Result<()> {
        self.append_at(now(), record)
    }

    /// Adds records to a stopped session, durably.
    pub fn amend(&mut self, records: impl IntoIterator<Item = Record>) -> Result<()> {
        records.into_iter().try_for_each(|record| self.append(&record))?;
        self.append(&Record::Summary(self.progress.standing.clone()))?;
        self.sync().context("cannot sync the trace")
    }

    pub fn append_at(&mut self, time: String, record: &Record) -> Result<()> {
        let line = Line { seq: self.head.records, prev: self.head.hash, time, record };
        let mut bytes = serde_json::to_vec(&line).context("cannot encode a record")?;
        bytes.push(b'\n');
        if let Err(error) = self.file.write_all_at(&bytes, self.head.length) {
            let _ = self.file.set_len(self.head.length);
            return Err(error).context("cannot write the trace");
        }
        self.head = self.head.after(&bytes);
        self.progress.apply(record);
        Ok(())
    }

    /// Moves the clocks forward between records.
    pub fn advance(&mut self, meters: super::Meters) {
        self.progress.standing.advance(meters);
    }

    pub fn unlock(&self) -> io::Result<()> {
        Lock::release(&self.file)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }
}

/// The time, as records have it.
pub fn now() -> String {
    humantime::format_rfc3339_micros(SystemTime::now()).to_string()
}
