//! `pinfold show`.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::Context;
use super::output::{Out, describe_duration, describe_time, one_line};
use crate::error::Result;
use crate::policy::Size;
use crate::review::Evidence;
use crate::session::Session;
use crate::text::name_of;
use crate::text::{command_line, some_of};
use crate::trace::{Connection, Header, Process, StepView};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "SESSION|BUNDLE")]
    evidence: std::path::PathBuf,
    /// The step's number; 0 is the start [default: the last]
    step: Option<u64>,
}

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    view: &'a StepView,
    stdin: &'a str,
    stdout: &'a str,
    stderr: &'a str,
    /// By the `blob` of each process's `script`.
    scripts: BTreeMap<String, String>,
}

pub fn show(context: &Context, args: Args) -> Result<()> {
    let evidence = Evidence::open(&context.home, &args.evidence, true)?;
    let session = evidence.session();
    match args.step.map_or_else(|| session.standing().map(|standing| standing.step), Ok)? {
        0 if context.json => Out::new().json(&session.header()?),
        0 => show_start(&session.header()?),
        number => show_step(context, session, &session.step(number)?)?,
    }
    Ok(())
}

fn show_start(header: &Header) {
    let mut out = Out::new();
    out.field("step", format_args!("0 of {}, the start", header.session));
    out.field("time", describe_time(&header.created));
    out.field("by", format_args!("{} on {}", header.user, header.host));
    out.field("source", &header.source);
    out.field("commit", header.commit.as_deref().unwrap_or("none"));
    out.field("policy", &header.policy.name);
    out.field("image", &header.image.name);
    header.image.digest.iter().for_each(|digest| out.field("digest", digest));
    header.image.read_only.iter().for_each(|path| out.field("read-only", path));
    header.image.caches.iter().for_each(|path| out.field("cache", path));
    header.left_out.credentials.iter().for_each(|path| out.field("hidden", path));
    header.left_out.skipped.iter().for_each(|path| out.field("left out", path));
}

fn show_step(context: &Context, session: &Session, view: &StepView) -> Result<()> {
    let (step, mut out) = (&view.step, Out::new());
    let [stdin, stdout, stderr] =
        [step.streams.stdin, step.streams.stdout, step.streams.stderr].map(|stream| session.stream(stream));
    let (stdin, stdout, stderr) = (stdin?, stdout?, stderr?);
    let scripts: BTreeMap<_, _> = view
        .processes
        .iter()
        .filter_map(|process| process.script.as_ref())
        .map(|script| (script.blob, &script.path))
        .collect();
    let scripts =
        scripts.into_iter().map(|(blob, path)| Ok((blob, path, session.blob(blob)?))).collect::<Result<Vec<_>>>()?;
    if context.json {
        let text = String::from_utf8_lossy;
        let scripts = scripts.iter().map(|(blob, _, content)| (blob.to_string(), text(content).into_owned())).collect();
        out.json(&Json { view, stdin: &text(&stdin), stdout: &text(&stdout), stderr: &text(&stderr), scripts });
        return Ok(());
    }

    out.field("step", format_args!("{} of {}", step.step, view.session));
    let whole = || view.argv.iter().map(|word| crate::text::quote(word)).collect::<Vec<_>>().join(" ");
    out.field("call", if view.step.tool == crate::policy::Tool::Exec { whole() } else { view.title() });
    view.cwd.iter().for_each(|cwd| out.field("in", cwd));
    view.env.iter().for_each(|variable| out.field("with", variable));
    view.caller.iter().for_each(|caller| {
        out.field("caller", format_args!("uid {}, pid {}, by {}", caller.uid, caller.pid, one_line(&caller.via)))
    });
    out.field("ended", format_args!("{}, {}", describe_time(&view.time), step.ending));
    let (time, cpu) = (describe_duration(step.duration_ms), describe_duration(step.usage.cpu_ms));
    out.field("used", format_args!("{time}, {cpu} of CPU, {} of memory", Size(step.usage.peak_memory)));
    if !step.overlaps.is_empty() {
        out.field(
            "overlapped",
            format_args!("calls {} (this is call {})", some_of(&step.overlaps), step.call.unwrap_or(0)),
        );
    }
    if !view.processes.is_empty() {
        out.line("\nprocesses:");
        show_processes(&mut out, &view.processes);
    }
    if !view.approvals.is_empty() {
        out.line("\napprovals:");
        view.approvals
            .iter()
            .for_each(|answered| out.line(one_line(&format!("  {}: {}", answered.rules.join(", "), answered.how()))));
    }
    if !view.connections.is_empty() {
        out.line("\nconnections:");
        view.connections.iter().for_each(|connection| out.line(one_line(&describe_connection(connection))));
    }
    step.denials.iter().for_each(|denial| out.line(format_args!("\n{denial}")));
    if !step.changes.is_empty() {
        out.line("\nchanges:");
        step.changes.iter().for_each(|change| out.line(format_args!("  {} {}", change.kind.letter(), change.path)));
    }
    let scripts = scripts.into_iter().map(|(_, path, content)| (format!("script {path}"), content));
    for (title, content) in
        scripts.chain([("stdin".into(), stdin), ("stdout".into(), stdout), ("stderr".into(), stderr)])
    {
        if !content.is_empty() {
            out.line(format_args!("\n{title}:"));
            super::output::inert(&content)
                .lines()
                .for_each(|line| out.line(format_args!("  {}", line.replace('\t', "    "))));
        }
    }
    Ok(())
}

fn describe_connection(connection: &Connection) -> String {
    let result = match (&connection.denial, &connection.error) {
        (Some(_), _) => "refused".into(),
        (_, Some(error)) => format!("failed: {error}"),
        _ => format!("sent {}, received {}", Size(connection.sent), Size(connection.received)),
    };
    let by = connection.peer.program.as_ref().map(|program| format!("; {program}")).unwrap_or_default();
    let secrets: String = connection.secrets.iter().map(|name| format!("; with {name}")).collect();
    format!("  {}  {result}  [{}{by}{secrets}]", connection.target, name_of(connection.route))
}

/// As a tree, each exec under the one that started it.
fn show_processes(out: &mut Out, processes: &[Process]) {
    const DEEPEST: usize = 30;
    let mut children: HashMap<Option<u64>, Vec<&Process>> = HashMap::new();
    let known: std::collections::HashSet<_> = processes.iter().map(|process| process.id).collect();
    for process in processes.iter().rev() {
        children.entry(process.parent.filter(|parent| known.contains(parent))).or_default().push(process);
    }
    let mut pending: Vec<_> = children.remove(&None).into_iter().flatten().map(|process| (1, process)).collect();
    while let Some((depth, process)) = pending.pop() {
        let rule = one_line(process.rule.as_deref().unwrap_or("no rule"));
        let indent = "  ".repeat(depth.min(DEEPEST));
        out.line(format_args!(
            "{indent}{}  [{}: {rule}; {}]",
            command_line(&process.argv),
            name_of(process.decision),
            process.exe
        ));
        pending.extend(children.remove(&Some(process.id)).into_iter().flatten().map(|child| (depth + 1, child)));
    }
}
