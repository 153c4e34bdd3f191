//! overlaybd's image config: the JSON file that names the layers of one device.
//!
//! Keys that are absent take their defaults, and unknown ones are passed over, as in both other
//! implementations. An empty string or path means "not set".

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::blob::open_file;
use crate::{Error, Layer, Stack};

const LARGEST: u64 = 16 << 20;
/// What a layer is called in a lower's `dir`, in the order in which it is sought.
const NAMES_IN_DIR: [&str; 3] = ["overlaybd.commit", ".commit", "overlaybd.sealed"];
const TURBO_KEYS: [&str; 4] = ["targetFile", "targetDigest", "gzipIndex", "target"];

/// The layers of one device. The fields are the keys of the file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ImageConfig {
    pub repo_blob_url: String,
    /// Lowest first.
    pub lowers: Vec<Lower>,
    #[serde(skip_serializing_if = "is_default")]
    pub upper: Upper,
    #[serde(skip_serializing_if = "is_default")]
    pub result_file: PathBuf,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub download: Option<Download>,
    /// Whether the last of `lowers` holds a prefetch trace, and no part of the disk.
    #[serde(skip_serializing_if = "is_default")]
    pub acceleration_layer: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub record_trace_path: PathBuf,
}

/// A finished layer: at `file`, else in `dir`, else in a registry under `digest`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Lower {
    #[serde(skip_serializing_if = "is_default")]
    pub file: PathBuf,
    #[serde(skip_serializing_if = "is_default")]
    pub dir: PathBuf,
    #[serde(skip_serializing_if = "is_default")]
    pub digest: String,
    #[serde(skip_serializing_if = "is_default")]
    pub size: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub uuid: String,
    #[serde(skip_serializing_if = "is_default")]
    pub repo_blob_url: String,
}

/// The writable layer. Without `data` there is none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Upper {
    pub data: PathBuf,
    pub index: PathBuf,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<UpperMode>,
}

/// How an upper layer takes writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum UpperMode {
    /// Each is appended. This is the default.
    LogStructured,
    /// Rewrites go in place.
    HybridLogStructured,
    /// There is no index: the file's holes are the map.
    Sparse,
}

/// Another implementation's background download. aenv keeps the values and does not act on them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Download {
    pub enable: bool,
    /// Such as `delay` and `maxMBps`, whose defaults differ between implementations.
    #[serde(flatten)]
    pub tuning: serde_json::Map<String, Value>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)
}

impl ImageConfig {
    /// Reads the file at `path`, if it is JSON and not a layer.
    pub fn read(path: &Path) -> Result<Option<Self>, Error> {
        let (file, mut bytes) = (open_file(path)?, Vec::new());
        (&file).take(512).read_to_end(&mut bytes).map_err(Error::read(path, 0))?;
        // A tar header starts with a name, which may be anything, but JSON has no NUL.
        if !without_bom(&bytes).trim_ascii_start().starts_with(b"{") || bytes.contains(&0) {
            return Ok(None);
        }
        file.take(LARGEST).read_to_end(&mut bytes).map_err(Error::read(path, 512))?;
        Self::parse(path, &bytes).map(Some)
    }

    /// Parses at most 16 MiB of JSON. Errors use `path`.
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, Error> {
        let refuse = |problem| Error::Config { path: path.into(), problem };
        if bytes.len() as u64 > LARGEST {
            return Err(refuse("it is larger than 16 MiB".into()));
        }
        let mut json: Value =
            serde_json::from_slice(without_bom(bytes)).map_err(|it| refuse(it.to_string()))?;
        let keys = json.as_object_mut().ok_or_else(|| refuse("it is not a JSON object".into()))?;
        // Writers in Go spell an empty list `null`.
        keys.retain(|_, value| !value.is_null());
        for layer in json["lowers"].as_array().into_iter().flatten().chain([&json["upper"]]) {
            if let Some(key) = TURBO_KEYS.iter().find(|&key| !layer[key].is_null() && layer[key] != "") {
                return Err(Error::Unsupported { path: path.into(), feature: format!("turboOCI ({key})") });
            }
        }
        serde_json::from_value(json).map_err(|cause| refuse(cause.to_string()))
    }

    /// Opens the device that this config, kept at `path`, describes, with its upper layer on top.
    /// Relative paths start at the config's directory. Every layer must be a local file.
    pub fn open(&self, path: &Path) -> Result<Stack, Error> {
        let base = path.parent().unwrap_or(Path::new(""));
        let refuse = |problem| Error::Config { path: path.into(), problem };
        let on_disk = self.lowers.len().saturating_sub(self.acceleration_layer.into());
        let mut layers = Vec::new();
        for (number, lower) in self.lowers[..on_disk].iter().enumerate() {
            let file = lower.find(base).ok_or_else(|| {
                let Lower { file, dir, .. } = lower;
                refuse(format!("lowers[{number}] is neither at file {file:?} nor in dir {dir:?}"))
            })?;
            layers.push(Arc::new(Layer::open(file)?));
        }
        let Upper { data, index, mode } = &self.upper;
        if !is_default(data) {
            let data = base.join(data);
            layers.push(Arc::new(match *mode == Some(UpperMode::Sparse) || is_default(index) {
                true => Layer::open_sparse(data)?,
                false => Layer::open_unsealed(data, base.join(index))?,
            }));
        }
        if layers.is_empty() {
            return Err(refuse("it names no layer".into()));
        }
        Ok(Stack::default().with_layers(&layers))
    }
}

impl Lower {
    fn find(&self, base: &Path) -> Option<PathBuf> {
        let file = (!is_default(&self.file)).then(|| base.join(&self.file));
        let names = NAMES_IN_DIR.iter().filter(|_| !is_default(&self.dir));
        file.into_iter().chain(names.map(|name| base.join(&self.dir).join(name))).find(|it| it.exists())
    }
}
