//! What is under review: a stored session, or a bundle.

use std::path::Path;

use super::Demands;
use crate::error::{Error, Result};
use crate::session::{Bundle, Home, Session};
use crate::text::Text;

pub enum Evidence {
    Stored(Session),
    Bundle(Box<Bundle>),
}

impl Evidence {
    /// A session by its name, or else a bundle by its path. Nothing is checked.
    pub fn find(home: &Home, reference: &Path, with_content: bool) -> Result<Self> {
        let is_file = reference.metadata().is_ok_and(|found| !found.is_dir());
        match home.session(&reference.to_string_lossy()) {
            Err(_)
                if is_file
                    || Text::from(reference).contains(&b'/')
                    || reference.extension().is_some_and(|end| end == "zst") =>
            {
                home.open_bundle(reference, with_content).map(|bundle| Self::Bundle(bundle.into()))
            }
            found => found.map(Self::Stored),
        }
    }

    /// [`Self::find`], which refuses a bundle that is not whole.
    pub fn open(home: &Home, reference: &Path, with_content: bool) -> Result<Self> {
        let evidence = Self::find(home, reference, with_content)?;
        if matches!(evidence, Self::Bundle(_)) {
            let audit = evidence.audit(&Demands::default())?;
            if let Some(fault) = audit.first_bad {
                return Err(Error::declined(format!("{} is not whole: {fault}", Text::from(reference))));
            }
        }
        Ok(evidence)
    }

    pub fn session(&self) -> &Session {
        match self {
            Self::Stored(session) => session,
            Self::Bundle(bundle) => &bundle.session,
        }
    }

    pub(super) fn bundle(&self) -> Option<&Bundle> {
        match self {
            Self::Stored(_) => None,
            Self::Bundle(bundle) => Some(bundle),
        }
    }
}
