//! `pinfold replay`.

use std::path::PathBuf;

use super::output::{Out, one_line};
use super::{Context, DECLINED, start};
use crate::error::Result;
use crate::policy::Policy;
use crate::review::{self, Evidence, Likeness, Replay, ReplayOptions, Replayed};
use crate::session::StartOptions;
use crate::text::{count, name_of};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "SESSION|BUNDLE")]
    evidence: PathBuf,
    /// Use this policy in place of the recorded one
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<String>,
    /// Run nothing, and list what the policy would have decided differently
    #[arg(long, requires = "policy", conflicts_with_all = ["until", "strict"])]
    decisions: bool,
    /// Stop after this step, and leave the session running
    #[arg(long, value_name = "N")]
    until: Option<u64>,
    /// A name for the session that is left running
    #[arg(long, value_name = "NAME", requires = "until")]
    name: Option<String>,
    /// Count differences in ignored files, such as build outputs
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    place: start::PlaceArgs,
}

pub fn replay(context: &Context, args: Args) -> Result<u8> {
    let options = StartOptions { policy: args.policy.clone().unwrap_or_default(), ..start::spawning_options() };
    let policy = args.policy.as_ref().map(|_| options.load_policy(None)).transpose()?;
    let evidence = Evidence::open(&context.home, &args.evidence, !args.decisions)?;
    if let Some(policy) = policy.as_ref().filter(|_| args.decisions) {
        return decisions(context, &evidence, policy);
    }
    let name = args.name.map(|name| name.parse()).transpose()?;
    let start = StartOptions { name, ..args.place.options(options) };
    let mut replay = Replay::start(
        &context.home,
        &evidence,
        ReplayOptions { policy, until: args.until, strict: args.strict },
        start,
    )?;
    let (mut steps, mut tally) = (Vec::new(), [0; 4]);
    for replayed in &mut replay {
        let replayed = replayed?;
        tally[replayed.result as usize] += 1;
        if context.json { steps.push(replayed) } else { print(&replayed) }
    }
    let ([same, noise, skipped, diverged], live) = (tally, replay.live_session().map(|live| live.name().as_str()));
    let mut out = Out::new();
    if context.json {
        let session = evidence.session().name().as_str();
        out.json(&serde_json::json!({ "session": session, "diverged": diverged > 0, "steps": steps, "live": live }));
    } else {
        out.line(format_args!(
            "{same} the same, {noise} the same but for noise, {skipped} skipped, {diverged} diverged"
        ));
        (same + noise + diverged == 0).then(|| out.line("nothing could be compared"));
        live.iter().for_each(|name| out.line(format_args!("the session {name} is running there")));
    }
    Ok(if diverged == 0 { 0 } else { DECLINED })
}

fn print(replayed: &Replayed) {
    let mut out = Out::new();
    out.line(format_args!("{:>4}  {:<9} {}", replayed.step, name_of(replayed.result), replayed.call));
    let notes = replayed.reason.into_iter().chain(replayed.noise.iter().map(String::as_str));
    notes.for_each(|note| out.line(format_args!("{:16}{}", "", one_line(note))));
    for difference in replayed.differences.iter().filter(|_| replayed.result == Likeness::Diverged) {
        out.line(format_args!("{:16}{}, recorded (-) and now (+):", "", difference.what));
        difference.diff.lines().for_each(|line| out.line(format_args!("{:18}{line}", "")));
    }
}

fn decisions(context: &Context, evidence: &Evidence, policy: &Policy) -> Result<u8> {
    let (mut out, mut all, mut total) = (Out::new(), Vec::new(), 0);
    review::decisions(&context.home, evidence, policy, |found| {
        total += 1;
        if context.json {
            return all.push(found);
        }
        let (was, now, rule) = (name_of(found.was), name_of(found.now), found.rule.as_deref().unwrap_or("no rule"));
        out.line(one_line(&format!("{:>4}  {was} -> {now}  {}  ({rule})", found.step, found.subject)));
    })?;
    if context.json {
        out.json(&serde_json::json!({ "session": evidence.session().name().as_str(), "differences": all }));
    } else {
        out.line(format_args!("{} would change under {}", count(total, "decision"), policy.name));
    }
    Ok(if total == 0 { 0 } else { DECLINED })
}
