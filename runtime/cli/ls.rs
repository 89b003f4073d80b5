//! `pinfold ls`.

use super::Context;
use super::output::{Out, describe_time, note, one_line};
use crate::error::Result;
use crate::policy::Size;
use crate::session::Status;
use crate::text::name_of;

#[derive(clap::Args)]
pub struct Args {
    /// Only sessions with this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = super::pair)]
    label: Vec<(String, String)>,
}

#[derive(serde::Serialize)]
struct Listed {
    #[serde(flatten)]
    status: Status,
    /// Its own files and what it has stored, apart from the base that it shares.
    disk_bytes: u64,
}

pub fn ls(context: &Context, args: Args) -> Result<()> {
    // One damaged session must not hide the others.
    let readable = context.home.sessions().into_iter().filter_map(|session| {
        session
            .status()
            .map(|status| Status { session: session.reference(), ..status })
            .and_then(|status| Ok(Listed { status, disk_bytes: session.disk_bytes()? }))
            .inspect_err(|error| note(format_args!("cannot read {}: {error}", session.name())))
            .ok()
    });
    let mut sessions: Vec<_> = readable
        .filter(|Listed { status, .. }| args.label.iter().all(|(key, value)| status.labels.get(key) == Some(value)))
        .collect();
    sessions.sort_by(|a, b| a.status.created.cmp(&b.status.created));
    if context.json {
        Out::new().json(&sessions);
        return Ok(());
    }
    let rows = sessions.into_iter().map(|Listed { status, disk_bytes }| {
        let labels: Vec<_> = status.labels.iter().map(|(key, value)| one_line(&format!("{key}={value}"))).collect();
        vec![
            status.session,
            status.away.map_or(name_of(status.state), |_| "in a pod".into()),
            status.step.to_string(),
            Size(disk_bytes).to_string(),
            describe_time(&status.created),
            status.source.to_string(),
            labels.join(" "),
        ]
    });
    let heading = ["SESSION", "STATE", "STEPS", "DISK", "STARTED", "SOURCE", "LABELS"].map(String::from).into();
    Out::new().table(&[heading].into_iter().chain(rows).collect::<Vec<_>>());
    Ok(())
}
