//! `pinfold batch`.

use std::collections::BTreeMap;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Mutex;

use super::output::{Out, one_line};
use super::{Context, DECLINED, start};
use crate::error::{Context as _, Result};
use crate::session::StartOptions;
use crate::task::verbs::quoted;
use crate::task::{Batch, Outcome};
use crate::text::Text;
use crate::text::name_of;
use crate::trace::Verdict;

const RESULTS: [Verdict; 4] = [Verdict::Passed, Verdict::Failed, Verdict::Blocked, Verdict::Unverified];
const MOST_ROWS: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    /// A file of tasks
    file: PathBuf,
    /// How many tasks run at once [default: the number of CPUs]
    #[arg(short, long, value_name = "N")]
    jobs: Option<std::num::NonZero<usize>>,
    /// Merge the tasks that passed into the source, if their checks pass together too
    #[arg(long)]
    apply: bool,
    /// Write a JUnit report too
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Where the tasks run
    #[arg(long, default_value = "local", value_parser = ["local", "kubernetes"])]
    on: String,
    #[command(flatten)]
    place: start::PlaceArgs,
    #[command(flatten)]
    cluster: super::cluster::Args,
}

/// On standard error: a line for each task that has ended, and on a terminal, a table of those that are running.
#[derive(Default)]
struct Progress {
    running: BTreeMap<String, String>,
    done: usize,
    drawn: usize,
}

pub fn batch(context: &Context, args: Args) -> Result<u8> {
    let (is_local, image) = (args.on == "local", args.place.options(start::spawning_options()).image);
    // The cluster pulls the worker's image. What is later run here gets it only if it is here already.
    let is_here =
        |name: &String| context.home.images().and_then(|images| images.stored(name)).is_ok_and(|found| found.is_some());
    let own_image = image.clone().filter(|name| is_local || is_here(name));
    let options = || StartOptions { image: own_image.clone(), ..args.place.options(start::spawning_options()) };
    let mut batch = Batch::load(&context.home, &args.file, &options)?;
    let cluster = args.cluster.connect(&context.home, is_local, image)?;
    batch.elsewhere = cluster.as_deref();
    let junit = args
        .junit
        .map(|path| std::fs::File::create(&path).with_context(|| format!("cannot write {}", Text::from(path))))
        .transpose()?;
    let (jobs, progress) =
        (args.jobs.or(std::thread::available_parallelism().ok()).map_or(1, Into::into), Mutex::<Progress>::default());
    let mut outcomes = batch.run(jobs, &|outcome, doing| {
        progress.lock().expect("no panic while locked").show(outcome, doing, batch.tasks.len())
    });
    args.apply.then(|| batch.apply(&mut outcomes)).transpose()?;
    junit
        .map(|mut file| file.write_all(as_junit(&outcomes).as_bytes()))
        .transpose()
        .context("cannot write the JUnit report")?;
    let passed = outcomes.iter().all(|outcome| outcome.result == Verdict::Passed && (outcome.applied || !args.apply));
    if context.json {
        Out::new().json(&serde_json::json!({ "passed": passed, "tasks": outcomes }))
    } else {
        report(&outcomes)
    }
    Ok(if passed { 0 } else { DECLINED })
}

impl Progress {
    fn show(&mut self, outcome: &Outcome, doing: Option<&str>, total: usize) {
        let mut text = "\x1b[A\x1b[2K".repeat(self.drawn);
        match doing {
            Some(doing) => drop(self.running.insert(outcome.id.clone(), doing.into())),
            None => {
                self.running.remove(&outcome.id);
                self.done += 1;
                text += &format!("[{}/{total}] {}: {}\n", self.done, outcome.id, name_of(outcome.result));
            }
        }
        if std::io::stderr().is_terminal() {
            self.drawn = self.running.len().min(MOST_ROWS);
            text.extend(self.running.iter().take(MOST_ROWS).map(|(id, doing)| format!("  {id:<32.32} {doing}\n")));
        }
        let _ = std::io::stderr().write_all(text.as_bytes());
    }
}

fn report(outcomes: &[Outcome]) {
    let (mut out, mut totals) = (Out::new(), Vec::new());
    for result in RESULTS {
        let group: Vec<_> = outcomes.iter().filter(|outcome| outcome.result == result).collect();
        totals.push(format!("{} {}", group.len(), name_of(result)));
        for outcome in group {
            let session = outcome
                .session
                .as_ref()
                .filter(|session| **session != outcome.id)
                .map(|session| format!("session {session}"));
            let marks = [
                (outcome.attempts > 1).then(|| format!("{} attempts", outcome.attempts)),
                session,
                outcome.earlier.then(|| "in an earlier run".into()),
                outcome.applied.then(|| "applied".into()),
            ];
            out.line(format_args!(
                "{:<12}{}{}",
                name_of(result),
                outcome.id,
                marks.iter().flatten().map(|mark| format!(", {mark}")).collect::<String>()
            ));
            let output = quoted(outcome.agent_output.as_deref().unwrap_or_default());
            for line in outcome.reasons.iter().flat_map(|reason| reason.lines()).chain(output.lines()) {
                out.line(format_args!("{:14}{line}", ""));
            }
        }
    }
    out.line(totals.join(", "));
}

fn as_junit(outcomes: &[Outcome]) -> String {
    let escape = |text: &str| {
        one_line(text)
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('"', "&quot;")
            .replace(['\u{fffe}', '\u{ffff}'], "")
    };
    let case = |outcome: &Outcome| {
        let element = match outcome.result {
            Verdict::Passed => None,
            Verdict::Failed => Some("failure"),
            Verdict::Blocked => Some("error"),
            Verdict::Unverified => Some("skipped"),
        };
        let problem = element
            .map(|element| format!("<{element} message=\"{}\"/>", escape(&outcome.reasons.join("; "))))
            .unwrap_or_default();
        format!(
            "  <testcase classname=\"pinfold\" name=\"{}\" time=\"{}\">{problem}</testcase>\n",
            escape(&outcome.id),
            outcome.seconds
        )
    };
    let [_, failures, errors, skipped] =
        RESULTS.map(|result| outcomes.iter().filter(|outcome| outcome.result == result).count());
    let counts =
        format!("tests=\"{}\" failures=\"{failures}\" errors=\"{errors}\" skipped=\"{skipped}\"", outcomes.len());
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuite name=\"pinfold\" {counts}>\n{}</testsuite>\n",
        outcomes.iter().map(case).collect::<String>()
    )
}
