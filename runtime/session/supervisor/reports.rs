//! Acts on what the guest reports. Nothing in a report is taken on trust.

use std::rc::Rc;

use super::guest::Askers;
use super::state::{Phase, Supervisor, blocking};
use crate::error::{Context, Error, Result};
use crate::guest::protocol::{Order, Question, Report, Ruling};
use crate::policy::{Account, Denial, DenialKind};
use crate::text::Text;
use crate::trace::{Asked, CallId, Ending, Outcome, Posting, Process, Record};
use crate::workspace::Room;

/// Past this many, reading every file again is cheaper than remembering which were linked.
pub const MOST_LINKED: usize = 200_000;

impl Supervisor {
    /// Runs until the guest has gone.
    pub async fn hear_guest(self: Rc<Self>) {
        let heard: Result<()> = async {
            while let Some((report, bytes)) = self.guest.receive().await.context("cannot understand the guest")? {
                self.act_on(report, bytes)?;
            }
            let or_engine =
                if self.header.backend == crate::trace::Backend::Docker { ", or its engine stopped" } else { "" };
            Err(Error::new(format!("the container has ended: its first process was killed{or_engine}")))
        }
        .await;
        // Not in the condition, where the borrow would last into `fail`, which writes the phase.
        let is_stopped = matches!(*self.phase.borrow(), Phase::Stopped(_));
        if let (Err(error), false) = (heard, is_stopped) {
            self.fail(error);
        }
        let state = &self.guest_state;
        state.has_gone.set(true);
        drop((state.survey.take(), state.pause.take(), state.peer.take(), state.socket.take()));
        self.all_jobs().iter().for_each(|job| job.give_up());
    }

    fn act_on(self: &Rc<Self>, report: Report, bytes: Vec<u8>) -> Result<()> {
        let job = |call| {
            self.job(call).ok_or_else(|| Error::new(format!("the guest spoke of call {call}, which is not running")))
        };
        self.guest_state.reports.update(|count| count + 1);
        match report {
            Report::Alive => {}
            Report::Started { call } => {
                let [stdin, stdout, stderr] =
                    [(); 3].map(|()| self.guest.take_fd().context("cannot take a command's streams"));
                let streams = [stdin?, stdout?, stderr?];
                job(call)?.state.send_modify(|state| state.streams = Some(streams));
            }
            Report::NotStarted { call, error, out_of_processes } => {
                let job = job(call)?;
                if out_of_processes {
                    self.cut(&job, Outcome::OverLimit, Some(self.out_of_processes()));
                }
                job.state.send_modify(|state| (state.not_started, state.finished) = (Some(error), true));
            }
            Report::Process(process) => self.record_process(*process, bytes),
            Report::Ask { question, call, about } => self.answer(question, call, about),
            Report::Linking(path) => {
                let mut linked = self.linked.borrow_mut();
                if linked.len() <= MOST_LINKED && path.is_plain_relative() {
                    linked.insert(path);
                }
            }
            Report::Exited { call, ending, usage, leftovers, all_cpu_ms } => {
                self.clocks.cpu_ms.set(self.clocks.cpu_ms.get().max(all_cpu_ms));
                // Any other outcome is the supervisor's to give.
                let ending = ending.signal.map_or(Ending::exited(ending.exit_code.unwrap_or(1)), Ending::signaled);
                job(call)?
                    .state
                    .send_modify(|state| (state.exit, state.finished) = (Some((ending, usage)), !leftovers));
            }
            Report::Finished { call } => job(call)?.state.send_modify(|state| state.finished = true),
            Report::Paused(are_still) => tell(&self.guest_state.pause, are_still),
            Report::Owner(peer) => tell(&self.guest_state.peer, peer),
            Report::Socket(is_made) => {
                tell(&self.guest_state.socket, is_made.then(|| self.guest.take_fd().ok()).flatten())
            }
            Report::Refused { call, denial } => {
                self.note_activity(Some(call));
                self.note_denial(Some(call), 1, denial);
            }
            Report::Survey(survey) => {
                self.clocks.cpu_ms.set(self.clocks.cpu_ms.get().max(survey.cpu_ms));
                tell(&self.guest_state.survey, survey);
            }
        }
        Ok(())
    }

    fn record_process(&self, mut process: Process, script: Vec<u8>) {
        if let Some(described) = process.script.as_mut().filter(|described| !script.is_empty() || described.size == 0) {
            described.blob = self.recorder.add_blob(script);
        }
        self.note_activity(Some(process.call));
        process.denial.iter().for_each(|denial| self.note_denial(Some(process.call), process.pid, denial.clone()));
        if let Some(job) = self.job(process.call).filter(|job| job.state.borrow().launched.is_none()) {
            let launched = match process.denial.as_ref().map(|denial| denial.kind) {
                None => Ok(()),
                Some(DenialKind::Budget) => Err(Outcome::OverBudget),
                Some(_) => Err(Outcome::Denied),
            };
            job.state.send_modify(|state| state.launched = Some(launched));
        }
        self.record(Record::Process(process));
    }

    fn answer(self: &Rc<Self>, question: u64, call: CallId, about: Question) {
        let this = self.clone();
        tokio::task::spawn_local(async move {
            let ruling = match about {
                Question::Open { pid, argv, cwd } => {
                    return this.perform_for_agent(question, call, pid, argv, cwd).await;
                }
                Question::Count { rules, subject } => {
                    this.count(call, rules, subject).map_or(Ruling::Allow, Ruling::Refuse)
                }
                Question::Approve { pid, exe, argv, rules, denial } => {
                    let job = this.job(call).and_then(|job| job.agent).unwrap_or(call);
                    let Denial { subject, reason, started_by, .. } = Denial::clone(&denial);
                    let asked =
                        Asked { call, job, pid, exe, argv, subject, rules, reason, started_by, ..Asked::default() };
                    this.approve(asked, Denial::clone(&denial)).await.unwrap_or(Ruling::Refuse(*denial))
                }
                Question::Space(bytes) => this.reserve(call, bytes).await.map_or(Ruling::Allow, Ruling::Refuse),
                Question::Rename(folders) => {
                    this.make_renamable(folders).await;
                    Ruling::Allow
                }
            };
            // A count or an approval is in the trace before the exec goes on.
            if this.flush().await.is_ok() {
                this.order(&Order::Answer { question, ruling });
            }
        });
    }

    /// Spends one from each counted rule, or from none. It is recorded before the exec goes on.
    fn count(&self, call: CallId, rules: Vec<String>, subject: String) -> Option<Denial> {
        let accounts: Vec<_> = rules.into_iter().map(Account::Command).collect();
        let refusal = self.ledger(|ledger| {
            let spent = accounts.iter().find(|account| ledger.left_of(account).is_none_or(|left| left == 0))?;
            Some(ledger.denial(spent, subject, self.session.name.as_str()))
        });
        for account in accounts.into_iter().filter(|_| refusal.is_none()) {
            self.record(Record::Charge(Posting { account, amount: 1, caller: None, call: Some(call) }));
        }
        refusal
    }

    async fn reserve(&self, call: CallId, bytes: u64) -> Option<Denial> {
        let disk = self.disk.clone();
        if blocking(move || {
            disk.poll();
            disk.take(bytes)
        })
        .await
        {
            return None;
        }
        let limit = self.policy().limits.disk;
        let denial = Denial::limit(
            "disk",
            format!("setting aside {} would pass the disk limit of {limit}", crate::policy::Size(bytes)),
        );
        self.job(call)?.denials.add_own(denial.clone());
        Some(denial)
    }

    /// If this fails, so does the rename, with an error that programs know how to handle.
    async fn make_renamable(&self, mut folders: Vec<Text>) {
        let workspace = self.workspace.clone().lock_owned().await;
        // Rearranging a folder from outside would undo the mounts in it.
        let is_pinned = |path: &Text| {
            self.protected
                .iter()
                .any(|other| other.as_path().starts_with(path.as_path()) || path.as_path().starts_with(other.as_path()))
        };
        folders.retain(|path| path.is_plain_relative() && workspace.is_base_folder(path) && !is_pinned(path));
        if folders.is_empty() {
            return;
        }
        // While this is there, a crash leaves a working copy that must not be used again.
        let journal = self.session.folders().unsound();
        let moved = blocking(move || {
            std::fs::write(&journal, "")?;
            let moved = folders.iter().try_for_each(|path| workspace.make_renamable(path));
            std::fs::remove_file(journal).and(moved)
        });
        if let Err(error) = moved.await {
            tracing::warn!("cannot prepare a folder for renaming: {error}");
        }
    }
}

fn tell<T>(askers: &Askers<T>, answer: T) {
    askers.borrow_mut().pop_front().map(|asker| asker.send(answer));
}
