//! The supervisor's side of egress: who is connecting, and the record of it.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use super::state::Supervisor;
use crate::egress::Inside;
use crate::error::Result;
use crate::guest::protocol::Order;
use crate::policy::{Denial, DenialKind, Policy};
use crate::trace::{CallId, Connection, Peer, Record, Route};

/// A program that has ended has closed its sockets, and this is how long the proxy may take to notice.
const CLOSING: Duration = Duration::from_millis(200);

/// The call of each open connection, by its id.
pub type Connections = tokio::sync::watch::Sender<BTreeMap<u64, Option<CallId>>>;

impl Inside for Supervisor {
    fn policy(&self) -> Rc<Policy> {
        self.policy.borrow().clone()
    }

    async fn peer(&self, port: u16) -> Peer {
        self.ask_guest(&self.guest_state.peer, &Order::Owner(port)).await
    }

    async fn socket(&self, is_v6: bool) -> io::Result<OwnedFd> {
        self.ask_guest(&self.guest_state.socket, &Order::Socket { is_v6 })
            .await
            .ok_or_else(|| io::Error::other("the guest could not make a socket"))
    }

    fn opening(&self, connection: &Connection) {
        match &connection.denial {
            Some(denial) => self.note_denial(connection.peer.call, connection.peer.pid.unwrap_or(1), denial.clone()),
            None => self.connections.send_modify(|open| _ = open.insert(connection.id, connection.peer.call)),
        }
        self.note_activity(connection.peer.call);
        self.record(Record::Connect(connection.clone()));
    }

    async fn until_recorded(&self) -> Result<()> {
        self.flush().await
    }

    fn closed(&self, connection: &Connection) {
        // The client sees only that its tunnel failed.
        if let Some(error) = connection.error.as_ref().filter(|_| connection.route == Route::Intercepted) {
            let denial =
                Denial::new(DenialKind::Network, connection.target.to_string(), format!("no secret was sent: {error}"));
            self.note_denial(connection.peer.call, connection.peer.pid.unwrap_or(1), denial);
        }
        self.note_activity(connection.peer.call);
        self.record(Record::Disconnect(connection.clone()));
        self.connections.send_modify(|open| _ = open.remove(&connection.id));
    }
}

impl Supervisor {
    /// Lets a call's connections be recorded as closed before its step is.
    pub async fn until_disconnected(&self, call: CallId) {
        let mut connections = self.connections.subscribe();
        let _ = tokio::time::timeout(
            CLOSING,
            connections.wait_for(|open| !open.values().any(|&other| other == Some(call))),
        )
        .await;
    }
}
