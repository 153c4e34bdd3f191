//! A sandbox's events, logs and samples.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Map, Value};

use super::*;

pub const LONGEST_SEARCH: usize = 256;
pub const MOST_SAMPLED: usize = 100;

pub type LogLimit = Int<0, 1000>;

queries! {
    pub struct LogRange {
        /// Unix milliseconds.
        pub start: Option<u64>,
        pub limit: Option<LogLimit>,
    }

    pub struct LogSearch {
        /// Unix milliseconds.
        pub cursor: Option<u64>,
        #[schemars(extend("default" = "forward"))]
        pub direction: Option<Direction>,
        /// The least level to show.
        pub level: Option<Level>,
        #[schemars(length(max = LONGEST_SEARCH))]
        pub search: Option<String>,
        pub limit: Option<LogLimit>,
    }

    pub struct SampleRange {
        /// Unix seconds.
        pub start: Option<u64>,
        /// Unix seconds, not before `start`.
        pub end: Option<u64>,
    }

    #[schemars(extend("required" = ["sandbox_ids"]))]
    pub struct SampledSandboxes {
        #[serde(rename = "sandbox_ids")]
        #[schemars(with = "Vec<form::SandboxId>", length(min = 1, max = MOST_SAMPLED))]
        pub sandbox_ids: Option<Commas<String>>,
    }
}

bodies! {
    #[derive(Copy, PartialEq)]
    pub enum Direction { Forward, Backward }

    #[derive(Copy, Debug, PartialEq, PartialOrd)]
    pub enum Level { Debug, Info, Warn, Error }

    pub enum EventOutcome { Requested, Succeeded, Failed }

    /// Each kind has fields of its own beside these. The event that ends a sandbox has a `reason`, and an `incident` a `cause`.
    pub struct Event {
        pub lsn: u64,
        #[schemars(with = "Timestamp")]
        pub time: String,
        pub kind: String,
        pub actor: Map<String, Value>,
        // Text, so that a gateway passes on the outcomes of a newer node.
        #[schemars(with = "EventOutcome")]
        pub outcome: String,
        pub reason: Option<String>,
        #[serde(rename = "platform_fault")]
        pub platform_fault: Option<bool>,
        /// From a gateway, the node in whose journal `lsn` counts.
        pub node: Option<String>,
        #[serde(flatten)]
        pub fields: Map<String, Value>,
    }

    pub struct LogLine {
        pub timestamp: Timestamp,
        /// An entry's level, message and fields, as JSON.
        pub line: String,
    }

    pub struct SandboxLogEntry {
        pub timestamp: Timestamp,
        pub level: Level,
        pub message: String,
        pub fields: Labels,
    }

    pub struct LogLines {
        pub logs: Vec<Verbatim<LogLine>>,
        pub log_entries: Vec<Verbatim<SandboxLogEntry>>,
    }

    pub struct Logs {
        pub logs: Vec<Verbatim<SandboxLogEntry>>,
    }

    #[derive(Copy)]
    pub struct Sample {
        pub timestamp: Timestamp,
        pub timestamp_unix: i64,
        pub cpu_count: u32,
        #[schemars(range(min = 0, max = 100))]
        pub cpu_used_pct: f64,
        pub mem_used: u64,
        pub mem_total: u64,
        pub mem_cache: u64,
        pub disk_used: u64,
        pub disk_total: u64,
    }

    pub struct LatestSamples {
        pub sandboxes: BTreeMap<String, Verbatim<Sample>>,
    }
}
