//! A connection to a running session. Every front end makes its calls through this.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use super::SessionName;
use super::protocol::{Answer, CallRequest, Input, JobInfo, Live, Output, Postings, Reply, Request};
use super::rewind::{Rewind, Rewound};
use crate::error::{Context, Error, Result};
use crate::trace::{Answered, Asked, CallId, Record, Standing};
use crate::wire::{self, Inbox};

/// Makes one call at a time. For calls that overlap, connect again.
pub struct Client {
    name: SessionName,
    socket: UnixStream,
    inbox: Inbox,
}

/// A call that is under way. If its client is dropped before the end, the call is killed.
pub struct Call<'a>(&'a mut Client);

pub enum Event {
    Output(Output, Vec<u8>),
    /// The command has read the last input, or its terminal has it.
    InputTaken,
    /// The call's id, in answer to [`Input::Identify`].
    Identified(CallId),
    /// One of its processes waits for a person. See [`super::Home::answer`].
    Asking(Box<Asked>),
    /// The request with this number no longer waits.
    Asked(u64),
    Ended(Box<Answer>),
}

impl Client {
    pub(super) fn new(name: SessionName, socket: UnixStream) -> Self {
        Self { name, socket, inbox: Inbox::default() }
    }

    pub fn name(&self) -> &SessionName {
        &self.name
    }

    pub fn begin(&mut self, request: CallRequest) -> Result<Call<'_>> {
        request.check()?;
        self.send(&Request::Call(request), &[]);
        Ok(Call(self))
    }

    /// Makes a whole call. Returns its answer, and what was kept of its standard output and error.
    pub fn call(&mut self, request: CallRequest, input: &[u8]) -> Result<(Answer, [Vec<u8>; 2])> {
        let mut output = [Vec::new(), Vec::new()];
        let answer = self.call_with(request, input, |event| {
            if let Event::Output(stream, bytes) = event {
                output[stream as usize].extend(bytes);
            }
        })?;
        Ok((answer, output))
    }

    /// [`Self::call`], with output and requests for approval handed over as they arrive.
    pub fn call_with(&mut self, request: CallRequest, input: &[u8], mut hear: impl FnMut(Event)) -> Result<Answer> {
        let mut call = self.begin(CallRequest { has_input: !input.is_empty(), ..request })?;
        let mut chunks = input.chunks(wire::CHUNK);
        let mut feed = |call: &Call| match chunks.next() {
            Some(chunk) => call.send(Input::Data { secret: false }, chunk),
            None => call.send(Input::End, &[]),
        };
        if !input.is_empty() {
            feed(&call);
        }
        loop {
            match call.wait()? {
                Event::InputTaken => feed(&call),
                Event::Ended(answer) => return Ok(*answer),
                event => hear(event),
            }
        }
    }

    /// The jobs that are running.
    pub fn jobs(&mut self) -> Result<Vec<JobInfo>> {
        match self.ask(&Request::Jobs)? {
            Reply::Jobs(jobs) => Ok(jobs),
            _ => Err(self.out_of_turn()),
        }
    }

    /// Ends a running job, and waits until it has gone.
    pub fn kill_job(&mut self, job: CallId) -> Result<()> {
        self.ask(&Request::KillJob(job)).map(drop)
    }

    /// Stops the session. With `durably`, waits until all that it stored is on disk.
    pub fn stop(mut self, durably: bool) -> Result<Standing> {
        Ok(self.ask_standing(&Request::Stop { durably })?.standing)
    }

    /// `None` if the job is not running.
    pub(super) fn job_output(&mut self, job: CallId) -> Result<Option<[Vec<u8>; 2]>> {
        self.send(&Request::JobOutput(job), &[]);
        let mut output: Option<[Vec<u8>; 2]> = None;
        while let (Reply::Output(stream), bytes) = self.receive()? {
            output.get_or_insert_default()[stream as usize] = bytes;
        }
        Ok(output)
    }

    pub(super) fn approvals(&mut self) -> Result<Vec<Asked>> {
        match self.ask(&Request::Approvals)? {
            Reply::Approvals(waiting) => Ok(waiting),
            _ => Err(self.out_of_turn()),
        }
    }

    pub(super) fn decide(&mut self, answered: Answered) -> Result<()> {
        self.ask(&Request::Decide(answered)).map(drop)
    }

    pub(super) fn standing(&mut self, settle: bool) -> Result<Live> {
        self.ask_standing(&Request::Standing { settle })
    }

    pub(super) fn post(&mut self, postings: Postings) -> Result<Standing> {
        Ok(self.ask_standing(&Request::Post(postings))?.standing)
    }

    pub(super) fn rewind(&mut self, rewind: Rewind, via: &str) -> Result<Rewound> {
        match self.ask(&Request::Rewind { rewind, via: via.into() })? {
            Reply::Rewound(rewound) => Ok(rewound),
            _ => Err(self.out_of_turn()),
        }
    }

    pub(super) fn amend(&mut self, record: Record) -> Result<()> {
        self.ask(&Request::Amend(Box::new(record))).map(drop)
    }

    fn ask_standing(&mut self, request: &Request) -> Result<Live> {
        match self.ask(request)? {
            Reply::Standing(live) => Ok(*live),
            _ => Err(self.out_of_turn()),
        }
    }

    fn ask(&mut self, request: &Request) -> Result<Reply> {
        self.send(request, &[]);
        Ok(self.receive()?.0)
    }

    /// A supervisor that has gone shows when its answer is read, after any last word of its own.
    pub(super) fn send(&self, request: &impl serde::Serialize, bytes: &[u8]) {
        let _ = wire::send(&self.socket, request, bytes, &[]);
    }

    pub(super) fn receive(&mut self) -> Result<(Reply, Vec<u8>)> {
        loop {
            if let Some(reply) = self.take()? {
                return Ok(reply);
            }
            self.fill()?;
        }
    }

    fn take(&mut self) -> Result<Option<(Reply, Vec<u8>)>> {
        match self.inbox.take().context("cannot understand the supervisor")? {
            Some((Reply::Failed(error), _)) => Err(error),
            reply => Ok(reply),
        }
    }

    fn fill(&mut self) -> Result<()> {
        if self.inbox.fill(&self.socket).context("cannot hear from the supervisor")? {
            return Ok(());
        }
        Err(gone(&self.name))
    }

    pub(super) fn into_socket(self) -> UnixStream {
        self.socket
    }

    fn out_of_turn(&self) -> Error {
        out_of_turn(&self.name)
    }
}

impl Call<'_> {
    pub fn send(&self, input: Input, bytes: &[u8]) {
        self.0.send(&Request::Input(input), bytes);
    }

    /// Waits for the next event.
    pub fn wait(&mut self) -> Result<Event> {
        let reply = self.0.receive()?;
        event(&self.0.name, reply)
    }

    /// For callers with a poll loop of their own: once the descriptor is readable, the events that have arrived.
    pub fn read(&mut self) -> Result<Vec<Event>> {
        self.0.fill()?;
        let mut events = Vec::new();
        while let Some(reply) = self.0.take()? {
            events.push(event(&self.0.name, reply)?);
        }
        Ok(events)
    }
}

impl AsFd for Call<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.socket.as_fd()
    }
}

pub(super) fn event(name: &SessionName, (reply, bytes): (Reply, Vec<u8>)) -> Result<Event> {
    match reply {
        Reply::Output(stream) => Ok(Event::Output(stream, bytes)),
        Reply::Asking(asked) => Ok(Event::Asking(asked)),
        Reply::Asked(request) => Ok(Event::Asked(request)),
        Reply::InputTaken => Ok(Event::InputTaken),
        Reply::Identified(call) => Ok(Event::Identified(call)),
        Reply::Answer(answer) => Ok(Event::Ended(answer)),
        Reply::Failed(error) => Err(error),
        _ => Err(out_of_turn(name)),
    }
}

pub(super) fn gone(name: &SessionName) -> Error {
    Error::new(format!("the session {name} stopped before it answered"))
        .hint(format!("its steps are kept: `pinfold log {name}` shows them, and `pinfold resume {name}` goes on"))
}

fn out_of_turn(name: &SessionName) -> Error {
    Error::new(format!("the supervisor of {name} answered out of turn"))
}
