//! What a session spends in a pod. The pod reports it, so that it can be charged here if the pod's trace is lost.

use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use super::Session;
use super::launch::caller;
use crate::error::{Context, Result};
use crate::policy::{Account, Amounts};
use crate::store::Id;
use crate::text::quote;
use crate::trace::{Meters, Posting, Progress, Reader, Record, Standing, TaskEvent, TaskRecord};

/// How often a pod reports.
pub const REPORT_EVERY: Duration = Duration::from_secs(1);
/// How old a report may be when it arrives.
const REPORT_DELAY: Duration = Duration::from_secs(2);
/// For a supervisor that has been killed to end.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// Totals since the session began, so that charging one report twice changes nothing.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Spending {
    spent: Amounts,
    meters: Meters,
    /// The attempts that were followed by another. The last may have failed only because the pod was being removed.
    attempts: usize,
    /// Whether the pod can spend no more.
    pub is_final: bool,
}

/// Follows a session's trace, in its pod.
pub struct SpendingReader<'a> {
    session: &'a Session,
    reader: Reader,
    progress: Progress,
    attempts: usize,
    /// The trace has the clocks only every few seconds, so the supervisor is asked.
    live: Meters,
}

impl<'a> SpendingReader<'a> {
    pub fn open(session: &'a Session) -> Result<Self> {
        let reader = Reader::open(&session.trace_path())?;
        Ok(Self { session, reader, progress: Progress::default(), attempts: 0, live: Meters::default() })
    }

    pub fn read(&mut self) -> Result<Spending> {
        self.ask_supervisor();
        self.read_trace()
    }

    /// Ends the supervisor, if it is still running. It records each call and counted command before that runs, so
    /// the trace then has them all.
    pub fn finish(mut self) -> Result<Spending> {
        if let Some(pid) = self.ask_supervisor() {
            // It may have ended by itself just now.
            let _ = crate::sys::process::signal(pid as i32, libc::SIGKILL);
        }
        let began = Instant::now();
        while self.session.is_in_use() && began.elapsed() < EXIT_TIMEOUT {
            std::thread::sleep(Duration::from_millis(2));
        }
        let is_final = !self.session.is_in_use();
        Ok(Spending { is_final, ..self.read_trace()? })
    }

    /// Notes its clocks and returns its pid, if it is running.
    fn ask_supervisor(&mut self) -> Option<u32> {
        let live = self.session.try_connect()?.standing(false).ok()?;
        self.live = live.standing.meters;
        Some(live.pid)
    }

    fn read_trace(&mut self) -> Result<Spending> {
        for line in &mut self.reader {
            let record = line?.record;
            if matches!(&record, Record::Call(call) if call.tool == crate::policy::Tool::Agent) {
                self.attempts = self.progress.standing.task.attempts.len();
            }
            self.progress.apply(&record);
        }
        let standing = &self.progress.standing;
        Ok(Spending {
            spent: standing.ledger.spent.clone(),
            meters: later(standing.meters, self.live),
            attempts: self.attempts,
            is_final: false,
        })
    }
}

/// `meters`, with each clock moved forward to that of `other`.
fn later(meters: Meters, other: Meters) -> Meters {
    Meters { wall_ms: meters.wall_ms.max(other.wall_ms), cpu_ms: meters.cpu_ms.max(other.cpu_ms), ..meters }
}

/// The last that this machine heard from a pod.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Report {
    pub spending: Spending,
    pub heard: SystemTime,
}

/// What a lost pod is charged.
pub(super) struct Charges {
    /// For the trace. The last is a note.
    pub records: Vec<Record>,
    pub note: String,
}

impl Report {
    /// Without a final report, the pod is charged the most that it can have spent: the time that has passed, on each
    /// of its `cpus`, and all that was left of each count. `None` if there is nothing to charge.
    pub fn charges(&self, session: &Session, standing: &Standing, cpus: f64) -> Option<Charges> {
        let (ledger, spending) = (&standing.ledger, &self.spending);
        let mut reported = spending.spent.clone();
        reported.0.extend([(Account::Wall, spending.meters.wall_ms), (Account::Cpu, spending.meters.cpu_ms)]);
        let unheard_ms = (self.heard.elapsed().unwrap_or_default() + REPORT_DELAY).as_millis() as u64;

        let (mut charged, mut assumed) = (Amounts::default(), Vec::new());
        for account in reported.0.keys().chain(ledger.budget.0.keys()).collect::<std::collections::BTreeSet<_>>() {
            // These count failures in a row and on one workspace, and the pod's workspace has gone.
            if matches!(account, Account::Failures | Account::Repeats) {
                continue;
            }
            let known = reported.of(account).max(ledger.spent.of(account));
            let left = ledger.budget.of(account).saturating_sub(known);
            let unknown = match account {
                _ if spending.is_final => 0,
                Account::Wall => left.min(unheard_ms),
                Account::Cpu => left.min(unheard_ms.saturating_mul(cpus.ceil() as u64)),
                _ => left,
            };
            let amount = known + unknown - ledger.spent.of(account);
            if amount > 0 {
                charged.0.insert(account.clone(), amount);
            }
            if unknown > 0 {
                assumed.push(quote(format!("{account}={}", account.show_amount(unknown)).as_bytes()).to_string());
            }
        }

        let caller = caller("kubernetes");
        let task_record = |event| Record::Task(TaskRecord { caller: caller.clone(), event });
        let mut records = vec![Record::Meters(Meters {
            wall_ms: standing.meters.wall_ms + charged.of(&Account::Wall),
            cpu_ms: standing.meters.cpu_ms + charged.of(&Account::Cpu),
            ..standing.meters
        })];
        for (account, &amount) in charged.0.iter().filter(|(account, _)| !account.is_time()) {
            let posting = Posting { account: account.clone(), amount, caller: Some(caller.clone()), call: None };
            records.push(Record::Charge(posting));
        }
        let attempts = standing.task.attempts.len()..spending.attempts;
        if charged.0.is_empty() && attempts.is_empty() {
            return None;
        }
        let mut note = format!("the session is charged for the pod whose trace was lost: {charged}");
        if !attempts.is_empty() {
            note += &format!(", attempts {}", attempts.len());
        }
        // Each has a failure of its own, so that the next attempt, which starts afresh, is not taken for a repeat.
        records.extend(
            attempts.map(|number| {
                task_record(TaskEvent::Attempted { failure: Some(Id::of_value(&number)), rejected: None })
            }),
        );
        if !assumed.is_empty() {
            note += &format!(
                ". The pod's last report did not arrive, so that is the most it can have spent; \
                 `pinfold extend {} {}` gives back what it is not known to have spent",
                session.name,
                assumed.join(" ")
            );
        }
        records.push(task_record(TaskEvent::Note { kind: "attempt".into(), text: note.clone() }));
        Some(Charges { records, note })
    }
}

impl Session {
    /// The file that names the session's Job has the report on a second line, so that both go in one act.
    pub(super) fn note_job(&self, job: &str, report: Option<&Report>) -> Result<()> {
        let (path, draft) = (self.away_path(), self.folder().join("away.new"));
        let write = || {
            let mut text = format!("{job}\n");
            if let Some(report) = report {
                text += &serde_json::to_string(report)?;
            }
            std::fs::create_dir_all(path.with_file_name(""))?;
            std::fs::write(&draft, text)?;
            std::fs::rename(&draft, &path)
        };
        write().context("cannot note the Job")
    }

    /// `None` if no pod has been told to begin.
    pub(super) fn last_report(&self) -> Result<Option<Report>> {
        let text = std::fs::read_to_string(self.away_path()).context("cannot read what the pod has spent")?;
        let Some(line) = text.lines().nth(1) else { return Ok(None) };
        // A damaged report says nothing, so the pod may have spent anything.
        let unknown = || Report { spending: Spending::default(), heard: SystemTime::UNIX_EPOCH };
        Ok(Some(serde_json::from_str(line).unwrap_or_else(|_| unknown())))
    }
}
