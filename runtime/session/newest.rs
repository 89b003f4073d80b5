//! A task that is edited gets a new session beside its old one, and its id then stands for the newest.
//!
//! The first session has that id for its name, so once it is superseded it is found by an alias.

use std::path::PathBuf;

use super::{Home, Session, SessionName};
use crate::error::{Context, Result};
use crate::store::Id;
use crate::sys::lock::Lock;
use crate::trace::{self, Header};

/// The label that says which form of a task a session is for.
pub const TASK_KEY: &str = "pinfold.task";

/// The name of a session for one form of a task, where the id is taken.
pub fn name_beside(id: &str, key: &str) -> String {
    format!("{id:.55}-{key:.8}")
}

impl Home {
    /// Waits until no other batch is at the task with this id.
    pub(crate) fn lock_task(&self, id: &str) -> Result<Lock> {
        let folder = self.root().join("tasks");
        std::fs::create_dir_all(&folder).and_then(|()| Lock::take(&folder.join(id))).context("cannot lock the task")
    }

    /// The session that a batch last made or used for the task, if the task has had another than the one named `id`.
    pub(super) fn newest_of_task(&self, id: &SessionName) -> Option<Session> {
        // Most names are no task's, and this spares them a listing of every session.
        if !self.root().join("tasks").join(id.as_str()).exists() {
            return None;
        }
        let prefix = name_beside(id.as_str(), "");
        let mut candidates = Vec::new();
        for name in self.names_in("sessions").into_iter().filter(|name| name.as_str().starts_with(&prefix)) {
            let session = self.session_named(name);
            if let Ok(header) = session.header()
                && is_for_task(&header, id)
                // A fork has its parent's task and labels, and a name of another form.
                && header.labels.get(TASK_KEY).is_some_and(|key| name_beside(id.as_str(), key) == header.session)
            {
                candidates.push((session, header));
            }
        }
        if candidates.is_empty() {
            return None;
        }
        if let Some(first) = self.existing(id.clone()) {
            let header = first.header().ok().filter(|header| is_for_task(header, id))?;
            // Another project may have a task with the same id.
            candidates.retain(|(_, other)| other.source == header.source);
            candidates.push((first, header));
        }
        candidates.into_iter().max_by_key(|(session, header)| session.last_chosen(header)).map(|(session, _)| session)
    }

    pub(super) fn by_alias(&self, alias: &str) -> Option<Session> {
        let (stem, _) = alias.rsplit_once('-')?;
        let names = self.names_in("sessions").into_iter().filter(|name| name.as_str().starts_with(stem));
        names.map(|name| self.session_named(name)).find(|session| session.alias().as_deref() == Some(alias))
    }
}

impl Session {
    /// What a person types to mean this session: its name, unless that now stands for a newer one.
    pub fn reference(&self) -> String {
        if self.home.newest_of_task(&self.name).is_some_and(|newest| newest.name != self.name)
            && let Some(alias) = self.alias()
        {
            return alias;
        }
        self.name.to_string()
    }

    /// Makes it its task's newest again, as when an edit to the task has been taken back.
    pub(crate) fn choose_for_task(&self) -> Result<()> {
        std::fs::write(self.chosen_path(), trace::now()).context("cannot note the task's session")
    }

    /// When a batch last made or used it.
    pub(crate) fn last_chosen(&self, header: &Header) -> String {
        std::fs::read_to_string(self.chosen_path()).unwrap_or_else(|_| header.created.clone())
    }

    fn alias(&self) -> Option<String> {
        let header = self.header().ok().filter(|header| is_for_task(header, &self.name))?;
        Some(name_beside(self.name.as_str(), &Id::of(header.created.as_bytes()).to_string()))
    }

    fn chosen_path(&self) -> PathBuf {
        self.folder().join("chosen")
    }
}

fn is_for_task(header: &Header, id: &SessionName) -> bool {
    header.task.as_ref().is_some_and(|task| task.id == id.as_str())
}
