use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Error;

const LONGEST_NAME: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeviceSpec {
    /// Up to 200 ASCII letters, digits and `-_.:@+`, not starting with a dot.
    pub name: String,
    /// In bytes, a multiple of 512. What the layers do not cover reads as zeros.
    pub size: u64,
    /// Finished layers or pointers to them, lowest first. They must keep their paths while in use.
    pub lowers: Vec<PathBuf>,
    /// The file for the changes, in a directory that exists. The daemon replaces it, and also
    /// uses its name followed by `.index`, `.next` and `.next.index`.
    pub upper: Option<PathBuf>,
    pub frontend: Frontend,
    pub role: Role,
}

/// How a device appears on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Frontend {
    /// As the file `DIR/mnt/NAME`.
    Fuse,
    /// As the block device `/dev/ublkbN`.
    Ublk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// A guest's disk, with discard. A flush only reports failures. Without an upper layer it is read-only.
    Disk,
    /// A guest's memory: read-only, to be mapped privately by any number of VMMs.
    Memory,
    /// A FUSE file without lower layers that records exactly the pages written to it.
    Capture,
}

impl DeviceSpec {
    pub(crate) fn validate(&self) -> Result<(), Error> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.:@+".contains(c);
        let name = &self.name;
        let problem = match self.role {
            _ if name.is_empty() || name.len() > LONGEST_NAME => "a name has 1 to 200 characters",
            _ if name.starts_with('.') || !name.chars().all(allowed) => {
                "a name has only letters, digits and -_.:@+, and does not start with a dot"
            }
            _ if self.size == 0 || self.size >= 1 << 59 || !self.size.is_multiple_of(512) => {
                "the size must be a positive multiple of 512 below 2^59"
            }
            Role::Memory if self.upper.is_some() => "a memory device has no upper layer",
            Role::Capture if self.upper.is_none() => "a capture needs an upper layer",
            Role::Capture if !self.lowers.is_empty() => "a capture has no lower layers",
            Role::Capture if self.frontend != Frontend::Fuse => "a capture is served through FUSE",
            _ if self.upper.as_ref().is_some_and(|upper| self.lowers.contains(upper)) => {
                "the upper layer is also a lower one"
            }
            _ => return Ok(()),
        };
        Err(Error::refused(name, problem))
    }
}
