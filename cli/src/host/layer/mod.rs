//! `aenv layer`.

mod inspect;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_layerstore::{lazy::LayerFile, packed::Remotes};
use aenv_overlaybd::{Codec, ImageConfig, Layer, Packing, Stack};
use anyhow::{Result, bail, ensure};
use clap::{Subcommand, ValueEnum};

use super::Output;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Write the disk image that a stack of layers holds
    Flatten {
        /// The raw image to write
        #[arg(long, value_name = "RAW")]
        output: PathBuf,
        /// The layers, lowest first, or one overlaybd image config that names local files
        #[arg(required = true, value_name = "LAYER")]
        layers: Vec<PathBuf>,
    },
    /// Describe layers, and check all of their checksums
    Inspect {
        /// The format. JSON is one line for each file
        #[arg(short, long, value_enum, default_value = "text")]
        output: Output,
        /// Layers, pointers to remote layers, or overlaybd image configs
        #[arg(required = true, value_name = "LAYER")]
        layers: Vec<PathBuf>,
    },
    /// Rewrite a layer in the form that registries keep, or in another
    Pack {
        /// The layer to write
        #[arg(long, value_name = "FILE")]
        output: PathBuf,
        /// How to compress
        #[arg(long, value_enum, default_value = "zstd")]
        codec: Compression,
        /// The bytes compressed at a time: 4096, 8192, 16384 or 32768 (the default)
        #[arg(long, value_name = "BYTES")]
        block_size: Option<u32>,
        /// Leave out the tar wrapper
        #[arg(long)]
        no_tar: bool,
        /// The layer to read, in any wrapping
        layer: PathBuf,
    },
}

#[derive(ValueEnum, Clone, Copy)]
pub(crate) enum Compression {
    Zstd,
    Lz4,
    None,
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Flatten { output, layers } => flatten(&layers, &output),
        Command::Inspect { output, layers } => inspect_all(&layers, output),
        Command::Pack { output, codec, block_size, no_tar, layer } => {
            let codec = match codec {
                Compression::Zstd => Some(Codec::Zstd),
                Compression::Lz4 => Some(Codec::Lz4),
                Compression::None => None,
            };
            ensure!(codec.is_some() || block_size.is_none(), "--block-size needs a codec");
            let usual = Packing::default();
            let packing =
                Packing { codec, block_size: block_size.unwrap_or(usual.block_size), tar: !no_tar, ..usual };
            Ok(local_layer(&layer)?.pack(&output, packing)?)
        }
    }
}

fn local_layer(path: &Path) -> Result<Layer> {
    let file = LayerFile::open(path)?;
    ensure!(!file.is_pointer(), "{} only points to a remote layer: fetch the layer itself", path.display());
    Ok(file.into_local_layer(Remotes::none())?)
}

fn flatten(paths: &[PathBuf], output: &Path) -> Result<()> {
    let mut layers = Vec::new();
    for path in paths {
        match ImageConfig::read(path)? {
            None => layers.push(Arc::new(local_layer(path)?)),
            Some(config) if paths.len() == 1 => {
                let is_input = output.canonicalize().ok() == Some(path.canonicalize()?);
                ensure!(!is_input, "cannot create {}: it is also an input", output.display());
                layers = config.open(path)?.layers().into();
            }
            Some(_) => {
                bail!("{} is an image config, which names all the layers: give it alone", path.display())
            }
        }
    }
    Ok(Stack::default().with_layers(&layers).flatten(output)?)
}

/// A damaged file does not keep the others from being described.
fn inspect_all(paths: &[PathBuf], output: Output) -> Result<()> {
    let (mut out, mut failures) = (io::stdout().lock(), Vec::new());
    for path in paths {
        match (inspect::Report::of(path), output) {
            (Ok(report), Output::Text) => write!(out, "{report}")?,
            (Ok(report), Output::Json) => writeln!(out, "{}", serde_json::to_string(&report)?)?,
            (Err(error), _) => failures.push(format!("{error:#}")),
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\nerror: "));
    Ok(())
}
