//! `pinfold diff`.

use serde::Serialize;

use super::Context;
use super::output::{Out, note};
use crate::error::{Context as _, Result};
use crate::review::Evidence;
use crate::session::Delivery;
use crate::store::{Change, ChangeKind, Contents, patch};
use crate::text::{Text, count, some_of};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "SESSION|BUNDLE")]
    evidence: std::path::PathBuf,
    /// Only what this step changed
    #[arg(long, value_name = "N", conflicts_with_all = ["from", "to"])]
    step: Option<u64>,
    /// Compare from this step
    #[arg(long, value_name = "N", default_value_t = 0)]
    from: u64,
    /// Compare up to this step [default: the last]
    #[arg(long, value_name = "N")]
    to: Option<u64>,
    /// Count the lines changed in each file
    #[arg(long, conflicts_with = "name_status")]
    stat: bool,
    /// List the files, each with A, M or D
    #[arg(long)]
    name_status: bool,
    /// Include ignored files
    #[arg(long)]
    ignored: bool,
    /// Only these files or folders, relative to the source's root
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<std::path::PathBuf>,
}

#[derive(Serialize)]
struct Counted<'a> {
    path: &'a Text,
    kind: ChangeKind,
    /// Lines. There are none for a binary file.
    added: Option<u32>,
    removed: Option<u32>,
}

pub fn diff(context: &Context, args: Args) -> Result<()> {
    let evidence = Evidence::open(&context.home, &args.evidence, true)?;
    let session = evidence.session();
    let (from, to) =
        session.trees(args.step.map_or(args.from, |step| step.saturating_sub(1)), args.step.or(args.to))?;
    let header = session.header()?;
    let contents = session.contents(&header)?;
    let Delivery { mut changes, mut ignored, mut withheld } = session.delivery(&header, from, to)?;
    let paths =
        args.paths.iter().map(|path| Text::within(header.source.as_path(), path)).collect::<Result<Vec<_>>>()?;
    for list in [&mut changes, &mut ignored, &mut withheld].into_iter().filter(|_| !paths.is_empty()) {
        list.retain(|change| paths.iter().any(|path| change.path.as_path().starts_with(path.as_path())));
    }
    if args.ignored {
        changes.append(&mut ignored);
        changes.sort_by(|a, b| a.path.components().cmp(b.path.components()));
    }

    let mut out = Out::new();
    if context.json {
        let (session, changes) = (session.name().as_str(), counted(&contents, &changes)?);
        out.json(&serde_json::json!({ "session": session, "changes": changes, "ignored": ignored.len(), "withheld": withheld.len() }));
        return Ok(());
    }
    if args.name_status {
        changes.iter().for_each(|change| {
            out.line(format_args!("{}\t{}", change.kind().letter(), patch::quoted("", &change.path)))
        });
    } else if args.stat {
        stat(&mut out, &counted(&contents, &changes)?);
    } else {
        changes
            .iter()
            .try_for_each(|change| patch::write(&mut out, &contents, change))
            .context("cannot make the patch")?;
    }
    drop(out);
    if !ignored.is_empty() {
        note(format_args!("left out {} to ignored files; --ignored shows them", count(ignored.len(), "change")));
    }
    if !withheld.is_empty() {
        let paths: Vec<_> = withheld.iter().map(|change| &change.path).collect();
        note(format_args!(
            "left out {} to hidden, excluded or protected files: {}",
            count(paths.len(), "change"),
            some_of(&paths)
        ));
    }
    Ok(())
}

fn counted<'a>(contents: &Contents, changes: &'a [Change]) -> Result<Vec<Counted<'a>>> {
    let count = |change: &'a Change| {
        let (added, removed) = patch::line_counts(contents, change).context("cannot count the changed lines")?.unzip();
        Ok(Counted { path: &change.path, kind: change.kind(), added, removed })
    };
    changes.iter().map(count).collect()
}

fn stat(out: &mut Out, changes: &[Counted]) {
    let rows = changes.iter().map(|change| {
        let lines =
            change.added.zip(change.removed).map_or("binary".into(), |(added, removed)| format!("+{added} -{removed}"));
        vec![format!(" {}", change.path), format!("| {lines}")]
    });
    out.table(&rows.collect::<Vec<_>>());
    let total = |lines: fn(&Counted) -> Option<u32>| changes.iter().filter_map(lines).map(|lines| lines as usize).sum();
    let (added, removed) =
        (count(total(|change| change.added), "insertion"), count(total(|change| change.removed), "deletion"));
    if !changes.is_empty() {
        out.line(format_args!(" {} changed, {added}(+), {removed}(-)", count(changes.len(), "file")));
    }
}
