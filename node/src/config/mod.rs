//! A node's settings: defaults, then one TOML file, then `AENV_*` variables.

mod agentenv;
mod build;
mod cluster;
mod orchestrator;
mod p2p;
mod pool;
mod proxy;
mod storage;
mod vm;

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    path::{self, Path, PathBuf},
    str::FromStr,
};

use aenv_config::within;
use aenv_network::NetworkSettings;
use aenv_vmm::settings::{ConfinementSettings, FirecrackerSettings, VmmSettings};
use serde::Deserialize;
use uuid::Uuid;

pub use self::cluster::EtcdMembership;
use self::vm::{Envd, Machine};
pub(crate) use self::{
    build::Build,
    orchestrator::Orchestrator,
    pool::Pool,
    proxy::SandboxProxy,
    vm::{Block, FrontendChoice},
};

const DEFAULT_HOME: &str = "/var/lib/aenv";

/// Settings that cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read the configuration {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("the configuration {} is invalid: {reason}", path.display())]
    Invalid { path: PathBuf, reason: String },
    #[error("{name} must be {rule}")]
    Variable { name: &'static str, rule: &'static str },
    /// Variables are set that ask for what aenv does not do.
    #[error("{0}")]
    Unsupported(String),
}

#[derive(Clone, Debug)]
pub struct Config {
    /// Where the node keeps its journal, layers and secrets.
    pub home: PathBuf,
    /// Where `aenv setup` keeps the guest kernel and the root filesystem of `base`.
    pub deps: PathBuf,
    /// The file of named API keys.
    pub api_keys: PathBuf,
    pub(crate) settings: Settings,
}

aenv_config::tables! {
    pub(crate) struct Settings {
        home_path: Option<PathBuf>,
        deps_path: Option<PathBuf>,
        api_keys_path: Option<PathBuf>,
        listen_addr: SocketAddr = (Ipv4Addr::LOCALHOST, 8000).into(),
        pub(crate) machine: Machine,
        pub(crate) orchestrator: Orchestrator,
        pub(crate) vmm: VmmSettings,
        pub(crate) confinement: ConfinementSettings,
        pub(crate) firecracker: FirecrackerSettings,
        pub(crate) block: Block,
        pub(crate) envd: Envd,
        pub(crate) journal: Journal,
        pub(crate) network: NetworkSettings,
        pub(crate) sandbox_proxy: SandboxProxy,
        pub(crate) build: Build,
        pub(crate) pool: Pool,
        pub(crate) cluster: cluster::Cluster,
        pub(crate) sandbox: cluster::Sandbox,
        pub(crate) p2p: p2p::P2p,
        pub(crate) node_identity: NodeIdentity,
        pub(crate) observability: pool::Switch,
        image: storage::Image,
        ublk: storage::Ublk,
        snapshot: storage::Snapshot,
        backend: storage::Backend,
    }

    pub(crate) struct NodeIdentity {
        pub(crate) cluster_id: ClusterId,
    }

    pub(crate) struct Journal {
        pub(crate) checkpoint_records: u32 = 10_000,
        pub(crate) archive_max_mib: Option<u32>,
    }
}

/// Text that no log may show.
#[derive(Clone, derive_more::Debug, PartialEq, Deserialize)]
#[debug("(secret)")]
pub(crate) struct Secret(String);

impl Secret {
    pub(crate) fn expose(&self) -> &str {
        &self.0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct ClusterId(pub(crate) Uuid);

impl TryFrom<String> for ClusterId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self).map_err(|_| "it must be a UUID")
    }
}

impl Config {
    /// Reads `file`, if there is one, and the environment.
    pub fn load(file: Option<&Path>) -> Result<Self, ConfigError> {
        let mut settings = file.map(read).transpose()?.unwrap_or_default();
        if let objections @ [_, ..] = agentenv::objections().as_slice() {
            return Err(ConfigError::Unsupported(objections.join("\n")));
        }
        let from_env = |name| aenv_config::variable(name).map(PathBuf::from);
        let beside_file = |path: PathBuf| file.and_then(Path::parent).unwrap_or(Path::new("")).join(path);
        // VMMs and the block daemon have working directories of their own.
        let absolute = |path: PathBuf| path::absolute(&path).unwrap_or(path);

        let home = from_env("AENV_HOME_PATH").or(settings.home_path.take().map(beside_file));
        let home = absolute(home.unwrap_or_else(|| DEFAULT_HOME.into()));
        let resolve = |name, configured: Option<PathBuf>| {
            let configured = configured.map(|path| match path.strip_prefix("$AENV_HOME") {
                Ok(rest) => home.join(rest),
                Err(_) => beside_file(path),
            });
            from_env(name).or(configured).map(absolute)
        };
        let deps = resolve("AENV_DEPS_PATH", settings.deps_path.take()).unwrap_or_else(|| home.join("deps"));
        let api_keys = resolve(aenv_keys::PATH_VARIABLE, settings.api_keys_path.take());
        let api_keys = api_keys.unwrap_or_else(|| home.join("secrets/keys.json"));
        let listen = parsed("API_ADDR", "an IP address and a port, such as 0.0.0.0:8000")?;
        settings.listen_addr = listen.unwrap_or(settings.listen_addr);
        let cluster = &mut settings.node_identity.cluster_id.0;
        *cluster = parsed("AENV_CLUSTER_ID", "a UUID")?.unwrap_or(*cluster);
        settings.firecracker.installed = deps.join("firecracker");
        settings.firecracker.binary_path =
            resolve("AENV_FIRECRACKER", settings.firecracker.binary_path.take());
        settings.firecracker.cpu_template =
            resolve("AENV_FIRECRACKER_CPU_TEMPLATE", settings.firecracker.cpu_template.take());
        let store = &mut settings.backend.posix_fs.snapshot_store;
        *store = resolve("AENV_SNAPSHOT_STORE", store.take());
        settings.sandbox_proxy.resolve(resolve);
        settings.cluster.resolve(resolve)?;
        settings.sandbox.resolve()?;
        settings.orchestrator.resolve()?;
        settings.pool.resolve()?;
        settings.p2p.resolve()?;
        Ok(Self { home, deps, api_keys, settings })
    }

    /// For a node that only tries the host: it has a home of its own, and no cluster, repository or limits.
    pub fn throwaway(self, home: &Path) -> Self {
        let Settings { machine, vmm, confinement, firecracker, block, envd, network, pool, .. } =
            self.settings;
        let settings = Settings {
            machine,
            vmm,
            confinement,
            firecracker,
            block,
            envd,
            network,
            pool,
            ..Settings::default()
        };
        Self { home: home.into(), deps: self.deps, api_keys: home.join("secrets/keys.json"), settings }
    }

    /// The address of the API and the proxy, unless the node is given another.
    pub fn listen_addr(&self) -> SocketAddr {
        self.settings.listen_addr
    }

    /// How the node is to register in etcd, if it is.
    pub fn etcd_membership(&self) -> Option<EtcdMembership<'_>> {
        let cluster = &self.settings.cluster;
        let (etcd, advertise_url) = (cluster.etcd.as_ref()?, cluster.advertise_url.as_ref()?);
        Some(EtcdMembership { etcd, advertise_url, cluster_key: cluster.key.as_ref()?.expose() })
    }

    pub fn firecracker(&self) -> &FirecrackerSettings {
        &self.settings.firecracker
    }
}

fn read(path: &Path) -> Result<Settings, ConfigError> {
    let text = aenv_config::read(path).map_err(|cause| ConfigError::Read { path: path.into(), cause })?;
    parse(&text).map_err(|reason| ConfigError::Invalid { path: path.into(), reason })
}

fn parse(text: &str) -> Result<Settings, String> {
    let settings: Settings = aenv_config::parse(text, agentenv::KEYS)?;
    settings.check_storage()?;
    settings.check_vm()?;
    settings.orchestrator.check()?;
    settings.network.check()?;
    settings.sandbox_proxy.check()?;
    settings.build.check()?;
    settings.pool.check()?;
    settings.cluster.check()?;
    settings.sandbox.check()?;
    settings.p2p.check()?;
    within("journal.checkpoint_records", settings.journal.checkpoint_records, 1..=u32::MAX.into())?;
    Ok(settings)
}

/// A variable's value, if it is set. `rule` says what it must be.
fn parsed<T: FromStr>(name: &'static str, rule: &'static str) -> Result<Option<T>, ConfigError> {
    let value = aenv_config::text_variable(name).map(|text| text.to_ascii_lowercase().parse());
    value.transpose().map_err(|_| ConfigError::Variable { name, rule })
}

#[cfg(test)]
mod tests {
    use aenv_vmm::settings::VmmChoice;

    use super::*;

    #[test]
    fn crlf_and_a_byte_order_mark_read_the_same() {
        let text = "[machine]\nvcpu_count = 4\n[vmm]\nkind = \"qemu\"\n";
        let plain = parse(text).unwrap();
        assert_eq!((plain.machine.vcpu_count, plain.vmm.kind), (Some(4), VmmChoice::Qemu));
        assert_eq!(parse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap(), plain);
    }

    #[test]
    fn unknown_key_and_impossible_value_are_named() {
        assert!(parse("[machine]\nvcpus = 4").unwrap_err().contains("vcpus"));
        assert!(parse("[machine]\nmem_size_mib = 1").unwrap_err().contains("machine.mem_size_mib is 1"));
    }
}
