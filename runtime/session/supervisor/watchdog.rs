//! Holds the limits and budgets that the kernel does not, and notices when the kernel has held one.
//! It sleeps while the session has no processes, and looks more often the nearer a limit is.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::job::{Job, Pressure};
use super::state::Supervisor;
use crate::guest::protocol::{Survey, Wanted};
use crate::policy::{Account, Denial, DenialKind, Tool};
use crate::text::command_line;
use crate::trace::{Ending, Enforcer, Outcome, Record};

pub const SHORTEST_SLEEP: Duration = Duration::from_millis(10);
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// Bytes a second that a session is assumed able to fill, of memory or of disk.
const FASTEST_FILL: f64 = 8e9;
/// How much of the clocks a crash can lose while processes run.
const METERS_EVERY: Duration = Duration::from_secs(5);

pub fn sleep_for(bytes_left: u64) -> Duration {
    Duration::from_secs_f64(bytes_left as f64 / FASTEST_FILL).clamp(SHORTEST_SLEEP, LONGEST_SLEEP)
}

impl Supervisor {
    pub async fn watch_processes(self: Rc<Self>) {
        let mut last_meters = Instant::now();
        let watches_memory = self.is_held_by("memory", Enforcer::Watchdog);
        let (mut memory, mut kills) = (0, 0);
        loop {
            if self.until_busy().await {
                (memory, kills) = (0, self.container.cgroups.memory_kills());
            }
            let limit = self.policy().limits.memory.0;
            let meters_cpu = self.ledger(|ledger| ledger.left_of(&Account::Cpu).is_some())
                && self.container.cgroups.cpu_time().is_none();
            let nap = if watches_memory { sleep_for(limit.saturating_sub(memory)) } else { LONGEST_SLEEP };
            sleep(nap.min(self.time_left().max(Duration::from_millis(1)))).await;
            if let Ok(mut workspace) = self.workspace.try_lock() {
                workspace.drain_events();
            }
            if watches_memory || meters_cpu || self.is_held_by("processes", Enforcer::Rlimit) {
                let survey = self
                    .survey(Wanted {
                        memory_over: watches_memory.then_some(limit),
                        files: watches_memory,
                        ..Wanted::default()
                    })
                    .await;
                memory = survey.memory;
                self.note_crowding(&survey);
                if memory > limit {
                    self.free_memory(&survey, limit);
                }
            }
            // The kernel does not say whose process it killed, but if one call has run alone there is no doubt whom to tell.
            let has_killed = std::mem::replace(&mut kills, self.container.cgroups.memory_kills()) < kills;
            let open: Vec<_> = self.open.borrow().calls().filter_map(|call| self.job(call)).collect();
            if let (true, [only]) = (has_killed, &open[..])
                && kills > only.before.memory_kills
                && self.is_alone(only)
            {
                self.cut(only, Outcome::OverLimit, Some(self.out_of_memory()));
            }
            self.enforce_clocks();
            self.announce_budgets();
            if last_meters.elapsed() >= METERS_EVERY && self.is_running() {
                last_meters = Instant::now();
                let has_clock =
                    self.ledger(|ledger| ledger.left_of(&Account::Wall).or(ledger.left_of(&Account::Cpu)).is_some());
                if has_clock {
                    self.record(Record::Meters(self.meters()));
                }
            }
        }
    }

    pub fn pressure(&self) -> Pressure {
        let cgroups = &self.container.cgroups;
        Pressure { memory_kills: cgroups.memory_kills(), refused_forks: cgroups.refused_forks() + self.crowded.get() }
    }

    /// How a call has ended, given the limits that the session met while it ran.
    pub async fn judge_limits(&self, job: &Job) -> Ending {
        let ending = job.ending();
        if !matches!(ending.outcome, Outcome::Exited | Outcome::Signaled | Outcome::TimedOut) {
            return ending;
        }
        if ending.failed() && self.is_held_by("processes", Enforcer::Rlimit) {
            self.note_crowding(&self.survey(Wanted::default()).await);
        }
        let (before, now, is_alone) = (job.before, self.pressure(), self.is_alone(job));
        let is_disk_over = (self.disk.poll() == 0 || self.disk.is_overrun()) && self.check_disk().await;
        // A shell passes on the signal that a file past the limit brings as its exit status.
        let wrote_too_much = ending.exit_code == Some(128 + libc::SIGXFSZ)
            || (ending.failed() && job.denials.any(DenialKind::Limit, "disk"));
        let met = [
            (now.memory_kills > before.memory_kills, ending.failed() || is_alone, self.out_of_memory()),
            (now.refused_forks > before.refused_forks, ending.failed(), self.out_of_processes()),
            (is_disk_over || wrote_too_much, true, self.out_of_disk()),
        ];
        let mut is_over = false;
        for (_, decides, denial) in met.into_iter().filter(|(was_met, ..)| *was_met) {
            is_over |= decides;
            if !job.denials.any(DenialKind::Limit, &denial.subject) {
                job.denials.add_own(denial);
            }
        }
        if !is_over || ending.outcome == Outcome::TimedOut {
            return ending;
        }
        self.cut(job, Outcome::OverLimit, None);
        self.until_finished(job).await;
        if ending.failed() {
            Ending { outcome: Outcome::OverLimit, ..ending }
        } else {
            Ending::imposed(Outcome::OverLimit)
        }
    }

    pub fn out_of_processes(&self) -> Denial {
        let (limit, name) = (self.policy().limits.processes, &self.session.name);
        Denial::limit("processes", format!("the session reached its limit of {limit} processes and threads"))
            .hint(format!("end some jobs (`pinfold jobs {name}`), or raise `processes` under [limits] in a policy"))
    }

    fn out_of_memory(&self) -> Denial {
        Denial::limit("memory", format!("the session went past its memory limit of {}", self.policy().limits.memory))
    }

    fn is_alone(&self, job: &Job) -> bool {
        job.tool != Tool::Agent
            && self.open.borrow().overlaps(job.call).is_empty()
            && self.jobs.borrow().keys().all(|&other| other == job.call || Some(other) == job.agent)
    }

    /// Returns whether it had to wait.
    pub async fn until_busy(&self) -> bool {
        let is_idle = self.jobs.borrow().is_empty();
        let _ = self.jobs.subscribe().wait_for(|jobs| !jobs.is_empty()).await;
        is_idle
    }

    pub fn is_held_by(&self, limit: &str, enforcer: Enforcer) -> bool {
        self.container.enforcement.get(limit) == Some(&enforcer)
    }

    fn note_crowding(&self, survey: &Survey) {
        if self.is_held_by("processes", Enforcer::Rlimit) && survey.threads >= self.policy().limits.processes {
            self.crowded.set(self.crowded.get() + 1);
        }
    }

    /// Ends the call that holds the most, unless those that are ending already will free enough.
    fn free_memory(&self, survey: &Survey, limit: u64) {
        let mut by_call = BTreeMap::<_, u64>::new();
        for process in &survey.processes {
            let total =
                by_call.entry(if self.job(process.call).is_some() { process.call } else { process.job }).or_default();
            *total = total.saturating_add(process.memory);
        }
        let holders = by_call.into_iter().filter_map(|(call, memory)| Some((self.job(call)?, memory)));
        let (ending, running): (Vec<_>, Vec<_>) = holders.partition(|(job, _)| job.state.borrow().cut.is_some());
        let mut remaining = survey.memory;
        for (job, memory) in ending {
            // One that has timed out has no more time to tidy up.
            self.cut(&job, Outcome::OverLimit, None);
            remaining = remaining.saturating_sub(memory);
        }
        if remaining > limit
            && let Some((job, _)) = running.into_iter().max_by_key(|&(_, memory)| memory)
        {
            self.cut(&job, Outcome::OverLimit, Some(self.out_of_memory()));
        }
    }

    /// The soonest that the wall or the CPU budget could run out.
    fn time_left(&self) -> Duration {
        let cpus = self.policy().limits.cpus.ceil() as u64;
        let left = self.ledger(|ledger| {
            ledger
                .left_of(&Account::Wall)
                .into_iter()
                .chain(ledger.left_of(&Account::Cpu).map(|left| left / cpus))
                .min()
        });
        left.map_or(Duration::MAX, Duration::from_millis)
    }

    fn enforce_clocks(&self) {
        for job in self.all_jobs() {
            let denial = self.ledger(|ledger| {
                // An agent spends its counters without making calls, so it is not left to reach its next one.
                let binds = |account: &Account| {
                    matches!(account, Account::Wall | Account::Cpu)
                        || (job.tool == Tool::Agent && matches!(account, Account::Counter(_)))
                };
                let spent =
                    ledger.budget.0.keys().find(|account| binds(account) && ledger.left_of(account) == Some(0))?;
                Some(ledger.denial(spent, command_line(&job.argv), self.session.name.as_str()))
            });
            if denial.is_some() {
                self.cut(&job, Outcome::OverBudget, denial);
            }
        }
    }
}
