//! `read`, `write` and `edit`. They run in a child that has exactly the rights of a command.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use nix::sys::signal::SigSet;

use super::file_locks::FileLocks;
use crate::policy::Size;
use crate::sys::lock::Sharing;

/// `write` and `edit` hold the content in memory, so that a failure halfway leaves the file as it was.
const LARGEST_CONTENT: Size = Size(256 << 20);
/// `read` takes a file up to this size into memory, so that a slow caller does not keep its writers waiting.
const LARGEST_BUFFERED: u64 = 8 << 20;

pub fn read(locks: &FileLocks, path: &Path) -> io::Result<()> {
    let mut out = File::from(rustix::io::dup(rustix::stdio::stdout())?);
    let mut file = locks.open(path, Sharing::Shared, || open_regular(path, File::options().read(true)))?;
    let mut start = Vec::new();
    if ((&file).take(LARGEST_BUFFERED).read_to_end(&mut start)? as u64) < LARGEST_BUFFERED {
        locks.release()?;
        return out.write_all(&start);
    }
    out.write_all(&start)?;
    io::copy(&mut file, &mut out).map(drop)
}

pub fn write(locks: &FileLocks, path: &Path) -> io::Result<()> {
    let content = read_whole(&File::from(rustix::io::dup(rustix::stdio::stdin())?))?;
    check_size(&content)?;
    if let Some(parent) = path.parent().filter(|parent| !parent.exists()) {
        std::fs::create_dir_all(parent)?;
    }
    let file = locks.open(path, Sharing::Exclusive, || open_regular(path, File::options().write(true).create(true)))?;
    replace(&file, &content)
}

pub fn edit(locks: &FileLocks, path: &Path, old: &[u8], new: &[u8], all: bool) -> io::Result<()> {
    let file = locks.open(path, Sharing::Exclusive, || open_regular(path, File::options().read(true).write(true)))?;
    let content = edited(&read_whole(&file)?, old, new, all).map_err(io::Error::other)?;
    check_size(&content)?;
    replace(&file, &content)
}

fn edited(content: &[u8], old: &[u8], new: &[u8], all: bool) -> Result<Vec<u8>, String> {
    if old.is_empty() {
        return Err("the text to replace is empty".into());
    }
    let places: Vec<_> = memchr::memmem::find_iter(content, old).collect();
    let overlaps_itself = || memchr::memmem::rfind(content, old) != places.first().copied();
    if places.is_empty() {
        // Whoever types a line break means the file's own kind.
        let crlf = |text: &[u8]| text.split(|&byte| byte == b'\n').collect::<Vec<_>>().join(&b"\r\n"[..]);
        if old.contains(&b'\n') && !old.contains(&b'\r') {
            return edited(content, &crlf(old), &crlf(new), all);
        }
        return Err("the text to replace is not in the file".into());
    }
    if !all && overlaps_itself() {
        let times = places.len().max(2);
        return Err(format!(
            "the text to replace is in the file {times} times; give more of its surroundings, or ask for `all` of them"
        ));
    }
    if (content.len() + places.len().saturating_mul(new.len())) as u64 > 2 * LARGEST_CONTENT.0 {
        return Err("the result would be too large".into());
    }
    let (mut result, mut kept_from) = (Vec::new(), 0);
    for at in places {
        result.extend_from_slice(&content[kept_from..at]);
        result.extend_from_slice(new);
        kept_from = at + old.len();
    }
    result.extend_from_slice(&content[kept_from..]);
    Ok(result)
}

fn check_size(content: &[u8]) -> io::Result<()> {
    let largest = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    if largest.is_some_and(|largest| content.len() as u64 > largest) {
        return Err(io::Error::other("it would take the session past its disk limit"));
    }
    Ok(())
}

/// Writes in place, as a shell would, so that the file keeps its mode and its other names.
fn replace(file: &File, content: &[u8]) -> io::Result<()> {
    // A timeout or an interrupt must not leave half of the new content.
    SigSet::all().thread_block()?;
    file.write_all_at(content, 0)?;
    file.set_len(content.len() as u64)
}

fn open_regular(path: &Path, options: &mut std::fs::OpenOptions) -> io::Result<File> {
    let file = match options.custom_flags(libc::O_NONBLOCK).open(path) {
        // A job has a lease on it, and is given time to let go, as it would be outside.
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => options.custom_flags(0).open(path)?,
        Err(error) if error.kind() == io::ErrorKind::IsADirectory => {
            return Err(io::Error::other(super::protocol::A_FOLDER));
        }
        opened => opened?,
    };
    match file.metadata()? {
        found if found.is_file() => Ok(file),
        found if found.is_dir() => Err(io::Error::other(super::protocol::A_FOLDER)),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

fn read_whole(file: &File) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    if file.take(LARGEST_CONTENT.0 + 1).read_to_end(&mut content)? as u64 > LARGEST_CONTENT.0 {
        return Err(io::Error::other(format!("the content is larger than {LARGEST_CONTENT}; use `exec` for it")));
    }
    Ok(content)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_must_match_exactly_once() {
        assert_eq!(edited(b"a b", b"b", b"c", false).unwrap(), b"a c");
        assert_eq!(edited(b"b b", b"b", b"c", true).unwrap(), b"c c");
        for (content, old) in [("b b", "b"), ("aaa", "aa"), ("a", "b"), ("a", "")] {
            assert!(edited(content.as_bytes(), old.as_bytes(), b"c", false).is_err(), "{content} {old}");
        }
    }

    #[test]
    fn an_edit_keeps_windows_line_endings() {
        assert_eq!(edited(b"a\r\nb\r\n", b"a\nb", b"c\nd", false).unwrap(), b"c\r\nd\r\n");
    }
}
