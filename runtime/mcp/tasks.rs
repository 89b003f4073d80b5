//! The tools that ask about a task.

use serde_json::{Value, json};

use super::results::{LARGEST, ToolResult};
use super::{Server, size};
use crate::error::{Context, Result};
use crate::session::blocking;
use crate::task::verbs::{Said, Verb, Verify};

impl Server {
    /// For a verb that only adds to the record.
    pub async fn record(&self, verb: Verb) -> Result<ToolResult> {
        let Said { text, json, .. } = self.carry_out(verb).await?;
        let done = ToolResult::new("Done.", json);
        Ok(if text.is_empty() { done } else { done.hint(text) })
    }

    /// Checks that outlast the wait go on, and the same tool picks them up.
    pub async fn check(&self, verb: Verb) -> Result<ToolResult> {
        let is_verify = matches!(verb, Verb::Verify(_));
        let (tool, checks) = if is_verify { ("verify", &self.verifying) } else { ("handoff", &self.handing_off) };
        let (session, options) = (self.settings.session.clone(), self.settings.options);
        let waited = tokio::time::timeout(self.settings.patience, async {
            let mut work = checks.lock().await;
            let is_picked_up = work.is_some();
            let said = work
                .get_or_insert_with(|| tokio::task::spawn_blocking(move || verb.carry_out(&session, &options())))
                .await;
            *work = None;
            (said, is_picked_up)
        });
        let Ok((said, is_picked_up)) = waited.await else {
            let running = ToolResult::new("The checks are still running.", json!({ "running": true }));
            return Ok(running.hint(format!("call {tool} again to wait for the checks")));
        };
        let mut said = said.context("the task's tool failed")??;
        // The work may have changed since those checks began.
        if is_picked_up && is_verify {
            said = self.carry_out(Verb::Verify(Verify { status: true })).await?;
        }
        Ok(report(said))
    }

    async fn carry_out(&self, verb: Verb) -> Result<Said> {
        let (session, options) = (self.settings.session.clone(), self.settings.options);
        blocking(move || verb.carry_out(&session, &options())).await
    }
}

/// Puts what is still to be done where a cut will spare it.
fn report(Said { text, mut json, .. }: Said) -> ToolResult {
    if size::of_json(&json) > LARGEST / 2
        && let Some(Value::Array(checks)) = json.get_mut("checks")
    {
        checks.sort_by_key(|check| check["result"] == "passed");
    }
    let mut hints = Vec::new();
    if let Some(features) = json["features"].as_array().filter(|features| !features.is_empty()) {
        let passing = features.iter().filter(|feature| feature["passes"] == true).count();
        hints.push(format!("{passing} of {} features pass", features.len()));
        if let Some(next) = features.iter().find(|feature| feature["passes"] != true).cloned() {
            json["first_open_feature"] = next;
        }
    }
    ToolResult { hints, ..ToolResult::new(text, json) }
}
