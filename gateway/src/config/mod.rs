//! The settings of a gateway and of a scheduler: defaults, then one TOML file, then variables and flags.

pub(crate) mod discovery;

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use aenv_config::within;
pub(crate) use discovery::Discovery;

use crate::{ServeError, scheduler::Strategy};

aenv_config::tables! {
    /// What a gateway and a scheduler read. Both can be given the same file.
    pub struct Config {
        pub(crate) gateway: Gateway,
        pub(crate) scheduler: Scheduler,
        pub(crate) discovery: Discovery,
        pub(crate) cluster: Cluster,
    }

    pub(crate) struct Gateway {
        pub(crate) http_listen_addr: SocketAddr = (Ipv4Addr::LOCALHOST, 8080).into(),
        /// Without any, a scheduler runs in the gateway's process.
        pub(crate) scheduler_urls: Vec<String>,
        pub(crate) sandbox_proxy_domains: Vec<String>,
        pub(crate) tls_cert_path: Option<PathBuf>,
        pub(crate) tls_key_path: Option<PathBuf>,
        /// The nodes' named API keys.
        pub(crate) api_keys_path: Option<PathBuf>,
        /// The start of upload URLs.
        pub(crate) public_url: Option<String>,
        /// How long a node may take to show that it is there.
        pub(crate) node_timeout_secs: u32 = 5,
        /// How long a start may wait for a node to have room.
        pub(crate) start_wait_secs: u32 = 30,
        /// How long requests and streams may go on after SIGTERM.
        pub(crate) shutdown_grace_secs: u32 = 25,
    }

    pub(crate) struct Scheduler {
        pub(crate) grpc_listen_addr: SocketAddr = (Ipv4Addr::LOCALHOST, 9090).into(),
        pub(crate) strategy: Strategy,
    }

    pub(crate) struct Cluster {
        /// Certificates to trust, in PEM, when a node's URL is https.
        pub(crate) ca_file: Option<PathBuf>,
    }
}

impl Config {
    /// Reads `file`, if there is one, and the environment.
    pub fn load(file: Option<&Path>) -> Result<Self, ServeError> {
        let mut config = file.map(read).transpose()?.unwrap_or_default();
        let directory = file.and_then(Path::parent).unwrap_or(Path::new(""));
        let Self { gateway, cluster, discovery, .. } = &mut config;
        if let Some(etcd) = &mut discovery.etcd {
            etcd.resolve(|path| directory.join(path));
        }
        for (variable, path) in [
            ("AENV_SANDBOX_PROXY_TLS_CERT_PATH", &mut gateway.tls_cert_path),
            ("AENV_SANDBOX_PROXY_TLS_KEY_PATH", &mut gateway.tls_key_path),
            (aenv_keys::PATH_VARIABLE, &mut gateway.api_keys_path),
            ("AENV_CLUSTER_CA_FILE", &mut cluster.ca_file),
        ] {
            let given = aenv_config::variable(variable).map(PathBuf::from);
            *path = given.or(path.take().map(|path| directory.join(path)));
        }
        if let Some(domains) = aenv_config::list_variable("AENV_SANDBOX_PROXY_DOMAINS") {
            gateway.sandbox_proxy_domains = domains;
        }
        Ok(config)
    }

    /// Replaces the file's discovery, and its schedulers, with this list of nodes.
    #[must_use]
    pub fn with_nodes(mut self, urls: Vec<String>) -> Self {
        self.discovery = Discovery { nodes: urls, ..Discovery::default() };
        self.with_schedulers(Vec::new())
    }

    /// Has a gateway ask these schedulers, and run none of its own.
    #[must_use]
    pub fn with_schedulers(mut self, urls: Vec<String>) -> Self {
        self.gateway.scheduler_urls = urls;
        self
    }
}

fn read(path: &Path) -> Result<Config, ServeError> {
    let text =
        aenv_config::read(path).map_err(|cause| ServeError::ReadConfig { path: path.into(), cause })?;
    parse(&text).map_err(|reason| ServeError::InvalidConfig { path: path.into(), reason })
}

pub(crate) fn parse(text: &str) -> Result<Config, String> {
    let config: Config = aenv_config::parse(text, &[])?;
    config.discovery.check()?;
    within("gateway.node_timeout_secs", config.gateway.node_timeout_secs, 1..=600)?;
    within("gateway.start_wait_secs", config.gateway.start_wait_secs, 0..=3600)?;
    within("gateway.shutdown_grace_secs", config.gateway.shutdown_grace_secs, 0..=86_400)?;
    let is_url = |url: &String| {
        let uri = url.parse::<http::Uri>();
        uri.is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none())
    };
    if !config.gateway.public_url.iter().all(is_url) {
        return Err("gateway.public_url must look like https://aenv.example.com".into());
    }
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn crlf_and_a_byte_order_mark_read_the_same() {
        let text = "[scheduler]\nstrategy = \"random\"\n[discovery]\nnodes = [\"http://a:1\"]\n";
        let (plain, windows) =
            (parse(text).unwrap(), parse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))));
        assert_eq!((plain.scheduler.strategy, plain.discovery.nodes.len()), (Strategy::Random, 1));
        assert_eq!(format!("{:?}", windows.unwrap()), format!("{plain:?}"));
    }

    #[test]
    fn unknown_key_and_impossible_value_are_named() {
        assert!(parse("[gateway]\nport = 4").unwrap_err().starts_with("line 2: unknown field `port`"));
        for line in ["node_timeout_secs = 0", "shutdown_grace_secs = 86401", "public_url = 'example.com'"] {
            let key = line.split(' ').next().unwrap();
            assert!(parse(&format!("[gateway]\n{line}")).unwrap_err().contains(key), "{line}");
        }
    }
}
