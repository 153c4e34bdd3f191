//! Idempotency keys, each bound by one transaction.
//!
//! They cannot be bound while etcd is away: a key that went to some other store meanwhile could be
//! bound to two nodes.

use std::{sync::Arc, time::Duration};

use aenv_protocol::cluster::Claim;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    client::{Connection, Etcd, EtcdError, Lease, Operation},
    records::{self, Claimed, Keys, Unreadable},
};
use crate::scheduler::claims::{ClaimError, Claims};

const KEPT: Duration = Duration::from_secs(24 * 60 * 60);
/// The claims of this long share a lease. etcd deletes them in one go, which bounds it.
const SHARED: Duration = Duration::from_secs(10 * 60);

pub(super) struct EtcdClaims {
    etcd: Arc<Etcd>,
    keys: Keys,
    /// The lease for new claims, and until when.
    lease: Mutex<Option<(Lease, Instant)>>,
}

impl EtcdClaims {
    pub(super) fn new(etcd: Arc<Etcd>, keys: Keys) -> Self {
        Self { etcd, keys, lease: Mutex::default() }
    }

    /// The node that the key is bound to, after this attempt to bind it.
    async fn bind(&self, etcd: Connection, claim: &Claim) -> Result<Result<String, Unreadable>, EtcdError> {
        let (key, value) =
            (self.keys.claim(&claim.key), records::encode(&Claimed { node: claim.node.clone() }));
        // Most keys are new, so the first try does not look.
        let mut revision = 0;
        loop {
            let put = Operation::put(key.clone(), value.clone(), Some(self.lease(&etcd).await?));
            match etcd.commit(&key, revision, vec![put]).await {
                Ok(Some(_)) => return Ok(Ok(claim.node.clone())),
                Ok(None) => {}
                // etcd has lost its data.
                Err(EtcdError::Lapsed) => *self.lease.lock() = None,
                Err(error) => return Err(error),
            }
            revision = match etcd.get(&key).await? {
                None => 0,
                Some(stored) => match records::decode(&stored.value).map(|Claimed { node }| node) {
                    Ok(node) if claim.replaces.as_ref() == Some(&node) => stored.mod_revision,
                    holder => return Ok(holder),
                },
            };
        }
    }

    async fn lease(&self, etcd: &Connection) -> Result<Lease, EtcdError> {
        let now = Instant::now();
        if let Some((lease, _)) = self.lease.lock().filter(|(_, until)| now < *until) {
            return Ok(lease);
        }
        // Claims that race here each get a lease, which does no harm.
        let lease = etcd.grant(KEPT + SHARED).await?;
        *self.lease.lock() = Some((lease, now + SHARED));
        Ok(lease)
    }
}

#[tonic::async_trait]
impl Claims for EtcdClaims {
    async fn claim(&self, claim: Claim) -> Result<Claim, ClaimError> {
        let holder = self.etcd.run(|etcd| self.bind(etcd, &claim)).await;
        let holder = holder.map_err(|error| ClaimError(error.to_string()))?;
        let node = holder.map_err(|error| ClaimError(format!("its claim in etcd is left alone: {error}")))?;
        Ok(Claim { key: claim.key, node, replaces: None })
    }
}
