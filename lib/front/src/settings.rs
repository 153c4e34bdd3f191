//! What a front is started with.

use std::{
    fs::{self, File},
    io,
    net::TcpListener,
    os::{fd::AsFd, unix::fs::MetadataExt},
    time::Duration,
};

use aenv_keys::Digests;
use aenv_network::RelaySettings;
use aenv_proxy::Certificate;
use aenv_vmm::Gauge;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub domains: Vec<String>,
    pub certificate: Option<Certificate>,
    /// The node's API keys, which no guest may see.
    pub keys: Digests,
    pub relays: RelaySettings,
    pub gauge: Gauge,
    /// How long a request waits for a node.
    pub patience: Duration,
}

impl Settings {
    /// Equal for two fronts of one executable, with the same settings, on one socket.
    pub(crate) fn fingerprint(&self, port: &TcpListener) -> io::Result<String> {
        let program = fs::metadata("/proc/self/exe")?;
        let program = (program.dev(), program.ino(), program.mtime(), program.mtime_nsec());
        let socket = File::from(port.as_fd().try_clone_to_owned()?).metadata()?.ino();
        Ok(hex::encode(Sha256::digest(serde_json::to_vec(&(self, program, socket))?)))
    }
}
