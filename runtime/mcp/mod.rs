//! An MCP server on standard input and output, for one session. The model gets calls and history, and
//! no way to change the policy or the budget, to approve or to apply.

mod calls;
mod config;
mod history;
mod jobs;
mod lines;
mod ran;
mod results;
mod size;
mod tasks;
mod tools;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult, PaginatedRequestParams,
    ProgressNotificationParam, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use tokio::sync::Semaphore;

pub use config::{McpClient, client_config};

use crate::error::{Context, Error, Result};
use crate::operations::Capacity;
use crate::session::{Session, StartOptions};
use crate::task::verbs::Said;
use crate::trace::{CallId, Header};

const PROGRESS_EVERY: Duration = Duration::from_secs(2);
/// As for a call over HTTP.
const LARGEST_MESSAGE: usize = 128 << 20;
/// Claude Code keeps 2 KB of a server's instructions.
const LONGEST_GOAL: usize = 1000;

pub struct Settings {
    pub session: Session,
    pub header: Header,
    pub shell: String,
    /// How long a tool waits before it hands back a job.
    pub patience: Duration,
    pub options: fn() -> StartOptions,
}

struct Server {
    settings: Settings,
    calls: Mutex<HashMap<CallId, tokio::sync::watch::Receiver<jobs::Tracked>>>,
    /// A permit for each call that may be under way at once.
    room: Arc<Semaphore>,
    results: results::Results,
    verifying: Checks,
    handing_off: Checks,
}

/// The round of checks that a tool has begun. It has one at a time.
type Checks = tokio::sync::Mutex<Option<tokio::task::JoinHandle<Result<Said>>>>;

/// Returns when the client has gone.
pub fn serve(settings: Settings) -> Result<()> {
    let capacity = Capacity::of_process();
    let runtime = capacity.event_loop()?;
    let server = Server {
        settings,
        calls: Mutex::default(),
        room: Arc::new(Semaphore::new(capacity.requests)),
        results: Default::default(),
        verifying: Checks::default(),
        handing_off: Checks::default(),
    };
    let served = runtime.block_on(async {
        let (input, output) = rmcp::transport::io::stdio_pipes();
        let transport = AsyncRwTransport::new_server(input, output).with_max_line_length(LARGEST_MESSAGE);
        match server.serve(transport).await {
            Ok(service) => service.waiting().await.map(drop).context("the MCP server failed"),
            Err(rmcp::service::ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            Err(error) => Err(Error::new(format!("the MCP client did not begin properly: {error}"))),
        }
    });
    runtime.shutdown_background();
    served
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let Settings { session, header, .. } = &self.settings;
        let goal = header.task.as_ref().map(|task| size::clip(task.goal.as_bytes(), LONGEST_GOAL));
        let goal = goal.map(|goal| format!(" The task: {goal} Call handoff to see where it stands."));
        let instructions = format!(
            "These tools work in the Pinfold session {}: a container with a private copy of {}. Use them for every \
             command and file, since other tools do not see that copy. Each call spends from a budget and becomes a step \
             that rollback can return to. A refusal names its rule; only a person can change that, so do not try to get \
             round it. A person brings the work home with `pinfold apply`.{}",
            session.name(),
            header.source,
            goal.unwrap_or_default()
        );
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("pinfold", env!("CARGO_PKG_VERSION")))
            .with_instructions(instructions)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::list(&self.settings)))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let work = self.dispatch(&request.name, request.arguments.unwrap_or_default().into());
        // Dropping the work is what kills its call.
        let result = tokio::select! {
            biased;
            result = work => result,
            () = context.ct.cancelled() => Some(Err(Error::new("the request was cancelled"))),
            never = report_progress(&context) => never,
        };
        match result {
            Some(Ok(result)) => Ok(self.results.finish(result).into()),
            Some(Err(error)) => Ok(self.results.fail(error).into()),
            None => Err(ErrorData::invalid_params(format!("there is no tool named {:.100}", request.name), None)),
        }
    }
}

async fn report_progress<T>(context: &RequestContext<RoleServer>) -> T {
    let Some(token) = context.meta.get_progress_token() else { return std::future::pending().await };
    let mut waited = Duration::ZERO;
    loop {
        tokio::time::sleep(PROGRESS_EVERY).await;
        waited += PROGRESS_EVERY;
        let progress = ProgressNotificationParam::new(token.clone(), waited.as_secs_f64());
        let _ = context.peer.notify_progress(progress.with_message(format!("running for {}s", waited.as_secs()))).await;
    }
}
