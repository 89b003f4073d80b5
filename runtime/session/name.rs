//! A session's name, which is also the name of its folder.

use std::fmt::{self, Display};
use std::str::FromStr;

use crate::error::Error;
use crate::text::quote;

const LONGEST: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionName(String);

impl SessionName {
    /// Stands for the session that was started most recently.
    pub const LAST: &str = "last";

    /// A name made from `stem`, such as the source's, and `suffix`.
    pub(super) fn after(stem: &str, suffix: &str) -> Self {
        let words = stem.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let stem: String = words.collect::<Vec<_>>().join("-").to_lowercase().chars().take(24).collect();
        Self(format!("{}-{suffix}", if stem.is_empty() { "session" } else { stem.trim_end_matches('-') }))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for SessionName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let is_valid = name.len() <= LONGEST
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
            && name != Self::LAST;
        is_valid.then(|| Self(name.into())).ok_or_else(|| {
            Error::new(format!("{} can't be a session's name", quote(name.as_bytes()))).hint(format!(
                "a name has up to {LONGEST} letters, digits, `.`, `_` and `-`, starts with a letter or digit, and is not `last`"
            ))
        })
    }
}

impl Display for SessionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
