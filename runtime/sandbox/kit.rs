//! This binary, as a container can run it. An image may have another C library or none, so the binary's own go along.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use super::Folders;
use crate::policy::Programs;
use crate::sys::fs;

/// The gate trusts a loader's target only under a few prefixes, of which `/lib` is one.
pub const FOLDER: &str = "/libexec/pinfold";

pub struct Kit {
    /// Each file of the host, with its path inside.
    pub files: Vec<(PathBuf, PathBuf)>,
    /// What starts it there.
    pub command: Vec<String>,
}

impl Kit {
    pub fn own() -> io::Result<Self> {
        let (loaded, program) = (crate::sys::loaded::libraries(), format!("{FOLDER}/pinfold"));
        let libraries: std::collections::BTreeMap<_, _> =
            loaded.iter().filter_map(|path| Some((path.file_name()?.to_str()?, path))).collect();
        let loader = libraries.keys().find(|name| Programs::known().is_loader(name));
        let mut command: Vec<_> = loader
            .iter()
            .flat_map(|name| {
                [format!("{FOLDER}/{name}"), "--inhibit-cache".into(), "--library-path".into(), FOLDER.into()]
            })
            .collect();
        let files = libraries.iter().map(|(name, path)| Ok((path.canonicalize()?, Path::new(FOLDER).join(name))));
        let mut files = files.collect::<io::Result<Vec<_>>>()?;
        files.push((std::env::current_exe()?, program.clone().into()));
        command.push(program);
        Ok(Self { files, command })
    }
}

/// What to mount so that a session can run this binary as `path`.
pub fn own_program(folders: &Folders, is_host_image: bool, path: &str) -> io::Result<Vec<(PathBuf, PathBuf)>> {
    if is_host_image {
        return Ok(vec![(std::env::current_exe()?, path.into())]);
    }
    let (Kit { mut files, command }, view) = (Kit::own()?, fs::open_trusted_folder(&folders.view)?);
    let script = format!("#!/bin/sh\nexec {} \"$@\"\n", command.join(" "));
    super::plan::write_file(view.as_fd(), &"own/pinfold".into(), &script, 0o755)?;
    files.push((folders.own().join("pinfold"), path.into()));
    Ok(files)
}
