//! Opening files on which a job holds a lease (`F_SETLEASE`), without waiting long for a job that won't let go.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::{Duration, Instant};

use rustix::fs::{FileType, OFlags, Stat};

use crate::sys::fs;
use crate::text::Text;

/// For all the leases that one checkpoint meets. The kernel would wait 45 seconds for each.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Leases {
    deadline: OnceLock<Instant>,
    held: Mutex<BTreeSet<Text>>,
}

impl Leases {
    /// [`fs::open_file`] for the file at `path`, whose parent is `folder`. `None` if a lease kept it shut.
    pub fn open_file(&self, folder: BorrowedFd, path: &Text) -> io::Result<Option<(File, Stat)>> {
        match fs::open_file(folder, path.file_name()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            opened => return opened.map(Some),
        }
        let left = self.deadline.get_or_init(|| Instant::now() + TIMEOUT).saturating_duration_since(Instant::now());
        let Some(file) = open_within(folder, path.file_name(), left)? else {
            self.held.lock().expect("no panic while locked").insert(path.clone());
            return Ok(None);
        };
        let stat = rustix::fs::fstat(&file)?;
        Ok(Some((file, stat)))
    }

    /// The files that could not be opened.
    pub fn into_held(self) -> Vec<Text> {
        self.held.into_inner().expect("no panic while locked").into_iter().collect()
    }
}

/// An open that waits keeps the holder from taking its lease again, which trying again and again would not.
fn open_within(folder: BorrowedFd, name: &[u8], timeout: Duration) -> io::Result<Option<File>> {
    if timeout.is_zero() {
        return Ok(None);
    }
    let handle = fs::open_beneath(folder, name, OFlags::PATH)?;
    if fs::file_type(&rustix::fs::fstat(&handle)?) != FileType::RegularFile {
        return Err(rustix::io::Errno::NXIO.into());
    }
    let (sender, opened) = mpsc::channel();
    // If it is left behind, it ends when the kernel takes the lease away.
    std::thread::Builder::new().spawn(move || sender.send(File::open(fs::fd_path(&handle))))?;
    opened.recv_timeout(timeout).ok().transpose()
}
