//! Where the nodes are found.

use std::num::NonZeroU16;

use aenv_protocol::etcd::EtcdSettings;
use serde::Deserialize;

aenv_config::tables! {
    pub(crate) struct Discovery {
        pub(crate) mode: Mode,
        /// The URLs of the nodes, in the static mode.
        pub(crate) nodes: Vec<String>,
        pub(crate) etcd: Option<EtcdSettings>,
        pub(crate) kubernetes: Option<Kubernetes>,
    }

    pub(crate) struct Kubernetes {
        /// By default, the pod's own.
        pub(crate) namespace: Option<String>,
        pub(crate) service_name: String = "aenv-nodes".into(),
        /// It says how many nodes there should be.
        pub(crate) daemon_set_name: String = "aenv-node".into(),
        /// The nodes' own port. The Service's is not used, since no request goes through it.
        pub(crate) port: NonZeroU16 = NonZeroU16::new(8000).expect("it is not zero"),
        pub(crate) scheme: Scheme = Scheme::Http,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mode {
    #[default]
    Static,
    Etcd,
    Kubernetes,
}

#[derive(Clone, Copy, Debug, derive_more::Display, PartialEq, Deserialize)]
#[display(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub(crate) enum Scheme {
    Http,
    Https,
}

impl Discovery {
    /// Refuses the settings of a mode that is not chosen, and those that the chosen one cannot use.
    pub(crate) fn check(&self) -> Result<(), String> {
        for (key, is_set, mode, name) in [
            ("nodes", !self.nodes.is_empty(), Mode::Static, "static"),
            ("etcd", self.etcd.is_some(), Mode::Etcd, "etcd"),
            ("kubernetes", self.kubernetes.is_some(), Mode::Kubernetes, "kubernetes"),
        ] {
            if is_set && self.mode != mode {
                return Err(format!("discovery.{key} needs discovery.mode = \"{name}\""));
            }
        }
        if let Some(Kubernetes { namespace, service_name, daemon_set_name, .. }) = &self.kubernetes {
            // They become part of a path and of a selector.
            for (key, name) in [
                ("namespace", namespace.as_ref()),
                ("service_name", Some(service_name)),
                ("daemon_set_name", Some(daemon_set_name)),
            ] {
                if name.is_some_and(|name| !is_label(name)) {
                    return Err(format!("discovery.kubernetes.{key} must be 1 to 63 of a-z, 0-9 and `-`"));
                }
            }
        }
        match self.mode {
            Mode::Etcd => self.etcd.clone().unwrap_or_default().check("discovery.etcd"),
            Mode::Static | Mode::Kubernetes => Ok(()),
        }
    }
}

fn is_label(name: &str) -> bool {
    (1..=63).contains(&name.len())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn setting_that_cannot_be_used_is_named() {
        for (text, key) in [
            ("mode = 'etcd'", "discovery.etcd.endpoints"),
            ("etcd.endpoints = ['http://a:2379']", "discovery.mode = \"etcd\""),
            ("mode = 'kubernetes'\nnodes = ['http://a']", "discovery.nodes"),
            ("mode = 'kubernetes'\nkubernetes.service_name = 'a,b=c'", "service_name"),
            ("mode = 'kubernetes'\nkubernetes.namespace = '../x'", "namespace"),
            ("mode = 'kubernetes'\nkubernetes.ignore_pod_selector = 'a=b'", "ignore_pod_selector"),
        ] {
            let parsed = toml::from_str::<Discovery>(text).map_err(|error| error.to_string());
            let error = parsed.and_then(|discovery| discovery.check()).unwrap_err();
            assert!(error.contains(key), "{error}");
        }
    }
}
