//! Settings for a node that is one of several.

use std::path::PathBuf;

use aenv_protocol::etcd::{EtcdSettings, is_origin};

use super::{ConfigError, Secret};

const KEY: &str = "AENV_CLUSTER_KEY";
const ADVERTISE_URL: &str = "AENV_CLUSTER_ADVERTISE_URL";
const ORIGIN: &str = "a scheme, a host and a port, such as http://10.0.0.1:8000";
const SEED: &str = "AENV_SANDBOX_ACCESS_TOKEN_HASH_SEED";

aenv_config::tables! {
    pub(crate) struct Cluster {
        /// What nodes, gateways and schedulers share. Without it, the node has no cluster routes.
        #[serde(skip)]
        pub(crate) key: Option<Secret>,
        /// Certificates to trust, in PEM, when another node's URL is https.
        pub(crate) ca_file: Option<PathBuf>,
        /// Where gateways reach this node, which it tells etcd.
        pub(super) advertise_url: Option<String>,
        pub(super) etcd: Option<EtcdSettings>,
    }

    pub(crate) struct Sandbox {
        pub(crate) access_token_hash_seed: Option<Secret>,
    }
}

/// What a node needs to register in etcd.
pub struct EtcdMembership<'a> {
    pub etcd: &'a EtcdSettings,
    pub advertise_url: &'a str,
    pub cluster_key: &'a str,
}

impl Cluster {
    pub(super) fn check(&self) -> Result<(), String> {
        match (&self.advertise_url, &self.etcd) {
            (Some(url), _) if !is_origin(url) => Err(format!("cluster.advertise_url must be {ORIGIN}")),
            (Some(_), None) => {
                Err("cluster.advertise_url is only told to etcd, and needs [cluster.etcd]".into())
            }
            (_, etcd) => etcd.as_ref().map_or(Ok(()), |etcd| etcd.check("cluster.etcd")),
        }
    }

    /// Applies variables, and makes paths absolute with `resolve(variable, configured)`.
    pub(super) fn resolve(
        &mut self,
        resolve: impl Fn(&'static str, Option<PathBuf>) -> Option<PathBuf>,
    ) -> Result<(), ConfigError> {
        self.key = variable(KEY, check_key)?;
        self.ca_file = resolve("AENV_CLUSTER_CA_FILE", self.ca_file.take());
        let Some(etcd) = &mut self.etcd else { return Ok(()) };
        // No variable has an empty name, so these come from the file alone.
        etcd.resolve(|path| resolve("", Some(path.into())).unwrap_or_default());
        let advertised = variable(ADVERTISE_URL, |url| is_origin(url).then_some(()).ok_or(ORIGIN))?;
        self.advertise_url = advertised.map(|url| url.0).or(self.advertise_url.take());
        if self.advertise_url.is_none() {
            let rule = "set for [cluster.etcd], unless cluster.advertise_url is";
            return Err(ConfigError::Variable { name: ADVERTISE_URL, rule });
        }
        if self.key.is_none() {
            return Err(ConfigError::Variable { name: KEY, rule: "set for [cluster.etcd]" });
        }
        Ok(())
    }
}

impl Sandbox {
    pub(super) fn check(&self) -> Result<(), String> {
        let checked = self.access_token_hash_seed.as_ref().map_or(Ok(()), |seed| check_seed(&seed.0));
        checked.map_err(|rule| format!("sandbox.access_token_hash_seed must be {rule}"))
    }

    pub(super) fn resolve(&mut self) -> Result<(), ConfigError> {
        self.access_token_hash_seed = variable(SEED, check_seed)?.or(self.access_token_hash_seed.take());
        Ok(())
    }
}

type Rule = fn(&str) -> Result<(), &'static str>;

fn variable(name: &'static str, rule: Rule) -> Result<Option<Secret>, ConfigError> {
    let Some(value) = aenv_config::text_variable(name) else { return Ok(None) };
    rule(&value).map_err(|rule| ConfigError::Variable { name, rule })?;
    Ok(Some(Secret(value)))
}

fn check_key(key: &str) -> Result<(), &'static str> {
    let is_url_safe = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte));
    let is_valid = is_url_safe && (32..=256).contains(&key.len());
    is_valid.then_some(()).ok_or("32 to 256 letters, digits or `-._~`, as from `openssl rand -hex 32`")
}

fn check_seed(seed: &str) -> Result<(), &'static str> {
    let is_valid = seed.bytes().all(|byte| byte.is_ascii_graphic()) && (16..=1024).contains(&seed.len());
    is_valid.then_some(()).ok_or("16 to 1024 printable ASCII characters, as from `openssl rand -hex 32`")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse;

    #[test]
    fn key_must_be_long_and_fit_a_header() {
        assert!(check_key(&"k".repeat(32)).is_ok());
        for key in ["k".repeat(31), "k".repeat(257), "k k".repeat(16), "é".repeat(32)] {
            assert!(check_key(&key).is_err(), "{key}");
        }
    }

    #[test]
    fn seed_is_in_no_error_and_no_log() {
        let error = parse("[sandbox]\naccess_token_hash_seed = \"hunter2\"").unwrap_err();
        assert!(error.contains("sandbox.access_token_hash_seed") && !error.contains("hunter2"), "{error}");
        let settings = parse("[sandbox]\naccess_token_hash_seed = \"hunter2hunter2hunter2\"").unwrap();
        assert!(!format!("{settings:?}").contains("hunter2"));
    }
}
