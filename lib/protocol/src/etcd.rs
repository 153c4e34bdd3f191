//! How to reach etcd: one table, which reads the same in a node's configuration and a scheduler's.

use std::path::{Path, PathBuf};

aenv_config::tables! {
    #[derive(Eq)]
    pub struct EtcdSettings {
        /// The URLs of its members, tried in turn.
        pub endpoints: Vec<String>,
        /// What every key of this cluster starts with.
        pub prefix: String = "/aenv/".into(),
        /// The authority of the members' certificates, in PEM.
        pub ca_file: Option<PathBuf>,
        /// This client's certificate, in PEM.
        pub cert_file: Option<PathBuf>,
        /// That certificate's key, in PEM.
        pub key_file: Option<PathBuf>,
        pub user: Option<String>,
        pub password_file: Option<PathBuf>,
    }
}

impl EtcdSettings {
    /// Says what is wrong, naming the key as one of `table`.
    pub fn check(&self, table: &str) -> Result<(), String> {
        let all = |scheme| self.endpoints.iter().all(|url| url.starts_with(scheme));
        let is_tls = all("https://");
        let problem = if !(1..=16).contains(&self.endpoints.len()) {
            "endpoints must list 1 to 16 URLs"
        } else if !self.endpoints.iter().all(|url| is_origin(url)) {
            "endpoints must each be a scheme, a host and a port, such as http://10.0.0.2:2379"
        } else if !is_tls && !all("http://") {
            "endpoints must be all http or all https"
        } else if self.prefix.len() > 256 || !self.prefix.ends_with('/') {
            "prefix must end in `/`, and have at most 256 bytes"
        } else if is_tls != self.ca_file.is_some() {
            "ca_file must be set if the endpoints are https, and only then"
        } else if self.cert_file.is_some() != self.key_file.is_some() {
            "cert_file and key_file must be set together"
        } else if self.cert_file.is_some() && !is_tls {
            "cert_file needs https endpoints"
        } else if self.user.is_some() != self.password_file.is_some() {
            "user and password_file must be set together"
        } else {
            return Ok(());
        };
        Err(format!("{table}.{problem}"))
    }

    /// Replaces each file's path, as to make it absolute.
    pub fn resolve(&mut self, resolve: impl Fn(&Path) -> PathBuf) {
        for file in [&mut self.ca_file, &mut self.cert_file, &mut self.key_file, &mut self.password_file] {
            *file = file.as_deref().map(&resolve);
        }
    }
}

/// Whether `url` is http or https, and has no login, path or query.
pub fn is_origin(url: &str) -> bool {
    let authority = url.strip_prefix("http://").or_else(|| url.strip_prefix("https://")).unwrap_or_default();
    let authority = authority.strip_suffix('/').unwrap_or(authority);
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port),
        _ => (authority, "80"),
    };
    let is_host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => {
            (1..=253).contains(&host.len())
                && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        }
    };
    is_host && !port.starts_with('+') && port.parse::<u16>().is_ok_and(|port| port > 0)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn origin_has_a_host_and_nothing_after_its_port() {
        for url in ["http://a", "https://a.b:1/", "http://[::1]", "http://[fd00::2]:8000"] {
            assert!(is_origin(url), "{url}");
        }
        for url in ["a:1", "http://", "http://a:0", "http://a:1/b", "http://u:p@a", "http://::1", "ftp://a"] {
            assert!(!is_origin(url), "{url}");
        }
    }

    #[test]
    fn setting_that_would_have_no_effect_is_refused_by_name() {
        let plain = ["http://a:2379"];
        for (settings, key) in [
            (json!({}), "endpoints"),
            (json!({"endpoints": ["http://a", "https://b"]}), "endpoints"),
            (json!({"endpoints": ["https://a"]}), "ca_file"),
            (json!({"endpoints": plain, "ca_file": "ca"}), "ca_file"),
            (json!({"endpoints": plain, "key_file": "key"}), "cert_file"),
            (json!({"endpoints": plain, "cert_file": "cert", "key_file": "key"}), "cert_file"),
            (json!({"endpoints": plain, "user": "me"}), "user"),
            (json!({"endpoints": plain, "prefix": "/aenv"}), "prefix"),
        ] {
            let error = serde_json::from_value::<EtcdSettings>(settings).unwrap().check("etcd").unwrap_err();
            assert!(error.starts_with(&format!("etcd.{key} ")), "{error}");
        }
    }
}
