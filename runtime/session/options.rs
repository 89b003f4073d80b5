//! What a caller can ask for when a session starts.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::{Session, SessionName, bounds};
use crate::contract::Contract;
use crate::error::Result;
use crate::policy::Policy;
use crate::store::{Base, Id};
use crate::trace::Backend;
use crate::trace::{Lease, LeftOut, Published, Standing, View};

/// Bases that several starts share, so that each source is scanned once.
pub type Imports = Arc<Mutex<HashMap<Id, (Base, LeftOut)>>>;

pub struct StartOptions {
    /// The `pinfold` binary. With `None`, the supervisor is a fork of this process, which is quicker.
    /// That needs a process with one thread and no secrets in its memory.
    pub program: Option<PathBuf>,
    pub name: Option<SessionName>,
    /// Where commands start. `None` is the current folder, or for a session begun from another, that one's.
    pub dir: Option<PathBuf>,
    /// A folder at or above `dir` to take as the source, in place of the repository that holds `dir`.
    pub source: Option<PathBuf>,
    /// A built-in name or a file.
    pub policy: String,
    /// One that has been loaded already, in place of `policy`.
    pub loaded_policy: Option<Policy>,
    /// Rules to allow on top of the policy.
    pub allow: Vec<String>,
    /// Hosts to allow on top of the policy.
    pub allow_hosts: Vec<String>,
    pub publish: Vec<Published>,
    pub labels: BTreeMap<String, String>,
    /// `host`, or an image's name. `None` is the host's, or for a session begun from another, that one's.
    pub image: Option<String>,
    /// A folder of the image to take as the source, in place of `dir`.
    pub image_dir: Option<PathBuf>,
    /// `None` is the native one, or for a session begun from another, that one's.
    pub backend: Option<Backend>,
    /// `None` is an overlay where the file system can hold one.
    pub view: Option<View>,
    /// Whether the session stops when the client that started it goes away.
    pub tied: bool,
    /// The interface that is starting it, for the trace.
    pub via: String,
    /// Hears how many of how many files have been imported.
    pub progress: Box<dyn Fn(u64, u64) + Sync>,
    /// Hears what keeps the start waiting, such as a pool or a download.
    pub telling: fn(&str),
    /// Set it with [`Self::for_task`].
    pub task: Option<Contract>,
    /// Sessions whose work is merged into step 0.
    pub after: Vec<Session>,
    pub imports: Option<Imports>,
    /// Leases that another session holds for this one.
    pub borrowed: Option<Vec<Lease>>,
    /// A `~/.gitconfig` in place of the one made from the caller's.
    pub git_identity: Option<String>,
    /// The session is to take no call, and so needs no secret, port or lease.
    pub only_saves: bool,
}

impl StartOptions {
    pub fn new(program: impl Into<PathBuf>) -> Self {
        Self {
            program: Some(program.into()),
            name: None,
            dir: None,
            source: None,
            policy: "default".into(),
            loaded_policy: None,
            allow: Vec::new(),
            allow_hosts: Vec::new(),
            publish: Vec::new(),
            labels: BTreeMap::new(),
            view: None,
            tied: false,
            via: "library".into(),
            progress: Box::new(|_, _| {}),
            telling: |_| {},
            image: None,
            image_dir: None,
            backend: None,
            task: None,
            after: Vec::new(),
            imports: None,
            borrowed: None,
            git_identity: None,
            only_saves: false,
        }
    }

    /// With the task's folder and policy.
    pub fn for_task(self, task: Contract) -> Self {
        Self { dir: Some(task.dir.clone().into()), policy: task.policy.clone(), task: Some(task), ..self }
    }

    /// Under the ceilings, with those of the session that it begins from.
    pub(crate) fn load_policy(&self, earlier: Option<&Standing>) -> Result<Policy> {
        Ok(self.own_policy()?.under(bounds::ceilings(earlier)?))
    }

    pub(crate) fn own_policy(&self) -> Result<Policy> {
        let mut policy = self.loaded_policy.clone().map_or_else(|| Policy::load(&self.policy), Ok)?;
        self.allow.iter().try_for_each(|rule| policy.allow(rule, "--allow"))?;
        self.allow_hosts.iter().try_for_each(|host| policy.allow_host(host))?;
        self.task.iter().try_for_each(|task| bounds::bind_to_task(&mut policy, task))?;
        Ok(policy)
    }
}
