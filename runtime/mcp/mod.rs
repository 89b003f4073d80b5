//! An MCP server on standard input and output, for one session. The model gets calls and history, and
//! no way to change the policy or the budget, to approve or to apply.

mod calls;
mod config;
mod history;
mod jobs;
mod tools;

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};

pub use config::{McpClient, client_config};

use crate::error::{Context, Error, Result};
use crate::session::{Session, StartOptions};
use crate::task::verbs::Said;
use crate::trace::{CallId, Header};

const PROGRESS_EVERY: Duration = Duration::from_secs(2);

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
    /// The checks that `verify` and `handoff` have begun. Each tool has one round at a time.
    checks: [tokio::sync::Mutex<Option<tokio::task::JoinHandle<Result<Said>>>>; 2],
}

/// One answer, for the model to read and for a program to parse.
struct Told {
    text: String,
    json: serde_json::Value,
    is_error: bool,
}

impl Told {
    fn new(text: String, json: impl serde::Serialize) -> Self {
        Self { text, json: serde_json::json!(json), is_error: false }
    }
}

/// Returns when the client has gone.
pub fn serve(settings: Settings) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start the event loop")?;
    let server = Server { settings, calls: Mutex::default(), checks: Default::default() };
    let served = runtime.block_on(async {
        match server.serve(rmcp::transport::io::stdio_pipes()).await {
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
        let goal =
            header.task.as_ref().map(|task| format!(" The task: {} Call handoff to see where it stands.", task.goal));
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
        let told = tokio::select! {
            biased;
            told = work => told,
            () = context.ct.cancelled() => Some(Err(Error::new("the request was cancelled"))),
            never = report_progress(&context) => never,
        };
        let told =
            told.ok_or_else(|| ErrorData::invalid_params(format!("there is no tool named {}", request.name), None))?;
        let result = match told {
            Ok(Told { text, json, is_error }) => {
                let mut result = CallToolResult::success(vec![ContentBlock::text(text)]);
                (result.structured_content, result.is_error) = (Some(json), Some(is_error));
                result
            }
            Err(Error { message, hint, .. }) => CallToolResult::error(vec![ContentBlock::text(
                message + &hint.map(|hint| format!("\nhint: {hint}")).unwrap_or_default(),
            )]),
        };
        Ok(result.into())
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
