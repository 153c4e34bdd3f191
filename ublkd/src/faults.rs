//! What has gone wrong with a device's requests, kept for the node to ask about.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::{Duration, Instant};

use aenv_daemon::log;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{DeviceSpec, Role};

/// Faults of one kind with less than this between them count as one.
const SPELL: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultKind {
    /// Writes have waited for room on the host's disk.
    DiskFull,
    /// Requests have waited for an origin.
    OriginUnreachable,
    /// A layer is not what its digest or checksums say.
    Damaged,
    /// A request has failed for another reason, or written data is lost.
    Io,
}

/// The faults of one kind that a device has had since its server started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub device: String,
    pub role: Role,
    pub kind: FaultKind,
    pub count: u64,
    /// How long ago the last one was.
    pub age: Duration,
    /// The cause of the last one.
    pub detail: String,
}

#[derive(Default)]
pub(crate) struct Faults(Mutex<BTreeMap<FaultKind, Last>>);

struct Last {
    count: u64,
    at: Instant,
    detail: String,
}

impl Faults {
    /// Only the first of a spell is logged, so that a guest cannot flood the log.
    pub(crate) fn note(&self, device: &DeviceSpec, kind: FaultKind, at: Instant, cause: impl Display) {
        let (mut kinds, detail) = (self.0.lock(), cause.to_string());
        let last = kinds.get(&kind);
        let is_new = last.is_none_or(|last| at.duration_since(last.at) >= SPELL);
        if is_new {
            log(format_args!("device {}: {detail}", device.name));
        }
        let count = last.map_or(0, |last| last.count) + u64::from(is_new);
        let at = last.map_or(at, |last| last.at.max(at));
        kinds.insert(kind, Last { count, at, detail });
    }

    pub(crate) fn list(&self, device: &DeviceSpec) -> Vec<Fault> {
        let fault = |(&kind, last): (_, &Last)| Fault {
            device: device.name.clone(),
            role: device.role,
            kind,
            count: last.count,
            age: last.at.elapsed(),
            detail: last.detail.clone(),
        };
        self.0.lock().iter().map(fault).collect()
    }
}
