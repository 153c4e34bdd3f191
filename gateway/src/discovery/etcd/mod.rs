//! Discovery, bindings and idempotency keys in etcd.
//!
//! ```text
//! node's feed --> registration --> etcd --> watch --> mirror --> fleet
//!       \------------- direct, while etcd cannot speak for it ----^
//! ```
//!
//! etcd holds a copy. Each node writes its own part and can write all of it again, so an etcd that
//! is away or has lost its data costs no sandbox. Only idempotency keys live nowhere else.

mod batch;
mod claims;
mod client;
mod mirror;
mod records;
mod registration;
mod stored;
#[cfg(test)]
mod tests;
mod watch;

use std::sync::Arc;

use aenv_protocol::etcd::EtcdSettings;
use tokio::task::JoinSet;

use self::{claims::EtcdClaims, client::Etcd, mirror::Mirror, records::Keys};
pub use self::{client::EtcdSetupError, registration::Registration};
use crate::{
    nodes::Nodes,
    scheduler::{claims::Claims, fleet::Fleet},
};

/// Keeps `fleet` up with etcd, which need not be there yet.
pub(super) fn start(
    settings: &EtcdSettings,
    nodes: Nodes,
    fleet: Arc<Fleet>,
    tasks: &mut JoinSet<()>,
) -> Result<Arc<dyn Claims>, EtcdSetupError> {
    let (etcd, keys) = (Arc::new(Etcd::new(settings)?), Keys::new(&settings.prefix));
    let (news, heard) = tokio::sync::mpsc::channel(16);
    tasks.spawn(watch::watch(etcd.clone(), keys.nodes(), news));
    tasks.spawn(Mirror::new(keys.clone(), nodes, fleet).run(heard));
    Ok(Arc::new(EtcdClaims::new(etcd, keys)))
}
