//! `pinfold status`.

use super::Context;
use super::output::{Out, describe_time, one_line};
use crate::error::Result;
use crate::text::name_of;
use crate::text::some_of;

#[derive(clap::Args)]
pub struct Args {
    session: String,
}

pub fn status(context: &Context, args: Args) -> Result<()> {
    let (status, mut out) = (context.home.session(&args.session)?.status()?, Out::new());
    if context.json {
        out.json(&status);
        return Ok(());
    }
    out.field("session", &status.session);
    out.field("state", status.away.map_or(name_of(status.state), |job| format!("with the Job {job}")));
    out.field("started", describe_time(&status.created));
    out.field(
        "source",
        format_args!(
            "{}{}",
            status.source,
            status.commit.map(|commit| format!(" at {commit:.12}")).unwrap_or_default()
        ),
    );
    out.field("policy", &status.policy);
    if let Some(backend) = status.backend {
        out.field("container", format_args!("{backend}, {} image, {} view", status.image, name_of(status.view)));
    }
    status.ceilings.iter().for_each(|ceiling| out.field("ceiling", ceiling));
    status.published.iter().for_each(|published| {
        out.field("published", format_args!("port {} at 127.0.0.1:{}", published.port, published.host_port))
    });
    out.field("steps", status.step);
    out.field("jobs", status.jobs);
    status.labels.iter().for_each(|(key, value)| out.field("label", one_line(&format!("{key}={value}"))));
    if !status.hidden.is_empty() {
        out.field("hidden", some_of(&status.hidden));
    }
    if status.scanning {
        out.field("note", "out of inotify watches, so each call costs a scan; `pinfold doctor` says how to add more");
    }

    let limits = status.limits;
    let values = [
        ("memory", limits.memory.to_string()),
        ("cpus", limits.cpus.to_string()),
        ("processes", limits.processes.to_string()),
        ("disk", limits.disk.to_string()),
        ("timeout", limits.timeout.to_string()),
        ("output", limits.output.to_string()),
    ];
    let mut rows = vec![["LIMIT", "VALUE", "HELD BY"].map(String::from).into()];
    rows.extend(values.map(|(key, value)| vec![key.into(), value, name_of(status.enforcement.get(key))]));
    rows.extend([["", "", ""], ["BUDGET", "LEFT", "OF"]].map(|row| row.map(String::from).into()));
    let budgets = status.budget.0.iter();
    rows.extend(budgets.map(|(account, &most)| {
        vec![account.to_string(), account.show_amount(status.budget_left.of(account)), account.show_amount(most)]
    }));
    out.line("");
    out.table(&rows);
    Ok(())
}
