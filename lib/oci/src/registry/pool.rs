//! The HTTP clients, and so the connections, of each registry.

use std::{
    collections::HashMap,
    path::PathBuf,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::tls::Files;
use crate::https::explain;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How often `certs.d` is read while a registry is in use, so that a change needs no restart.
const READ_EVERY: Duration = Duration::from_secs(1);
const MOST_CLIENTS: usize = 256;

/// How a request goes out.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Route {
    /// Its certificates also serve for its token service, and for where it redirects.
    pub(super) registry: String,
    pub(super) verifies: bool,
    pub(super) may_use_proxy: bool,
}

struct Pooled {
    client: reqwest::Client,
    files: Files,
    read: Instant,
}

pub(super) struct Pool {
    certs_dirs: Vec<PathBuf>,
    clients: Mutex<HashMap<Route, Pooled>>,
}

impl Pool {
    pub(super) fn new(certs_dirs: Vec<PathBuf>) -> Self {
        Self { certs_dirs, clients: Mutex::default() }
    }

    pub(super) fn client(&self, route: Route) -> Result<reqwest::Client, String> {
        let mut clients = self.clients.lock();
        if let Some(pooled) = clients.get(&route).filter(|it| it.read.elapsed() < READ_EVERY) {
            return Ok(pooled.client.clone());
        }
        let files = Files::read(&self.certs_dirs, &route.registry)?;
        let client = match clients.remove(&route).filter(|it| it.files == files) {
            Some(pooled) => pooled.client,
            None => {
                let builder = reqwest::Client::builder()
                    .user_agent(concat!("aenv/", env!("CARGO_PKG_VERSION")))
                    .redirect(reqwest::redirect::Policy::none())
                    .connect_timeout(CONNECT_TIMEOUT)
                    .tls_backend_preconfigured(files.config(route.verifies)?);
                if route.may_use_proxy { builder } else { builder.no_proxy() }.build().map_err(explain)?
            }
        };
        if clients.len() >= MOST_CLIENTS {
            clients.clear();
        }
        clients.insert(route, Pooled { client: client.clone(), files, read: Instant::now() });
        Ok(client)
    }
}
