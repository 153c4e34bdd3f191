//! One step of a build, as a node gives it to the guest's agent.
//!
//! The node runs [`PROGRAM`] in the guest. Its standard input is a series of parts: a [`Job`] as
//! JSON, then a plain tar archive for each place in it that says so. A part is a run of pieces, each
//! after its length in four little-endian bytes, and ends with an empty piece.
//!
//! A build's guests always boot with the node's own agent, so this has no version.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::templates::Access;

/// The agent, asked to do one step.
pub const PROGRAM: [&str; 2] = ["/proc/self/exe", "build-step"];
/// Begins the line on which the agent says why it could not do a step.
pub const FAILURE: &str = "aenv: the step failed: ";

#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Runs a program, and ends as it does.
    Run(Run),
    Copy(Copy),
    /// Makes directories and their missing parents.
    MakeDirectories {
        /// Absolute.
        paths: Vec<String>,
        /// As `user` or `user:group`.
        owner: String,
    },
}

/// A program. Nothing that it starts or mounts outlives it.
#[derive(Serialize, Deserialize)]
pub struct Run {
    /// With the program first.
    pub args: Vec<String>,
    /// Its variables, besides the defaults for its user.
    pub env: BTreeMap<String, String>,
    /// As `user` or `user:group`.
    pub user: String,
    /// The user's home, if absent.
    pub workdir: Option<String>,
    pub mounts: Vec<Mount>,
    /// Whether it has no network but loopback.
    pub offline: bool,
    /// Whether it starts as Docker's do, and not as a sandbox's command.
    pub as_docker: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Mount {
    /// Absolute.
    pub target: String,
    pub source: Source,
    pub writable: bool,
}

/// What is mounted. A disk is named by its index, where the root is 0.
#[derive(Serialize, Deserialize)]
pub enum Source {
    /// A path on a disk.
    Disk { disk: u8, path: String },
    /// A path in the next archive, which is unpacked on a disk.
    Archive { disk: u8, path: String },
    /// A directory that stays on a disk. It has this owner and mode when it is new.
    Cache { disk: u8, access: Access },
    /// Memory, of this many bytes unless that is 0.
    Tmpfs { size: u64 },
    /// A file that is only ever in memory.
    File { contents: Vec<u8>, access: Access },
}

/// Files, and where they go.
#[derive(Serialize, Deserialize)]
pub struct Copy {
    pub files: Files,
    /// Absolute.
    pub target: String,
    /// Whether `target` is a directory even if there is none yet.
    pub into_directory: bool,
    /// As `user` or `user:group`. Without it, the files keep their owners.
    pub owner: Option<String>,
    /// As for `chmod`. Without it, they keep their modes.
    pub mode: Option<String>,
    /// Whether directories that exist take the owner and mode of their copies.
    pub as_docker: bool,
    /// Whether a directory takes the place of a file or a link, and the other way round.
    pub replaces: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Files {
    /// The next archive, which holds what the path or pattern `source` matched.
    Archive { source: String },
    /// What `sources` match on the disk with this index. One that began empty has `from_scratch`.
    Disk { disk: u8, from_scratch: bool, sources: Vec<String>, parents: bool, exclude: Vec<String> },
}
