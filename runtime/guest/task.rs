//! A task that is held in a syscall: its memory, and paths as it would resolve them.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::SendFlags;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::sys::{fs, ptrace};
use crate::text::Text;

const PAGE: u64 = 4096;
const LONGEST_PATH: usize = 4096;
const LONGEST_ARGUMENT: usize = 32 * PAGE as usize;
/// The kernel takes at most this much, however large the stack may be.
const LONGEST_ARGUMENTS: usize = 6 << 20;

pub struct Task {
    pub tid: i32,
    /// The last pages read. Pointers and the strings that they point to are usually in two.
    pages: Vec<(u64, Vec<u8>)>,
}

/// A path argument, with the descriptor that it is relative to.
pub struct PathAt {
    pub folder: i32,
    pub path: Text,
}

impl Task {
    pub fn new(tid: i32) -> Self {
        Self { tid, pages: Vec::new() }
    }

    pub fn own() -> Self {
        Self::new(rustix::process::getpid().as_raw_pid())
    }

    /// Writes to the task's standard error, if that can be done without waiting.
    pub fn tell(&self, text: &str) -> Option<usize> {
        let process = pidfd_open(Pid::from_raw(self.tid)?, PidfdFlags::empty()).ok()?;
        // Under an engine's syscall filter it can only be opened anew, which a socket can't be.
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let reopen = |_| rustix::fs::open(format!("/proc/{}/fd/2", self.tid), flags, Mode::empty());
        let stderr = pidfd_getfd(process, 2, PidfdGetfdFlags::empty()).or_else(reopen).ok()?;
        match fs::file_type(&rustix::fs::fstat(&stderr).ok()?) {
            FileType::Socket => {
                rustix::net::send(stderr, text.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL).ok()
            }
            FileType::RegularFile => rustix::io::write(stderr, text.as_bytes()).ok(),
            _ => rustix::io::write(rustix::fs::open(fs::fd_path(&stderr), flags, Mode::empty()).ok()?, text.as_bytes())
                .ok(),
        }
    }

    /// Reads a path from `args`, which begin with a descriptor if `at`. Returns the rest too.
    pub fn path<'a>(&mut self, args: &'a [u64], at: bool) -> io::Result<(PathAt, &'a [u64])> {
        let (folder, args) = if at { (args[0] as i32, &args[1..]) } else { (libc::AT_FDCWD, args) };
        Ok((PathAt { folder, path: self.string(args[0], LONGEST_PATH, Errno::NAMETOOLONG)? }, &args[1..]))
    }

    pub fn words<const N: usize>(&mut self, address: u64) -> io::Result<[u64; N]> {
        let mut words = [[0; 8]; N];
        for (offset, byte) in (0..).zip(words.as_flattened_mut()) {
            *byte = self.bytes_at(address.wrapping_add(offset))?[0];
        }
        Ok(words.map(u64::from_ne_bytes))
    }

    pub fn argv(&mut self, mut address: u64) -> io::Result<Vec<Text>> {
        let (mut argv, mut length) = (Vec::new(), 0);
        while address != 0 {
            let [pointer] = self.words(address)?;
            if pointer == 0 {
                break;
            }
            let argument = self.string(pointer, LONGEST_ARGUMENT, Errno::TOOBIG)?;
            length += argument.len() + 9;
            if length > LONGEST_ARGUMENTS {
                return Err(Errno::TOOBIG.into());
            }
            argv.push(argument);
            address = address.wrapping_add(8);
        }
        // The kernel does the same.
        if argv.is_empty() {
            argv.push(Text::default());
        }
        Ok(argv)
    }

    /// A path by which the guest reaches what the task would. They share a root.
    pub fn reach(&self, at: &PathAt) -> Text {
        let tid = self.tid;
        let own = [("/proc/self/", ""), ("/proc/thread-self/", ""), ("/dev/fd/", "fd/")];
        if let Some((rest, within)) =
            own.iter().find_map(|(prefix, within)| Some((at.path.strip_prefix(prefix.as_bytes())?, within)))
        {
            return Text([format!("/proc/{tid}/{within}").as_bytes(), rest].concat());
        }
        let start = match at.folder {
            _ if at.path.starts_with(b"/") => return at.path.clone(),
            libc::AT_FDCWD => Text(format!("/proc/{tid}/cwd").into()),
            fd => Text(format!("/proc/{tid}/fd/{fd}").into()),
        };
        if at.path.is_empty() { start } else { start.join(&at.path) }
    }

    /// Opens what a path names, without reading it.
    pub fn locate(&self, at: &PathAt, follow: bool) -> io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC | if follow { OFlags::empty() } else { OFlags::NOFOLLOW };
        Ok(rustix::fs::openat(CWD, self.reach(at).as_path(), flags, Mode::empty())?)
    }

    fn string(&mut self, address: u64, longest: usize, too_long: Errno) -> io::Result<Text> {
        let mut text = Vec::new();
        while text.len() < longest {
            let bytes = self.bytes_at(address.wrapping_add(text.len() as u64))?;
            let end = memchr::memchr(0, bytes);
            text.extend_from_slice(&bytes[..end.unwrap_or(bytes.len())]);
            if end.is_some() {
                return Ok(Text(text));
            }
        }
        Err(too_long.into())
    }

    /// The bytes from `address` to the end of its page.
    fn bytes_at(&mut self, address: u64) -> io::Result<&[u8]> {
        let start = address - address % PAGE;
        let index = match self.pages.iter().position(|(at, _)| *at == start) {
            Some(index) => index,
            None => {
                let mut page = vec![0; PAGE as usize];
                ptrace::read_memory(self.tid, start, &mut page)?;
                self.pages.truncate(3);
                self.pages.insert(0, (start, page));
                0
            }
        };
        Ok(&self.pages[index].1[(address - start) as usize..])
    }
}
