//! One HTML file that shows sessions. What was recorded is in it as JSON, and the page puts it in as text.

use std::io::{self, Write};

use base64::Engine;
use serde::Serialize;
use serde_json::json;

use super::{Audit, Closure, Demands, Evidence, noise};
use crate::error::{Context, Result};
use crate::session::Session;
use crate::store::{Contents, TreeId, patch};
use crate::text::clipped;
use crate::trace::{Header, Progress, Reader, StepView, Steps};
use crate::workspace::Delivery;

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");
/// The output and diffs of all steps share this, so that a long history still opens at once.
const ALL_TEXT: u64 = 32 << 20;
const TEXT_OF_A_STEP: std::ops::RangeInclusive<u64> = 2 << 10..=256 << 10;
/// Of a step's processes, changes and connections.
const MOST_LISTED: usize = 500;

/// Writes the page, and returns the audit of each session in it.
pub fn report(out: &mut dyn Write, evidence: &[Evidence]) -> Result<Vec<Audit>> {
    let audit = |one: &Evidence| {
        // What jobs have changed so far becomes a step.
        one.session().is_in_use().then(|| one.session().standing());
        one.audit(&Demands::default())
    };
    let audits = evidence.iter().map(audit).collect::<Result<Vec<_>>>()?;
    let steps = audits.iter().fold(1u64, |sum, audit| sum.saturating_add(audit.steps));
    let room = (ALL_TEXT / steps).clamp(*TEXT_OF_A_STEP.start(), *TEXT_OF_A_STEP.end()) as usize;
    let hash = |text: &str| {
        base64::engine::general_purpose::STANDARD.encode(ring::digest::digest(&ring::digest::SHA256, text.as_bytes()))
    };
    let rules = format!("default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'", hash(STYLE), hash(SCRIPT));
    let page = format!(include_str!("page.html"), rules = rules, style = STYLE, script = SCRIPT);
    let (before, after) = page.split_once("<!-- sessions -->").expect("the page has a place for them");
    out.write_all(before.as_bytes()).context("cannot write the report")?;
    for (one, audit) in evidence.iter().zip(&audits) {
        write_session(out, one.session(), audit, room)?;
    }
    out.write_all(after.as_bytes()).and_then(|()| out.flush()).context("cannot write the report").map(|()| audits)
}

/// Two blocks: the steps, which are parsed only when the session is opened, and then the summary.
fn write_session(out: &mut dyn Write, session: &Session, audit: &Audit, room: usize) -> Result<()> {
    let mut write = |markup: &str, json: serde_json::Result<String>| {
        // In JSON this sign can only be inside a string, where the escape means the same.
        write!(out, "{markup}{}", json.context("cannot encode the report")?.replace('<', "\\u003c"))
            .context("cannot write the report")
    };
    let header = session.header().ok();
    // Trees that have not passed the audit are not opened.
    let contents = header.as_ref().filter(|_| audit.closure != Closure::Broken).map(|header| session.contents(header));
    let content = header.as_ref().zip(contents.transpose()?);
    let (mut steps, mut tree) = (Steps::new(Reader::open(&session.trace_path())?), header.as_ref().map(|own| own.tree));
    let mut separator = "<script type=\"application/json\" class=\"steps\">[";
    for view in steps.by_ref().map_while(Result::ok).take_while(|view| view.step.step <= audit.steps) {
        let before = tree.replace(view.step.tree).unwrap_or_default();
        let texts = content.as_ref().map(|(header, contents)| texts(session, header, contents, before, &view, room));
        write(
            std::mem::replace(&mut separator, ","),
            serde_json::to_string(&Shown::new(view, texts.transpose()?.unwrap_or_default())),
        )?;
    }
    let Progress { standing, .. } = steps.progress();
    let delivery =
        content.as_ref().map(|(header, _)| session.delivery(header, header.tree, standing.tree)).transpose()?;
    let diff = content.as_ref().zip(delivery.as_ref()).map(|((_, contents), delivery)| {
        patch::for_reading(contents, &delivery.changes, room).context("cannot make the patch")
    });
    let judged = content.as_ref().filter(|(header, _)| header.task.is_some());
    let summary = json!({
        "audit": audit,
        "created": header.as_ref().map(|header| &header.created),
        "source": header.as_ref().map(|header| &header.source),
        "policy": header.as_ref().map(|header| &header.policy.name),
        "image": header.as_ref().map(|header| &header.image.name),
        "goal": header.as_ref().and_then(|header| Some(&header.task.as_ref()?.goal)),
        "judgement": judged.and_then(|(header, _)| session.judge(header, standing).ok()),
        "budget": standing.ledger.budget.to_table(),
        "meters": standing.meters,
        "changed": delivery.as_ref().map(|delivery| delivery.changes.len()),
        "diff": diff.transpose()?,
    });
    let start = if separator == "," { "" } else { separator };
    write(
        &format!("{start}]</script><script type=\"application/json\" class=\"summary\">"),
        serde_json::to_string(&summary),
    )?;
    out.write_all(b"</script>\n").context("cannot write the report")
}

#[derive(Serialize)]
struct Shown {
    title: String,
    ending: String,
    #[serde(flatten)]
    view: StepView,
    /// Each with its heading.
    texts: Vec<(String, String)>,
    /// How many processes, changes and connections there were.
    totals: [usize; 3],
}

impl Shown {
    fn new(mut view: StepView, texts: Vec<(String, String)>) -> Self {
        let totals = [view.processes.len(), view.step.changes.len(), view.connections.len()];
        let mut listed = 0;
        view.processes.retain_mut(|process| {
            (process.identity, process.needs, listed) = (Vec::new(), Vec::new(), listed + 1);
            listed <= MOST_LISTED || (process.denial.is_some() && listed <= 100 * MOST_LISTED)
        });
        view.step.changes.truncate(MOST_LISTED);
        view.connections.truncate(MOST_LISTED);
        Self { title: view.title(), ending: view.step.ending.to_string(), view, texts, totals }
    }
}

fn texts(
    session: &Session,
    header: &Header,
    contents: &Contents,
    before: TreeId,
    view: &StepView,
    room: usize,
) -> Result<Vec<(String, String)>> {
    let (streams, mut texts) = (view.step.streams, Vec::new());
    let shown = |bytes: Vec<u8>| noise::without_colours(&clipped(&bytes, room / 2));
    let diff = || -> io::Result<_> {
        let Delivery { changes, withheld, .. } = Delivery::between(contents, header, before, view.step.tree)?;
        patch::for_reading(contents, &[changes, withheld].concat(), room)
    };
    texts.push(("Diff".into(), diff().context("cannot make the patch")?));
    for (heading, stream) in [("Input", streams.stdin), ("Output", streams.stdout), ("Errors", streams.stderr)] {
        texts.push((heading.into(), shown(session.stream(stream)?)));
    }
    let scripts = view.processes.iter().filter_map(|process| process.script.as_ref());
    let scripts: std::collections::BTreeMap<_, _> = scripts.map(|script| (script.blob, &script.path)).collect();
    for (blob, path) in scripts.into_iter().take(4) {
        texts.push((format!("Script {path}"), clipped(&session.blob(blob)?, room / 4)));
    }
    texts.retain(|(_, text)| !text.is_empty());
    Ok(texts)
}
