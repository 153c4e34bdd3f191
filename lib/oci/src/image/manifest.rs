//! Manifests and indexes, Docker's and OCI's, and the marks of an overlaybd layer.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::json;

use super::PullError;
use crate::{Digest, registry::media};

const LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar";
const OCI_CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const DOCKER_CONFIG: &str = "application/vnd.docker.container.image.v1+json";
/// The prefix of overlaybd's annotations.
const OVERLAYBD: &str = "containerd.io/snapshot/overlaybd/";

/// An index, which has `manifests`, or an image's manifest, which has `config`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Manifest {
    schema_version: Option<u32>,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) manifests: Vec<Descriptor>,
    pub(super) config: Option<Descriptor>,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) layers: Vec<Descriptor>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Descriptor {
    #[serde(default, deserialize_with = "or_default")]
    pub(super) media_type: String,
    pub(super) digest: Digest,
    pub(super) size: u64,
    pub(super) platform: Option<Platform>,
    pub(super) artifact_type: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) annotations: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize, derive_more::Display)]
#[display("{os}/{architecture}")]
#[serde(default)]
pub(super) struct Platform {
    pub(super) os: String,
    pub(super) architecture: String,
    pub(super) variant: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum LayerKind {
    Ordinary,
    Native,
    /// A trace of reads to prefetch, with no disk data.
    Acceleration,
}

/// Go writes an empty list or map as `null`.
pub(super) fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

pub(super) fn parse<T: DeserializeOwned>(bytes: &[u8], part: &str, image: &str) -> Result<T, PullError> {
    serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes))
        .map_err(|error| PullError::invalid(image, format!("its {part} is malformed: {error}")))
}

impl Manifest {
    pub(super) fn parse(bytes: &[u8], image: &str) -> Result<Self, PullError> {
        let manifest: Self = parse(bytes, "manifest", image)?;
        let problem = match manifest.schema_version {
            None | Some(2) => return Ok(manifest),
            Some(1) => "it has a schema 1 manifest: push it again with a current tool".into(),
            Some(other) => format!("its manifest has the unknown schema {other}"),
        };
        Err(PullError::invalid(image, problem))
    }
}

impl Platform {
    pub(super) fn is_ours(&self) -> bool {
        self.os == "linux" && matches!(&*self.architecture, "amd64" | "x86_64")
    }
}

impl Descriptor {
    /// Whether an index's entry is an image or an index, and not an attestation or a signature.
    pub(super) fn is_image(&self) -> bool {
        let types = ["", media::OCI_MANIFEST, media::OCI_INDEX, media::DOCKER_MANIFEST, media::DOCKER_INDEX];
        let about_another = ["vnd.docker.reference.type", "io.containerd.manifest.subject"];
        types.contains(&&*self.media_type)
            && !about_another.iter().any(|key| self.annotations.contains_key(*key))
            && self.platform.as_ref().is_none_or(|platform| platform.os != "unknown")
    }

    pub(super) fn is_image_config(&self) -> bool {
        ["", OCI_CONFIG, DOCKER_CONFIG, "application/octet-stream"].contains(&&*self.media_type)
    }

    /// How well an index's entry suits us. Less is better.
    pub(super) fn rank(&self) -> Option<u8> {
        match &self.platform {
            Some(platform) if !platform.is_ours() => None,
            Some(Platform { variant, .. }) if matches!(variant.as_deref(), None | Some("" | "v1")) => Some(0),
            Some(_) => Some(1),
            None => Some(2),
        }
    }

    pub(super) fn layer_kind(&self) -> Result<LayerKind, String> {
        let mark = |name: &str| self.annotations.get(&format!("{OVERLAYBD}{name}")).map(String::as_str);
        let typed = |word: &str| self.media_type.split(['.', '/', '+']).any(|it| it.starts_with(word));
        let is_turbo = mark("version").is_some_and(|it| it.contains("turbo") || it.contains("fastoci"))
            || mark("turbo-oci/target-digest").or(mark("fastoci/target-digest")).is_some();
        if mark("acceleration-layer").is_some_and(|it| !matches!(it, "no" | "false")) {
            Ok(LayerKind::Acceleration)
        } else if is_turbo {
            Err("is turboOCI, which is not supported: use the image that it was made from".into())
        } else if typed("encrypted") {
            Err("is encrypted, which is not supported".into())
        } else if mark("blob-digest").is_some_and(|it| it != self.digest.to_string()) {
            Err("has an overlaybd blob-digest that is not its own".into())
        } else if let Some(other) = mark("blob-fs-type").filter(|it| !matches!(*it, "" | "ext4")) {
            Err(format!("holds the filesystem {other:?}, and only ext4 is supported"))
        } else if mark("blob-digest").is_some() || typed("overlaybd") || typed("zfile") {
            Ok(LayerKind::Native)
        } else {
            Ok(LayerKind::Ordinary)
        }
    }
}

/// The manifest of an overlaybd image, from the digest and size of its config and of each layer.
pub fn overlaybd_manifest(
    (digest, size): (Digest, u64),
    layers: impl Iterator<Item = (Digest, u64)>,
) -> String {
    let descriptor = |(digest, size): (Digest, u64)| {
        let marks = [
            ("blob-digest", digest.to_string()),
            ("blob-size", size.to_string()),
            ("version", "0.1.0".into()),
        ];
        let marks = BTreeMap::from(marks.map(|(name, value)| (format!("{OVERLAYBD}{name}"), value)));
        json!({"annotations": marks, "digest": digest, "mediaType": LAYER_TYPE, "size": size})
    };
    let manifest = json!({
        "config": {"digest": digest, "mediaType": OCI_CONFIG, "size": size},
        "layers": layers.map(descriptor).collect::<Vec<_>>(),
        "mediaType": media::OCI_MANIFEST,
        "schemaVersion": 2,
    });
    manifest.to_string()
}
