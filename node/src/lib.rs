//! One host. Data flows one way:
//!
//! ```text
//! api ----commands----> engine ----owed steps----> executor ----> VMMs, block daemon, agents
//!  ^                    |  ^                           |
//!  +--durable state-----+  +---------reports-----------+
//! ```
//!
//! The `api` parses and renders, the `engine` owns the state and the journal, and the `executor`
//! touches the world. The rules are in none of them, but in `aenv_statemachine`.

mod api;
mod base;
mod blocking;
mod build;
mod config;
mod daemons;
mod doctor;
mod engine;
mod executor;
mod failpoint;
mod history;
mod home;
mod mobility;
mod portable;
mod secrets;
mod serve;
#[cfg(feature = "simulated")]
#[doc(hidden)]
pub mod simulated;
mod storage;
mod takeover;
mod ublk_trial;
mod variables;

use blocking::blocking;
pub use config::{Config, ConfigError, EtcdMembership};
pub use daemons::{DaemonKind, SpawnDaemon};
pub use doctor::{Finding, Verdict, diagnose};
pub use serve::{Node, ServeError};
pub use ublk_trial::try_ublk;
