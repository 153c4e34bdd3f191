//! The VMs that the front has connections to. Each is let go of when its VMM exits.

use std::{collections::HashMap, io, sync::Arc};

use aenv_network::Network;
use aenv_proxy::Upstream;
use aenv_vmm::{Identity, Process};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::ingress;

#[derive(Clone, Default)]
pub(crate) struct Guests(Arc<Mutex<HashMap<Identity, Arc<Upstream>>>>);

impl Guests {
    /// Nothing, if the VMM is gone.
    pub(crate) fn upstream(&self, identity: &Identity) -> io::Result<Option<Arc<Upstream>>> {
        let mut known = self.0.lock();
        if let Some(upstream) = known.get(identity) {
            return Ok(Some(upstream.clone()));
        }
        let Some((process, network)) = find(identity)? else { return Ok(None) };
        let (gone, this) = (CancellationToken::new(), self.clone());
        let upstream = Arc::new(ingress::upstream(network, gone.clone()));
        known.insert(identity.clone(), upstream.clone());
        tokio::spawn(async move {
            process.exited().await;
            this.0.lock().remove(&process.identity);
            gone.cancel();
        });
        Ok(Some(upstream))
    }
}

/// A VMM that runs, and its network.
pub(crate) fn find(identity: &Identity) -> io::Result<Option<(Process, Network)>> {
    let Some(process) = Process::find(identity)? else { return Ok(None) };
    Ok(process.network()?.map(|network| (process, network)))
}
