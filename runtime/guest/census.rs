//! The container's processes: which call each belongs to, and what they hold.
//!
//! A process's call is written in its `RLIMIT_LOCKS`. The kernel ignores that limit, children inherit
//! it through `setsid` and double forks, and the syscall filter stops them from changing it.

use std::collections::HashSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::memory;
use super::protocol::{Alive, Survey, Wanted};
use crate::sys::{fs, process};
use crate::text::Text;
use crate::trace::CallId;

/// The hard limit holds the job and the soft limit the call. These keep both huge, for programs that look.
const JOB_BASE: u64 = 1 << 62;
const CALL_BASE: u64 = 1 << 61;

/// The call differs from the job for a command that an agent has launched.
#[derive(Clone, Copy)]
pub struct Member {
    pub pid: i32,
    pub job: CallId,
    pub call: CallId,
}

/// A `pid` of 0 is this process.
pub fn mark(pid: i32, job: CallId, call: CallId) -> io::Result<()> {
    process::set_lock_limit(pid, CALL_BASE + call, JOB_BASE + job)
}

pub fn member(pid: i32) -> Option<Member> {
    let (soft, hard) = process::lock_limit(pid).ok()?;
    Some(Member { pid, job: hard.checked_sub(JOB_BASE)?, call: soft.checked_sub(CALL_BASE)? })
}

/// Every process but the guest.
pub fn members() -> impl Iterator<Item = Member> {
    numbers_in("/proc").filter(|&pid| pid != 1).filter_map(member)
}

pub fn threads(pid: i32) -> impl Iterator<Item = i32> {
    numbers_in(&format!("/proc/{pid}/task"))
}

/// The process that has this thread.
pub fn process_of(tid: i32) -> Option<i32> {
    status_field(tid, "Tgid:")?.parse().ok()
}

/// Whether a process has a handler for a signal.
pub fn catches(pid: i32, signal: i32) -> bool {
    let caught = status_field(pid, "SigCgt:").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    (1..=64).contains(&signal) && caught.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// Whether a task has a tracer other than this process.
pub fn has_debugger(tid: i32) -> bool {
    let tracer = status_field(tid, "TracerPid:").and_then(|pid| pid.parse().ok());
    tracer.is_some_and(|pid: u32| pid != 0 && pid != std::process::id())
}

fn status_field(tid: i32, key: &str) -> Option<String> {
    let status = std::fs::read(format!("/proc/{tid}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| Some(line.strip_prefix(key)?.trim().into()))
}

pub fn numbers_in(folder: &str) -> impl Iterator<Item = i32> + use<> {
    let names = fs::open_trusted_folder(folder.as_ref()).and_then(fs::list).unwrap_or_default();
    names.into_iter().filter_map(|name| name.lossy().parse().ok())
}

pub fn ticks_to_millis(ticks: u64) -> u64 {
    ticks * 1000 / rustix::param::clock_ticks_per_second()
}

/// Some of `/proc/PID/stat`.
#[derive(Default)]
pub struct Status {
    pub name: Text,
    pub state: u8,
    pub ppid: i32,
    pub group: i32,
    /// Its own time, and that of the children that it has waited for.
    pub cpu_ticks: u64,
    pub threads: u64,
    /// With the pid, this tells one process from every other.
    pub started: u64,
    /// A bit for each of the signals 1 to 31.
    ignored: u64,
}

impl Status {
    pub fn of(pid: i32) -> Option<Self> {
        let mut buffer = [0; 1024];
        let length = rustix::io::read(std::fs::File::open(format!("/proc/{pid}/stat")).ok()?, &mut buffer).ok()?;
        let line = &buffer[..length];
        let (open, close) = (line.iter().position(|&byte| byte == b'(')?, line.iter().rposition(|&byte| byte == b')')?);
        let fields: Vec<&str> = str::from_utf8(&line[close + 1..]).ok()?.split_ascii_whitespace().take(31).collect();
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        Some(Self {
            name: line[open + 1..close].into(),
            state: fields.first()?.as_bytes()[0],
            group: number(2)? as i32,
            ppid: number(1)? as i32,
            cpu_ticks: (11..15).filter_map(number).sum(),
            threads: number(17)?,
            started: number(19)?,
            ignored: number(30)?,
        })
    }

    pub fn ignores(&self, signal: i32) -> bool {
        self.ignored & (1 << (signal - 1)) != 0
    }
}

pub fn survey(wanted: Wanted, workspace: &Path) -> Survey {
    let mut survey = Survey::default();
    let mut files = OpenFiles { workspace, seen: HashSet::new(), mapped: HashSet::new(), on_disk: 0, in_memory: 0 };
    let (mut ticks, mut tasks) = (0, Vec::new());
    if wanted.writes {
        survey.written_bytes = process::written_by_ended_children();
    }
    for Member { pid, job, call } in members() {
        let Some(status) = Status::of(pid) else { continue };
        ticks += status.cpu_ticks;
        survey.threads += status.threads;
        let Some(tid) = live_thread(pid, &status) else { continue };
        let folder = format!("/proc/{tid}");
        if wanted.files {
            files.add_open(&folder);
        }
        if wanted.writes {
            survey.written_bytes += written_by(pid).unwrap_or(0);
        }
        if wanted.mappings {
            files.add_mapped(&folder);
        }
        survey.processes.push(Alive { job, call, pid, name: status.name, memory: 0 });
        tasks.push(memory::Process { pid, ppid: status.ppid, tid });
    }
    survey.cpu_ms = process::cpu_of_ended_children().as_millis() as u64 + ticks_to_millis(ticks);
    survey.unlinked_bytes = files.on_disk;
    survey.mapped = files.mapped.into_iter().collect();
    if let Some(threshold) = wanted.memory_over {
        let (total, each) = memory::measure(&tasks, files.in_memory, threshold);
        survey.memory = total;
        survey.processes.iter_mut().zip(each).for_each(|(process, memory)| process.memory = memory);
    }
    survey
}

/// The task under which `/proc` has a process's memory and files. Once its first thread has ended, that is another.
fn live_thread(pid: i32, status: &Status) -> Option<i32> {
    if status.state == b'Z' { threads(pid).find(|&tid| tid != pid) } else { Some(pid) }
}

/// With what the children that it has waited for wrote.
fn written_by(pid: i32) -> Option<u64> {
    let counts = std::fs::read_to_string(format!("/proc/{pid}/io")).ok()?;
    counts.lines().find_map(|line| line.strip_prefix("write_bytes: ")?.parse().ok())
}

struct OpenFiles<'a> {
    workspace: &'a Path,
    seen: HashSet<(u64, u64)>,
    mapped: HashSet<Text>,
    on_disk: u64,
    in_memory: u64,
}

impl OpenFiles<'_> {
    fn add_open(&mut self, folder: &str) {
        for fd in std::fs::read_dir(format!("{folder}/fd")).into_iter().flatten().flatten() {
            let Some(file) = std::fs::metadata(fd.path()).ok().filter(|file| file.is_file()) else { continue };
            let Ok(path) = std::fs::read_link(fd.path()) else { continue };
            // The link's own mode is how the file was opened. A mapping that writes needs both rights.
            if file.nlink() > 0 && fd.metadata().is_ok_and(|link| link.mode() & 0o600 == 0o600) {
                self.note_mapped(&path);
            } else if file.nlink() == 0 && self.seen.insert((file.dev(), file.ino())) {
                if Text::from(path.as_path()).starts_with(b"/memfd:") {
                    self.in_memory += file.blocks() * 512;
                } else if !path.starts_with("/dev/shm") {
                    self.on_disk += file.blocks() * 512;
                }
            }
        }
    }

    fn add_mapped(&mut self, folder: &str) {
        for line in std::fs::read(format!("{folder}/maps")).unwrap_or_default().split(|&byte| byte == b'\n') {
            let mut fields = line.split(|&byte| byte == b' ');
            if let (Some(range), Some([_, _, _, b's'])) = (fields.next(), fields.next()) {
                // The link has the exact name, which this listing escapes, but it wants no leading zeroes.
                let bounds: Vec<_> = str::from_utf8(range)
                    .unwrap_or_default()
                    .split('-')
                    .map(|bound| bound.trim_start_matches('0'))
                    .collect();
                if let Ok(path) = std::fs::read_link(format!("{folder}/map_files/{}", bounds.join("-"))) {
                    self.note_mapped(&path);
                }
            }
        }
    }

    fn note_mapped(&mut self, path: &Path) {
        self.mapped.extend(path.strip_prefix(self.workspace).ok().map(Text::from));
    }
}
