//! The VMs that the front has connections to. Each is let go of when its network ends.

use std::{collections::HashMap, io, sync::Arc};

use aenv_proxy::Upstream;
use aenv_vmm::Identity;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{Dir, ingress};

#[derive(Clone, Default)]
pub(crate) struct Guests(Arc<Mutex<HashMap<Identity, Arc<Upstream>>>>);

impl Guests {
    /// Nothing, if the network of this name has ended.
    pub(crate) fn upstream(&self, dir: &Dir, name: Identity) -> io::Result<Option<Arc<Upstream>>> {
        let mut known = self.0.lock();
        if let Some(upstream) = known.get(&name) {
            return Ok(Some(upstream.clone()));
        }
        let Some((holder, network)) = dir.network(&name)? else { return Ok(None) };
        let (gone, this, dir) = (CancellationToken::new(), self.clone(), dir.clone());
        let upstream = Arc::new(ingress::upstream(network, gone.clone()));
        known.insert(name.clone(), upstream.clone());
        tokio::spawn(async move {
            dir.ended(&name, holder).await;
            this.0.lock().remove(&name);
            gone.cancel();
        });
        Ok(Some(upstream))
    }
}
