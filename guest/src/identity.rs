//! Who this sandbox is. Each `/init` replaces it, and it outlives a restart of the server.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_protocol::agent::{Init, Setup};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use tokio::sync::watch;

/// It is stored without a version: the file is in memory, and only the binary that wrote it reads it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) access_token: Option<String>,
    /// The sandbox's variables, E2B's own among them.
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) setup: Setup,
}

impl Identity {
    pub(crate) fn new(init: Init, setup: Setup) -> Self {
        let mut env = init.env;
        env.insert("E2B_SANDBOX".into(), "true".into());
        env.insert("E2B_SANDBOX_ID".into(), init.sandbox_id);
        env.insert("E2B_TEMPLATE_ID".into(), init.template_id);
        Self { access_token: init.access_token, env, setup }
    }

    /// Whether a request that offers this token may proceed.
    pub(crate) fn admits(&self, offered: Option<&str>) -> bool {
        self.access_token.as_ref().is_none_or(|token| {
            offered.is_some_and(|offered| token.as_bytes().ct_eq(offered.as_bytes()).into())
        })
    }
}

pub(crate) struct IdentityCell {
    current: watch::Sender<Option<Arc<Identity>>>,
    file: Option<PathBuf>,
}

impl IdentityCell {
    /// Starts from what an earlier server left in `file`. Without that, envd stays closed.
    pub(crate) fn recover(file: Option<PathBuf>) -> Self {
        let stored = file.as_ref().and_then(|file| fs::read(file).ok());
        let identity = stored.and_then(|json| serde_json::from_slice(&json).ok());
        Self { current: watch::Sender::new(identity.map(Arc::new)), file }
    }

    pub(crate) fn get(&self) -> Option<Arc<Identity>> {
        self.current.borrow().clone()
    }

    /// Stores first, so that a restarted server never returns to a parent's token.
    pub(crate) fn replace(&self, identity: Identity) -> io::Result<()> {
        if let Some(file) = &self.file {
            let next = file.with_extension("next");
            OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&next)?
                .write_all(&serde_json::to_vec(&identity)?)?;
            fs::rename(next, file)?;
        }
        self.current.send_replace(Some(Arc::new(identity)));
        Ok(())
    }

    /// Resolves at the first replacement after this call.
    pub(crate) fn replaced(&self) -> impl Future<Output = ()> + use<> {
        let mut changes = self.current.subscribe();
        async move {
            let _ = changes.changed().await;
        }
    }
}
