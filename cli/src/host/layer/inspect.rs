//! What `aenv layer inspect` says about one file.

use std::path::Path;
use std::{fmt, io};

use aenv_layerstore::{
    lazy::LayerFile,
    packed::{Packed, Remotes},
};
use aenv_oci::Digest;
use aenv_overlaybd::{Description, ImageConfig};
use anyhow::{Context, Result};
use serde::Serialize;
use sha2::{Digest as _, Sha256};

#[derive(Serialize)]
pub(super) struct Report {
    path: String,
    #[serde(flatten)]
    content: Content,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Content {
    Layer {
        digest: Digest,
        #[serde(flatten)]
        layer: Description,
        /// If it is there, all else is about the file that the packed one reads as.
        #[serde(skip_serializing_if = "Option::is_none")]
        packed: Option<Packing>,
    },
    Pointer {
        digest: Digest,
        size: u64,
        /// `None` for the snapshot repository.
        registry: Option<String>,
        chunk_hashes: bool,
    },
    ImageConfig {
        config: ImageConfig,
    },
}

#[derive(Serialize)]
struct Packing {
    size: u64,
    bases: Vec<String>,
}

impl Report {
    pub(super) fn of(path: &Path) -> Result<Self> {
        let file = LayerFile::open(path)?;
        let content = if let Some(pointer) = &file.pointer {
            let stored = serde_json::to_value(pointer)?;
            Content::Pointer {
                digest: pointer.digest(),
                size: pointer.size(),
                registry: stored["origin"]["registry"].as_str().map(String::from),
                chunk_hashes: !stored["chunks"].is_null(),
            }
        } else if file.is_packed {
            let (size, mut hasher) = (file.file.metadata()?.len(), Sha256::new());
            let packed = Packed::open(path, file.file, Remotes::none())?;
            io::copy(&mut packed.reader(), &mut hasher)
                .with_context(|| format!("cannot read {}", path.display()))?;
            let packing = Packing { size, bases: packed.bases().into() };
            let layer = Description::of_source(path, packed)?;
            Content::Layer { digest: hasher.into(), layer, packed: Some(packing) }
        } else if let Some(config) = ImageConfig::read(path)? {
            Content::ImageConfig { config }
        } else {
            let (layer, mut hasher, mut file) = (Description::of(path)?, Sha256::new(), &file.file);
            let hashed = io::Seek::rewind(&mut file).and_then(|()| io::copy(&mut file, &mut hasher));
            hashed.with_context(|| format!("cannot read {}", path.display()))?;
            Content::Layer { digest: hasher.into(), layer, packed: None }
        };
        Ok(Self { path: path.display().to_string(), content })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.path)?;
        let mut row = |name: &str, value: &dyn fmt::Display| writeln!(f, "  {name:<14}{value}");
        match &self.content {
            Content::Layer { digest, layer, packed } => {
                let wrappers = [layer.tar.then_some("tar > "), layer.zfile.map(|_| "ZFile > "), Some("LSMT")];
                row("format", &wrappers.into_iter().flatten().collect::<String>())?;
                row("digest", digest)?;
                row("size", &format_args!("{} bytes, {} unwrapped", layer.size, layer.lsmt_size))?;
                if let Some(zfile) = layer.zfile {
                    let codec = format!("{:?}", zfile.codec).to_lowercase();
                    let blocks = format!("{} blocks of {} bytes", zfile.blocks, zfile.block_size);
                    row("compression", &format_args!("{codec}, {blocks}"))?;
                }
                if let Some(Packing { size, bases }) = packed {
                    row("packed", &format_args!("into {size} bytes"))?;
                    bases.iter().try_for_each(|base| row("base", base))?;
                }
                let summed = packed.is_some() || layer.zfile.is_some_and(|zfile| zfile.checksums);
                let sums =
                    if summed { "all are right" } else { "none: only the digest can show damaged data" };
                row("checksums", &sums)?;
                row("virtual size", &format_args!("{} bytes", layer.virtual_size))?;
                let data = format!("{} bytes of data, {} zeroed", layer.data_bytes, layer.zeroed_bytes);
                row("index", &format_args!("{} records: {data}", layer.records))?;
                row("uuid", &layer.uuid.as_deref().unwrap_or("none"))?;
                row("parent uuid", &layer.parent_uuid.as_deref().unwrap_or("none"))
            }
            Content::Pointer { digest, size, registry, chunk_hashes } => {
                row("format", &"pointer to a remote layer")?;
                row("digest", digest)?;
                row("size", &format_args!("{size} bytes"))?;
                row("origin", &registry.as_deref().unwrap_or("the snapshot repository").escape_debug())?;
                row("chunk hashes", &if *chunk_hashes { "yes" } else { "no" })
            }
            Content::ImageConfig { config } => {
                row("format", &"overlaybd image config")?;
                if !config.repo_blob_url.is_empty() {
                    row("blobs at", &config.repo_blob_url.escape_debug())?;
                }
                for lower in &config.lowers {
                    let places =
                        [lower.file.to_string_lossy(), lower.dir.to_string_lossy(), (&lower.digest).into()];
                    let places: Vec<_> = places.into_iter().filter(|place| !place.is_empty()).collect();
                    row("lower", &places.join(" or ").escape_debug())?;
                }
                match config.upper.data.to_string_lossy() {
                    data if data.is_empty() => row("upper", &"none"),
                    data => row("upper", &data.escape_debug()),
                }
            }
        }
    }
}
