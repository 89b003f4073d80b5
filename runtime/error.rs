//! The one error type: what failed, why, and what to do about it.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::text::Text;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    /// The paths that a merge stopped at.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conflicts: Vec<Text>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// Pinfold failed or was misused.
    Failed,
    /// Pinfold worked, and the answer is no.
    Declined,
}

impl Error {
    pub fn new(message: impl Display) -> Self {
        Self { kind: ErrorKind::Failed, message: message.to_string(), hint: None, conflicts: Vec::new() }
    }

    pub fn declined(message: impl Display) -> Self {
        Self { kind: ErrorKind::Declined, ..Self::new(message) }
    }

    pub fn hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Names the step that failed, so that no bare errno reaches a user.
pub trait Context<T>: Sized {
    fn with_context<S: Display>(self, step: impl FnOnce() -> S) -> Result<T>;

    fn context(self, step: &str) -> Result<T> {
        self.with_context(|| step)
    }
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn with_context<S: Display>(self, step: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|cause| Error::new(format!("{}: {cause}", step())))
    }
}

/// With its innermost cause, which is the one that says what happened.
pub(crate) fn with_cause(error: &dyn std::error::Error) -> String {
    let cause = std::iter::successors(error.source(), |cause| cause.source()).last();
    cause.map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"))
}
