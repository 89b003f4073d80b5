//! Holds a process until a person has answered. Answers come only through the supervisor's socket,
//! which nothing inside the session can reach.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::SystemTime;

use tokio::sync::oneshot;

use super::state::Supervisor;
use crate::error::{Error, Result};
use crate::guest::protocol::Ruling;
use crate::policy::Denial;
use crate::session::protocol::Reply;
use crate::trace::{Answered, Asked, Record};

/// Past this many, a request is refused at once: nobody could read them all.
const MOST_WAITING: usize = 32;

#[derive(Default)]
pub struct Approvals {
    waiting: RefCell<BTreeMap<u64, (Asked, oneshot::Sender<Answered>)>>,
    /// The process and the command that were last refused, with the ruling's request and reason.
    last_refused: RefCell<Option<(i32, u64, Denial)>>,
}

impl Approvals {
    pub fn waiting(&self) -> Vec<Asked> {
        self.waiting.borrow().values().map(|(asked, _)| asked.clone()).collect()
    }
}

impl Supervisor {
    /// `denial` says what is asked about, and is the refusal if the answer is no.
    pub async fn approve(&self, mut asked: Asked, denial: Denial) -> Result<Ruling> {
        // A shell that is refused tries the next folder on its PATH, and one no is enough.
        let last_refused = self.approvals.last_refused.borrow().clone();
        if let Some((_, request, denial)) =
            last_refused.filter(|(pid, _, last)| *pid == asked.pid && last.subject == denial.subject)
        {
            return Ok(Ruling::Unapproved(request, denial));
        }
        let timeout = self.policy().approvals.timeout;
        asked.request = self.recorder.progress().last_request + 1;
        asked.id = format!("{}:{}", self.session.name, asked.request);
        asked.expires = humantime::format_rfc3339_seconds(SystemTime::now() + timeout.0).to_string();
        self.record(Record::Ask(asked.clone()));
        let answered = match self.answer_for_session(&asked) {
            Some(answered) => {
                self.record(Record::Answer(answered.clone()));
                answered
            }
            None => self.wait_for_answer(&asked, timeout.0).await?,
        };
        if answered.approved {
            return Ok(Ruling::Approved(asked.request));
        }
        let denial = Denial { reason: format!("it needs a person's approval, and {}", answered.how()), ..denial };
        self.approvals.last_refused.replace(Some((asked.pid, asked.request, denial.clone())));
        Ok(Ruling::Unapproved(asked.request, denial))
    }

    /// Records a person's answer, and gives it to the process that is waiting.
    pub fn decide(&self, mut answered: Answered) -> Result<()> {
        let waiting = self.approvals.waiting.borrow_mut().remove(&answered.request);
        let (asked, process) = waiting.ok_or_else(|| {
            Error::declined(format!("{}:{} is not waiting for an answer", self.session.name, answered.request))
                .hint("`pinfold approvals` lists the requests that are")
        })?;
        (answered.call, answered.rules) = (asked.call, asked.rules);
        self.record(Record::Answer(answered.clone()));
        let _ = process.send(answered);
        // An answer for the session covers those that are waiting too.
        self.approvals
            .waiting()
            .iter()
            .find_map(|asked| self.answer_for_session(asked))
            .map_or(Ok(()), |answered| self.decide(answered))
    }

    /// What a person has already said about these rules for the whole session.
    fn answer_for_session(&self, asked: &Asked) -> Option<Answered> {
        let progress = self.recorder.progress();
        let said: Vec<_> = asked.rules.iter().map(|rule| progress.answers.get(rule)).collect();
        let refusal = said.iter().flatten().find(|answered| !answered.approved);
        let earlier = refusal.or(said.first()?.as_ref().filter(|_| said.iter().all(Option::is_some)))?;
        let (request, call, rules) = (asked.request, asked.call, asked.rules.clone());
        Some(Answered {
            request,
            call,
            rules,
            for_session: false,
            because: Some(earlier.request),
            ..(*earlier).clone()
        })
    }

    async fn wait_for_answer(&self, asked: &Asked, timeout: std::time::Duration) -> Result<Answered> {
        let by_default = |why: &str| Answered {
            request: asked.request,
            call: asked.call,
            rules: asked.rules.clone(),
            note: Some(why.into()),
            ..Answered::default()
        };
        let job = self.job(asked.call).or_else(|| self.job(asked.job));
        let (Some(job), true) = (job, self.approvals.waiting.borrow().len() < MOST_WAITING) else {
            let answered = by_default("too many requests are waiting");
            self.record(Record::Answer(answered.clone()));
            return Ok(answered);
        };
        let (sender, mut answer) = oneshot::channel();
        self.approvals.waiting.borrow_mut().insert(asked.request, (asked.clone(), sender));
        let tell = |reply: Reply| {
            self.job(asked.job)
                .and_then(|job| job.client.borrow().upgrade())
                .iter()
                .for_each(|client| client.send(&reply, &[]))
        };
        tell(Reply::Asking(Box::new(asked.clone())));
        self.notify(
            "approval",
            &format!(
                "{} waits for approval: {}. Answer with `pinfold approve {2}` or `pinfold deny {2}`",
                self.session.name, asked.subject, asked.id
            ),
            serde_json::json!(asked),
        );

        job.state.send_modify(|state| state.hold());
        let unanswered = tokio::select! {
            biased;
            answered = &mut answer => Ok(answered),
            () = tokio::time::sleep(timeout) => Err(format!("nobody answered within {}", crate::policy::Span(timeout))),
            () = job.until(|state| state.finished || state.cut.is_some()) => Err("its call ended first".into()),
        };
        job.state.send_modify(|state| state.unhold());
        tell(Reply::Asked(asked.request));
        match unanswered {
            Ok(answered) => answered,
            Err(why) => {
                self.decide(by_default(&why))?;
                answer.await
            }
        }
        .map_err(|_| Error::new("the answer could not be recorded"))
    }
}
