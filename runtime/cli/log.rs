//! `pinfold log`.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::Context;
use super::output::{Out, describe_duration, describe_time, note, one_line};
use crate::error::{Error, Result};
use crate::policy::{Decision, DenialKind, Span};
use crate::review::{Evidence, StepFilter};
use crate::text::count;
use crate::trace::StepView;

const FOLLOW_EVERY: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// [default: every session]
    #[arg(value_name = "SESSION|BUNDLE")]
    evidence: Vec<PathBuf>,
    /// Every session, oldest first
    #[arg(long, short, conflicts_with = "evidence")]
    all: bool,
    /// Only steps that started this program, or tried to. It may be a glob
    #[arg(long, value_name = "NAME")]
    program: Option<String>,
    /// Only steps that changed this file, or made a file call on it. It may be a pattern, as in a .gitignore
    #[arg(long, value_name = "PATH", value_parser = crate::policy::pattern)]
    path: Option<String>,
    /// Only steps that connected to this host, or tried to. It may be a glob
    #[arg(long, value_name = "HOST")]
    host: Option<String>,
    /// Only steps in which something was refused or asked about, or nothing was refused
    #[arg(long, value_name = "deny|ask|allow", value_parser = decision)]
    decision: Option<Decision>,
    /// Only steps that ended after this: a time ago such as 2h, or a date or time in UTC
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<String>,
    /// Only steps that ended before this
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<String>,
    /// Go on printing steps until the sessions stop
    #[arg(long, short)]
    follow: bool,
}

fn decision(text: &str) -> Result<Decision, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "expected deny, ask or allow")
}

fn moment(text: &str) -> Result<String, &'static str> {
    let written =
        ["", ":00", " 00:00:00"].iter().find_map(|rest| humantime::parse_rfc3339_weak(&format!("{text}{rest}")).ok());
    let ago = || Some(SystemTime::now().checked_sub(text.parse::<Span>().ok()?.0)?.max(SystemTime::UNIX_EPOCH));
    let time = written
        .or_else(ago)
        .ok_or("expected a time ago such as 2h, or a time such as 2027-01-31 or 2027-01-31T09:30")?;
    Ok(humantime::format_rfc3339_micros(time).to_string())
}

pub fn log(context: &Context, args: Args) -> Result<()> {
    let Args { evidence, program, path, host, decision, since, until, follow, .. } = args;
    let (filter, is_one) = (StepFilter { program, path, host, decision, since, until }, evidence.len() == 1);
    let mut all = evidence.iter().map(|one| Evidence::open(&context.home, one, false)).collect::<Result<Vec<_>>>()?;
    if all.is_empty() {
        all.extend(context.home.sessions().into_iter().map(Evidence::Stored));
        all.sort_by_cached_key(|one| one.session().header().map(|header| header.created).ok());
    }
    let width = all.iter().map(|one| one.session().name().as_str().len() + 2).max().filter(|_| !is_one).unwrap_or(0);
    let (mut out, mut followed, mut unread) = (Out::new(), Vec::new(), 0);
    let mut print = |header: &_, steps: &mut crate::trace::Steps| {
        let is_wanted = filter.within(header)?;
        for view in steps {
            match view? {
                view if !is_wanted(&view) => {}
                view if context.json => out.json(&view),
                view => print_step(&mut out, &view, width),
            }
        }
        follow.then(|| out.flush());
        Ok(())
    };
    for session in all.iter().map(Evidence::session) {
        let is_followed = follow && session.is_in_use();
        let printed = session.header().and_then(|header| {
            let mut steps = session.steps()?;
            print(&header, &mut steps).map(|()| followed.extend(is_followed.then_some((session, header, steps))))
        });
        // One damaged session must not hide the others.
        match printed {
            Err(error) if !is_one => {
                unread += 1;
                note(error);
            }
            printed => printed?,
        }
    }
    while !followed.is_empty() {
        std::thread::sleep(FOLLOW_EVERY);
        for (session, header, mut steps) in std::mem::take(&mut followed) {
            let is_running = session.is_in_use();
            print(&header, &mut steps)?;
            followed.extend(is_running.then_some((session, header, steps)));
        }
    }
    if unread == 0 { Ok(()) } else { Err(Error::declined(format!("{} could not be read", count(unread, "session")))) }
}

/// `width` is that of the session's name, if it is shown.
fn print_step(out: &mut Out, view: &StepView, width: usize) {
    let step = &view.step;
    let changes = if step.changes.is_empty() { String::new() } else { count(step.changes.len(), "change") };
    out.line(format_args!(
        "{:<width$.width$}{:>4}  {}  {:<11} {:>7}  {changes:<12}  {}",
        one_line(&view.session),
        step.step,
        describe_time(&view.time),
        step.ending,
        describe_duration(step.duration_ms),
        view.title(),
    ));
    for denial in &step.denials {
        let what = if denial.kind == DenialKind::Limit {
            denial.reason.clone()
        } else {
            format!("refused: {}", denial.subject)
        };
        out.line(format_args!(
            "        {}",
            one_line(&format!("{what} ({})", denial.rule.as_deref().unwrap_or("no rule allows it")))
        ));
    }
}
