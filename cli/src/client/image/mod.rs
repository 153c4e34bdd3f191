//! Getting images to a node and back: `start --cold`, the first half of `pull`, `push`, and `df`.

mod layers;
mod local;

use aenv_protocol::api::{
    ArchiveTag, CpuCount, DiskSizeMB, ImageName, Int, MemoryMB, NewColdSandbox, NoParameters, Sandbox,
    SandboxOptions, routes,
};
use anyhow::Result;
use clap::{Args, Subcommand};
use indicatif::HumanBytes;

use self::local::Local;
pub(super) use self::local::{ARCHIVES, TRANSPORTS};
use super::api::Api;
use super::{completion, ids};
use crate::{listing::Listing, progress};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Publish the root disk of a template or snapshot as an overlaybd image, which loads on demand
    Push {
        #[arg(add = completion::templates())]
        template: String,
        /// Where to, such as registry.example.com/team/app:v1
        image: String,
    },
    /// Show what uses the node's disk
    Df(Listing),
}

#[derive(Args)]
pub(crate) struct Cold {
    /// Boot an image directly: from a registry, an OCI layout or a `docker save` archive
    #[arg(long, requires = "target")]
    pub(super) cold: bool,
    /// Processors, with --cold
    #[arg(long, alias = "cpu-count", value_name = "N", requires = "cold")]
    cpu: Option<u32>,
    /// Memory, with --cold
    #[arg(long, aliases = ["memory-mb", "mem"], value_name = "MIB", requires = "cold")]
    memory: Option<u32>,
    /// The root disk's size, a multiple of 1024, with --cold
    #[arg(long, alias = "disk-mb", value_name = "MIB", requires = "cold")]
    disk_size_mb: Option<u32>,
}

impl Cold {
    pub(super) async fn start(&self, api: &Api, image: &str, options: SandboxOptions) -> Result<Sandbox> {
        let options = SandboxOptions {
            secure: Some(true),
            cpu_count: self.cpu.map(|it| CpuCount(it.into())),
            memory_mb: self.memory.map(|it| MemoryMB(it.into())),
            ..options
        };
        let (image, disk_size_mb) =
            (fetch(api, image).await?, self.disk_size_mb.map(|it| DiskSizeMB(Int(it))));
        let body = NewColdSandbox { image, disk_size_mb, options, ..NewColdSandbox::default() };
        // The node's own limit on a boot is the only one.
        progress::during("Booting", api.wait_for(routes::CreateCold, &[], &body)).await
    }
}

/// Has the node pull an image, or sends it one from this machine. Returns the node's name for it.
pub(super) async fn fetch(api: &Api, image: &str) -> Result<String> {
    let Some(local) = Local::parse(image) else {
        let pull =
            async || Ok(api.stay_with(api.stream(routes::Pull, &[], &in_registry(image), None).await?));
        return layers::follow_through(pull).await;
    };
    let tag = ArchiveTag { tag: local.tag.clone() };
    let import = async || {
        let (archive, mut failure) = local.read()?;
        let answer = api.stream(routes::Import, &[], &tag, Some(archive)).await;
        // A file that cannot be read breaks the request, and is the better reason.
        failure.try_recv().map_or(Ok(()), Err)?;
        Ok(api.stay_with(answer?))
    };
    if local.can_be_read_again() {
        layers::follow_through(import).await
    } else {
        layers::follow(import().await?).await
    }
}

fn in_registry(image: &str) -> ImageName {
    ImageName { image: image.strip_prefix("docker://").unwrap_or(image).into() }
}

pub(super) async fn run(api: &Api, command: Command) -> Result<()> {
    match command {
        Command::Push { template, image } => {
            let template = ids::template(api, &template).await?;
            let push = async || api.stream(routes::Push, &[&template], &in_registry(&image), None).await;
            say!("Pushed {}", layers::follow_through(push).await?)?;
        }
        Command::Df(listing) => {
            let size =
                |bytes: Option<u64>| bytes.map(|bytes| HumanBytes(bytes).to_string()).unwrap_or_default();
            let rows = api.call(routes::GetDiskUse, &[], &NoParameters {}).await?;
            listing.print(&rows, ["KIND", "COUNT", "SIZE", "LIMIT"], |it| {
                let count = it.count.map(|count| count.to_string()).unwrap_or_default();
                [it.kind.clone(), count, size(it.bytes), size(it.limit_bytes)]
            })?;
        }
    }
    Ok(())
}
