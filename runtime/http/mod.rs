//! An HTTP API over the session client. The server keeps no state, so sessions outlive it.

mod access;
mod api;
mod calls;
mod connections;
mod history;
mod metrics;
mod sessions;

use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::sync::Arc;

use axum::serve::ListenerExt;

use crate::error::{Context, Error, Result};
use crate::operations::Capacity;
use crate::session::{Home, StartOptions};
use crate::text::Text;

/// What the operator has named. A request gets nothing else.
pub struct Settings {
    pub home: Home,
    pub token: String,
    /// Real paths. The first is the default.
    pub sources: Vec<PathBuf>,
    /// The first is the default.
    pub policies: Vec<ServedPolicy>,
    /// Names that the `Host` header may have, besides the loopback's.
    pub hosts: Vec<String>,
    pub options: Box<dyn Fn() -> StartOptions + Send + Sync>,
}

/// It is loaded once, since a session's work may be applied over its file.
pub struct ServedPolicy {
    /// What requests call it.
    pub name: String,
    /// The built-in name, or the file's real path.
    pub origin: String,
    pub policy: crate::policy::Policy,
}

#[derive(Clone)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

struct Server {
    settings: Settings,
    known: access::Known,
    metrics: metrics::Metrics,
}

pub use api::description;

/// Serves until `stop` is done. `ready` hears the URL.
pub fn serve(
    settings: Settings,
    address: Address,
    ready: impl FnOnce(String),
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let capacity = Capacity::of_process();
    let runtime = capacity.event_loop()?;
    let router = api::router(Arc::new(Server { settings, known: Default::default(), metrics: Default::default() }));
    let serve = async {
        match &address {
            Address::Tcp(address) => {
                let step = || format!("cannot listen on {address}");
                let listener = tokio::net::TcpListener::bind(address).await.with_context(step)?;
                ready(format!("http://{}", listener.local_addr().with_context(step)?));
                let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
                connections::serve(listener, router, capacity.requests).await
            }
            Address::Unix(path) => {
                let step = || format!("cannot listen on {}", Text::from(path.as_path()));
                let is_socket = path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
                if is_socket && std::os::unix::net::UnixStream::connect(path).is_err() {
                    std::fs::remove_file(path).with_context(step)?;
                }
                let listener = tokio::net::UnixListener::bind(path).with_context(step)?;
                rustix::fs::chmod(path, 0o600.into()).with_context(step)?;
                ready(format!("unix:{}", path.display()));
                connections::serve(listener, router, capacity.requests).await
            }
        }
    };
    let served = runtime.block_on(async {
        tokio::select! {
            served = serve => served,
            () = stop => Ok(()),
        }
    });
    runtime.shutdown_background();
    served
}

impl std::str::FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let whole = if text.parse::<u16>().is_ok() {
            format!("127.0.0.1:{text}")
        } else {
            text.replace("localhost:", "127.0.0.1:")
        };
        match text.strip_prefix("unix:") {
            Some(path) => std::path::absolute(path).map(Self::Unix).context("the socket needs a path"),
            None => whole.parse().map(Self::Tcp).map_err(|_| Error::new("expected PORT, ADDRESS:PORT or unix:PATH")),
        }
    }
}
