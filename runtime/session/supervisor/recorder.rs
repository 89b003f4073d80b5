//! The supervisor's writes to the trace and the store, none of which may hold up a timeout or a watchdog.
//!
//! A record counts at once, and is written a moment later. Whatever must not happen unrecorded waits for
//! [`Supervisor::flush`].

use std::cell::{Ref, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Notify, OwnedMutexGuard};
use tokio::time::{Instant, sleep, timeout};

use super::state::{Supervisor, blocking};
use crate::error::{Context, Error, Result};
use crate::store::{Id, Pin, Store};
use crate::trace::{Appender, Meters, Progress, Record, Writer, now};

/// How long a record that nothing waits for may stay unwritten. A short call's records then go in one write.
const WRITE_DELAY: Duration = Duration::from_millis(5);
/// A collection holds the store's lock for a moment at a time.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
const WRITE_TIMEOUT: Duration = Duration::from_secs(300);
/// The bytes that may pile up in memory while the disk or the lock is waited for.
const MOST_UNWRITTEN: usize = 256 << 20;

pub struct Recorder {
    progress: RefCell<Progress>,
    unwritten: RefCell<Batch>,
    has_unwritten: Notify,
    file: Arc<Mutex<TraceFile>>,
}

#[derive(Default)]
struct Batch {
    /// Each with its time.
    records: Vec<(String, Record)>,
    /// The scripts that those name.
    blobs: Vec<Vec<u8>>,
    /// Roughly.
    bytes: usize,
}

struct TraceFile {
    appender: Appender,
    /// Once a record is missing, no later one may be written.
    failure: Option<Error>,
}

impl Recorder {
    pub fn new(writer: Writer) -> Self {
        let (appender, progress) = writer.into_parts();
        let file = Arc::new(Mutex::new(TraceFile { appender, failure: None }));
        Self { progress: progress.into(), unwritten: RefCell::default(), has_unwritten: Notify::new(), file }
    }

    /// What the records add up to, written or not.
    pub fn progress(&self) -> Ref<'_, Progress> {
        self.progress.borrow()
    }

    /// Moves the clocks forward between records.
    pub fn advance(&self, meters: Meters) {
        self.progress.borrow_mut().standing.advance(meters);
    }

    /// Names a blob for the next record, and stores it before that is written.
    pub fn add_blob(&self, bytes: Vec<u8>) -> Id {
        let id = Id::of(&bytes);
        let mut unwritten = self.unwritten.borrow_mut();
        unwritten.bytes += bytes.len();
        unwritten.blobs.push(bytes);
        id
    }

    fn add(&self, record: Record) {
        self.progress.borrow_mut().apply(&record);
        let mut unwritten = self.unwritten.borrow_mut();
        unwritten.bytes += 1024;
        if let Record::Process(process) = &record {
            unwritten.bytes += process.argv.iter().map(|word| word.len() + size_of_val(word)).sum::<usize>();
        }
        unwritten.records.push((now(), record));
        self.has_unwritten.notify_one();
    }
}

impl TraceFile {
    fn write(&mut self, batch: Batch, store: &Store) -> Result<()> {
        let Batch { mut records, blobs, .. } = batch;
        let stored = blobs.iter().try_for_each(|blob| store.put(blob).map(drop)).context("cannot store a script");
        let timed = records.iter_mut().map(|(time, record)| (std::mem::take(time), &*record));
        let written = stored.and_then(|()| self.appender.append(timed));
        self.failure = written.clone().err();
        written
    }
}

impl Supervisor {
    pub fn record(&self, record: Record) {
        let spends = matches!(record, Record::Step(_) | Record::Charge(_) | Record::Meters(_));
        self.recorder.add(record);
        if self.recorder.unwritten.borrow().bytes > MOST_UNWRITTEN {
            self.fail(Error::new("cannot write the trace as fast as the session adds to it"));
        }
        if spends {
            self.announce_budgets();
        }
        self.recorded.notify_one();
    }

    /// Waits until every record so far is in the trace. If that fails, the session stops.
    pub async fn flush(&self) -> Result<()> {
        let write = async {
            let mut file = self.recorder.file.clone().lock_owned().await;
            if let Some(failure) = &file.failure {
                return Err(failure.clone());
            }
            if self.recorder.unwritten.borrow().records.is_empty() {
                return Ok(());
            }
            let has_blobs = !self.recorder.unwritten.borrow().blobs.is_empty();
            let pin = if has_blobs { Some(self.pin().await?) } else { None };
            // From here on the write goes to its end, even if the caller stops waiting.
            let (batch, store) = (self.recorder.unwritten.take(), self.store.clone());
            self.on_disk(move || {
                let _pin = pin;
                file.write(batch, &store)
            })
            .await
        };
        let stalled = |_| Err(Error::new("cannot write the trace: the disk has stopped answering"));
        timeout(WRITE_TIMEOUT, write).await.unwrap_or_else(stalled).map_err(|error| self.fail(error))
    }

    /// Writes the records that nothing waits for.
    pub async fn keep_writing(self: Rc<Self>) {
        loop {
            self.recorder.has_unwritten.notified().await;
            sleep(WRITE_DELAY).await;
            let _ = self.flush().await;
        }
    }

    /// Runs `work` on the trace's file, once that has every record so far.
    pub async fn with_trace<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Appender) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.flush().await?;
        let file: OwnedMutexGuard<_> = self.recorder.file.clone().lock_owned().await;
        self.on_disk(move || work(&file.appender)).await
    }

    /// Runs a write, which a slow disk can hold up. While no process needs watching, it saves the trip to a thread.
    pub async fn on_disk<T: Send + 'static>(&self, write: impl FnOnce() -> T + Send + 'static) -> T {
        if self.has_processes() { blocking(write).await } else { write() }
    }

    /// See [`Store::pin`]. If the lock can't be had, the session stops.
    pub async fn pin(&self) -> Result<Pin> {
        let began = Instant::now();
        loop {
            if let Some(pin) =
                self.store.try_pin().context("cannot lock the store").map_err(|error| self.fail(error))?
            {
                return Ok(pin);
            }
            // A session that has failed already does not wait again for each thing that it tries to save.
            if began.elapsed() > LOCK_TIMEOUT || self.failure().is_some() {
                let held = "cannot lock the store: another process, such as a suspended `pinfold gc`, does not let go";
                return Err(self.fail(Error::new(held)));
            }
            sleep((began.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(50))).await;
        }
    }
}
