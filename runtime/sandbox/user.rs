//! Who a session runs as.

use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::sys::fs::Owner;

/// The host's uid and gid for sessions that root starts. It is in a range that systemd and the
/// distributions leave unassigned, and that even a container with 65,536 ids has.
const SESSION_ID: u32 = 65_527;
/// The uid and gid that those sessions see. Programs such as PostgreSQL refuse to run as 0.
const INNER_ID: u32 = 1000;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct User {
    /// The login name of whoever started the session.
    pub login: String,
    pub is_root: bool,
    /// As seen inside.
    pub uid: u32,
    pub gid: u32,
}

impl User {
    pub fn current() -> Result<Self> {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let accounts = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
        let name_of = |uid: u32| {
            accounts
                .lines()
                .find_map(|line| line.split(':').next().filter(|_| line.split(':').nth(2) == Some(&uid.to_string())))
        };
        if let Some(name) = name_of(SESSION_ID).filter(|_| uid == 0) {
            return Err(Error::new(format!(
                "sessions started by root run as uid {SESSION_ID}, but that belongs to `{name}`"
            ))
            .hint("start the session as an ordinary user"));
        }
        let from_directory = || std::env::var("USER").ok().filter(|name| name != "root" && !name.contains([':', '\n']));
        let login = name_of(uid).map(str::to_owned).or_else(from_directory).unwrap_or_else(|| format!("user{uid}"));
        let inner = |id| if uid == 0 || id == 0 { INNER_ID } else { id };
        Ok(Self { login, is_root: uid == 0, uid: inner(uid), gid: inner(gid) })
    }

    /// For a container with no user namespace, where the ids inside are the host's.
    pub fn unmapped(self) -> Self {
        let (uid, gid) =
            if self.is_root { (SESSION_ID, SESSION_ID) } else { (self.uid, rustix::process::getegid().as_raw()) };
        Self { uid, gid, ..self }
    }

    /// The name inside.
    pub fn name(&self) -> &str {
        if self.is_root { "agent" } else { &self.login }
    }

    /// Who the session's files belong to on the host.
    pub fn owner(&self) -> Owner {
        Owner(self.is_root.then_some(SESSION_ID))
    }
}

/// Moves this process into a new user namespace in which its ids appear as `uid` and `gid`. It gets
/// every capability there, over its own files and over namespaces that it makes.
pub fn enter_user_namespace(uid: u32, gid: u32) -> Result<()> {
    let (outer_uid, outer_gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWUSER)
        .map_err(std::io::Error::from)
        .and_then(|()| std::fs::write("/proc/self/setgroups", "deny"))
        .and_then(|()| std::fs::write("/proc/self/uid_map", format!("{uid} {outer_uid} 1")))
        .and_then(|()| std::fs::write("/proc/self/gid_map", format!("{gid} {outer_gid} 1")))
        .context("cannot make a user namespace")
        .map_err(super::host::explain_namespaces)
}
