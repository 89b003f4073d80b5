//! The HTTP proxy. A `CONNECT` becomes a blind tunnel, unless its host gets a secret: then TLS ends
//! here, and each request is passed on like a plain one.

use std::cell::RefCell;
use std::convert::Infallible;
use std::rc::Rc;

use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::dial::{Dialled, Failure, Metered, Tab};
use super::settings::Hop;
use super::tunnel::tunnel;
use super::{Egress, Inside};
use crate::policy::Endpoint;
use crate::trace::{Peer, Route};

type Reply = Response<UnsyncBoxBody<Bytes, hyper::Error>>;

/// These are about one connection, and are not passed on. Hyper looks after `Transfer-Encoding`.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "upgrade",
];

/// One client's connection to the proxy.
struct Visit<I: Inside> {
    egress: Rc<Egress<I>>,
    peer: Peer,
    /// The connection to the last host, for the next request to it.
    link: RefCell<Option<Link<I>>>,
    /// What to do with the client's socket once a `CONNECT` has been answered.
    connected: RefCell<Option<(Endpoint, Option<Dialled<I>>)>>,
}

struct Link<I: Inside> {
    target: Endpoint,
    sender: SendRequest<Incoming>,
    /// Weak, so that it closes with the connection.
    tab: std::rc::Weak<Tab<I>>,
    hop: Option<Hop>,
    may_carry_secrets: bool,
}

impl<I: Inside> Egress<I> {
    pub(super) async fn proxy(self: Rc<Self>, client: TcpStream, peer: Peer) {
        let visit = Visit { egress: self, peer, link: RefCell::default(), connected: RefCell::default() };
        let service = service_fn(|request| {
            Box::pin(async { Ok::<_, Infallible>(visit.answer(request).await.unwrap_or_else(failure)) })
        });
        let Ok(parts) = server().serve_connection(TokioIo::new(client), service).without_shutdown().await else {
            return;
        };
        let (client, early) = (parts.io.into_inner(), parts.read_buf);
        match visit.connected.take() {
            Some((_, Some(Dialled { mut stream, tab, .. }))) => {
                tab.iter().for_each(|tab| tab.connection.borrow_mut().sent += early.len() as u64);
                if stream.write_all(&early).await.is_ok() {
                    tunnel(&client, &stream, tab.as_deref()).await;
                }
            }
            Some((target, None)) => visit.intercept(client, &early, &target).await,
            None => {}
        }
    }
}

impl<I: Inside> Visit<I> {
    async fn answer(&self, request: Request<Incoming>) -> Result<Reply, Failure> {
        let (uri, is_connect) = (request.uri(), request.method() == Method::CONNECT);
        let port =
            uri.port_u16().or((!is_connect).then_some(80)).filter(|_| is_connect || uri.scheme_str() == Some("http"));
        let Some(target) = uri.host().zip(port).map(|(host, port)| Endpoint::new(host, port)) else {
            return Ok(text(
                StatusCode::BAD_REQUEST,
                "pinfold: this is a proxy; it takes CONNECT, or a request with a whole http:// address".into(),
            ));
        };
        if !is_connect {
            return self.pass_on(request, &target, Route::Http).await;
        }
        let dialled = if self.egress.secrets.has_any_for(&self.egress.inside.policy(), &target) {
            // Now, so that a refusal or a bad certificate is the answer to the CONNECT.
            self.link.replace(Some(self.link_to(&target, Route::Intercepted).await?));
            None
        } else {
            Some(self.egress.dial(&target, &self.peer, Route::Tunnel).await?)
        };
        self.connected.replace(Some((target, dialled)));
        Ok(text(StatusCode::OK, String::new()))
    }

    async fn intercept(&self, client: TcpStream, early: &[u8], target: &Endpoint) {
        let Some(acceptor) = self.egress.authority.as_ref().and_then(|authority| authority.acceptor(&target.host).ok())
        else {
            return;
        };
        let (reader, writer) = client.into_split();
        let Ok(client) = acceptor.accept(tokio::io::join(tokio::io::AsyncReadExt::chain(early, reader), writer)).await
        else {
            return;
        };
        let service = service_fn(|request| async {
            Ok::<_, Infallible>(self.pass_on(request, target, Route::Intercepted).await.unwrap_or_else(failure))
        });
        let _ = server().serve_connection(TokioIo::new(client), service).await;
    }

    async fn pass_on(&self, mut request: Request<Incoming>, target: &Endpoint, route: Route) -> Result<Reply, Failure> {
        // Its frames could not be searched for a secret. This answer makes a client fall back at once.
        if route == Route::Intercepted && request.headers().get(header::UPGRADE).is_some_and(|to| to == "websocket") {
            return Ok(text(
                StatusCode::UPGRADE_REQUIRED,
                "pinfold: a host that gets a secret takes no WebSockets\n".into(),
            ));
        }
        let policy = self.egress.inside.policy();
        let kept = self.link.take().filter(|link| {
            link.target == *target && (policy.admit_host(target).is_ok() || link.tab.upgrade().is_none())
        });
        let mut link = match kept {
            Some(mut link) => {
                if link.sender.ready().await.is_ok() {
                    link
                } else {
                    self.link_to(target, route).await?
                }
            }
            None => self.link_to(target, route).await?,
        };
        // The host is the one that was checked, whatever the client says: one server can stand for many.
        let usual_port = if route == Route::Http { ":80" } else { ":443" };
        let host = target.to_string();
        let host = host.strip_suffix(usual_port).unwrap_or(&host);
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let address = if link.hop.is_some() { format!("http://{host}{path}") } else { path.into() };
        let malformed = || Failure::Broken("the request is malformed".into());
        *request.uri_mut() = address.parse::<Uri>().map_err(|_| malformed())?;
        let headers = request.headers_mut();
        drop_hop_by_hop(headers);
        headers.insert(header::HOST, HeaderValue::from_str(host).map_err(|_| malformed())?);
        let exchange = self.egress.secrets.fill_in(&policy, target, headers, link.may_carry_secrets);
        if let Some(login) = link.hop.as_ref().and_then(|hop| HeaderValue::from_str(hop.login.as_ref()?).ok()) {
            headers.insert(header::PROXY_AUTHORIZATION, login);
        }
        if let Some((tab, exchange)) = link.tab.upgrade().zip(exchange.as_ref()) {
            tab.connection.borrow_mut().secrets.extend(exchange.used.iter().cloned());
        }

        let broken = |cause: &dyn std::fmt::Display| Failure::Broken(format!("{target}: {cause}"));
        let mut response = link.sender.send_request(request).await.map_err(|error| broken(&error))?;
        self.link.replace(Some(link));
        drop_hop_by_hop(response.headers_mut());
        *response.version_mut() = hyper::Version::HTTP_11;
        Ok(match exchange {
            Some(exchange) => exchange.mask(response).map_err(|why| broken(&why))?.map(BodyExt::boxed_unsync),
            None => response.map(BodyExt::boxed_unsync),
        })
    }

    async fn link_to(&self, target: &Endpoint, route: Route) -> Result<Link<I>, Failure> {
        let Dialled { stream, tab, hop, is_private } = self.egress.dial(target, &self.peer, route).await?;
        let (stream, fail) = (Metered(stream, tab.clone()), |cause: String| {
            tab.as_ref().map_or(Failure::Broken(cause.clone()), |tab| tab.fail(cause))
        });
        let sender = match self.egress.authority.as_ref().filter(|_| route == Route::Intercepted) {
            Some(authority) => {
                let name = target
                    .host
                    .clone()
                    .try_into()
                    .map_err(|_| fail("it is not a name that a certificate can have".into()))?;
                self.handshake(
                    authority.connector.connect(name, stream).await.map_err(|error| fail(error.to_string()))?,
                )
                .await
            }
            None => self.handshake(stream).await,
        };
        // Never to a server of the session's own, nor in the clear across the internet.
        let may_carry_secrets = tab.is_some() && (route == Route::Intercepted || is_private);
        let sender = sender.map_err(|error| fail(error.to_string()))?;
        Ok(Link {
            target: target.clone(),
            sender,
            tab: tab.as_ref().map(Rc::downgrade).unwrap_or_default(),
            hop,
            may_carry_secrets,
        })
    }

    async fn handshake(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
    ) -> hyper::Result<SendRequest<Incoming>> {
        let (sender, connection) = hyper::client::conn::http1::Builder::new()
            .preserve_header_case(true)
            .title_case_headers(true)
            .handshake(TokioIo::new(stream))
            .await?;
        self.egress.spawn(async { drop(connection.await) });
        Ok(sender)
    }
}

fn server() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder.preserve_header_case(true).auto_date_header(false);
    builder
}

fn drop_hop_by_hop(headers: &mut HeaderMap) {
    HOP_BY_HOP.iter().for_each(|name| drop(headers.remove(*name)));
}

fn failure(failure: Failure) -> Reply {
    let (status, message) = match failure {
        Failure::Refused(denial) => {
            (StatusCode::FORBIDDEN, format!("pinfold: refused: {}; {}", denial.reason, denial.hint.unwrap_or_default()))
        }
        Failure::Broken(why) => (StatusCode::BAD_GATEWAY, format!("pinfold: {why}")),
    };
    let mut reply = text(status, format!("{message}\n"));
    // Most clients show only this much of a failed CONNECT.
    hyper::ext::ReasonPhrase::try_from(message)
        .into_iter()
        .for_each(|reason| drop(reply.extensions_mut().insert(reason)));
    reply
}

fn text(status: StatusCode, text: String) -> Reply {
    let mut reply = Response::new(Full::from(text).map_err(|never| match never {}).boxed_unsync());
    *reply.status_mut() = status;
    reply
}
