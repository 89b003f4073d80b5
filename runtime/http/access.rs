//! Who may ask what: the Host and Origin checks, the two kinds of token, and which sessions are the server's.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::time::SystemTime;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};

use super::Server;
use super::api::Failure;
use crate::session::Session;
use crate::trace::Header;

/// On each session that a server started, with the origin of its policy.
pub const SERVED: &str = "pinfold.served";
const MOST_KNOWN: usize = 10_000;

/// Whose token a request has, or the least that a route needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Operator,
    Session,
}

/// Each session's token, by its name and its trace's identity, so that a call need not read the header.
#[derive(Default)]
pub struct Known(Mutex<HashMap<Identity, String>>);

/// A name, and the inode and birth time of its trace.
type Identity = (String, u64, Option<SystemTime>);

impl Server {
    /// Returns whose token it is, and the session that the path names, if it names one.
    pub fn admit(
        &self,
        headers: &HeaderMap,
        scope: Scope,
        name: Option<&str>,
    ) -> Result<(Scope, Option<Session>), Failure> {
        self.check_origin(headers)?;
        let login = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let given =
            login.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, token)| token.trim());
        // Hashes compare in constant time.
        let is_given = |token: &str| blake3::hash(token.as_bytes()) == blake3::hash(given.as_bytes());
        let (is_operator, found) = (is_given(&self.settings.token), name.and_then(|name| self.find(name)));
        let is_own = found.as_ref().is_some_and(|(_, token)| is_given(token));
        match (is_operator, name) {
            (false, _) if !is_own => {
                Err(Failure::new(StatusCode::UNAUTHORIZED, "the bearer token is missing, or is not for this"))
            }
            (false, _) if scope == Scope::Operator => {
                Err(Failure::new(StatusCode::FORBIDDEN, "a session's token can only make that session's calls"))
            }
            (_, Some(name)) if found.is_none() => {
                Err(Failure::new(StatusCode::NOT_FOUND, format!("this server has no session named {name}")))
            }
            _ => {
                let holder = if is_operator { Scope::Operator } else { Scope::Session };
                Ok((holder, found.map(|(session, _)| session)))
            }
        }
    }

    /// A page in a browser can reach a loopback port, directly or by giving its own name that address.
    fn check_origin(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let host = headers.get(header::HOST).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let is_named = |at: Authority| {
            let mut names =
                ["localhost", "127.0.0.1", "[::1]"].into_iter().chain(self.settings.hosts.iter().map(String::as_str));
            names.any(|name| name.eq_ignore_ascii_case(at.host()))
        };
        if !host.parse().is_ok_and(is_named) {
            return Err(Failure::new(StatusCode::FORBIDDEN, "the Host header is not one that `serve --host` names"));
        }
        match headers.get_all(header::ORIGIN).iter().all(|origin| *origin == format!("http://{host}")) {
            true => Ok(()),
            false => Err(Failure::new(StatusCode::FORBIDDEN, "a request from another origin is refused")),
        }
    }

    /// A session that a server started, on a source and with a policy that this one names. Also its token.
    pub fn find(&self, name: &str) -> Option<(Session, String)> {
        let session = self.settings.home.existing(name.parse().ok()?)?;
        let trace = session.trace_path().metadata().ok()?;
        let (key, mut known) =
            ((name.to_owned(), trace.ino(), trace.created().ok()), self.known.0.lock().expect("no panic while locked"));
        if let Some(token) = known.get(&key).filter(|_| key.2.is_some()) {
            return Some((session, token.clone()));
        }
        let token = session.header().ok().filter(|header| self.serves(header)).map(|header| self.token_for(&header))?;
        if known.len() >= MOST_KNOWN {
            known.clear();
        }
        known.insert(key, token.clone());
        Some((session, token))
    }

    fn serves(&self, header: &Header) -> bool {
        header.labels.get(SERVED).is_some_and(|served| self.settings.policies.iter().any(|one| one.origin == *served))
            && (header.foreign || self.settings.sources.iter().any(|source| header.source.as_path() == source))
    }

    /// It follows from the server's token, so it outlives a restart and ends when that is changed.
    pub fn token_for(&self, header: &Header) -> String {
        let key = blake3::derive_key("pinfold session tokens", self.settings.token.as_bytes());
        blake3::keyed_hash(&key, format!("{} {}", header.session, header.created).as_bytes()).to_string()
    }
}
