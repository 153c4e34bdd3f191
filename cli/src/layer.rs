//! `aenv layer`.

use std::path::PathBuf;

use aenv_overlaybd::Stack;
use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Write the disk image that a stack of layers holds
    Flatten {
        /// The raw image to write
        #[arg(long, value_name = "RAW")]
        output: PathBuf,
        /// The layers, lowest first
        #[arg(required = true, value_name = "LAYER")]
        layers: Vec<PathBuf>,
    },
}

pub(crate) fn run(command: Command) -> Result<()> {
    let Command::Flatten { output, layers } = command;
    Ok(Stack::open(&layers)?.flatten(&output)?)
}
