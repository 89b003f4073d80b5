//! Listeners: the proxy's and forwarded ports inside the session, and published ports on the host.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use super::tunnel::tunnel;
use super::{Egress, Inside, dial};
use crate::error::{Context, Result};
use crate::policy::{Endpoint, Forward};
use crate::trace::{Connection, Peer, Route};

/// For each listener. Further clients wait their turn.
const MOST_CONNECTIONS: usize = 256;
/// A tunnel has six descriptors, so with one for each this many, tunnels take under a fifth of all.
const DESCRIPTORS_PER_CONNECTION: usize = 32;
/// Clients are always on loopback, where a larger buffer only lets the data go cold.
const SEND_BUFFER: usize = 256 << 10;

impl<I: Inside> Egress<I> {
    pub fn serve_proxy(self: &Rc<Self>, listener: std::net::TcpListener) -> Result<()> {
        self.accept(listener, async |this, client, port| {
            let peer = this.inside.peer(port).await;
            this.proxy(client, peer).await;
        })
    }

    pub fn serve_forward(self: &Rc<Self>, listener: std::net::TcpListener, forward: Forward) -> Result<()> {
        let forward = Rc::new(forward);
        self.accept(listener, move |this, client, port| {
            let forward = forward.clone();
            async move {
                let peer = this.inside.peer(port).await;
                let connection = Connection {
                    rule: Some(format!("network.forward.{}", forward.port)),
                    ..this.connection(&forward.to, &peer, Route::Forward)
                };
                if let Ok((server, tab)) =
                    this.recorded(connection, async { dial::connect(&dial::resolve(&forward.to).await?).await }).await
                {
                    tunnel(&client, &server, Some(&tab)).await;
                }
            }
        })
    }

    /// `listener` is on the host, and `port` is the session's.
    pub fn serve_published(self: &Rc<Self>, listener: std::net::TcpListener, port: u16) -> Result<()> {
        self.accept(listener, move |this, client, _| async move {
            let connection = this.connection(&Endpoint::new("localhost", port), &Peer::default(), Route::Published);
            if let Ok((server, tab)) = this.recorded(connection, this.dial_inside(port)).await {
                tunnel(&server, &client, Some(&tab)).await;
            }
        })
    }

    /// `serve` gets each client, and the port that it connects from.
    fn accept<F: Future<Output = ()> + 'static>(
        self: &Rc<Self>,
        listener: std::net::TcpListener,
        serve: impl Fn(Rc<Self>, TcpStream, u16) -> F + 'static,
    ) -> Result<()> {
        let listener = listener
            .set_nonblocking(true)
            .and_then(|()| TcpListener::from_std(listener))
            .context("cannot listen on a port")?;
        let most = (crate::sys::process::open_file_limit() / DESCRIPTORS_PER_CONNECTION).clamp(1, MOST_CONNECTIONS);
        let (this, room) = (self.clone(), Arc::new(Semaphore::new(most)));
        self.spawn(async move {
            while let Ok(place) = room.clone().acquire_owned().await {
                let Ok((client, address)) = listener.accept().await else {
                    // Out of descriptors.
                    tokio::time::sleep(Duration::from_millis(10)).await;
                    continue;
                };
                let _ = client.set_nodelay(true);
                // Loopback has no congestion, and the pacing of other algorithms costs CPU time.
                let _ = rustix::net::sockopt::set_tcp_congestion(&client, "reno");
                let _ = rustix::net::sockopt::set_socket_send_buffer_size(&client, SEND_BUFFER);
                let served = serve(this.clone(), client, address.port());
                this.spawn(async move {
                    served.await;
                    drop(place);
                });
            }
        });
        Ok(())
    }
}
