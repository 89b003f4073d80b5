//! Calls that begin with an exec held at the gate, when an agent or an interactive shell runs inside.

use std::rc::Rc;

use tokio::time::Instant;

use super::job::Job;
use super::run::Ran;
use super::state::Supervisor;
use crate::error::Result;
use crate::guest::protocol::{GRACE, Order, Ruling};
use crate::policy::{Account, Denial, DenialKind, Tool};
use crate::text::Text;
use crate::trace::{Call, CallId, Caller, Outcome};

impl Supervisor {
    /// Takes an agent's command along the path of every call: admit, record, run, checkpoint, record, answer.
    pub async fn perform_for_agent(self: Rc<Self>, question: u64, agent: CallId, pid: i32, argv: Vec<Text>, cwd: Text) {
        let rule = |ruling| self.order(&Order::Answer { question, ruling });
        let caller = Caller { uid: self.inner_uid, pid, via: "agent".into() };
        let draft = Call { agent: Some(agent), ..Call::new(Tool::Exec, caller, argv, cwd) };
        let (call, refusal) = match self.admit(draft).await {
            Ok(admitted) => admitted,
            Err(error) => return rule(Ruling::Refuse(Denial::new(DenialKind::Command, "", error.message))),
        };
        let began = Instant::now();
        if let Some((account, denial)) = refusal {
            let _ = self.conclude(&call, &Ran::refused(Outcome::OverBudget, denial.clone()), began).await;
            // Repeating itself is a reason to refuse one command. Any other spent budget is the agent's end.
            match self.job(agent).filter(|_| account != Account::Repeats) {
                Some(agent) => self.cut(&agent, Outcome::OverBudget, Some(denial)),
                None => rule(Ruling::Refuse(denial)),
            }
            return;
        }
        let ran = self.run_for_agent(&call, || rule(Ruling::Open(call.call))).await;
        let _: Result<_> = self.conclude(&call, &ran, began).await;
        self.order(&Order::Release(call.call));
    }

    async fn run_for_agent(&self, call: &Call, let_start: impl FnOnce()) -> Ran {
        self.until_resumed().await;
        if !self.is_running() {
            return Ran::nothing(Outcome::Interrupted);
        }
        let job = Rc::new(Job::new(call, 0, self.pressure()));
        self.jobs.send_modify(|jobs| drop(jobs.insert(call.call, job.clone())));
        let_start();
        tokio::select! {
            () = job.until(|state| state.finished || state.cut.is_some()) => {}
            () = job.expiry(call.timeout) => self.cut(&job, Outcome::TimedOut, call.timeout.map(|timeout| self.timed_out(timeout))),
        }
        if job.state.borrow().cut.is_some() {
            let _ = tokio::time::timeout(GRACE, job.until(|state| state.finished)).await;
            self.order(&Order::End { call: call.call, gently: false });
            self.until_finished(&job).await;
        }
        let ending = self.judge_limits(&job).await;
        self.jobs.send_modify(|jobs| drop(jobs.remove(&call.call)));
        Ran { ending, usage: job.usage(), denials: job.denials.take(), ..Ran::nothing(ending.outcome) }
    }
}
