//! Images made piece by piece, so that any piece can be wrong.

use std::{fs, io::Write, path::PathBuf};

use aenv_overlaybd::{LayerWriter, Packing};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

pub(crate) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub(crate) const DISK_BYTES: u64 = 1 << 30;

pub(crate) fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

pub(crate) fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub(crate) fn tar(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, content) in files {
        builder.append_data(&mut header(content.len()), name, *content).unwrap();
    }
    builder.into_inner().unwrap()
}

pub(crate) fn header(size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::Regular);
    header.set_size(size as u64);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// A layer with the one file `name`, which holds its name.
pub(crate) fn layer(name: &str) -> Vec<u8> {
    tar(&[(name, name.as_bytes())])
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Writes an overlaybd layer with `data` at `offset`.
pub(crate) fn write_layer(path: PathBuf, offset: u64, data: &[u8]) -> PathBuf {
    let mut writer = LayerWriter::create(&path, DISK_BYTES).unwrap();
    writer.write(offset, data).unwrap();
    writer.finish().unwrap();
    path
}

pub(crate) fn config(tars: &[Vec<u8>]) -> Value {
    let diff_ids: Vec<_> = tars.iter().map(|it| digest(it)).collect();
    json!({"os": "linux", "architecture": "amd64", "rootfs": {"type": "layers", "diff_ids": diff_ids}})
}

/// An OCI layout. The mock serves it too.
pub(crate) struct Layout(pub(crate) TempDir);

impl Layout {
    pub(crate) fn new() -> Self {
        let dir = TempDir::new().unwrap();
        fs::create_dir_all(dir.path().join("blobs/sha256")).unwrap();
        fs::write(dir.path().join("oci-layout"), r#"{"imageLayoutVersion": "1.0.0"}"#).unwrap();
        fs::write(dir.path().join("index.json"), r#"{"schemaVersion": 2, "manifests": []}"#).unwrap();
        Self(dir)
    }

    pub(crate) fn path_of(&self, descriptor: &Value) -> PathBuf {
        self.0.path().join("blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
    }

    pub(crate) fn store(&self, media_type: &str, bytes: &[u8]) -> Value {
        let descriptor = json!({"mediaType": media_type, "digest": digest(bytes), "size": bytes.len()});
        fs::write(self.path_of(&descriptor), bytes).unwrap();
        descriptor
    }

    pub(crate) fn blob(&self, bytes: &[u8]) -> Value {
        self.store("application/vnd.oci.image.layer.v1.tar", bytes)
    }

    /// An overlaybd layer, packed as registries hold them.
    pub(crate) fn native_blob(&self, data: &[u8]) -> Value {
        let dir = TempDir::new().unwrap();
        let (plain, packed) = (write_layer(dir.path().join("plain"), 0, data), dir.path().join("packed"));
        aenv_overlaybd::pack(&plain, &packed, Packing::default()).unwrap();
        let blob = self.blob(&fs::read(packed).unwrap());
        let own = blob["digest"].as_str().unwrap().to_owned();
        marked(blob, "blob-digest", &own)
    }

    pub(crate) fn manifest(&self, config: &Value, layers: &[Value]) -> Value {
        let config = self.store("application/vnd.oci.image.config.v1+json", config.to_string().as_bytes());
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers});
        self.store(MANIFEST, manifest.to_string().as_bytes())
    }

    pub(crate) fn index(&self, manifests: &[Value]) -> Value {
        self.store(INDEX, json!({"schemaVersion": 2, "manifests": manifests}).to_string().as_bytes())
    }

    /// An image of uncompressed layers.
    pub(crate) fn image(&self, tars: &[Vec<u8>]) -> Value {
        self.manifest(&config(tars), &tars.iter().map(|it| self.blob(it)).collect::<Vec<_>>())
    }

    pub(crate) fn tag(&self, tag: &str, mut descriptor: Value) -> Value {
        let path = self.0.path().join("index.json");
        let mut index: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        descriptor["annotations"] = json!({"org.opencontainers.image.ref.name": tag});
        index["manifests"].as_array_mut().unwrap().insert(0, descriptor.clone());
        fs::write(path, index.to_string()).unwrap();
        descriptor
    }
}

pub(crate) fn marked(mut layer: Value, name: &str, value: &str) -> Value {
    layer["annotations"][format!("containerd.io/snapshot/overlaybd/{name}")] = value.into();
    layer
}
