//! Puts secrets into requests, and takes them out of responses.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::Response;
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::mask::{Mask, Replacements};
use crate::policy::{Endpoint, Policy};
use crate::text::Text;

const RESERVED_IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// What a session sees in place of a secret. It is the same in every session, so files that hold it keep working.
pub fn placeholder(name: &str) -> String {
    format!("pinfold-{name}-placeholder")
}

pub fn base64(bytes: &[u8]) -> String {
    STANDARD.encode(bytes)
}

pub struct Secrets(BTreeMap<String, Text>);

/// The secrets of one request, and how to hide them from its response.
pub struct Exchange {
    pub used: Vec<String>,
    replacements: Replacements,
}

impl Secrets {
    pub fn new(values: BTreeMap<String, Text>) -> Self {
        Self(values)
    }

    /// The secrets that `target` may get.
    fn meant_for<'a>(
        &'a self,
        policy: &'a Policy,
        target: &'a Endpoint,
    ) -> impl Iterator<Item = (&'a String, &'a Text)> {
        self.0.iter().filter(|(name, _)| {
            policy.secrets.get(*name).is_some_and(|secret| secret.hosts.iter().any(|host| host.allows(target)))
        })
    }

    pub fn has_any_for(&self, policy: &Policy, target: &Endpoint) -> bool {
        self.meant_for(policy, target).next().is_some()
    }

    /// `None` if `target` gets no secret. Without `may_send`, its response is still masked.
    pub fn fill_in(
        &self,
        policy: &Policy,
        target: &Endpoint,
        headers: &mut HeaderMap,
        may_send: bool,
    ) -> Option<Exchange> {
        let spellings = |(name, value): (&String, &Text)| {
            let in_json = serde_json::to_string(&value.lossy()).unwrap_or_default().trim_matches('"').to_owned();
            let encoded = [
                percent_encode(value, RESERVED_IN_URLS).to_string(),
                in_json.replace('/', "\\/"),
                in_json,
                base64(value).trim_end_matches('=').into(),
            ];
            encoded
                .map(String::into_bytes)
                .into_iter()
                .chain([value.0.clone()])
                .map(|spelling| (spelling, placeholder(name).into_bytes()))
                .collect::<Vec<_>>()
        };
        let mut exchange = self
            .has_any_for(policy, target)
            .then(|| Exchange { used: Vec::new(), replacements: self.0.iter().flat_map(spellings).collect() })?;
        for (name, secret) in self.meant_for(policy, target).filter(|_| may_send) {
            let mut fill = Mask::new(vec![(placeholder(name).into_bytes(), secret.0.clone())]);
            for (_, value) in headers.iter_mut().filter(|(header, _)| **header != header::HOST) {
                // git and curl send a password as base 64.
                let filled = match value
                    .as_bytes()
                    .strip_prefix(b"Basic ")
                    .and_then(|login| Some((login, STANDARD.decode(login).ok()?)))
                {
                    Some((login, decoded)) => {
                        let real = base64(&fill.whole(&decoded)).into_bytes();
                        exchange.replacements.push((real.clone(), login.into()));
                        [b"Basic ", &real[..]].concat()
                    }
                    None => fill.whole(value.as_bytes()),
                };
                if let Some(filled) = HeaderValue::from_bytes(&filled).ok().filter(|filled| filled != *value) {
                    *value = filled;
                    exchange.used.push(name.clone());
                }
            }
        }
        // A compressed response could not be searched.
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        Some(exchange)
    }
}

impl Exchange {
    pub fn mask(self, response: Response<Incoming>) -> Result<Response<Masked>, &'static str> {
        let (head, body) = response.into_parts();
        let is_coded = |name, plain: &str| head.headers.get_all(name).iter().any(|coding| coding != plain);
        if is_coded(header::CONTENT_ENCODING, "identity") || is_coded(header::TRANSFER_ENCODING, "chunked") {
            return Err("its response is compressed, so it can't be checked for secrets");
        }
        // A new response, since even the reason phrase could hold an echo. Header names lose their case.
        let names = self.replacements.iter().map(|(secret, _)| secret.to_ascii_lowercase()).collect::<Vec<_>>();
        let (mut mask, mut masked) = (Mask::new(self.replacements), Response::builder().status(head.status));
        for (name, value) in &head.headers {
            let is_echo = names.iter().any(|secret| memchr::memmem::find(name.as_ref(), secret).is_some());
            // Masking can change the length.
            if !is_echo && (name != header::CONTENT_LENGTH || body.is_end_stream()) {
                masked = masked.header(name, mask.whole(value.as_bytes()));
            }
        }
        masked.body(Masked { body, mask: Some(mask) }).map_err(|_| "its response could not be masked")
    }
}

/// A body with the secrets taken out. Trailers are dropped.
pub struct Masked {
    body: Incoming,
    /// `None` after the end.
    mask: Option<Mask>,
}

impl Body for Masked {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let Self { body, mask: slot } = &mut *self;
        while let Some(mask) = slot {
            let bytes = match ready!(Pin::new(&mut *body).poll_frame(context)).transpose()? {
                Some(frame) => frame.data_ref().map(|data| mask.push(data)).unwrap_or_default(),
                None => slot.take().map(|mut mask| mask.whole(b"")).unwrap_or_default(),
            };
            if !bytes.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(bytes.into()))));
            }
        }
        Poll::Ready(None)
    }
}
