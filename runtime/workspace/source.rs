//! Which folder a session works on.

use std::path::{Path, PathBuf};

use crate::error::{Context, Error, Result};
use crate::text::Text;

#[derive(Clone)]
pub struct Source {
    pub root: PathBuf,
    /// The folder that was asked for, at or beneath the root.
    pub cwd: PathBuf,
}

/// The caller's home folder, by its real path.
pub fn users_home() -> Result<PathBuf> {
    let home = std::env::home_dir().filter(|home| home.is_absolute() && home.parent().is_some());
    let home =
        home.ok_or_else(|| Error::new("there is no home folder").hint("set HOME to an absolute path other than /"))?;
    Ok(home.canonicalize().unwrap_or(home))
}

impl Source {
    pub fn of(folder: &Path) -> Result<Self> {
        Self::around(folder, &users_home()?)
    }

    /// The git repository that holds `folder`, or `folder` itself. The home folder and what is above
    /// it are never inferred, even if they are repositories.
    pub fn around(folder: &Path, home: &Path) -> Result<Self> {
        let cwd = folder.canonicalize().with_context(|| format!("cannot use the folder {}", Text::from(folder)))?;
        if !cwd.is_dir() {
            return Err(Error::new(format!("{} is not a folder", Text::from(folder))));
        }
        let mut candidates = cwd.ancestors().take_while(|candidate| !home.starts_with(candidate));
        let root =
            candidates.find(|candidate| super::git::Repository::at(candidate).is_some()).unwrap_or(&cwd).to_owned();
        Ok(Self { root, cwd })
    }
}
