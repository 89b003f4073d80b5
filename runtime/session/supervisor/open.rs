//! The calls that have been admitted and have no step yet.

use std::collections::{BTreeMap, BTreeSet};

use crate::policy::Tool;
use crate::trace::{Call, CallId};

#[derive(Default)]
pub struct OpenCalls {
    /// Each with the others that have been open beside it.
    calls: BTreeMap<CallId, Vec<CallId>>,
    /// An agent is open all along, but what happens while only it runs happens between calls.
    agents: BTreeSet<CallId>,
}

impl OpenCalls {
    pub fn add(&mut self, call: &Call) {
        if call.tool == Tool::Agent {
            self.agents.insert(call.call);
            return;
        }
        let others = self.calls().collect();
        self.calls.values_mut().for_each(|overlaps| overlaps.push(call.call));
        self.calls.insert(call.call, others);
    }

    pub fn remove(&mut self, call: CallId) {
        self.calls.remove(&call);
        self.agents.remove(&call);
    }

    /// Not agents.
    pub fn calls(&self) -> impl Iterator<Item = CallId> {
        self.calls.keys().copied()
    }

    pub fn overlaps(&self, call: CallId) -> &[CallId] {
        self.calls.get(&call).map_or(&[], Vec::as_slice)
    }

    pub fn contains(&self, call: CallId) -> bool {
        self.calls.contains_key(&call) || self.agents.contains(&call)
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty() && self.agents.is_empty()
    }
}
