//! The list of tools, and which function answers each.

use std::sync::Arc;

use rmcp::model::{Tool, ToolAnnotations};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::calls::{EditFile, Exec, ReadFile, WriteFile};
use super::history::{Diff, History, Rollback, StepList};
use super::jobs::{JobOutput, KillJob};
use super::ran::Ran;
use super::results::{Page, ReadMore, Structured, ToolResult};
use super::{Server, Settings};
use crate::contract::Planning;
use crate::error::{Context, Result};
use crate::session::Rewound;
use crate::task::verbs::{Note, Recheck, Verb, Verify, Words};

type Object = serde_json::Map<String, Value>;

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Reads,
    /// It can be taken back, or only adds to the record.
    Writes,
    Runs,
}

pub fn list(settings: &Settings) -> Vec<Tool> {
    use Effect::{Reads, Runs, Writes};
    let (shell, seconds) = (&settings.shell, settings.patience.as_secs());
    let exec = format!(
        "Run a command with `{shell} -c` in the sandbox. Each call has a new shell; files and background processes stay. \
         One that takes over {seconds}s goes on as a job, for job_output to wait for. Long output comes as its head and tail."
    );
    let mut tools = vec![
        tool::<Exec, Ran>("exec", Runs, &exec),
        tool::<ReadFile, Ran>("read_file", Reads, "Read a text file, or some of its lines."),
        tool::<WriteFile, Ran>("write_file", Writes, "Write a whole file, making its folders if need be."),
        tool::<EditFile, Ran>(
            "edit_file",
            Writes,
            "Replace text in a file. It must be there exactly once, unless `all` is set.",
        ),
        tool::<JobOutput, Ran>(
            "job_output",
            Reads,
            "Wait for a job to end. With an offset, such as 0, page through what a job or a command has printed, without \
             waiting. It costs no budget.",
        ),
        tool::<KillJob, Object>("kill_job", Writes, "End every process of a job."),
        tool::<Diff, Page>("diff", Reads, "Show the changes since the start, or those of one step."),
        tool::<History, StepList>("history", Reads, "List the latest steps, and what is left of the budget."),
        tool::<ReadMore, Page>("read_more", Reads, "Page through what a result left out, when its hint says so."),
        tool::<Rollback, Rewound>(
            "rollback",
            Writes,
            "Make the files as they were after a step. Later steps can be returned to.",
        ),
        tool::<Verify, Object>(
            "verify",
            Writes,
            "Run the task's checks on the work so far, in a new container. Only this decides that it is done.",
        ),
        tool::<Note, Object>(
            "note",
            Writes,
            "Keep a decision, a failed attempt, a blocker or a next step for whoever comes next.",
        ),
        tool::<Recheck, Object>("handoff", Reads, "Show the task's goal, notes, changes, checks and budget."),
        tool::<Words, Object>("block", Writes, "Stop the session until a person has looked at it. Say what is needed."),
    ];
    tools.retain(|tool| settings.header.task.is_some() || !["verify", "handoff", "block"].contains(&&*tool.name));
    if wants_plan(settings) {
        tools.push(tool::<Words, Object>(
            "submit_plan",
            Writes,
            "Submit a plan. The files are read-only until a person has approved one.",
        ));
    }
    tools[0].annotations =
        tools[0].annotations.take().map(|hints| hints.open_world(settings.header.policy.has_network()));
    tools
}

fn wants_plan(settings: &Settings) -> bool {
    settings.header.task.as_ref().is_some_and(|task| task.plan == Planning::Approved)
}

fn tool<In: JsonSchema, Out: JsonSchema>(name: &'static str, effect: Effect, description: &str) -> Tool {
    let hints =
        ToolAnnotations::new().read_only(effect == Effect::Reads).destructive(effect == Effect::Runs).open_world(false);
    Tool::new(name, description.to_owned(), schema::<In>())
        .with_raw_output_schema(schema::<Structured<Out>>())
        .with_annotations(hints)
}

/// With no references, which some clients can't follow.
fn schema<T: JsonSchema>() -> Arc<Object> {
    let settings =
        schemars::generate::SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    // Formats such as `uint64` are not JSON Schema's, and clients warn of each.
    let plain = |schema: &mut schemars::Schema| drop(schema.remove("format"));
    let mut schema = settings
        .with_transform(schemars::transform::RecursiveTransform(plain))
        .into_generator()
        .into_root_schema_for::<T>();
    schema.remove("title");
    std::mem::take(schema.ensure_object()).into()
}

impl Server {
    /// `None` if there is no such tool.
    pub async fn dispatch(&self, name: &str, arguments: Value) -> Option<Result<ToolResult>> {
        fn read<T: DeserializeOwned>(arguments: Value) -> Result<T> {
            serde_json::from_value(arguments).context("the arguments are wrong")
        }
        let result = async {
            Ok(Some(match name {
                "exec" => self.exec(read(arguments)?).await?,
                "read_file" => self.read_file(read(arguments)?).await?,
                "write_file" => self.write_file(read(arguments)?).await?,
                "edit_file" => self.edit_file(read(arguments)?).await?,
                "job_output" => self.job_output(read(arguments)?).await?,
                "kill_job" => self.kill_job(read(arguments)?).await?,
                "diff" => self.diff(read(arguments)?).await?,
                "history" => self.history(read(arguments)?).await?,
                "read_more" => self.results.read_more(read(arguments)?)?,
                "rollback" => self.rollback(read(arguments)?).await?,
                "verify" => self.check(Verb::Verify(read(arguments)?)).await?,
                "handoff" => self.check(Verb::Handoff(read(arguments)?)).await?,
                "note" => self.record(Verb::Note(read(arguments)?)).await?,
                "block" => {
                    let blocked = self.record(Verb::Block(read(arguments)?)).await?;
                    blocked.hint("the session has stopped until a person resumes it")
                }
                "submit_plan" if wants_plan(&self.settings) => self.record(Verb::Plan(read(arguments)?)).await?,
                _ => return Ok(None),
            }))
        };
        result.await.transpose()
    }
}
