//! A call made from async code. It has a connection of its own, so calls can overlap.

use tokio::io::Interest;
use tokio::net::UnixStream;

use super::client::{event, gone};
use super::protocol::Request;
use super::{CallRequest, Event, Input, Session, SessionName};
use crate::error::{Context, Result};
use crate::wire::{self, Inbox};

/// If it is dropped before its end, the call is killed.
pub struct Flight {
    name: SessionName,
    socket: UnixStream,
    inbox: Inbox,
    unsent: Vec<u8>,
    input: Vec<u8>,
    fed: usize,
}

impl Session {
    /// Begins a call. It needs a tokio runtime.
    pub async fn begin(&self, request: CallRequest, input: Vec<u8>) -> Result<Flight> {
        request.check()?;
        let this = self.clone();
        let client = match self.try_connect() {
            Some(client) => client,
            None => blocking(move || this.connect()).await?,
        };
        let socket = client.into_socket();
        let socket = socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket));
        let (socket, has_input) = (socket.context("cannot reach the supervisor")?, !input.is_empty());
        let unsent = wire::encode(&Request::Call(CallRequest { has_input, ..request }), &[]);
        let mut flight = Flight { name: self.name.clone(), socket, inbox: Inbox::default(), unsent, input, fed: 0 };
        has_input.then(|| flight.feed());
        Ok(flight)
    }
}

impl Flight {
    /// It goes during the next wait.
    pub fn send(&mut self, input: Input) {
        self.unsent.extend(wire::encode(&Request::Input(input), &[]));
    }

    /// Waits for the next event. Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            self.flush().await;
            match self.inbox.take().context("cannot understand the supervisor")? {
                Some(reply) => match event(&self.name, reply)? {
                    Event::InputTaken => self.feed(),
                    event => return Ok(event),
                },
                None => {
                    let filled = self.socket.async_io(Interest::READABLE, || self.inbox.fill(&self.socket)).await;
                    filled.context("cannot hear from the supervisor")?.then_some(()).ok_or_else(|| gone(&self.name))?;
                }
            }
        }
    }

    fn feed(&mut self) {
        let chunk = &self.input[self.fed..self.input.len().min(self.fed + wire::CHUNK)];
        let input = if chunk.is_empty() { Input::End } else { Input::Data { secret: false } };
        self.unsent.extend(wire::encode(&Request::Input(input), chunk));
        self.fed += chunk.len();
    }

    /// A supervisor that has gone shows when its answer is read.
    async fn flush(&mut self) {
        while !self.unsent.is_empty() {
            let send = || Ok(rustix::net::send(&self.socket, &self.unsent, rustix::net::SendFlags::NOSIGNAL)?);
            let sent: std::io::Result<usize> = match send() {
                Ok(sent) => Ok(sent),
                Err(_) => self.socket.async_io(Interest::WRITABLE, send).await,
            };
            self.unsent.drain(..sent.unwrap_or(self.unsent.len()));
        }
    }
}

/// Runs work that may take long on another thread.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
