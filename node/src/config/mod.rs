//! A node's settings: defaults, then one TOML file, then `AENV_*` variables.

mod build;
mod cluster;
mod network;
mod p2p;
mod pool;
mod proxy;
mod storage;

use std::{
    env, fs, io,
    ops::RangeInclusive,
    path::{self, Path, PathBuf},
};

use self::build::Build;
pub use self::cluster::EtcdMembership;
pub(crate) use self::{network::Network, pool::Pool, proxy::SandboxProxy};
use serde::Deserialize;

const DEFAULT_HOME: &str = "/var/lib/aenv";
const LARGEST_FILE: u64 = 1 << 20;

/// Settings that cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The file is missing, too large or not text.
    #[error("cannot read the configuration {}: {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
    /// The file is not TOML, or has a key or value that is not ours.
    #[error("the configuration {} is invalid: {reason}", path.display())]
    Invalid {
        /// The file.
        path: PathBuf,
        /// What is wrong, and where.
        reason: String,
    },
    /// A variable has a value that cannot be used.
    #[error("{name} must be {rule}")]
    Variable {
        /// The variable.
        name: &'static str,
        /// What its value must be.
        rule: &'static str,
    },
}

/// A node's settings.
#[derive(Clone, Debug)]
pub struct Config {
    home: PathBuf,
    deps: PathBuf,
    pub(crate) settings: Settings,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Settings {
    home_path: Option<PathBuf>,
    deps_path: Option<PathBuf>,
    pub(crate) machine: Machine,
    pub(crate) orchestrator: Orchestrator,
    pub(crate) vmm: Vmm,
    pub(crate) firecracker: Firecracker,
    pub(crate) block: Block,
    pub(crate) envd: Envd,
    pub(crate) journal: Journal,
    pub(crate) network: Network,
    pub(crate) sandbox_proxy: SandboxProxy,
    pub(crate) build: Build,
    pub(crate) pool: Pool,
    pub(crate) cluster: cluster::Cluster,
    pub(crate) sandbox: cluster::Sandbox,
    pub(crate) p2p: p2p::P2p,
    image: storage::Image,
    ublk: storage::Ublk,
    snapshot: storage::Snapshot,
    backend: storage::Backend,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Machine {
    /// Two on KVM. One when emulated or on a single core, where a second mostly adds locking.
    pub(crate) vcpu_count: Option<u32>,
    pub(crate) mem_size_mib: u32,
}

impl Default for Machine {
    fn default() -> Self {
        Self { vcpu_count: None, mem_size_mib: 1024 }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Orchestrator {
    pub(crate) default_auto_pause: bool,
    pub(crate) max_sandbox_timeout_secs: u32,
    pub(crate) max_sandboxes: Option<u32>,
    pub(crate) max_memory_mib: Option<u32>,
}

impl Default for Orchestrator {
    fn default() -> Self {
        Self {
            default_auto_pause: true,
            max_sandbox_timeout_secs: 30 * 24 * 60 * 60,
            max_sandboxes: None,
            max_memory_mib: None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Vmm {
    pub(crate) kind: VmmChoice,
    pub(crate) accelerator: AcceleratorChoice,
    #[cfg(feature = "simulated")]
    #[serde(skip)]
    pub(crate) simulated: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum VmmChoice {
    #[default]
    Auto,
    Qemu,
    Firecracker,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum AcceleratorChoice {
    #[default]
    Auto,
    Kvm,
    Emulated,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Firecracker {
    pub(crate) binary_path: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Block {
    pub(crate) disks: FrontendChoice,
    pub(crate) memory: FrontendChoice,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum FrontendChoice {
    #[default]
    Auto,
    Ublk,
    Fuse,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Envd {
    pub(crate) init_timeout_secs: u32,
}

impl Default for Envd {
    fn default() -> Self {
        Self { init_timeout_secs: 120 }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Journal {
    pub(crate) checkpoint_records: u32,
    pub(crate) archive_max_mib: Option<u32>,
}

impl Default for Journal {
    fn default() -> Self {
        Self { checkpoint_records: 10_000, archive_max_mib: None }
    }
}

impl Config {
    /// Reads `file`, if there is one, and the environment.
    pub fn load(file: Option<&Path>) -> Result<Self, ConfigError> {
        let mut settings = file.map(read).transpose()?.unwrap_or_default();
        let from_env = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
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
        settings.firecracker.binary_path =
            resolve("AENV_FIRECRACKER", settings.firecracker.binary_path.take());
        let store = &mut settings.backend.posix_fs.snapshot_store;
        *store = resolve("AENV_SNAPSHOT_STORE", store.take());
        settings.sandbox_proxy.resolve(resolve);
        settings.cluster.resolve(resolve)?;
        settings.sandbox.resolve()?;
        settings.pool.resolve()?;
        settings.p2p.resolve()?;
        Ok(Self { home, deps, settings })
    }

    /// Where the node keeps its journal, layers and secrets.
    pub fn home_path(&self) -> &Path {
        &self.home
    }

    /// How the node is to register in etcd, if it is.
    pub fn etcd_membership(&self) -> Option<EtcdMembership<'_>> {
        self.settings.cluster.etcd_membership()
    }

    /// Where `aenv setup` keeps the guest kernel and the root filesystem of `base`.
    pub fn deps_path(&self) -> &Path {
        &self.deps
    }
}

fn read(path: &Path) -> Result<Settings, ConfigError> {
    let text = fs::File::open(path)
        .and_then(|file| io::read_to_string(io::Read::take(file, LARGEST_FILE + 1)))
        .map_err(|cause| ConfigError::Read { path: path.into(), cause })?;
    parse(&text).map_err(|reason| ConfigError::Invalid { path: path.into(), reason })
}

fn parse(text: &str) -> Result<Settings, String> {
    if text.len() as u64 > LARGEST_FILE {
        return Err("it is larger than 1 MiB".into());
    }
    let settings: Settings = toml::from_str(text).map_err(|error| explain(text, &error))?;
    settings.check_storage()?;
    settings.network.check()?;
    settings.sandbox_proxy.check()?;
    settings.build.check()?;
    settings.pool.check()?;
    settings.cluster.check()?;
    settings.sandbox.check()?;
    settings.p2p.check()?;
    let ranges: [(&str, u32, RangeInclusive<u32>); _] = [
        ("machine.vcpu_count", settings.machine.vcpu_count.unwrap_or(1), 1..=32),
        ("machine.mem_size_mib", settings.machine.mem_size_mib, 128..=1 << 20),
        (
            "orchestrator.max_sandbox_timeout_secs",
            settings.orchestrator.max_sandbox_timeout_secs,
            1..=u32::MAX,
        ),
        ("orchestrator.max_sandboxes", settings.orchestrator.max_sandboxes.unwrap_or(1), 1..=u32::MAX),
        ("orchestrator.max_memory_mib", settings.orchestrator.max_memory_mib.unwrap_or(128), 128..=u32::MAX),
        ("envd.init_timeout_secs", settings.envd.init_timeout_secs, 1..=3600),
        ("journal.checkpoint_records", settings.journal.checkpoint_records, 1..=u32::MAX),
    ];
    match ranges.into_iter().find(|(_, value, range)| !range.contains(value)) {
        Some((key, value, range)) => {
            Err(format!("{key} is {value}, and must be {} to {}", range.start(), range.end()))
        }
        None => Ok(settings),
    }
}

/// TOML's own message quotes the line, which is left out where it may hold a secret.
fn explain(text: &str, error: &toml::de::Error) -> String {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let number = before.matches('\n').count();
    let line = text.lines().nth(number).unwrap_or_default().to_ascii_lowercase();
    if ["secret", "token", "password"].iter().any(|word| line.contains(word)) {
        return format!("line {}: {}", number + 1, error.message());
    }
    error.to_string()
}

#[cfg(test)]
mod tests {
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
