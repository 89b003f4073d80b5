//! Decides on a connection, records it, and makes it.

use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpSocket, TcpStream};

use super::settings::Hop;
use super::{Egress, Inside};
use crate::policy::{Denial, Endpoint, is_public};
use crate::trace::{Connection, Peer, Route};

/// For each address of a host.
const CONNECTING: Duration = Duration::from_secs(15);
const LONGEST_PROXY_ANSWER: usize = 16 << 10;

pub enum Failure {
    Refused(Box<Denial>),
    Broken(String),
}

/// A connection's record, which is closed when the last handle on it goes.
pub struct Tab<I: Inside> {
    inside: Rc<I>,
    pub connection: RefCell<Connection>,
}

impl<I: Inside> Drop for Tab<I> {
    fn drop(&mut self) {
        self.inside.closed(&self.connection.borrow());
    }
}

pub struct Dialled<I: Inside> {
    pub stream: TcpStream,
    /// `None` for a connection that stays inside the session.
    pub tab: Option<Rc<Tab<I>>>,
    /// The company proxy that is waiting for a plain request.
    pub hop: Option<Hop>,
    /// Whether plain text on it stays off the public internet.
    pub is_private: bool,
}

impl<I: Inside> Egress<I> {
    /// Connects to `target`, if the policy allows that. Its name is looked up once, and only the
    /// addresses that were checked are tried.
    pub(super) async fn dial(&self, target: &Endpoint, peer: &Peer, route: Route) -> Result<Dialled<I>, Failure> {
        let (policy, mut connection) = (self.inside.policy(), self.connection(target, peer, route));
        let hop = self.upstream.hop(target, route == Route::Http).cloned();
        let admitted = async {
            connection.rule = Some(policy.admit_host(target)?.to_string());
            let found =
                resolve(target).await.map_err(|error| connection.error = Some(error.to_string())).unwrap_or_default();
            let refusal = found.iter().find_map(|address| policy.admit_address(target, address.ip()).err());
            let allowed: Vec<_> =
                found.into_iter().filter(|address| policy.admit_address(target, address.ip()).is_ok()).collect();
            // A company proxy picks an address for itself, so all of them must do.
            refusal.filter(|_| allowed.is_empty() || hop.is_some()).map_or(Ok(allowed), Err)
        };
        let addresses = match admitted.await {
            Ok(addresses) => addresses,
            Err(denial) => {
                // A server of the session's own is not the network.
                if let Some(stream) =
                    async { self.dial_inside(Some(target).filter(|target| target.is_loopback())?.port).await.ok() }
                        .await
                {
                    return Ok(Dialled { stream, tab: None, hop: None, is_private: true });
                }
                let denial = Denial { started_by: peer.program.as_ref().map(ToString::to_string), ..*denial };
                self.inside.opening(&Connection {
                    rule: denial.rule.clone(),
                    denial: Some(denial.clone()),
                    ..connection
                });
                return Err(Failure::Refused(denial.into()));
            }
        };
        let is_private = hop.is_none() && !addresses.iter().any(|address| is_public(address.ip()));
        // Behind a company proxy, outside names often don't resolve here.
        let unresolved = connection.error.take().filter(|_| hop.is_none());
        let connecting = async {
            match (&hop, unresolved) {
                (Some(hop), _) => {
                    tokio::time::timeout(4 * CONNECTING, through(hop, Some(target).filter(|_| route != Route::Http)))
                        .await?
                }
                (None, Some(error)) => Err(io::Error::other(error)),
                (None, None) => connect(&addresses).await,
            }
        };
        let (stream, tab) = self.recorded(connection, connecting).await?;
        Ok(Dialled { stream, tab: Some(tab), hop: hop.filter(|_| route == Route::Http), is_private })
    }

    pub(super) fn connection(&self, target: &Endpoint, peer: &Peer, route: Route) -> Connection {
        self.last_connection.set(self.last_connection.get() + 1);
        Connection::new(self.last_connection.get(), peer.clone(), route, target.clone())
    }

    /// Records `connection`, and then makes it.
    pub(super) async fn recorded(
        &self,
        connection: Connection,
        connecting: impl Future<Output = io::Result<TcpStream>>,
    ) -> Result<(TcpStream, Rc<Tab<I>>), Failure> {
        self.inside.opening(&connection);
        let tab = Rc::new(Tab { inside: self.inside.clone(), connection: connection.into() });
        self.inside.until_recorded().await.map_err(|error| Failure::Broken(error.message))?;
        let stream = connecting.await.map_err(|error| tab.fail(error))?;
        tab.connection.borrow_mut().address = stream.peer_addr().ok().map(|address| address.ip().to_string());
        let _ = stream.set_nodelay(true);
        Ok((stream, tab))
    }

    /// Connects to a server on the session's own loopback.
    pub(super) async fn dial_inside(&self, port: u16) -> io::Result<TcpStream> {
        let attempt = async |address: IpAddr| {
            let socket = std::net::TcpStream::from(self.inside.socket(address.is_ipv6()).await?);
            socket.set_nonblocking(true)?;
            TcpSocket::from_std_stream(socket).connect((address, port).into()).await
        };
        match attempt(Ipv4Addr::LOCALHOST.into()).await {
            Err(error) => attempt(Ipv6Addr::LOCALHOST.into()).await.map_err(|_| error),
            connected => connected,
        }
    }
}

impl<I: Inside> Tab<I> {
    /// Fails once a ceiling has taken the host away.
    pub fn count(&self, sent: usize, received: usize) -> io::Result<()> {
        let mut connection = self.connection.borrow_mut();
        if !matches!(connection.route, Route::Forward | Route::Published)
            && let Err(denial) = self.inside.policy().admit_host(&connection.target)
        {
            return Err(io::Error::other(connection.error.insert(denial.reason).clone()));
        }
        (connection.sent, connection.received) = (connection.sent + sent as u64, connection.received + received as u64);
        Ok(())
    }

    pub fn fail(&self, cause: impl std::fmt::Display) -> Failure {
        let mut connection = self.connection.borrow_mut();
        connection.error = Some(cause.to_string());
        Failure::Broken(format!("cannot reach {}: {cause}", connection.target))
    }
}

pub async fn resolve(target: &Endpoint) -> io::Result<Vec<SocketAddr>> {
    Ok(tokio::net::lookup_host((target.host.as_str(), target.port)).await?.collect())
}

pub async fn connect(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("it has no address");
    for address in addresses {
        match tokio::time::timeout(CONNECTING, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => return Ok(stream),
            Ok(Err(error)) => failure = error,
            Err(elapsed) => failure = elapsed.into(),
        }
    }
    Err(failure)
}

/// Connects to a company proxy, and with `tunnel_to`, through it.
async fn through(hop: &Hop, tunnel_to: Option<&Endpoint>) -> io::Result<TcpStream> {
    let blame = |error| io::Error::other(format!("the proxy at {}: {error}", hop.at));
    let mut stream = connect(&resolve(&hop.at).await.map_err(blame)?).await.map_err(blame)?;
    let Some(target) = tunnel_to else { return Ok(stream) };
    let login = hop.login.as_ref().map(|login| format!("Proxy-Authorization: {login}\r\n")).unwrap_or_default();
    stream.write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n").as_bytes()).await?;
    // A byte at a time, since what follows the answer belongs to the tunnel.
    let mut answer = Vec::new();
    while !answer.ends_with(b"\r\n\r\n") && answer.len() < LONGEST_PROXY_ANSWER {
        answer.push(stream.read_u8().await.map_err(blame)?);
    }
    match answer.split(|&byte| byte == b' ').nth(1).unwrap_or_default() {
        [b'2', _, _, ..] => Ok(stream),
        status => Err(blame(io::Error::other(format!(
            "it answered {}",
            String::from_utf8_lossy(&status[..status.len().min(3)])
        )))),
    }
}

/// A stream to a host, which counts what passes.
pub struct Metered<I: Inside>(pub TcpStream, pub Option<Rc<Tab<I>>>);

impl<I: Inside> AsyncRead for Metered<I> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.0).poll_read(context, buffer))?;
        Poll::Ready(self.1.iter().try_for_each(|tab| tab.count(0, buffer.filled().len() - before)))
    }
}

impl<I: Inside> AsyncWrite for Metered<I> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.0).poll_write(context, bytes))?;
        Poll::Ready(self.1.iter().try_for_each(|tab| tab.count(written, 0)).map(|()| written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
