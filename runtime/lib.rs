//! Pinfold runs a coding agent's commands in an isolated container, under rules, limits and budgets
//! that it enforces, and records every action. Start at [`session::Home`].

pub mod cli;
pub mod contract;
mod egress;
pub mod error;
mod guest;
pub mod policy;
pub mod review;
mod sandbox;
pub mod session;
pub mod store;
mod sys;
pub mod task;
pub mod text;
pub mod trace;
mod wire;
mod workspace;
