//! Keeps the ceilings' sinks told of how far the trace has got.

use std::rc::Rc;
use std::time::Duration;

use super::state::{Supervisor, blocking};
use crate::error::Result;
use crate::session::sink::sinks_of;
use crate::trace::Appender;

const HEADS_EVERY: Duration = Duration::from_secs(1);

impl Supervisor {
    pub async fn feed_sinks(self: Rc<Self>) {
        loop {
            self.recorded.notified().await;
            if !self.sinks().is_empty() {
                self.send_head().await.unwrap_or_else(|error| tracing::warn!("{error}"));
                tokio::time::sleep(HEADS_EVERY).await;
            }
        }
    }

    pub async fn send_head(&self) -> Result<()> {
        let (sinks, session) = (self.sinks(), self.session.clone());
        if sinks.is_empty() {
            return Ok(());
        }
        let head = self.with_trace(Appender::signed_head).await?;
        blocking(move || session.send_head(&sinks, &head)).await
    }

    /// After the record of the stop.
    pub async fn hand_in(&self) -> Result<()> {
        let (sinks, session) = (self.sinks(), self.session.clone());
        if !sinks.is_empty() {
            let head = self.with_trace(Appender::signed_head).await?;
            blocking(move || session.hand_in(&sinks, &head)).await;
        }
        Ok(())
    }

    fn sinks(&self) -> Vec<String> {
        sinks_of(&self.header, &self.policy().ceilings)
    }
}
