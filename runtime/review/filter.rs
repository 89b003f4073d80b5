//! Picks steps by what they did.

use crate::error::{Context, Result};
use crate::policy::{Decision, DenialKind, Tool, glob_matches};
use crate::text::Text;
use crate::trace::{Header, Process, StepView};
use crate::workspace::Patterns;

/// A step must pass each test that is set.
#[derive(Default)]
pub struct StepFilter {
    /// A glob for the name or the path of a program that it started, or tried to.
    pub program: Option<String>,
    /// A pattern, as in a `.gitignore`, for a file that it changed or made a file call on.
    pub path: Option<String>,
    /// A glob for a host, with or without its port.
    pub host: Option<String>,
    pub decision: Option<Decision>,
    /// Times as records have them, which sort as text.
    pub since: Option<String>,
    pub until: Option<String>,
}

impl StepFilter {
    /// The test for the steps of one session.
    pub fn within<'a>(&'a self, header: &'a Header) -> Result<impl Fn(&StepView) -> bool + 'a> {
        let source = header.source.as_path();
        let paths = self.path.as_ref().map(|path| Patterns::new(std::slice::from_ref(path), source));
        let paths = paths.transpose().context("cannot use the pattern")?;
        Ok(move |view: &StepView| {
            let named = || {
                let path =
                    view.argv.first().filter(|_| matches!(view.step.tool, Tool::Read | Tool::Write | Tool::Edit))?;
                Some(Text::from(view.cwd.as_ref()?.as_path().join(path.as_path()).strip_prefix(source).ok()?))
            };
            let touches = |paths: &Patterns| {
                let changed = view.step.changes.iter().map(|change| &change.path);
                changed.chain(&named()).any(|path| path.is_plain_relative() && paths.cover(path, false))
            };
            self.since.as_ref().is_none_or(|since| view.time >= *since)
                && self.until.as_ref().is_none_or(|until| view.time <= *until)
                && paths.as_ref().is_none_or(touches)
                && self.passes_deeds(view)
        })
    }

    /// With a program or a host, the decision must be about that.
    fn passes_deeds(&self, view: &StepView) -> bool {
        let is_decided = |decision| self.decision.is_none_or(|wanted| wanted == decision);
        let is_refused = |denied| is_decided(if denied { Decision::Deny } else { Decision::Allow });
        let fits = |process: &Process| {
            is_refused(process.denial.is_some()) || (process.approval.is_some() && is_decided(Decision::Ask))
        };
        let starts = |glob: &String| {
            view.processes.iter().filter(|process| fits(process)).any(|process| {
                let paths = [&process.exe].into_iter().chain(process.argv.first()).chain(&process.interpreter);
                let mut names = paths.flat_map(|path| [&path[..], path.file_name()]);
                names.any(|name| glob_matches(glob, &String::from_utf8_lossy(name)))
            })
        };
        let reaches = |glob: &String| {
            let connections = view.connections.iter().filter(|connection| is_refused(connection.denial.is_some()));
            let mut names = connections.flat_map(|made| [made.target.host.clone(), made.target.to_string()]);
            names.any(|name| glob_matches(&glob.to_lowercase(), &name))
        };
        if self.program.is_some() || self.host.is_some() {
            return self.program.as_ref().is_none_or(starts) && self.host.as_ref().is_none_or(reaches);
        }
        is_refused(view.step.denials.iter().any(|denial| denial.kind != DenialKind::Limit))
            || (!view.approvals.is_empty() && is_decided(Decision::Ask))
    }
}
