//! The process that runs one session, from outside its container. It holds the budget, the trace
//! and the workspace, and treats what the guest says as hostile.

mod agent;
mod approvals;
mod boot;
mod build;
mod call;
mod capture;
mod ceilings;
mod channel;
mod connection;
mod descriptors;
mod disk;
mod disk_watchdog;
mod guest;
mod inlet;
mod job;
mod network;
mod notify;
mod open;
mod outlet;
mod recorder;
mod reports;
mod rewind;
mod run;
mod shutdown;
mod sink;
mod state;
mod steps;
mod task;
mod watchdog;

pub use boot::supervise;
