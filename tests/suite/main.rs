//! Tests of the `pinfold` binary on the real kernel. Run by root, each one runs both as root and as
//! an ordinary user.

mod agents;
mod applying;
mod approvals;
mod auditing;
mod bad_input;
mod batches;
mod budgets;
mod bundles;
mod calls;
mod ceilings;
mod collecting;
mod commands;
mod containment;
mod engines;
mod gate;
mod history;
mod http;
mod images;
mod kills;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod lab;
mod life_cycle;
mod limits;
mod mcp;
#[cfg(feature = "kubernetes")]
mod mock_cluster;
mod model;
mod network;
mod ordinary_work;
mod parallel_calls;
mod policy_tools;
mod protecting;
mod real_projects;
mod released;
mod replaying;
mod reports;
mod server;
mod soak;
mod streams;
mod tasks;
mod terminal;
mod tracing;
mod watchdogs;
mod workspace;
