//! Each VM's relay for DNS and for egress by domain. What it was last told is kept in a file, for the next server.

use std::{collections::HashMap, fs, io, path::PathBuf, sync::Arc};

use aenv_daemon::log;
use aenv_network::{Policy, Relay, RelayHost, RelaySettings};
use aenv_vmm::Identity;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{Dir, VERSION, dir::RELAYS, server::Ending};

#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) version: u32,
    pub(crate) process: Identity,
    pub(crate) policy: Policy,
}

pub(crate) struct Relays {
    dir: Dir,
    host: Arc<RelayHost>,
    ending: Ending,
    /// By the first VMM, since a launch that is done again keeps its VM's ID.
    running: Mutex<HashMap<Identity, watch::Sender<Arc<Policy>>>>,
}

impl Relays {
    /// Starts those that the last server had.
    pub(crate) fn resume(dir: Dir, settings: RelaySettings, ending: Ending) -> io::Result<Arc<Self>> {
        let host = RelayHost::new(settings, ending.retiring.clone());
        let relays = Arc::new(Self { dir, host, ending, running: Mutex::default() });
        for name in relays.dir.names(RELAYS)? {
            let path = relays.dir.0.join(RELAYS).join(name);
            let order = fs::read(&path).ok().and_then(|bytes| serde_json::from_slice::<Order>(&bytes).ok());
            match order.filter(|it| it.version == VERSION && path == relays.file(&it.process)) {
                Some(order) => relays.tell(order, true).unwrap_or_else(log),
                None => relays.dir.remove(path)?,
            }
        }
        Ok(relays)
    }

    fn file(&self, process: &Identity) -> PathBuf {
        self.dir.file_of(RELAYS, process)
    }

    /// Blocks.
    pub(crate) fn tell(self: &Arc<Self>, order: Order, is_needed: bool) -> io::Result<()> {
        let (mut running, is_retired) = (self.running.lock(), self.ending.retiring.is_cancelled());
        if let Some(policy) = running.get(&order.process) {
            policy.send_replace(Arc::new(order.policy.clone()));
        } else if is_retired {
            return Ok(());
        } else if is_needed && let Some(policy) = self.start(&order)? {
            running.insert(order.process.clone(), policy);
        } else {
            return self.dir.remove(self.file(&order.process));
        }
        if is_retired { Ok(()) } else { self.keep(&order) }
    }

    fn start(self: &Arc<Self>, order: &Order) -> io::Result<Option<watch::Sender<Arc<Policy>>>> {
        let name = order.process.clone();
        let Some((holder, network)) = self.dir.network(&name)? else { return Ok(None) };
        let (sender, policy) = watch::channel(Arc::new(order.policy.clone()));
        let (relaying, this) = (Relay::new(self.host.clone(), network, policy).listen()?, self.clone());
        self.ending.work.spawn(async move {
            let is_gone = tokio::select! {
                () = relaying => false,
                () = this.dir.ended(&name, holder) => true,
            };
            this.running.lock().remove(&name);
            if is_gone {
                this.dir.remove(this.file(&name)).unwrap_or_else(log);
            }
        });
        Ok(Some(sender))
    }

    /// Where the new policy cannot be written, as on a full disk, the old one must not come back.
    fn keep(&self, order: &Order) -> io::Result<()> {
        let (path, bytes) = (self.file(&order.process), serde_json::to_vec(order)?);
        if fs::read(&path).is_ok_and(|kept| kept == bytes) {
            return Ok(());
        }
        self.dir.replace(&path, &bytes).or_else(|_| self.dir.remove(&path))
    }
}

#[cfg(test)]
mod tests {
    use aenv_network::Entries;

    use super::*;

    #[test]
    fn order_of_version_1_reads_and_is_written_the_same() {
        let fixture = r#"{"version":1,"process":{"pid":7,"started":9,"boot_id":"b"},"policy":{"addresses":[[16843009,16843009]],"lookups":"AllowedDomains","domains":[{"Exactly":"a.example"},{"Below":"b.example"}]}}"#;
        let (allow, order) = (
            ["1.1.1.1", "a.example", "*.b.example"].map(String::from),
            serde_json::from_str::<Order>(fixture).unwrap(),
        );
        assert_eq!(
            order.policy,
            Policy::parse(Entries { allow: &allow, offline: true, ..Entries::default() }).unwrap()
        );
        assert_eq!(serde_json::to_string(&order).unwrap(), fixture);
    }
}
