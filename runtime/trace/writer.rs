//! Appending to a trace. Every record is signed.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::{Appender, Head, Position, Progress, Reader, Record, now};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::sys::lock::Lock;
use crate::text::Text;

/// Whoever holds the lock on the file is its only writer.
pub struct Writer {
    appender: Appender,
    progress: Progress,
}

impl Writer {
    /// Continues after the last whole record of the locked file at `path`.
    pub fn open(path: &Path, Lock(file): Lock, key_path: PathBuf) -> Result<Self> {
        let mut reader = Reader::open(path)?;
        let (synced, mut progress, mut last_line) = (Head::beside(path)?, Progress::default(), Vec::new());
        let mut is_same = true;
        while let Some(line) = reader.next() {
            progress.apply(&line?.record);
            let at = reader.position();
            is_same &= synced.as_ref().is_none_or(|head| head.records != at.records || head.hash == at.hash);
            std::mem::swap(&mut last_line, &mut reader.line);
        }
        let head = reader.position();
        check_nothing_lost(path, head)?;
        // The next signature would vouch for the change.
        if !is_same || head.signer.is_some_and(|key| !key.has_signed(&last_line)) {
            let error = Error::declined(format!("{} was changed after it was signed", Text::from(path)));
            return Err(error.hint("`pinfold audit` names the record"));
        }
        // A kill can leave half a line, whose act never ran.
        if !reader.line.is_empty() {
            file.set_len(head.length()).context("cannot mend the trace")?;
        }
        Ok(Self { appender: Appender::new(file, path.into(), head, progress.identity.clone(), key_path), progress })
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    pub fn length(&self) -> u64 {
        self.appender.length()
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
        self.appender.append([(time, record)])?;
        self.progress.apply(record);
        Ok(())
    }

    /// For a writer that must not wait for the disk to know where the session stands.
    pub fn into_parts(self) -> (Appender, Progress) {
        (self.appender, self.progress)
    }

    /// See [`Appender::signed_head`].
    pub fn signed_head(&self) -> Result<Vec<u8>> {
        self.appender.signed_head()
    }

    /// See [`Appender::sync`].
    pub fn sync(&self) -> io::Result<()> {
        self.appender.sync()
    }
}

/// To sign a record after the end had been cut off would be to vouch for the cut.
fn check_nothing_lost(path: &Path, end: Position) -> Result<()> {
    match Head::beside(path)?.filter(|head| head.records > end.records) {
        None => Ok(()),
        Some(head) => Err(Error::declined(format!(
            "{}:{}: the trace is damaged or cut off here, and had {} records",
            Text::from(path),
            end.records + 1,
            head.records
        ))),
    }
}

/// After a power cut, moves the records from the first damaged one on to a file beside the trace.
pub fn set_aside_damage(path: &Path, Lock(file): &Lock) -> Result<()> {
    let mut reader = Reader::open(path)?;
    if !reader.any(|line| line.is_err_and(|error| error.kind == ErrorKind::Declined)) {
        return Ok(());
    }
    check_nothing_lost(path, reader.position())?;
    let whole = reader.position().length();
    let moved = File::open(path).and_then(|mut rest| {
        rest.seek(SeekFrom::Start(whole))?;
        io::copy(&mut rest, &mut File::options().append(true).create(true).open(path.with_extension("damaged"))?)?;
        file.set_len(whole)
    });
    moved.context("cannot mend the trace")
}
