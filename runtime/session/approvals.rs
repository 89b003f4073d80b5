//! Answering `ask` rules from outside.

use super::launch::caller;
use super::{Home, Session};
use crate::error::{Error, Result};
use crate::sandbox::User;
use crate::trace::{Answered, Asked};

impl Home {
    /// `id` is `SESSION:N`, as [`Asked::id`] has it.
    pub fn answer(&self, id: &str, approved: bool, for_session: bool, note: Option<String>, via: &str) -> Result<()> {
        let parts = id.rsplit_once(':').and_then(|(session, request)| Some((session, request.parse().ok()?)));
        let (session, request) = parts.ok_or_else(|| {
            Error::new(format!("`{id}` is not the id of a request")).hint("`pinfold approvals` lists them")
        })?;
        let (user, caller) = (Some(User::current()?.login), Some(caller(via)));
        self.exact_session(session)?.connect()?.decide(Answered {
            request,
            approved,
            for_session,
            user,
            caller,
            note,
            ..Answered::default()
        })
    }
}

impl Session {
    pub fn approvals(&self) -> Vec<Asked> {
        self.try_connect().and_then(|mut client| client.approvals().ok()).unwrap_or_default()
    }
}
