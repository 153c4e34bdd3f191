//! Who is who. A node's key pair follows from the cluster's key and its address.
//!
//! So an address is all that a list of peers needs, and whoever completes a TLS handshake under the
//! identity of some address has shown that it holds the cluster's key.

use std::net::SocketAddr;

use hmac::{Hmac, Mac};
use iroh::{EndpointId, SecretKey};
use sha2::Sha256;

pub(crate) struct Identities(Hmac<Sha256>);

impl Identities {
    pub(crate) fn new(cluster_key: &str) -> Self {
        Self(Hmac::new_from_slice(cluster_key.as_bytes()).expect("HMAC takes a key of any length"))
    }

    pub(crate) fn secret(&self, address: SocketAddr) -> SecretKey {
        let mac = self.0.clone().chain_update(format!("aenv peer\0{address}"));
        SecretKey::from_bytes(&mac.finalize().into_bytes().into())
    }

    pub(crate) fn of(&self, address: SocketAddr) -> EndpointId {
        self.secret(address).public()
    }
}
