//! What a reviewer should look at first, summed up as the records go by.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::policy::{Denial, DenialKind};
use crate::store::Contents;
use crate::text::{Text, count};
use crate::trace::{Header, Record, Step, TaskEvent};
use crate::workspace::Patterns;

/// Past this many subjects of a kind, the rest are counted together.
const MOST_SUBJECTS: usize = 200;
const MOST_STEPS: usize = 10;
/// What a program says when it meets a protected path's mount.
const COMPLAINTS: [&str; 2] = ["read-only file system", "device or resource busy"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    ForcedApply,
    /// The same rule refused something more than once.
    RepeatedTry,
    Protected,
    Refusal,
    Limit,
    Approval,
    Secret,
    Host,
    Weakened,
    Crash,
    /// A stored session has lost the head that would show a cut back to an earlier stop.
    NoHead,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub subject: String,
    pub detail: String,
    pub count: u64,
    /// The first few.
    pub steps: Vec<u64>,
}

pub struct Findings<'a> {
    found: BTreeMap<Kind, BTreeMap<String, Finding>>,
    last_step: u64,
    protected: Option<(Patterns, &'a Header, &'a Contents)>,
}

impl<'a> Findings<'a> {
    pub fn new(header: Option<&'a Header>, contents: Option<&'a Contents>) -> Self {
        let protected = header.zip(contents).and_then(|(header, contents)| {
            let patterns = Patterns::new(&header.policy.workspace.protect, header.source.as_path()).ok()?;
            (!patterns.is_empty()).then_some((patterns, header, contents))
        });
        Self { found: BTreeMap::new(), last_step: 0, protected }
    }

    pub fn last_step(&self) -> u64 {
        self.last_step
    }

    pub fn add(&mut self, record: &Record) {
        // What happens in a call is recorded before its step.
        let (last, next) = (self.last_step, self.last_step.saturating_add(1));
        match record {
            Record::Step(step) => {
                self.last_step = step.step;
                step.denials.iter().for_each(|denial| self.denied(denial));
                for path in self.complaints(step).unwrap_or_default() {
                    self.note(Kind::Protected, &path, step.step, || "a write failed, going by the output".into());
                }
            }
            Record::JobEnd(end) => end.denials.iter().for_each(|denial| self.denied(denial)),
            Record::Connect(connection) if connection.denial.is_none() => {
                let rule = || connection.rule.as_ref().map(|rule| format!("allowed by {rule}")).unwrap_or_default();
                self.note(Kind::Host, &connection.target.to_string(), next, rule)
            }
            Record::Disconnect(connection) => {
                for name in &connection.secrets {
                    self.note(Kind::Secret, &format!("{name} to {}", connection.target), next, String::new);
                }
            }
            Record::Answer(answered) => self.note(
                Kind::Approval,
                &format!("{}: {}", answered.rules.join(", "), answered.how()),
                next,
                String::new,
            ),
            Record::Task(task) => match &task.event {
                TaskEvent::PlanAnswered { approved, user, .. } => {
                    let answer = if *approved { "yes" } else { "no" };
                    self.note(Kind::Approval, &format!("the plan: {user} said {answer}"), last, String::new)
                }
                TaskEvent::HarnessApproved { user, .. } => {
                    self.note(Kind::Approval, &format!("changes to how tests run: {user} said yes"), last, String::new)
                }
                _ => {}
            },
            Record::Extend(posting) => {
                let subject =
                    format!("{} extended by {}", posting.account, posting.account.show_amount(posting.amount));
                self.note(Kind::Approval, &subject, last, String::new)
            }
            Record::Apply(apply) if apply.forced => {
                let place = apply.branch.as_ref().map_or("the source".into(), |to| format!("the branch {}", to.name));
                let detail = || format!("{}, by uid {}", count(apply.changes.len(), "change"), apply.caller.uid);
                self.note(Kind::ForcedApply, &place, apply.step, detail)
            }
            Record::Start(start) => {
                start.weakened.iter().for_each(|how| self.note(Kind::Weakened, how, last, String::new))
            }
            Record::Stop(stop) if stop.crashed => self.note(Kind::Crash, &stop.reason, last, String::new),
            _ => {}
        }
    }

    pub fn finish(self) -> Vec<Finding> {
        let all = self.found.into_values().flat_map(BTreeMap::into_values);
        let mut findings: Vec<_> = all.filter(|found| found.kind != Kind::RepeatedTry || found.count > 1).collect();
        findings.sort_by_key(|found| (found.kind, found.steps.first().copied()));
        findings
    }

    fn denied(&mut self, denial: &Denial) {
        let kind = match denial.kind {
            DenialKind::Protect => Kind::Protected,
            DenialKind::Limit | DenialKind::Budget => Kind::Limit,
            DenialKind::Command | DenialKind::Network | DenialKind::Path => Kind::Refusal,
        };
        let rule = denial.rule.as_deref();
        let detail = || rule.map_or_else(|| denial.reason.clone(), |rule| format!("{rule}: {}", denial.reason));
        let subject = rule.filter(|_| denial.kind == DenialKind::Budget).unwrap_or(&denial.subject);
        self.note(kind, subject, self.last_step, detail);
        if kind != Kind::Limit {
            // By the rule or the program, so that another spelling is the same try.
            let program = || denial.subject.split(' ').next().and_then(|word| word.rsplit('/').next());
            let thing = (denial.kind == DenialKind::Command).then(|| rule.or_else(program)).flatten();
            self.note(Kind::RepeatedTry, thing.unwrap_or(&denial.subject), self.last_step, String::new);
        }
    }

    /// The kernel refuses a write to a protected path without telling anyone but the program.
    fn complaints(&self, step: &Step) -> Option<Vec<String>> {
        let (patterns, header, contents) = self.protected.as_ref()?;
        let kept = [step.streams.stderr, step.streams.stdout].into_iter().flatten();
        let output: Vec<u8> = kept.filter_map(|stream| contents.store.read(stream.blob).ok()).flatten().collect();
        let output = String::from_utf8_lossy(&output);
        let protected = |word: &str| {
            let path = header.cwd.as_path().join(word);
            let path = Text::from(path.strip_prefix(header.source.as_path()).ok()?);
            let is_meant =
                word.contains(['/', '.']) || patterns.covering(&path, true).is_some_and(|all| all.contains(word));
            (is_meant && path.is_plain_relative() && patterns.cover(&path, true)).then(|| path.to_string())
        };
        let lines = output.lines().filter(|line| COMPLAINTS.iter().any(|text| line.to_lowercase().contains(text)));
        let words = |line| str::split(line, |letter: char| letter.is_whitespace() || "'\"`‘’:,".contains(letter));
        Some(lines.filter_map(|line| words(line).filter(|word| !word.is_empty()).find_map(protected)).collect())
    }

    pub fn note(&mut self, kind: Kind, subject: &str, step: u64, detail: impl FnOnce() -> String) {
        let found = self.found.entry(kind).or_default();
        let is_apart = found.len() < MOST_SUBJECTS || found.contains_key(subject);
        let subject = if is_apart { subject } else { "(others)" };
        let finding = found.entry(subject.into()).or_insert_with(|| {
            let detail = if is_apart { detail() } else { "`pinfold log` has them all".into() };
            Finding { kind, subject: subject.into(), detail, count: 0, steps: Vec::new() }
        });
        finding.count += 1;
        if finding.steps.len() < MOST_STEPS && finding.steps.last() != Some(&step) {
            finding.steps.push(step);
        }
    }
}
