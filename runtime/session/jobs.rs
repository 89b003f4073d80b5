//! A session's jobs, running or ended.

use super::Session;
use super::protocol::JobInfo;
use crate::error::{Error, Result};
use crate::trace::{self, CallId, Reader, Record, Streams};

impl Session {
    /// The jobs that are running, after those that have ended if `with_ended`.
    pub fn jobs(&self, with_ended: bool) -> Result<Vec<JobInfo>> {
        let running = self.reach()?.map(|mut client| client.jobs()).transpose()?.unwrap_or_default();
        let ended = if with_ended { self.ended_jobs()? } else { Vec::new() };
        let ended =
            ended.into_iter().map(|(info, _)| info).filter(|info| running.iter().all(|other| other.job != info.job));
        Ok(ended.chain(running.iter().cloned()).collect())
    }

    /// What a job has written since its call ended, on standard output and error.
    pub fn job_output(&self, job: CallId) -> Result<[Vec<u8>; 2]> {
        if let Some(output) = self.reach()?.map(|mut client| client.job_output(job)).transpose()?.flatten() {
            return Ok(output);
        }
        let ended = self.ended_jobs()?.into_iter().find(|(info, _)| info.job == job);
        let (_, streams) = ended.ok_or_else(|| Error::new(format!("{} has no job {job}", self.name)))?;
        Ok([self.stream(streams.stdout)?, self.stream(streams.stderr)?])
    }

    /// The first commands and connections of a call, or of its job, that were refused.
    pub(crate) fn refusals_of(&self, call: CallId) -> Result<Vec<crate::policy::Denial>> {
        let refusal = |line: Result<trace::Line<Record>>| match line.map(|line| line.record) {
            Ok(Record::Process(process)) if process.call == call => process.denial.map(Ok),
            Ok(Record::Connect(connection)) if connection.peer.call == Some(call) => connection.denial.map(Ok),
            record => record.err().map(Err),
        };
        Reader::open(&self.trace_path())?.filter_map(refusal).take(100).collect()
    }

    fn ended_jobs(&self) -> Result<Vec<(JobInfo, Streams)>> {
        let mut jobs = Vec::new();
        for line in Reader::open(&self.trace_path())? {
            if let Record::JobEnd(end) = line?.record {
                jobs.push((
                    JobInfo { job: end.call, argv: end.argv, ending: end.ending, processes: Vec::new() },
                    end.streams,
                ));
            }
        }
        Ok(jobs)
    }
}
