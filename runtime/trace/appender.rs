//! The end of a trace's file: signs records, chains them and writes them.

use std::cell::OnceCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::{Head, Key, Line, Position, Record};
use crate::error::{Context, Result};
use crate::sys::lock::Lock;

pub struct Appender {
    file: File,
    path: PathBuf,
    head: Position,
    /// The session's name and the time of its creation, from the first record.
    identity: (String, String),
    key_path: PathBuf,
    /// Read at the first append, which a supervisor makes only once its guest has been forked.
    key: OnceCell<Key>,
}

impl Appender {
    pub(super) fn new(
        file: File,
        path: PathBuf,
        head: Position,
        identity: (String, String),
        key_path: PathBuf,
    ) -> Self {
        Self { file, path, head, identity, key_path, key: OnceCell::new() }
    }

    pub fn length(&self) -> u64 {
        self.head.length()
    }

    /// Adds all of the records, each with its time, or none.
    pub fn append<'a>(&mut self, records: impl IntoIterator<Item = (String, &'a Record)>) -> Result<()> {
        let (mut head, mut lines) = (self.head, Vec::new());
        for (time, record) in records {
            let key = self.key()?;
            let signer = Some(key.public()).filter(|&own| head.signer != Some(own));
            let line = key.sign(&Line { seq: head.records, prev: head.hash, time, record, signer })?;
            head = head.after(&line, signer);
            lines.extend(line);
            if let Record::Session(header) = record {
                self.identity = (header.session.clone(), header.created.clone());
            }
        }
        if let Err(error) = self.file.write_all_at(&lines, self.length()) {
            let _ = self.file.set_len(self.length());
            return Err(error).context("cannot write the trace");
        }
        self.head = head;
        Ok(())
    }

    pub fn unlock(&self) -> io::Result<()> {
        Lock::release(&self.file)
    }

    /// A [`Head`], as one line.
    pub fn signed_head(&self) -> Result<Vec<u8>> {
        let (key, (session, created)) = (self.key()?, self.identity.clone());
        key.sign(&Head { session, created, records: self.head.records, hash: self.head.hash, signer: key.public() })
    }

    /// Also notes how much is now safe from a power cut, so that its loss can't pass for one.
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_all()?;
        let head = self.signed_head().map_err(io::Error::other)?;
        // On a full disk the old head stays, which is still true.
        let draft = self.path.with_extension("head.new");
        let _ = std::fs::write(&draft, head).and_then(|()| std::fs::rename(draft, Head::path(&self.path)));
        Ok(())
    }

    fn key(&self) -> Result<&Key> {
        if let Some(key) = self.key.get() {
            return Ok(key);
        }
        Key::load(&self.key_path).map(|key| self.key.get_or_init(|| key))
    }
}
