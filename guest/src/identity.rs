//! Who this sandbox is. Each `/init` replaces it, and it outlives a restart of the server.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use aenv_protocol::agent::{Init, Setup};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use tokio::sync::watch;

use crate::web::{self, HttpError};

pub(crate) const TOKEN_HEADER: &str = "x-access-token";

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

    pub(crate) fn check_token(&self, headers: &HeaderMap) -> Result<(), HttpError> {
        let Some(token) = &self.access_token else { return Ok(()) };
        let offered = web::header(headers, TOKEN_HEADER);
        if offered.is_some_and(|offered| token.as_bytes().ct_eq(offered.as_bytes()).into()) {
            return Ok(());
        }
        let message = "missing or wrong X-Access-Token: send the sandbox's envdAccessToken";
        Err(HttpError::new(StatusCode::UNAUTHORIZED, message))
    }
}

/// The identity's file. Every resume waits for it, so it stays open and is overwritten in one call.
/// A server that dies within that call leaves the new token, or no identity at all.
struct Stored {
    path: PathBuf,
    /// With its length.
    open: Option<(File, usize)>,
}

impl Stored {
    fn replace(&mut self, mut json: Vec<u8>) -> io::Result<()> {
        let create = || File::options().write(true).create(true).truncate(true).mode(0o600).open(&self.path);
        let (file, len) = self.open.take().map_or_else(|| create().map(|file| (file, 0)), Ok)?;
        json.resize(json.len().max(len), b' ');
        file.write_all_at(&json, 0)?;
        self.open = Some((file, json.len()));
        Ok(())
    }
}

pub(crate) struct IdentityCell {
    current: watch::Sender<Option<Arc<Identity>>>,
    stored: Option<Mutex<Stored>>,
}

impl IdentityCell {
    /// Starts from what an earlier server left in `file`. Without that, envd stays closed.
    pub(crate) fn recover(file: Option<PathBuf>) -> Self {
        let stored = file.as_ref().and_then(|file| fs::read(file).ok());
        let identity = stored.and_then(|json| serde_json::from_slice(&json).ok());
        let stored = file.map(|path| Mutex::new(Stored { path, open: None }));
        Self { current: watch::Sender::new(identity.map(Arc::new)), stored }
    }

    pub(crate) fn get(&self) -> Option<Arc<Identity>> {
        self.current.borrow().clone()
    }

    /// Stores first, so that a restarted server never returns to a parent's token.
    pub(crate) fn replace(&self, identity: Identity) -> io::Result<()> {
        if let Some(stored) = &self.stored {
            stored.lock().replace(serde_json::to_vec(&identity)?)?;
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
