//! What a tool answers with: complete, bounded, and the same in both of its forms.
//!
//! A client shows the model only one form. Claude Code and Codex show the structured content, except that Claude Code
//! shows the text of an error. So every hint goes in both, and each must fit by itself.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write;
use std::sync::Mutex;

use rmcp::model::{CallToolResult, ContentBlock};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::size;
use crate::error::{Error, Result};

/// Of either form. Codex cuts the middle out of more than 12,000 bytes, unless it knows the model to take more.
pub const LARGEST: usize = 11_800;
/// Of a file, a patch or a stream. The rest is for the other fields, and the hints.
pub const PAGE: usize = LARGEST - 2_400;
/// Of both streams of a command, which also has changes and denials to tell of.
pub const STREAMS: usize = LARGEST - 3_800;
const HINTS: usize = 1_200;
/// For the totals, and the hint that says how to get the rest.
const CUT_NOTICE: usize = 400;

/// Tools cut these to [`PAGE`] or [`STREAMS`] themselves, and say how to go on.
const PAGED_FIELDS: [&str; 3] = ["stdout", "stderr", "text"];
/// More of these would crowd the model's context, even where they fit.
const MOST_ITEMS: [(&str, usize); 2] = [("changes", 50), ("denials", MOST_DENIALS)];
pub const MOST_DENIALS: usize = 5;
/// These lists end with their newest items, which are the ones to keep.
const NEWEST_LAST: [&str; 2] = ["notes", "steps"];
/// How many results that were cut can still be read.
const MOST_KEPT: usize = 16;

pub struct ToolResult {
    pub text: String,
    pub json: Value,
    /// What the model should know or do next, most important first.
    pub hints: Vec<String>,
    pub is_error: bool,
}

impl ToolResult {
    pub fn new(text: impl Into<String>, json: impl Serialize) -> Self {
        Self { text: text.into(), json: serde_json::json!(json), hints: Vec::new(), is_error: false }
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hints.push(hint.into());
        self
    }
}

/// A tool's own fields, and those that any result can have.
#[derive(Serialize, JsonSchema)]
pub struct Structured<T> {
    #[serde(flatten)]
    fields: T,
    /// What to know or do next.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    hints: Vec<String>,
    /// The full length of each list that was cut.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    totals: BTreeMap<String, usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct Page {
    pub text: String,
    pub next_offset: Option<usize>,
}

impl Page {
    pub fn of(bytes: &[u8], offset: usize) -> Self {
        let rest = bytes.get(offset..).unwrap_or_default();
        let end = size::head(rest, PAGE);
        Self {
            text: String::from_utf8_lossy(&rest[..end]).into_owned(),
            next_offset: (end < rest.len()).then(|| offset + end),
        }
    }

    pub fn result(self) -> ToolResult {
        let hints = self.next_offset.map(more_from).into_iter().collect();
        ToolResult { hints, ..ToolResult::new(self.text.clone(), self) }
    }
}

pub fn more_from(offset: usize) -> String {
    format!("there is more: call again with offset {offset}")
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadMore {
    /// The number that the hint gave.
    result: u64,
    /// The `next_offset` of the last page.
    #[serde(default)]
    offset: usize,
}

/// Cuts results to size, and keeps the whole of the latest that it has cut, by number.
#[derive(Default)]
pub struct Results(Mutex<VecDeque<(u64, String)>>);

impl Results {
    pub fn finish(&self, result: ToolResult) -> CallToolResult {
        let ToolResult { mut text, json, hints, is_error } = result;
        let share = HINTS / hints.len().max(1);
        let mut hints: Vec<_> = hints.iter().map(|hint| size::clip(hint.as_bytes(), share.max(HINTS / 3))).collect();
        let hints_size = size::of_json(&hints.clone().into());
        let whole = if let Value::Object(fields) = json { fields } else { Map::new() };
        let fields = cut(&whole, LARGEST.saturating_sub(hints_size + CUT_NOTICE));

        let (mut totals, mut left_out) = (BTreeMap::new(), String::new());
        for (key, value) in whole.iter().filter(|(key, value)| fields.get(*key) != Some(value)) {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            if value.is_array() {
                totals.insert(key.clone(), items.len());
            }
            let _ = writeln!(left_out, "{key}:");
            for item in items {
                let _ = writeln!(left_out, "{}", item.as_str().map_or_else(|| item.to_string(), String::from));
            }
        }
        if !left_out.is_empty() {
            hints.push(self.keep(left_out));
        }

        let lines: String = hints.iter().map(|hint| format!("\n[{hint}]")).collect();
        text = size::clip(text.as_bytes(), LARGEST.saturating_sub(size::of_text(lines.as_bytes()))) + &lines;
        let mut finished = CallToolResult::success(vec![ContentBlock::text(text)]);
        finished.structured_content = Some(serde_json::json!(Structured { fields, hints, totals }));
        finished.is_error = Some(is_error);
        finished
    }

    /// It has no structured content, so every client shows its text.
    pub fn fail(&self, Error { message, hint, conflicts, .. }: Error) -> CallToolResult {
        let mut text = size::clip(message.as_bytes(), PAGE);
        if let Some(hint) = hint {
            text += &format!("\nhint: {}", size::clip(hint.as_bytes(), HINTS));
        }
        if !size::fits(message.as_bytes(), PAGE) || !conflicts.is_empty() {
            let paths: String = conflicts.iter().map(|path| format!("\n{path}")).collect();
            text += &format!("\n[{}]", self.keep(message + &paths));
        }
        CallToolResult::error(vec![ContentBlock::text(text)])
    }

    pub fn read_more(&self, ReadMore { result, offset }: ReadMore) -> Result<ToolResult> {
        let kept = self.0.lock().expect("no panic while locked");
        let Some((_, whole)) = kept.iter().find(|(number, _)| *number == result) else {
            return Err(Error::new(format!("there is no result {result}; only the last {MOST_KEPT} are kept")));
        };
        Ok(Page::of(whole.as_bytes(), offset).result())
    }

    /// Returns the hint that leads to it.
    fn keep(&self, whole: String) -> String {
        let mut kept = self.0.lock().expect("no panic while locked");
        let number = kept.back().map_or(1, |(last, _)| last + 1);
        if kept.len() == MOST_KEPT {
            kept.pop_front();
        }
        kept.push_back((number, whole));
        format!("some of this was left out: read_more with result {number} has it all, and costs no budget")
    }
}

fn cut(whole: &Map<String, Value>, mut room: usize) -> Map<String, Value> {
    let (mut paged, mut others) = (Map::new(), Map::new());
    for (key, value) in whole {
        let most = MOST_ITEMS.iter().find(|(name, _)| name == key).map_or(usize::MAX, |(_, most)| *most);
        let value = match value {
            Value::Array(items) => items.iter().take(most).cloned().collect(),
            _ => value.clone(),
        };
        let part = if PAGED_FIELDS.contains(&key.as_str()) { &mut paged } else { &mut others };
        part.insert(key.clone(), value);
    }
    room = room.saturating_sub(size::of_json(&paged.clone().into()));
    reverse_newest_last(&mut others);
    let mut fields = size::shrink_fields(&others, room);
    reverse_newest_last(&mut fields);
    fields.extend(paged);
    fields
}

fn reverse_newest_last(fields: &mut Map<String, Value>) {
    for key in NEWEST_LAST {
        if let Some(Value::Array(items)) = fields.get_mut(key) {
            items.reverse();
        }
    }
}
