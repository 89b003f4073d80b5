//! Serves one client.

use std::rc::Rc;

use super::channel::Channel;
use super::state::{Phase, Supervisor};
use crate::error::{Context, Error, Result};
use crate::guest::protocol::Wanted;
use crate::session::protocol::{JobInfo, Output, Reply, Request};
use crate::trace::{Answered, Caller, Ending, Outcome, Record};

impl Supervisor {
    pub async fn converse(self: &Rc<Self>, client: Channel) {
        let (mut phase, client) = (self.phase.subscribe(), Rc::new(client));
        loop {
            let received = tokio::select! {
                biased;
                received = client.receive() => received,
                _ = phase.wait_for(|phase| matches!(phase, Phase::Stopped(_))) => break,
            };
            match received {
                // Input for a call that has just ended.
                Ok(Some((Request::Input(_), _))) => {}
                Ok(Some((request, _))) => {
                    client.send(&self.serve(request, &client).await.unwrap_or_else(Reply::Failed), &[])
                }
                Ok(None) => break,
                Err(error) => {
                    let error = Error::new(format!("the session's supervisor did not understand the request: {error}"));
                    client.send(
                        &Reply::Failed(error.hint("if Pinfold was upgraded, stop the session and resume it")),
                        &[],
                    );
                    break;
                }
            }
            self.activity.notify_one();
        }
        client.flush().await;
    }

    /// Nothing may follow the record of the stop.
    fn check_not_stopped(&self) -> Result<()> {
        if matches!(*self.phase.borrow(), Phase::Stopped(_)) || !self.recorder.progress().running {
            Err(Error::new("the session was stopping; try again"))
        } else {
            Ok(())
        }
    }

    async fn serve(self: &Rc<Self>, request: Request, client: &Rc<Channel>) -> Result<Reply> {
        let caller = |via: &str| {
            let peer = rustix::net::sockopt::socket_peercred(client.socket()).context("cannot tell who is calling")?;
            Ok::<_, Error>(Caller { uid: peer.uid.as_raw(), pid: peer.pid.as_raw_pid(), via: via.into() })
        };
        // Its caller may go on to read the trace, which must have got as far.
        let standing = async || {
            let live = self.live(self.standing());
            self.flush().await.map(|()| Reply::Standing(Box::new(live)))
        };
        Ok(match request {
            Request::Call(request) => {
                let caller = caller(&request.via)?;
                Reply::Answer(Box::new(self.perform(request, caller, client).await?))
            }
            Request::Input(_) => Reply::Done,
            Request::Standing { settle } => {
                if settle && self.is_running() {
                    self.settle().await?;
                }
                standing().await?
            }
            Request::Jobs => {
                let processes =
                    self.survey(Wanted { memory_over: Some(u64::MAX), ..Wanted::default() }).await.processes;
                let describe = |job: &Rc<super::job::Job>| JobInfo {
                    job: job.call,
                    argv: job.argv.clone(),
                    ending: Ending::imposed(Outcome::Running),
                    processes: processes.iter().filter(|process| process.job == job.call).cloned().collect(),
                };
                Reply::Jobs(self.all_jobs().iter().filter(|job| job.agent.is_none()).map(describe).collect())
            }
            Request::JobOutput(call) => {
                for job in self.job(call).iter() {
                    client.send(&Reply::Output(Output::Stdout), &job.output[0].borrow().shown());
                    client.send(&Reply::Output(Output::Stderr), &job.output[1].borrow().shown());
                }
                Reply::Done
            }
            Request::KillJob(call) => {
                let job = self
                    .job(call)
                    .ok_or_else(|| Error::new(format!("{} has no running job {call}", self.session.name)))?;
                self.cut(&job, Outcome::Interrupted, None);
                self.until_finished(&job).await;
                let _ = self.jobs.subscribe().wait_for(|jobs| !jobs.contains_key(&call)).await;
                Reply::Done
            }
            Request::Post(postings) => {
                self.check_not_stopped()?;
                let caller = caller(&postings.via)?;
                postings.records(caller).for_each(|record| self.record(record));
                standing().await?
            }
            Request::Approvals => Reply::Approvals(self.approvals.waiting()),
            Request::Decide(answered) => {
                let caller = Some(caller(answered.caller.as_ref().map_or("", |caller| &caller.via))?);
                self.decide(Answered { caller, because: None, ..answered })?;
                self.flush().await?;
                Reply::Done
            }
            Request::Rewind { rewind, via } => Reply::Rewound(self.rewind(rewind, caller(&via)?).await?),
            Request::Amend(record) => {
                self.check_not_stopped()?;
                match *record {
                    Record::Task(record) => self.record_task(record).await?,
                    Record::Apply(_) => {
                        self.record(*record);
                        self.with_trace(|trace| trace.sync().context("cannot sync the trace")).await?;
                    }
                    _ => return Err(Error::new("that record is the supervisor's own to write")),
                }
                Reply::Done
            }
            Request::Stop { durably } => {
                self.request_stop("asked to stop", durably);
                let mut phase = self.phase.subscribe();
                let _ = phase.wait_for(|phase| matches!(phase, Phase::Stopped(_))).await;
                let Phase::Stopped(stopped) = self.phase.borrow().clone() else {
                    unreachable!("a session stays stopped")
                };
                Reply::Standing(Box::new(self.live(*stopped?)))
            }
        })
    }
}
