//! The files that a session's private `$HOME` starts with.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::policy::Policy;
use crate::sys::fs::{self, Owner};
use crate::text::Text;

/// Settings taken from the real home folder, with nothing secret left in them.
#[derive(Default, Serialize, Deserialize)]
pub struct HomeSeed(Vec<(Text, String)>);

impl HomeSeed {
    pub fn gather(home: &Path, git_identity: String) -> Self {
        let mut files = vec![(".gitconfig".into(), git_identity)];
        files.extend(
            std::fs::read_to_string(home.join(".config/git/ignore")).map(|text| (".config/git/ignore".into(), text)),
        );
        // Cargo finds its cache by the name of the registry, which this file may replace.
        let cargo_config = super::host_image::cargo_home(home).join("config.toml");
        if let (Ok(path), Ok(text)) = (cargo_config.strip_prefix(home), std::fs::read_to_string(&cargo_config)) {
            files.extend(without_secrets(&text).map(|text| (path.into(), text)));
        }
        Self(files)
    }
}

/// Writes `seed`, and copies in the paths of `[filesystem] home` from the real home folder.
pub fn plant_home(private: &Path, seed: Option<&HomeSeed>, home: &Path, policy: &Policy, owner: Owner) -> Result<()> {
    let (copied, secrets) = (&policy.filesystem.home, policy.secret_files().collect::<Vec<_>>());
    let private = fs::open_trusted_folder(private).context("cannot open the private home folder")?;
    let written = policy.filesystem.files_in("~/");
    for (path, text) in seed.iter().flat_map(|seed| seed.0.iter().chain(&written)) {
        write(private.as_fd(), path, &mut text.as_bytes(), 0o644, owner)
            .with_context(|| format!("cannot write ~/{path}"))?;
    }
    for path in copied.iter().filter(|path| home.join(path.as_path()).exists()) {
        copy(private.as_fd(), home, path, &secrets, owner)
            .with_context(|| format!("cannot copy ~/{path} into the session"))?;
    }
    Ok(())
}

/// Takes the copies of `[filesystem] home` out again, since they are never stored.
pub fn remove_copied(private: &Path, copied: &[Text]) -> io::Result<()> {
    for path in copied {
        match fs::open_trusted_folder(private).and_then(|private| fs::open_folder(private, &path.parent())) {
            Err(error) if fs::is_gone(&error) => {}
            parent => fs::remove(parent?, path.file_name())?,
        }
    }
    Ok(())
}

fn copy(private: BorrowedFd, home: &Path, path: &Text, secrets: &[PathBuf], owner: Owner) -> io::Result<()> {
    let original = home.join(path.as_path());
    if secrets.contains(&original.canonicalize()?) {
        return Ok(());
    }
    let stat = rustix::fs::stat(&original)?;
    if original.is_file() {
        return write(private, path, &mut std::fs::File::open(&original)?, stat.st_mode & 0o777, owner);
    }
    if original.is_dir() {
        fs::make_folders(private, path, owner)?;
        // A link inside the folder could lead to something that the policy did not name.
        for entry in std::fs::read_dir(&original)?.flatten().filter(|entry| !entry.path().is_symlink()) {
            copy(private, home, &path.join(&Text::from(entry.file_name())), secrets, owner)?;
        }
    }
    Ok(())
}

fn write(private: BorrowedFd, path: &Text, content: &mut impl io::Read, mode: u32, owner: Owner) -> io::Result<()> {
    let folder = fs::make_folders(private, &path.parent(), owner)?;
    fs::remove(&folder, path.file_name())?;
    let mut file = fs::create_file(&folder, path.file_name())?;
    io::copy(content, &mut file)?;
    file.flush()?;
    owner.give(&file, b"")?;
    Ok(rustix::fs::fchmod(file, Mode::from(mode))?)
}

/// Keeps the tables that shape a build, and drops any value that is a token or has a login in it.
fn without_secrets(config: &str) -> Option<String> {
    fn scrub(table: &mut toml::Table) {
        table.retain(|key, value| {
            if let toml::Value::Table(inner) = value {
                scrub(inner);
            }
            !["token", "secret-key"].contains(&key)
                && !value.as_str().is_some_and(|text| text.contains("://") && text.contains('@'))
        });
    }
    let mut table: toml::Table = config.parse().ok()?;
    table.retain(|key, _| ["alias", "build", "profile", "registries", "source", "target"].contains(&key));
    scrub(&mut table);
    Some(table.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cargos_tokens_stay_outside() {
        let kept = without_secrets(
            "[registry]\ntoken = 's3cret'\n[registries.a]\ntoken = 's3cret'\nindex = 'https://example.com'\n",
        )
        .unwrap();
        assert!(kept.contains("example.com") && !kept.contains("s3cret"), "{kept}");
    }
}
