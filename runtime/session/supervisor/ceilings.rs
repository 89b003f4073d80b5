//! Keeps a running session within its ceilings, as they are at each call.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::state::Supervisor;
use crate::error::{Context, Error, Result};
use crate::guest::protocol::Order;
use crate::policy::{Ceiling, Policy};
use crate::store::Id;
use crate::sys::fs;
use crate::text::Text;
use crate::trace::Record;
use crate::workspace::{Patterns, Workspace};

/// How long to wait for another start to finish counting.
const COUNTING: Duration = Duration::from_secs(10);

impl Supervisor {
    /// Takes in any change to the ceilings. One that can't be read lets nothing run.
    pub fn heed_ceilings(&self, workspace: &mut Workspace) -> Result<()> {
        let old = self.policy();
        let paths = &old.ceilings.iter().map(|ceiling| ceiling.path.clone()).collect::<Vec<_>>();
        let hashes = Ceiling::present(paths).map(|path| std::fs::read(path).ok().map(|text| Ceiling::hash(&text)));
        if hashes.eq(old.ceilings.iter().map(|ceiling| Some(ceiling.hash.clone()))) {
            return Ok(());
        }
        let ceilings = Ceiling::load_all(paths)?;
        let new = Policy::clone(&old).under(ceilings);
        let fixed =
            fixed_at_start(&old, &new, &self.standing().start.map(|start| start.env_passed).unwrap_or_default())
                .or((!self.container.limit(&old.limits, &new.limits)).then_some("[limits]"));
        if let Some(what) = fixed {
            let (name, reason) = (
                &self.session.name,
                format!("a ceiling has tightened {what}, which a running container can't take in"),
            );
            self.request_stop(&reason, true);
            return Err(Error::new(reason).hint(format!(
                "the session has stopped, and its steps are kept; `pinfold resume {name}` goes on under the new ceiling"
            )));
        }
        workspace.protect(
            Patterns::new(&new.workspace.protect, self.header.source.as_path())
                .context("cannot use the ceiling's patterns")?,
        );
        self.disk.set_limit(new.limits.disk.0);
        self.order(&Order::Rules(Box::new(new.command_rules())));
        self.policy.replace(Rc::new(new));
        self.record_ceilings()
    }

    pub fn record_ceilings(&self) -> Result<()> {
        let policy = self.policy();
        if policy.ceilings.iter().map(Ceiling::identity).eq(self
            .trace
            .borrow()
            .progress()
            .standing
            .ceilings
            .iter()
            .cloned())
        {
            return Ok(());
        }
        self.record(&Record::Ceilings { ceilings: policy.ceilings.clone() })
    }
}

/// The first thing that has changed and is part of how the container was made.
fn fixed_at_start(old: &Policy, new: &Policy, passed: &[String]) -> Option<&'static str> {
    let seen = |policy: &Policy| (policy.workspace.kept_out(), policy.workspace.readonly);
    let changes = [
        ("[workspace]", seen(old) != seen(new)),
        ("[filesystem]", (&old.filesystem.read, &old.filesystem.home) != (&new.filesystem.read, &new.filesystem.home)),
        ("[env] pass", passed.iter().any(|name| old.passes(name) && !new.passes(name))),
        ("[secrets]", new.secret_files().any(|file| old.secret_files().all(|known| known != file))),
        ("[env] set", old.env.set != new.env.set),
        ("`debug`", old.commands.debug != new.commands.debug),
        ("`strict`", old.limits.strict != new.limits.strict),
        (
            "forwarded or published ports",
            (&old.network.forward, old.network.unpublished) != (&new.network.forward, new.network.unpublished),
        ),
    ];
    changes.into_iter().find(|(_, has_changed)| *has_changed).map(|(what, _)| what)
}

/// Counts this session under every ceiling, or refuses it if one is full. A slot is an abstract socket:
/// those are seen by every user and state folder, and the kernel frees them after a crash.
pub fn take_slots(ceilings: &[Ceiling]) -> Result<Vec<UnixDatagram>> {
    let bind = |name: String| UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?);
    let paths: Vec<_> = ceilings.iter().map(|ceiling| ceiling.path.clone()).collect();
    let take = |path: std::path::PathBuf| {
        let prefix =
            format!("pinfold/{:.16}", Id::of(&Text::from(path.canonicalize().unwrap_or_else(|_| path.clone()))));
        let most = ceilings.iter().find(|ceiling| ceiling.path.as_path() == path).and_then(|ceiling| ceiling.sessions);
        let slot = || bind(format!("{prefix}/slot/{}", fs::random_hex(8)?));
        let Some(most) = most else { return slot().context("cannot count the session") };
        let began = Instant::now();
        let _counting = loop {
            match bind(format!("{prefix}/counting")) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && began.elapsed() < COUNTING => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                bound => break bound.context("cannot count the running sessions")?,
            }
        };
        let sockets = std::fs::read("/proc/net/unix").context("cannot count the running sessions")?;
        if memchr::memmem::find_iter(&sockets, &format!("@{prefix}/slot/")).count() as u64 >= most {
            return Err(Error::new(format!(
                "the ceiling {} lets {most} sessions run at once, and that many are running",
                Text::from(path.as_path())
            ))
            .hint("wait for one to stop; `pinfold ls` lists yours"));
        }
        slot().context("cannot count the session")
    };
    Ceiling::paths(&paths).map(take).collect()
}
