//! The tools that look at earlier steps, and go back to them.

use std::collections::VecDeque;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::results::{PAGE, Page, ToolResult};
use super::{Server, size};
use crate::error::{Context, Result};
use crate::session::{Delivery, blocking};
use crate::store::patch;
use crate::text::{Text, count, some_of};
use crate::trace::Ending;

const MOST_STEPS: usize = 200;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    /// Only what this step changed.
    step: Option<u64>,
    /// Only this file or folder, from the root of the project.
    path: Option<String>,
    /// List the files, without their lines.
    #[serde(default)]
    names_only: bool,
    /// The `next_offset` of the last page.
    #[serde(default)]
    offset: usize,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct History {
    /// How many of the latest steps. The default is 30, and the most 200, or as many as fit.
    limit: Option<usize>,
    /// Only steps before this one.
    before: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// 0 is the start.
    step: u64,
    /// Take back this step alone, and keep the later ones.
    #[serde(default)]
    undo: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct StepList {
    steps: VecDeque<Listed>,
    budget_left: serde_json::Value,
}

#[derive(Serialize, JsonSchema)]
struct Listed {
    step: u64,
    call: String,
    #[serde(flatten)]
    ending: Ending,
    changes: usize,
}

impl Server {
    pub async fn diff(&self, diff: Diff) -> Result<ToolResult> {
        let (session, header) = (self.settings.session.clone(), self.settings.header.clone());
        blocking(move || {
            let (from, to) = session.trees(diff.step.map_or(0, |step| step.saturating_sub(1)), diff.step)?;
            let Delivery { mut changes, mut ignored, .. } = session.delivery(&header, from, to)?;
            if let Some(path) = &diff.path {
                let path = Text::within(header.source.as_path(), path.as_ref())?;
                changes.retain(|change| change.path.as_path().starts_with(path.as_path()));
                ignored.retain(|change| change.path.as_path().starts_with(path.as_path()));
            }
            let text = if diff.names_only {
                changes.iter().map(|change| format!("{} {}\n", change.kind().letter(), change.path)).collect()
            } else {
                patch::for_reading(&session.contents(&header)?, &changes, 16 << 20).context("cannot make the patch")?
            };
            let mut summary = format!("{} in all", count(changes.len(), "change"));
            if !ignored.is_empty() {
                summary += &format!(", and {} in ignored files, which no diff shows", ignored.len());
            }
            Ok(Page::of(text.as_bytes(), diff.offset).result().hint(summary))
        })
        .await
    }

    pub async fn history(&self, History { limit, before }: History) -> Result<ToolResult> {
        let (session, limit) = (self.settings.session.clone(), limit.unwrap_or(30).min(MOST_STEPS));
        blocking(move || {
            let mut steps = VecDeque::new();
            for view in session.steps()? {
                let view = view?;
                if before.is_none_or(|before| view.step.step < before) {
                    let (step, ending, changes) = (view.step.step, view.step.ending, view.step.changes.len());
                    steps.push_back(Listed { step, call: view.title(), ending, changes });
                    steps.drain(..steps.len().saturating_sub(limit));
                }
            }
            // The oldest make way, since `before` leads back to them.
            let mut room = PAGE;
            let fits = |listed: &&Listed| {
                room = room.saturating_sub(size::of_json(&serde_json::json!(listed)) + 2);
                room > 0
            };
            let fitting = steps.iter().rev().take_while(fits).count();
            steps.drain(..steps.len() - fitting);
            let mut hints = Vec::new();
            if let Some(first) = steps.front().filter(|first| first.step > 1) {
                hints.push(format!("there are earlier steps: call again with before {}", first.step));
            }
            let line = |one: &Listed| {
                format!("{}: {} ({}, {})\n", one.step, one.call, one.ending, count(one.changes, "change"))
            };
            let left = session.standing()?.ledger.left();
            let text = format!("{}Budget left: {left}", steps.iter().map(line).collect::<String>());
            Ok(ToolResult { hints, ..ToolResult::new(text, StepList { steps, budget_left: left.to_table() }) })
        })
        .await
    }

    pub async fn rollback(&self, Rollback { step, undo }: Rollback) -> Result<ToolResult> {
        let (session, options) = (self.settings.session.clone(), self.settings.options);
        let rewound = blocking(move || {
            // A session that a person has stopped is theirs.
            session.connect()?;
            if undo { session.undo(step, &options()) } else { session.rollback(step, &options()) }
        });
        let rewound = rewound.await?;
        let paths: Vec<_> = rewound.changes.iter().map(|change| &change.path).collect();
        let text =
            format!("Done, as step {}, with {}. {}", rewound.step, count(paths.len(), "change"), some_of(&paths));
        let mut hints = rewound.warnings.clone();
        if !rewound.restarted.is_empty() {
            hints.push(format!("restarted the task's services: {}", some_of(&rewound.restarted)));
        }
        if !rewound.what.kept.is_empty() {
            hints.push(format!("later steps changed these too, so they were kept: {}", some_of(&rewound.what.kept)));
        }
        Ok(ToolResult { hints, ..ToolResult::new(text, rewound) })
    }
}
