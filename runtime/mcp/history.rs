//! The tools that look at earlier steps, and go back to them.

use std::collections::VecDeque;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Server, Told};
use crate::error::{Context, Result};
use crate::session::blocking;
use crate::store::patch;
use crate::text::{Text, count, some_of};
use crate::trace::Ending;

pub const PAGE: usize = 24 << 10;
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
    /// How many of the latest steps. The default is 30, and the most 200.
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
pub struct Page {
    pub text: String,
    pub next_offset: Option<usize>,
}

impl Page {
    pub fn of(bytes: &[u8], offset: usize) -> Self {
        let rest = bytes.get(offset..).unwrap_or_default();
        // It ends between two characters.
        let is_boundary = |&end: &usize| rest.get(end).is_none_or(|byte| byte & 0xc0 != 0x80);
        let end = (PAGE..PAGE + 4).find(is_boundary).unwrap_or(PAGE).min(rest.len());
        Self {
            text: String::from_utf8_lossy(&rest[..end]).into_owned(),
            next_offset: (end < rest.len()).then(|| offset + end),
        }
    }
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
    pub async fn diff(&self, diff: Diff) -> Result<Told> {
        let (session, header) = (self.settings.session.clone(), self.settings.header.clone());
        let page = blocking(move || {
            let (from, to) = session.trees(diff.step.map_or(0, |step| step.saturating_sub(1)), diff.step)?;
            let mut changes = session.delivery(&header, from, to)?.changes;
            let within =
                diff.path.as_deref().map(|path| Text::within(header.source.as_path(), path.as_ref())).transpose()?;
            changes
                .retain(|change| within.as_ref().is_none_or(|path| change.path.as_path().starts_with(path.as_path())));
            let text = match diff.names_only {
                true => changes.iter().map(|change| format!("{} {}\n", change.kind().letter(), change.path)).collect(),
                false => patch::for_reading(&session.contents(&header)?, &changes, 16 << 20)
                    .context("cannot make the patch")?,
            };
            Ok::<_, crate::error::Error>(Page::of(text.as_bytes(), diff.offset))
        });
        let page = page.await?;
        let more = page.next_offset.map(|offset| format!("\n[more from offset {offset}]")).unwrap_or_default();
        Ok(Told::new(if page.text.is_empty() { "No changes.".into() } else { page.text.clone() + &more }, page))
    }

    pub async fn history(&self, History { limit, before }: History) -> Result<Told> {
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
            let line = |one: &Listed| {
                format!("{}: {} ({}, {})\n", one.step, one.call, one.ending, count(one.changes, "change"))
            };
            let left = session.standing()?.ledger.left();
            let text = format!("{}Budget left: {left}", steps.iter().map(line).collect::<String>());
            Ok(Told::new(text, StepList { steps, budget_left: left.to_table() }))
        })
        .await
    }

    pub async fn rollback(&self, Rollback { step, undo }: Rollback) -> Result<Told> {
        let (session, options) = (self.settings.session.clone(), self.settings.options);
        let rewound = blocking(move || {
            // A session that a person has stopped is theirs.
            session.connect()?;
            if undo { session.undo(step, &options()) } else { session.rollback(step, &options()) }
        });
        let mut rewound = rewound.await?;
        let paths: Vec<_> = rewound.changes.iter().map(|change| &change.path).collect();
        let text =
            format!("Done, as step {}, with {}. {}", rewound.step, count(paths.len(), "change"), some_of(&paths));
        rewound.changes.truncate(MOST_STEPS);
        Ok(Told::new(text, rewound))
    }
}
