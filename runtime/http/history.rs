//! A session's steps and changes, over HTTP.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use schemars::{JsonSchema, SchemaGenerator};
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{Answer, Asked, Reply};
use crate::error::{Context, Error, Result};
use crate::session::{Rewound, Session, blocking};
use crate::store::patch;
use crate::trace::Steps;

const FOLLOW_EVERY: Duration = Duration::from_millis(50);
/// Steps to a piece of the answer.
const BATCH: usize = 256;
const KINDS: [&str; 4] = ["text/x-diff", "application/x-ndjson", "text/event-stream", "text/plain; version=0.0.4"];

/// A body of one of [`KINDS`].
pub struct Raw<const KIND: usize>(pub Body);

impl<const KIND: usize> IntoResponse for Raw<KIND> {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, KINDS[KIND])], self.0).into_response()
    }
}

impl<const KIND: usize> Reply for Raw<KIND> {
    fn content(_: &mut SchemaGenerator) -> Value {
        json!({ KINDS[KIND]: { "schema": { "type": "string" } } })
    }
}

type Patch = Raw<0>;
type Lines = Raw<1>;
type Events = Raw<2>;
pub type Exposition = Raw<3>;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Range {
    #[serde(default)]
    from: u64,
    /// The default is the last step.
    to: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct After {
    /// Only the steps after this one.
    #[serde(default)]
    after: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Target {
    step: u64,
}

/// A file at a time, so that a large delivery is never in memory whole.
pub async fn diff(asked: Asked, Range { from, to }: Range) -> Answer<Patch> {
    let (contents, changes) = blocking(move || {
        let (session, (from, to)) = (asked.session(), asked.session().trees(from, to)?);
        let header = session.header()?;
        Ok::<_, Error>((session.contents(&header)?, session.delivery(&header, from, to)?.changes))
    })
    .await?;
    let mut changes = changes.into_iter();
    Ok(Raw(pieces(
        move || {
            let (mut bytes, Some(change)) = (Vec::new(), changes.next()) else { return Ok(None) };
            patch::write(&mut bytes, &contents, &change).context("cannot make the patch").map(|()| Some(bytes))
        },
        Duration::ZERO,
    )))
}

pub async fn steps(asked: Asked, After { after }: After) -> Answer<Lines> {
    let mut steps = blocking(move || asked.session().steps()).await?;
    let line = |_, json: String| json + "\n";
    Ok(Raw(pieces(move || Ok(Some(batch(&mut steps, after, line)?).filter(|bytes| !bytes.is_empty())), Duration::ZERO)))
}

pub async fn events(asked: Asked, After { after }: After) -> Answer<Events> {
    let session = asked.session().clone();
    let mut steps = blocking(move || asked.session().steps()).await?;
    let (mut told, mut has_stopped) = (0, false);
    let next = move || {
        if has_stopped {
            return Ok(None);
        }
        let is_running = session.is_in_use();
        let mut bytes = batch(&mut steps, after, |step, json| format!("event: step\nid: {step}\ndata: {json}\n\n"))?;
        has_stopped = bytes.is_empty() && !is_running;
        if has_stopped {
            bytes.extend(b"event: stopped\ndata: {}\n\n");
        }
        bytes.extend(new_approvals(&session, &steps, &mut told).as_bytes());
        Ok(Some(bytes))
    };
    Ok(Raw(pieces(next, FOLLOW_EVERY)))
}

/// The supervisor is asked only when the trace has a request that is news.
fn new_approvals(session: &Session, steps: &Steps, told: &mut u64) -> String {
    let latest = steps.progress().last_request;
    let last_told = std::mem::replace(told, latest);
    if latest <= last_told {
        return String::new();
    }
    let new = session.approvals().into_iter().filter(|asked| (last_told + 1..=latest).contains(&asked.request));
    new.map(|asked| format!("event: approval\ndata: {}\n\n", json!(asked))).collect()
}

fn batch(steps: &mut Steps, after: u64, frame: impl Fn(u64, String) -> String) -> Result<Vec<u8>> {
    let wanted = steps.filter(|view| view.as_ref().map_or(true, |view| view.step.step > after)).take(BATCH);
    let framed = wanted.map(|view| view.map(|view| frame(view.step.step, json!(view).to_string())));
    framed.collect::<Result<String>>().map(String::into_bytes)
}

/// A body that `next` makes on another thread, a piece at a time. After an empty piece it waits for `pause`.
fn pieces(next: impl FnMut() -> Result<Option<Vec<u8>>> + Send + 'static, pause: Duration) -> Body {
    Body::from_stream(futures_util::stream::try_unfold(next, move |mut next| async move {
        let (piece, next) = blocking(move || (next(), next)).await;
        let piece = piece?;
        if piece.as_ref().is_some_and(Vec::is_empty) {
            tokio::time::sleep(pause).await;
        }
        Ok::<_, Error>(piece.map(|piece| (piece, next)))
    }))
}

pub async fn rollback(asked: Asked, Target { step }: Target) -> Answer<Json<Rewound>> {
    asked.json(move |asked| asked.session().rollback(step, &(asked.server.settings.options)())).await
}

pub async fn undo(asked: Asked, Target { step }: Target) -> Answer<Json<Rewound>> {
    asked.json(move |asked| asked.session().undo(step, &(asked.server.settings.options)())).await
}
