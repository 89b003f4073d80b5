//! Unpacks layers, one over the other. A layer is untrusted: nothing in it leads out of the root.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags, Timespec, Timestamps};
use rustix::io::Errno;
use tar::EntryType;

use super::digest::{Digest, Hashing};
use super::rationed::{Ration, Rationed};
use crate::policy::Size;
use crate::sys::fs::{self, Owner};
use crate::text::Text;

/// Of all of an image's layers, with a block for each entry.
pub const LARGEST_IMAGE: Size = Size(64 << 30);
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

/// Undoes gzip or zstd, going by the first bytes, since `docker save` does not say which it used.
pub fn unpacked(packed: impl Read + 'static) -> io::Result<Box<dyn Read>> {
    let mut packed = BufReader::with_capacity(128 << 10, packed);
    Ok(match packed.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(packed)?),
        _ => Box::new(packed),
    })
}

pub struct Unpacker<'a> {
    root: BorrowedFd<'a>,
    owner: Owner,
    bytes: u64,
    /// What the present layer has written, and the folders above that. Its own whiteouts leave these.
    written: HashSet<Text>,
}

impl<'a> Unpacker<'a> {
    pub fn new(root: BorrowedFd<'a>, owner: Owner) -> Self {
        Self { root, owner, bytes: 0, written: HashSet::new() }
    }

    pub fn add(&mut self, packed: Box<dyn Read>, expected: &Digest) -> io::Result<()> {
        let ration = Ration::default();
        let mut archive = tar::Archive::new(Rationed(Hashing::new(unpacked(packed)?.take(LARGEST_IMAGE.0)), &ration));
        self.written.clear();
        let mut entries = archive.entries()?;
        while let Some(mut entry) = ration.next(&mut entries)? {
            let name = Text::from(&*entry.path_bytes());
            self.bytes = self.bytes.saturating_add(entry.size()).saturating_add(4096);
            if self.bytes > LARGEST_IMAGE.0 {
                return Err(io::Error::other(format!("it would unpack to more than {LARGEST_IMAGE}")));
            }
            self.entry(&name, &mut entry).map_err(|error| match Errno::from_io_error(&error) {
                Some(Errno::XDEV) => io::Error::other(format!("{name} leads out of the image")),
                _ => io::Error::other(format!("{name}: {error}")),
            })?;
            io::copy(&mut entry, &mut io::sink())?;
        }
        archive.into_inner().0.finish()?.check(expected)
    }

    fn entry(&mut self, name: &Text, entry: &mut tar::Entry<impl Read>) -> io::Result<()> {
        let (path, kind) = (plain(name)?, entry.header().entry_type());
        if path.is_empty() || kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        let (folder, name) = (self.folder(&path.parent())?, path.file_name());
        if name == OPAQUE {
            return self.clear(folder.as_fd(), &path.parent());
        }
        if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            let is_ours = self.written.contains(&path.parent().join(hidden));
            Text::from(hidden).is_plain_relative().then_some(()).ok_or(Errno::XDEV)?;
            return if is_ours { Ok(()) } else { fs::remove(folder, hidden) };
        }
        self.written.extend(path.as_path().ancestors().map(Text::from));
        let stays =
            kind.is_dir() && fs::stat(&folder, name)?.is_some_and(|old| fs::file_type(&old) == FileType::Directory);
        if !stays {
            fs::remove(&folder, name)?;
        }
        // No set-id bits, and nothing that its owner can't read or remove.
        let (mode, link) = (entry.header().mode()? & 0o1777, Text::from(&*entry.link_name_bytes().unwrap_or_default()));
        match kind {
            EntryType::Directory => {
                rustix::fs::fchmod(fs::make_folders(&folder, &name.into(), self.owner)?, Mode::from(mode | 0o700))?
            }
            EntryType::Symlink => rustix::fs::symlinkat(&link[..], &folder, name)?,
            EntryType::Link => {
                let target = plain(&link)?;
                return Ok(rustix::fs::linkat(
                    self.open(&target.parent())?,
                    target.file_name(),
                    &folder,
                    name,
                    AtFlags::empty(),
                )?);
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let mut file = fs::create_file(&folder, name)?;
                io::copy(entry, &mut file)?;
                rustix::fs::fchmod(file, Mode::from(mode | 0o400))?;
            }
            // Devices and FIFOs.
            _ => return Ok(()),
        }
        self.owner.give(&folder, name)?;
        let modified = Timespec { tv_sec: entry.header().mtime().unwrap_or(0) as i64, tv_nsec: 0 };
        Ok(rustix::fs::utimensat(
            folder,
            name,
            &Timestamps { last_access: modified, last_modification: modified },
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }

    /// Follows a link only if it is relative and stays inside.
    fn open(&self, path: &Text) -> rustix::io::Result<OwnedFd> {
        let (path, flags) = (if path.is_empty() { &b"."[..] } else { path }, OFlags::DIRECTORY | OFlags::CLOEXEC);
        rustix::fs::openat2(self.root, path, flags, Mode::empty(), ResolveFlags::BENEATH)
    }

    /// An archive need not list the folders above its files.
    fn folder(&self, path: &Text) -> io::Result<OwnedFd> {
        match self.open(path) {
            Err(Errno::NOENT) => fs::make_folders(self.folder(&path.parent())?, &path.file_name().into(), self.owner),
            opened => Ok(opened?),
        }
    }

    /// Removes what earlier layers put beneath a folder.
    fn clear(&self, folder: BorrowedFd, path: &Text) -> io::Result<()> {
        for name in fs::list(folder)? {
            match fs::open_folder(folder, &name) {
                _ if !self.written.contains(&path.join(&name)) => fs::remove(folder, &name)?,
                Ok(inner) => self.clear(inner.as_fd(), &path.join(&name))?,
                Err(_) => {}
            }
        }
        Ok(())
    }
}

/// From the root, without `.`.
fn plain(path: &Text) -> io::Result<Text> {
    let parts: Vec<_> = path.components().filter(|&part| part != b".").collect();
    match () {
        () if parts.contains(&&b".."[..]) => Err(Errno::XDEV.into()),
        () if parts.len() > fs::DEEPEST => Err(Errno::NAMETOOLONG.into()),
        () => Ok(Text(parts.join(&b'/'))),
    }
}
