//! The records of a request for approval, and of its answer.

use serde::{Deserialize, Serialize};

use super::{CallId, Caller};
use crate::text::Text;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Asked {
    /// The session's name, a colon, and `request`.
    pub id: String,
    pub request: u64,
    pub call: CallId,
    /// The call itself, or the agent that launched it.
    pub job: CallId,
    pub pid: i32,
    pub exe: Text,
    pub argv: Vec<Text>,
    pub subject: String,
    pub rules: Vec<String>,
    pub reason: String,
    pub started_by: Option<String>,
    pub expires: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Answered {
    pub request: u64,
    pub call: CallId,
    pub rules: Vec<String>,
    pub approved: bool,
    pub for_session: bool,
    /// `None` if nobody answered.
    pub user: Option<String>,
    pub caller: Option<Caller>,
    pub note: Option<String>,
    /// The earlier request whose answer was for the whole session.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub because: Option<u64>,
}

impl Answered {
    /// Who said what, in a phrase.
    pub fn how(&self) -> String {
        let Some(user) = &self.user else { return self.note.clone().unwrap_or_default() };
        let scope = if self.for_session || self.because.is_some() { " for the session" } else { "" };
        let note = self.note.as_ref().map(|note| format!(": {note}")).unwrap_or_default();
        format!("{user} said {}{scope}{note}", if self.approved { "yes" } else { "no" })
    }
}
