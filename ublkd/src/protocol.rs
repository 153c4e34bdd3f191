//! The control protocol: a connection carries one request and one reply, each a line of JSON.
//!
//! A daemon outlives upgrades, so a client must keep speaking every version that was released.
//! `version` stays at the top level of both messages, and a refusal keeps its form for ever.

use std::path::PathBuf;

use aenv_layerstore::Access;
use serde::{Deserialize, Serialize};

use crate::{DeviceSpec, Fault};

pub(crate) const VERSION: u32 = 1;
pub(crate) const LONGEST_MESSAGE: u64 = 16 << 20;

/// The part of a message or record that every version has.
#[derive(Deserialize)]
pub(crate) struct Versioned {
    pub(crate) version: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) version: u32,
    /// The daemon that is meant. Any other one answers [`Answer::OtherGeneration`].
    pub(crate) generation: Option<String>,
    pub(crate) call: Call,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Call {
    Hello,
    /// Never answered: the connection closes when the server ends.
    Watch,
    Open(DeviceSpec),
    Seal {
        name: String,
        layer: PathBuf,
    },
    Close {
        name: String,
    },
    List,
    /// Answered only if there are devices that this server could not recover.
    Broken,
    /// Not answered if it succeeds, as the daemon is gone.
    Shutdown,
    Configure(Box<Access>),
    Rebase {
        name: String,
        lowers: Vec<PathBuf>,
    },
    /// Answered with the names of the devices that are waiting for remote layers to open.
    Fetching,
    Drain {
        name: String,
    },
    Faults {
        names: Vec<String>,
    },
    /// Every daemon that knows this call reads packed layers.
    Reopen {
        layers: Vec<PathBuf>,
    },
}

impl Call {
    /// The device whose turn the call waits for.
    pub(crate) fn device(&self) -> Option<&str> {
        match self {
            Self::Open(DeviceSpec { name, .. })
            | Self::Seal { name, .. }
            | Self::Close { name }
            | Self::Rebase { name, .. } => Some(name),
            _ => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Reply {
    pub(crate) version: u32,
    pub(crate) answer: Answer,
    /// Whether a refusal is for want of space.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) disk_full: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Answer {
    Generation(String),
    Path(PathBuf),
    Names(Vec<String>),
    Faults(Vec<Fault>),
    Done,
    Refused(String),
    OtherGeneration,
}

pub(crate) fn encode(message: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}
