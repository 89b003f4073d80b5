//! The table of routes. The router and the OpenAPI description are both made from it.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRequestParts, Path, Query, Request};
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use futures_util::future::BoxFuture;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::access::Scope;
use super::{Server, calls, history, metrics, sessions};
use crate::error::{Error, ErrorKind};
use crate::policy::Size;
use crate::session::{Session, blocking};

/// Of a request that carries a file or a command's input, and of any other.
const LARGEST_CALL: Size = Size(128 << 20);
const LARGEST_BODY: Size = Size(1 << 20);

pub struct Failure(StatusCode, Error);

pub type Answer<T> = Result<T, Failure>;

impl Failure {
    pub fn new(status: StatusCode, message: impl std::fmt::Display) -> Self {
        Self(status, Error::new(message))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(if error.kind == ErrorKind::Declined { StatusCode::CONFLICT } else { StatusCode::BAD_REQUEST }, error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let challenge = (self.0 == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (self.0, challenge, axum::Json(json!({ "error": self.1 }))).into_response()
    }
}

/// A request that has been let in.
pub struct Asked {
    pub server: Arc<Server>,
    /// Whose token it has.
    pub holder: Scope,
    session: Option<Session>,
    pub parts: HashMap<String, String>,
}

impl Asked {
    pub fn session(&self) -> &Session {
        self.session.as_ref().expect("the route has a session in its path")
    }

    /// Answers with what `work` returns, on another thread.
    pub async fn json<T: Send + 'static>(
        self,
        work: impl FnOnce(Self) -> crate::error::Result<T> + Send + 'static,
    ) -> Answer<axum::Json<T>> {
        Ok(axum::Json(blocking(move || work(self)).await?))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

/// What a handler returns, and how OpenAPI describes that.
pub trait Reply: IntoResponse {
    fn content(generator: &mut SchemaGenerator) -> Value;
}

impl<T: Serialize + JsonSchema> Reply for axum::Json<T> {
    fn content(generator: &mut SchemaGenerator) -> Value {
        json!({ "application/json": { "schema": generator.subschema_for::<T>() } })
    }
}

type Handler = Arc<dyn Fn(Asked, Request) -> BoxFuture<'static, Answer<Response>> + Send + Sync>;

struct Route {
    method: Method,
    path: &'static str,
    scope: Scope,
    summary: &'static str,
    input: fn(&mut SchemaGenerator) -> Schema,
    output: fn(&mut SchemaGenerator) -> Value,
    handler: Handler,
}

/// The input is the JSON body of a POST, and the query of any other.
fn route<In, Out, Work>(line: &'static str, scope: Scope, summary: &'static str, handle: fn(Asked, In) -> Work) -> Route
where
    In: DeserializeOwned + JsonSchema + Send + 'static,
    Out: Reply,
    Work: Future<Output = Answer<Out>> + Send + 'static,
{
    let (method, path) = line.split_once(' ').expect("a route is a method and a path");
    let limit =
        if ["/exec", "/write", "/edit"].iter().any(|end| path.ends_with(end)) { LARGEST_CALL } else { LARGEST_BODY };
    let handler: Handler = Arc::new(move |asked, request| {
        Box::pin(async move {
            let wrong = |why: &dyn std::fmt::Display| {
                Failure::new(StatusCode::BAD_REQUEST, format!("the request is wrong: {why}"))
            };
            let input = if request.method() == Method::POST {
                let body = read_body(request, limit).await?;
                serde_json::from_slice(if body.is_empty() { b"{}" } else { &body }).map_err(|error| wrong(&error))?
            } else {
                Query::try_from_uri(request.uri()).map_err(|error| wrong(&error.body_text()))?.0
            };
            handle(asked, input).await.map(IntoResponse::into_response)
        })
    });
    let method = method.parse().expect("a route is a method and a path");
    Route { method, path, scope, summary, input: In::json_schema, output: Out::content, handler }
}

async fn read_body(request: Request, limit: Size) -> Answer<axum::body::Bytes> {
    let too_large =
        || Failure::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is cut short, or larger than {limit}"));
    if axum::body::HttpBody::size_hint(request.body()).lower() > limit.0 {
        return Err(too_large());
    }
    axum::body::to_bytes(request.into_body(), limit.0 as usize).await.map_err(|_| too_large())
}

fn routes() -> Vec<Route> {
    use Scope::{Operator, Session};
    vec![
        route("POST /v1/sessions", Operator, "Start a session", sessions::start),
        route("GET /v1/sessions", Operator, "List the server's sessions", sessions::list),
        route("GET /v1/sessions/{session}", Session, "Show its state, limits and budget", sessions::status),
        route("DELETE /v1/sessions/{session}", Operator, "Remove it and its trace", sessions::remove),
        route("POST /v1/sessions/{session}/stop", Operator, "Stop it, and keep its work", sessions::stop),
        route("POST /v1/sessions/{session}/resume", Operator, "Start it again", sessions::resume),
        route(
            "POST /v1/sessions/{session}/fork",
            Operator,
            "Start a new session from one of its steps",
            sessions::fork,
        ),
        route("POST /v1/sessions/{session}/apply", Operator, "Merge its changes into the source", sessions::apply),
        route("POST /v1/sessions/{session}/charge", Operator, "Spend from its counters", sessions::charge),
        route("POST /v1/sessions/{session}/exec", Session, "Run a command", calls::exec),
        route("POST /v1/sessions/{session}/read", Session, "Read a file", calls::read),
        route("POST /v1/sessions/{session}/write", Session, "Write a file", calls::write),
        route("POST /v1/sessions/{session}/edit", Session, "Replace text in a file", calls::edit),
        route("GET /v1/sessions/{session}/jobs", Session, "List its jobs", calls::jobs),
        route("GET /v1/sessions/{session}/jobs/{job}", Session, "Show what a job has printed", calls::job_output),
        route("DELETE /v1/sessions/{session}/jobs/{job}", Session, "End a job", calls::kill_job),
        route("GET /v1/sessions/{session}/diff", Session, "Show its changes as a patch", history::diff),
        route("GET /v1/sessions/{session}/steps", Session, "List its steps, as `log --json` does", history::steps),
        route(
            "GET /v1/sessions/{session}/events",
            Session,
            "Follow its steps and requests for approval until it stops",
            history::events,
        ),
        route(
            "POST /v1/sessions/{session}/rollback",
            Operator,
            "Make the workspace as it was after a step",
            history::rollback,
        ),
        route("POST /v1/sessions/{session}/undo", Operator, "Take back one step", history::undo),
        route("GET /metrics", Operator, "Show metrics for Prometheus", metrics::metrics),
        route("GET /openapi.json", Operator, "Show this description", |_, Nothing {}| async {
            Ok(axum::Json(description()))
        }),
    ]
}

pub fn router(server: Arc<Server>) -> Router {
    let add = |router: Router, Route { method, path, scope, handler, .. }| {
        let (server, filter) = (server.clone(), MethodFilter::try_from(method).expect("the method is a usual one"));
        let answer = move |request: Request| async move {
            let (mut head, body) = request.into_parts();
            let parts = Path::<HashMap<String, String>>::from_request_parts(&mut head, &()).await;
            let parts = parts.map(|parts| parts.0).unwrap_or_default();
            let answered = async {
                // Before the body is read.
                let (holder, session) = server.admit(&head.headers, scope, parts.get("session").map(String::as_str))?;
                handler(Asked { server: server.clone(), holder, session, parts }, Request::from_parts(head, body)).await
            };
            let response = answered.await.into_response();
            server.metrics.count_request(path, response.status());
            response
        };
        router.route(path, on(filter, answer))
    };
    let unknown = || async { Failure::new(StatusCode::NOT_FOUND, "there is no such route; /openapi.json lists them") };
    routes().into_iter().fold(Router::new(), add).fallback(unknown)
}

/// OpenAPI 3.1.
pub fn description() -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let (mut generator, mut paths) = (settings.into_generator(), json!({}));
    let error = json!({ "type": "object", "required": ["message"], "properties": { "message": { "type": "string" }, "hint": { "type": "string" } } });
    let error = json!({ "type": "object", "required": ["error"], "properties": { "error": error } });
    let failure =
        json!({ "description": "It was refused or failed", "content": { "application/json": { "schema": error } } });
    for route in routes() {
        let (input, output) = ((route.input)(&mut generator).to_value(), (route.output)(&mut generator));
        let named = route.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let mut parameters: Vec<_> = named
            .map(|name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }))
            .collect();
        let mut operation = json!({
            "summary": route.summary,
            "description": if route.scope == Scope::Operator { "Needs the server's token." } else { "The session's own token will do." },
            "responses": { "200": { "description": "Done", "content": output }, "default": failure },
        });
        if route.method == Method::POST {
            operation["requestBody"] = json!({ "content": { "application/json": { "schema": input } } });
        } else {
            let fields = input["properties"].as_object().into_iter().flatten();
            parameters.extend(fields.map(|(name, schema)| json!({ "name": name, "in": "query", "schema": schema })));
        }
        operation["parameters"] = parameters.into();
        paths[route.path][route.method.as_str().to_lowercase()] = operation;
    }
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Pinfold", "version": env!("CARGO_PKG_VERSION") },
        "security": [{ "token": [] }],
        "paths": paths,
        "components": { "schemas": generator.take_definitions(true), "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } } },
    })
}
