//! What is stored in etcd, under the cluster's prefix.
//!
//! | Key | Value | Lasts |
//! |---|---|---|
//! | `nodes/NODE/head` | [`Head`] | Until the node retires |
//! | `nodes/NODE/sandboxes/ID` | [`Binding`] | Until the node's feed removes it |
//! | `nodes/NODE/templates/ID` | `Template` | The same |
//! | `nodes/NODE/status` | `Status` | As long as the node's lease |
//! | `claims/SHA256` | [`Claimed`] | A day, under a lease that many share |
//!
//! A value is `{"version": 1, "value": ...}`. One of a newer version is never used or changed.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};

use crate::nodes::Position;

const VERSION: u32 = 1;

/// Written by every transaction of its node, which also checks that no one else has written it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Head {
    /// It outlasts the lease, since the sandboxes of a silent node are still tried.
    pub(super) url: String,
    /// What the node's other keys are a copy of. `None` in the middle of a change that takes
    /// several transactions.
    pub(super) at: Option<Position>,
    /// The sandboxes that this write removes. A deleted key does not say why, and one that came
    /// and went since the last write has no key at all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) removed: Vec<Removal>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Removal {
    pub(super) id: String,
    pub(super) epoch: u64,
    /// Whether it has gone to another node. Otherwise it has ended.
    pub(super) released: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Binding {
    pub(super) epoch: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Claimed {
    pub(super) node: String,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Unreadable {
    #[error("it has version {0}, from a newer release")]
    Newer(u32),
    #[error("aenv did not write it: {0}")]
    Foreign(#[from] serde_json::Error),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    value: T,
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned { version: VERSION, value }).expect("records are plain data")
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Unreadable> {
    match newer_version(bytes) {
        Some(version) => Err(Unreadable::Newer(version)),
        None => Ok(serde_json::from_slice::<Versioned<T>>(bytes)?.value),
    }
}

pub(super) fn newer_version(bytes: &[u8]) -> Option<u32> {
    #[derive(Deserialize)]
    struct Label {
        version: u32,
    }
    serde_json::from_slice(bytes).ok().map(|Label { version }| version).filter(|version| *version > VERSION)
}

/// One of a node's keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Head,
    Status,
    Sandbox(String),
    Template(String),
}

#[derive(Clone)]
pub(super) struct Keys {
    prefix: String,
}

impl Keys {
    pub(super) fn new(prefix: &str) -> Self {
        Self { prefix: prefix.into() }
    }

    pub(super) fn nodes(&self) -> String {
        format!("{}nodes/", self.prefix)
    }

    pub(super) fn node(&self, node: &str) -> String {
        format!("{}nodes/{node}/", self.prefix)
    }

    pub(super) fn part(&self, node: &str, part: &Part) -> String {
        let folder = self.node(node);
        match part {
            Part::Head => format!("{folder}head"),
            Part::Status => format!("{folder}status"),
            Part::Sandbox(id) => format!("{folder}sandboxes/{id}"),
            Part::Template(id) => format!("{folder}templates/{id}"),
        }
    }

    /// The node and the part that `key` names, unless this release does not know such keys.
    pub(super) fn parse<'a>(&self, key: &'a [u8]) -> Option<(&'a str, Part)> {
        let key = str::from_utf8(key).ok()?.strip_prefix(&self.prefix)?.strip_prefix("nodes/")?;
        let (node, rest) = key.split_once('/')?;
        let part = match rest.split_once('/') {
            None if rest == "head" => Part::Head,
            None if rest == "status" => Part::Status,
            Some(("sandboxes", id)) => Part::Sandbox(id.into()),
            Some(("templates", id)) => Part::Template(id.into()),
            _ => return None,
        };
        Some((node, part))
    }

    /// A client chooses the key, so it is hashed to a fixed size and a harmless spelling.
    pub(super) fn claim(&self, key: &str) -> String {
        format!("{}claims/{}", self.prefix, hex::encode(Sha256::digest(key)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use aenv_protocol::cluster::{Status, Template};
    use serde_json::Value;

    use super::*;

    #[test]
    fn version_1_is_still_read() {
        let stored: BTreeMap<String, Value> =
            serde_json::from_str(include_str!("../../../fixtures/etcd-v1.json")).unwrap();
        let keys = Keys::new("/aenv/");
        let value = |part: Part| {
            let key = keys.part("n1", &part);
            assert_eq!(keys.parse(key.as_bytes()), Some(("n1", part)));
            stored[&key].to_string().into_bytes()
        };
        let at = Some(Position { journal: "j1".into(), position: 7 });
        let removed = vec![Removal { id: "s0".into(), epoch: 0, released: true }];
        assert_eq!(
            decode::<Head>(&value(Part::Head)).unwrap(),
            Head { url: "http://10.0.0.1:8000".into(), at, removed }
        );
        assert_eq!(decode::<Binding>(&value(Part::Sandbox("s1".into()))).unwrap().epoch, 2);
        assert_eq!(decode::<Template>(&value(Part::Template("t1".into()))).unwrap().memory_mib, 1024);
        assert_eq!(decode::<Status>(&value(Part::Status)).unwrap().capacity.memory_mib, 65536);
        assert_eq!(decode::<Claimed>(stored[&keys.claim("abc")].to_string().as_bytes()).unwrap().node, "n1");
    }

    #[test]
    fn newer_value_is_told_from_a_foreign_one() {
        assert!(matches!(decode::<Head>(br#"{"version": 2, "shape": []}"#), Err(Unreadable::Newer(2))));
        assert!(matches!(decode::<Head>(b"hello"), Err(Unreadable::Foreign(_))));
    }
}
