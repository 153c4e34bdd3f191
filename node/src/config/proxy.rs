//! Settings for the proxy.

use std::path::PathBuf;

aenv_config::tables! {
    pub(crate) struct SandboxProxy {
        pub(crate) domains: Vec<String>,
        pub(crate) tls_cert_path: Option<PathBuf>,
        pub(crate) tls_key_path: Option<PathBuf>,
        /// How long a request waits while no node runs. The reducer keeps answers for longer than the most.
        pub(crate) node_wait_secs: u32 = 120,
    }
}

impl SandboxProxy {
    pub(super) fn check(&self) -> Result<(), String> {
        aenv_config::within("sandbox_proxy.node_wait_secs", self.node_wait_secs, 1..=600)?;
        let domains = aenv_proxy::Domains::new(&self.domains);
        domains.map(drop).map_err(|error| format!("sandbox_proxy.domains: {error}"))
    }

    /// Applies variables, and makes paths absolute with `resolve(variable, configured)`.
    pub(super) fn resolve(&mut self, resolve: impl Fn(&'static str, Option<PathBuf>) -> Option<PathBuf>) {
        if let Some(domains) = aenv_config::list_variable("AENV_SANDBOX_PROXY_DOMAINS") {
            self.domains = domains;
        }
        self.tls_cert_path = resolve("AENV_SANDBOX_PROXY_TLS_CERT_PATH", self.tls_cert_path.take());
        self.tls_key_path = resolve("AENV_SANDBOX_PROXY_TLS_KEY_PATH", self.tls_key_path.take());
    }
}
