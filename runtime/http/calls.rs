//! Calls and jobs, over HTTP. A client that goes away takes its call with it.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::{Answer, Asked, Nothing, Reply};
use crate::error::{Context, Result};
use crate::policy::Span;
use crate::session::{Action, CallRequest, CallResult, Event, Flight, JobInfo, Output};
use crate::text::Text;
use crate::trace::CallId;

const LARGEST_READ: usize = 128 << 20;

/// Of the input, the content and the output. In `text`, what is not UTF-8 becomes U+FFFD.
#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    #[default]
    Text,
    Base64,
}

impl Encoding {
    fn decode(self, text: String) -> Result<Vec<u8>> {
        match self {
            Self::Text => Ok(text.into()),
            Self::Base64 => STANDARD.decode(text).context("it is not base64"),
        }
    }

    fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Text => String::from_utf8_lossy(bytes).into_owned(),
            Self::Base64 => STANDARD.encode(bytes),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    argv: Vec<Text>,
    cwd: Option<Text>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// In seconds. The policy's own still binds a call that is waited for.
    timeout: Option<f64>,
    #[serde(default)]
    stdin: String,
    #[serde(default)]
    encoding: Encoding,
    #[serde(default)]
    background: bool,
    /// Each command that it launches is a call of its own.
    #[serde(default)]
    agent: bool,
    /// Answer with a line of JSON for each piece of output, and then one with the result.
    #[serde(default)]
    stream: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    path: Text,
    #[serde(default)]
    encoding: Encoding,
    /// Bytes past this, or past 128 MiB, are left out, and the result is `truncated`.
    limit: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Write {
    path: Text,
    content: String,
    #[serde(default)]
    encoding: Encoding,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    path: Text,
    old: Text,
    new: Text,
    #[serde(default)]
    all: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Made {
    #[serde(flatten)]
    result: CallResult,
    /// The system's reason, if a file call failed or the program is not executable.
    errno: Option<i32>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Piece {
    Stdout(String),
    Stderr(String),
    /// A process waits for `pinfold approve` with this id.
    Approval(String),
    Result(Box<Made>),
    Error(Value),
}

pub struct Executed(Response);

impl IntoResponse for Executed {
    fn into_response(self) -> Response {
        self.0
    }
}

impl Reply for Executed {
    fn content(generator: &mut SchemaGenerator) -> Value {
        let mut content = Json::<Made>::content(generator);
        content["application/x-ndjson"] = json!({ "schema": generator.subschema_for::<Piece>() });
        content
    }
}

/// A call that is under way.
struct Making {
    asked: Asked,
    flight: Flight,
    encoding: Encoding,
    is_file_call: bool,
    /// What has not been sent.
    output: [Vec<u8>; 2],
}

impl Making {
    async fn begin(asked: Asked, request: CallRequest, input: String, encoding: Encoding) -> Result<Self> {
        request.check()?;
        let is_file_call = !matches!(request.action, Action::Exec(_));
        let flight =
            asked.session().begin(CallRequest { via: "http".into(), ..request }, encoding.decode(input)?).await?;
        Ok(Self { asked, flight, encoding, is_file_call, output: Default::default() })
    }

    async fn finish(mut self, limit: usize) -> Answer<Json<Made>> {
        let mut is_cut = false;
        loop {
            match self.flight.next().await? {
                Event::Output(stream, bytes) => self.output[stream as usize].extend(bytes),
                Event::Ended(answer) => {
                    let mut made = self.made(*answer);
                    made.result.truncated = is_cut || (made.result.truncated && !self.is_file_call);
                    return Ok(Json(made));
                }
                _ => {}
            }
            is_cut |= self.output[0].len() > limit;
            self.output[0].truncate(limit);
        }
    }

    async fn piece(&mut self) -> Result<Piece> {
        loop {
            match self.flight.next().await? {
                Event::Output(stream, bytes) => {
                    // A character can be split between two pieces.
                    let unsent = &mut self.output[stream as usize];
                    unsent.extend(bytes);
                    let last = unsent.utf8_chunks().last().filter(|_| matches!(self.encoding, Encoding::Text));
                    let held = last.map_or(0, |last| last.invalid().len());
                    let text = self.encoding.encode(unsent.drain(..unsent.len() - held).as_slice());
                    return Ok(if stream == Output::Stdout { Piece::Stdout(text) } else { Piece::Stderr(text) });
                }
                Event::Asking(asked) => return Ok(Piece::Approval(asked.id)),
                Event::Ended(answer) => return Ok(Piece::Result(self.made(*answer).into())),
                _ => {}
            }
        }
    }

    fn made(&self, answer: crate::session::Answer) -> Made {
        self.asked.server.metrics.count_call(&answer);
        let errno = answer.errno(self.is_file_call, &self.output[1]);
        let [stdout, stderr] = self.output.each_ref().map(|bytes| self.encoding.encode(bytes));
        Made { result: CallResult::new(self.asked.session().name().to_string(), answer, stdout, stderr), errno }
    }
}

pub async fn exec(asked: Asked, exec: Exec) -> Answer<Executed> {
    let timeout = exec.timeout.map(Duration::try_from_secs_f64).transpose().context("the timeout is wrong")?;
    let request = CallRequest {
        cwd: exec.cwd,
        env: exec.env.iter().map(|(name, value)| Text(format!("{name}={value}").into())).collect(),
        timeout: timeout.map(Span),
        background: exec.background,
        agent: exec.agent,
        stream: exec.stream,
        ..CallRequest::exec(exec.argv)
    };
    let making = Making::begin(asked, request, exec.stdin, exec.encoding).await?;
    if !exec.stream {
        return Ok(Executed(making.finish(usize::MAX).await.into_response()));
    }
    let lines = futures_util::stream::unfold(Some(making), |making| async {
        let mut making = making?;
        let piece = making.piece().await.unwrap_or_else(|error| Piece::Error(json!(error)));
        let line = serde_json::to_string(&piece).map(|line| line + "\n");
        Some((line, (!matches!(piece, Piece::Result(_) | Piece::Error(_))).then_some(making)))
    });
    Ok(Executed(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response()))
}

pub async fn read(asked: Asked, read: Read) -> Answer<Json<Made>> {
    let request = CallRequest { stream: true, ..CallRequest::new(Action::Read(read.path)) };
    let limit = read.limit.unwrap_or(LARGEST_READ).min(LARGEST_READ);
    Making::begin(asked, request, String::new(), read.encoding).await?.finish(limit).await
}

pub async fn write(asked: Asked, Write { path, content, encoding }: Write) -> Answer<Json<Made>> {
    Making::begin(asked, CallRequest::new(Action::Write(path)), content, encoding).await?.finish(usize::MAX).await
}

pub async fn edit(asked: Asked, Edit { path, old, new, all }: Edit) -> Answer<Json<Made>> {
    let request = CallRequest::new(Action::Edit { path, old, new, all });
    Making::begin(asked, request, String::new(), Encoding::Text).await?.finish(usize::MAX).await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Jobs {
    /// List those that have ended too.
    #[serde(default)]
    all: bool,
}

pub async fn jobs(asked: Asked, Jobs { all }: Jobs) -> Answer<Json<Vec<JobInfo>>> {
    asked.json(move |asked| asked.session().jobs(all)).await
}

pub async fn job_output(asked: Asked, _: Nothing) -> Answer<Json<Value>> {
    let work = |asked: Asked| {
        let [stdout, stderr] = asked.session().job_output(job(&asked)?)?.map(|bytes| Encoding::Text.encode(&bytes));
        Ok(json!({ "stdout": stdout, "stderr": stderr }))
    };
    asked.json(work).await
}

pub async fn kill_job(asked: Asked, _: Nothing) -> Answer<Json<Value>> {
    let job = job(&asked)?;
    asked.json(move |asked| asked.session().connect()?.kill_job(job).map(|()| json!({ "killed": job }))).await
}

fn job(asked: &Asked) -> Result<CallId> {
    asked.parts["job"].parse().context("a job is a number")
}
