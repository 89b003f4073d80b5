//! The trace on disk. Each line holds the hash of the line before it.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Header, Progress, Record, VERSION};
use crate::error::{Context, Error, Result};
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

/// Where the chain ends.
#[derive(Clone, Copy, Default)]
struct Head {
    records: u64,
    hash: Id,
    length: u64,
}

impl Head {
    /// The head after `line`, which includes its newline. The hash does not.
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
    head: Head,
    line: Vec<u8>,
    name: Text,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let name = Text::from(path);
        let file = File::open(path).with_context(|| format!("cannot read {name}"))?;
        Ok(Self { file: BufReader::with_capacity(32 << 10, file), head: Head::default(), line: Vec::new(), name })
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
    head: Head,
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
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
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
