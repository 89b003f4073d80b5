//! Calls and jobs, over HTTP. A client that goes away takes its call with it.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::access::Scope;
use super::api::{Answer, Asked, Failure, Nothing, Reply};
use crate::error::{Context, Error, Result};
use crate::policy::Span;
use crate::session::{Action, CallRequest, CallResult, Dropped, Event, Flight, JobInfo, Output};
use crate::text::Text;
use crate::trace::CallId;

const LARGEST_READ: usize = 128 << 20;
/// Enough for a path, and the reason why it could not be run.
const LONGEST_COMPLAINT: usize = 8 << 10;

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
    /// Each command that it launches is a call of its own, and it is not one. Needs the server's token.
    #[serde(default)]
    agent: bool,
    /// Answer with a line of JSON for each piece of output, all of it, and then one with the result.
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
    /// The start of standard error, where the guest says why a call failed.
    complaint: Vec<u8>,
    /// Set if the supervisor sends all output. It counts what is left out here.
    dropped: Option<Dropped>,
}

impl Making {
    async fn begin(asked: Asked, request: CallRequest, input: String, encoding: Encoding) -> Result<Self> {
        request.check()?;
        let is_file_call = !matches!(request.action, Action::Exec(_));
        let dropped = request.stream.then(Dropped::default);
        let flight =
            asked.session().begin(CallRequest { via: "http".into(), ..request }, encoding.decode(input)?).await?;
        Ok(Self { asked, flight, encoding, is_file_call, output: Default::default(), complaint: Vec::new(), dropped })
    }

    /// Keeps `limit` bytes of standard output.
    async fn finish(mut self, limit: usize) -> Answer<Json<Made>> {
        loop {
            match self.flight.next().await? {
                Event::Output(stream, bytes) => self.keep(stream, &bytes),
                Event::Ended(answer) => return Ok(Json(self.made(*answer))),
                _ => {}
            }
            if let Some(dropped) = &mut self.dropped {
                dropped.stdout += self.output[0].len().saturating_sub(limit) as u64;
                self.output[0].truncate(limit);
            }
        }
    }

    fn keep(&mut self, stream: Output, bytes: &[u8]) {
        self.output[stream as usize].extend(bytes);
        if stream == Output::Stderr {
            self.complaint.extend(bytes.iter().take(LONGEST_COMPLAINT - self.complaint.len()));
        }
    }

    async fn piece(&mut self) -> Result<Piece> {
        loop {
            match self.flight.next().await? {
                Event::Output(stream, bytes) => {
                    self.keep(stream, &bytes);
                    let unsent = &mut self.output[stream as usize];
                    let held = match self.encoding {
                        // A character can be split between two pieces.
                        Encoding::Text => unsent.utf8_chunks().last().map_or(0, |last| last.invalid().len()),
                        Encoding::Base64 => 0,
                    };
                    let text = self.encoding.encode(unsent.drain(..unsent.len() - held).as_slice());
                    return Ok(if stream == Output::Stdout { Piece::Stdout(text) } else { Piece::Stderr(text) });
                }
                Event::Asking(asked) => return Ok(Piece::Approval(asked.id)),
                Event::Ended(answer) => return Ok(Piece::Result(self.made(*answer).into())),
                _ => {}
            }
        }
    }

    fn made(&self, mut answer: crate::session::Answer) -> Made {
        self.asked.server.metrics.count_call(&answer);
        // What the trace leaves out is not missing from an answer that has it all.
        answer.dropped = self.dropped.unwrap_or(answer.dropped);
        let errno = answer.errno(self.is_file_call, &self.complaint);
        let [stdout, stderr] = self.output.each_ref().map(|bytes| self.encoding.encode(bytes));
        Made { result: CallResult::new(self.asked.session().name().to_string(), answer, stdout, stderr), errno }
    }
}

pub async fn exec(asked: Asked, exec: Exec) -> Answer<Executed> {
    if exec.agent && asked.holder != Scope::Operator {
        let why = "`agent` needs the server's token, since an agent is not counted as a call and has no timeout";
        return Err(Failure::new(StatusCode::FORBIDDEN, why));
    }
    if let Some(name) = exec.env.keys().find(|name| name.contains('=')) {
        return Err(Error::new(format!("`{name:.100}` can't be a variable's name, since it has `=`")).into());
    }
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
