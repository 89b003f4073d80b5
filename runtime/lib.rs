//! Pinfold runs a coding agent's commands in an isolated container, under rules, limits and budgets
//! that it enforces, and records every action.
//!
//! A program starts a session in a [`session::Home`], makes calls through its [`session::Client`], or from async code
//! through [`session::Session::begin`], and reads or rewinds it through its [`session::Session`]. Those, and the types
//! that they take and return, are the interface that releases keep. The rest is public for Pinfold's own tests.
//!
//! ```no_run
#![doc = include_str!("../examples/library.rs")]
//! ```

#[doc(hidden)]
pub mod cli;
#[cfg(feature = "kubernetes")]
mod cluster;
pub mod contract;
mod egress;
mod engine;
pub mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod guest;
mod http;
pub mod image;
mod mcp;
mod operations;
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
