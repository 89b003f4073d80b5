//! A session's only way out: a proxy in the supervisor, forwarded and published ports, and secrets.

mod authority;
mod dial;
mod mask;
mod ports;
mod proxy;
mod secrets;
mod settings;
mod trust;
mod tunnel;

use std::future::Future;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use tokio::sync::watch;

pub use secrets::placeholder;
pub use settings::{Settings, environment};
pub use trust::TRUST_FOLDER;

use crate::error::Result;
use crate::policy::Policy;
use crate::trace::{Connection, Peer};

/// What egress needs from the session that it serves.
pub trait Inside: 'static {
    fn policy(&self) -> Rc<Policy>;
    /// The process whose socket has this port.
    fn peer(&self, port: u16) -> impl Future<Output = Peer>;
    /// A new TCP socket in the session's network.
    fn socket(&self, is_v6: bool) -> impl Future<Output = io::Result<OwnedFd>>;
    /// Records a connection before it is made, or its refusal.
    fn opening(&self, connection: &Connection);
    /// Waits until the trace has what has been recorded.
    fn until_recorded(&self) -> impl Future<Output = Result<()>>;
    fn closed(&self, connection: &Connection);
}

pub struct Egress<I> {
    inside: Rc<I>,
    secrets: secrets::Secrets,
    upstream: settings::Upstream,
    /// Only if there are secrets.
    authority: Option<authority::Authority>,
    last_connection: std::cell::Cell<u64>,
    closing: watch::Sender<bool>,
}

impl<I: Inside> Egress<I> {
    /// `trust_folder` is the host's side of [`TRUST_FOLDER`].
    pub fn new(
        inside: Rc<I>,
        settings: Settings,
        trust_folder: &std::path::Path,
        last_connection: u64,
    ) -> Result<Rc<Self>> {
        let authority =
            (!settings.secrets.is_empty()).then(|| authority::Authority::new(&settings.roots)).transpose()?;
        if !settings.roots.is_empty() {
            trust::write(
                trust_folder,
                settings
                    .roots
                    .iter()
                    .map(|root| &root[..])
                    .chain(authority.iter().map(authority::Authority::certificate)),
            )?;
        }
        let (secrets, upstream) = (secrets::Secrets::new(settings.secrets), settings.upstream);
        Ok(Rc::new(Self {
            inside,
            secrets,
            upstream,
            authority,
            last_connection: last_connection.into(),
            closing: watch::Sender::new(false),
        }))
    }

    /// Ends every connection, so that each is recorded as closed.
    pub async fn close(&self) {
        self.closing.send_replace(true);
        self.closing.closed().await;
    }

    /// Runs `work` until it is done, or egress is closed.
    fn spawn(&self, work: impl Future<Output = ()> + 'static) {
        let mut closing = self.closing.subscribe();
        tokio::task::spawn_local(async move {
            tokio::select! {
                biased;
                _ = closing.wait_for(|&closing| closing) => {}
                () = work => {}
            }
        });
    }
}
