//! An image's config blob: its platform, its layers' uncompressed digests, and how to run it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{
    PullError,
    manifest::{Platform, or_default, parse},
};
use crate::{Digest, digest::ChunkHashes};

/// Room for the chunk hashes of 350 GiB of layers.
pub const LARGEST_CONFIG: usize = 32 << 20;
const EXTENSION_VERSION: u64 = 1;

/// How an image wants to be run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunConfig {
    pub env: BTreeMap<String, String>,
    /// `User`: a name or a number, perhaps with `:group`.
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// `ExposedPorts`, such as `80/tcp`.
    pub ports: Vec<String>,
    pub volumes: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// Docker's `Shell`.
    pub shell: Vec<String>,
    /// Docker's `OnBuild`.
    pub on_build: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct Config {
    os: Option<String>,
    architecture: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    config: Container,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) rootfs: Rootfs,
    /// Ours: `{"version": 1, "chunks": {DIGEST: HASHES}}`.
    aenv: Option<Value>,
}

#[derive(Default, Deserialize)]
pub(super) struct Rootfs {
    /// Text, since overlaybd images have anything here.
    #[serde(default, deserialize_with = "or_default")]
    pub(super) diff_ids: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Container {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    exposed_ports: Option<BTreeMap<String, IgnoredAny>>,
    volumes: Option<BTreeMap<String, IgnoredAny>>,
    labels: Option<BTreeMap<String, Option<String>>>,
    entrypoint: Option<Words>,
    cmd: Option<Words>,
    shell: Option<Words>,
    on_build: Option<Words>,
}

/// Docker reads a lone string as a list of one.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a list of strings")]
enum Words {
    List(Vec<String>),
    One(String),
}

impl Config {
    pub(super) fn parse(bytes: &[u8], image: &str) -> Result<Self, PullError> {
        let config: Self = parse(bytes, "config", image)?;
        let stated = |field: &Option<String>, default: &str| {
            field.clone().filter(|it| !it.is_empty()).unwrap_or_else(|| default.into())
        };
        let (os, architecture) = (stated(&config.os, "linux"), stated(&config.architecture, "amd64"));
        let platform = Platform { os, architecture, variant: None };
        if !platform.is_ours() {
            return Err(PullError::invalid(image, format!("it is for {platform}, not linux/amd64")));
        }
        Ok(config)
    }

    /// The chunk hashes of each layer, if aenv pushed the image.
    pub(super) fn chunks(&self, image: &str) -> Result<BTreeMap<Digest, ChunkHashes>, PullError> {
        let Some(extension) = &self.aenv else { return Ok(BTreeMap::new()) };
        if extension["version"].as_u64().is_some_and(|version| version > EXTENSION_VERSION) {
            return Err(PullError::invalid(image, "a newer aenv pushed it: upgrade aenv"));
        }
        Deserialize::deserialize(&extension["chunks"])
            .map_err(|error| PullError::invalid(image, format!("its chunk hashes are damaged: {error}")))
    }

    pub(super) fn into_run_config(self) -> RunConfig {
        let config = self.config;
        let keys = |set: Option<BTreeMap<_, _>>| set.unwrap_or_default().into_keys().collect();
        let words = |words| match words {
            Some(Words::List(words)) => words,
            Some(Words::One(word)) => vec![word],
            None => Vec::new(),
        };
        let env = config.env.iter().flatten().filter_map(|it| it.split_once('='));
        let labels = config.labels.into_iter().flatten();
        RunConfig {
            env: env.filter(|it| !it.0.is_empty()).map(|(name, value)| (name.into(), value.into())).collect(),
            user: config.user.filter(|it| !it.is_empty()),
            workdir: config.working_dir.filter(|it| !it.is_empty()),
            ports: keys(config.exposed_ports),
            volumes: keys(config.volumes),
            labels: labels.map(|(name, it)| (name, it.unwrap_or_default())).collect(),
            entrypoint: words(config.entrypoint),
            cmd: words(config.cmd),
            shell: words(config.shell),
            on_build: words(config.on_build),
        }
    }
}

/// The config blob of an overlaybd image. It has no date, so the same input gives the same digest.
pub fn write(run: &RunConfig, layers: &[Digest], chunks: &BTreeMap<Digest, ChunkHashes>) -> Vec<u8> {
    let set = |keys: &[String]| keys.iter().map(|key| (key.clone(), json!({}))).collect::<BTreeMap<_, _>>();
    let mut config = json!({
        "aenv": {"chunks": chunks, "version": EXTENSION_VERSION},
        "architecture": "amd64",
        "config": {
            "Cmd": run.cmd,
            "Entrypoint": run.entrypoint,
            "Env": run.env.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>(),
            "ExposedPorts": set(&run.ports),
            "Labels": run.labels,
            "User": run.user.as_deref().unwrap_or_default(),
            "Volumes": set(&run.volumes),
            "WorkingDir": run.workdir.as_deref().unwrap_or_default(),
        },
        "os": "linux",
        "rootfs": {"diff_ids": layers, "type": "layers"},
    });
    // These two are Docker's own, and most images have neither.
    for (name, words) in [("Shell", &run.shell), ("OnBuild", &run.on_build)] {
        if !words.is_empty() {
            config["config"][name] = json!(words);
        }
    }
    config.to_string().into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../../fixtures/pull-config-v1.json");

    #[test]
    fn version_1_of_our_field_is_read_and_a_newer_one_is_refused() {
        let blob = crate::digest::measure(&b"layer"[..]).unwrap();
        let chunks = BTreeMap::from([(blob.digest, blob.chunks)]);
        let written = write(&RunConfig::default(), &[blob.digest], &chunks);
        assert_eq!(String::from_utf8(written).unwrap(), VERSION_1.trim_end());
        let read = |text: &str| Config::parse(text.as_bytes(), "x").unwrap().chunks("x");
        assert_eq!(read(VERSION_1).unwrap(), chunks);
        let newer = read(&VERSION_1.replace("\"version\":1", "\"version\":2"));
        assert!(newer.unwrap_err().to_string().contains("upgrade aenv"));
    }

    #[test]
    fn an_image_cannot_put_control_characters_into_an_error() {
        let error = Config::parse(br#"{"os": "\u001b[2J\nx"}"#, "x").err().unwrap();
        assert_eq!(error.to_string(), "cannot use x: it is for [2Jx/amd64, not linux/amd64");
    }

    #[test]
    fn nulls_and_odd_variables_are_read_as_docker_reads_them() {
        let text = r#"{"config": {"Env": ["A=1", "B", "A=x=y"], "Cmd": "sh", "Labels": null, "User": ""},
                       "rootfs": {"diff_ids": null}}"#;
        let run = Config::parse(text.as_bytes(), "x").unwrap().into_run_config();
        let env = BTreeMap::from([("A".into(), "x=y".into())]);
        assert_eq!(run, RunConfig { env, cmd: vec!["sh".into()], ..RunConfig::default() });
    }
}
