//! `aenv pull`, `aenv build` and `aenv template`.

mod base;
mod build;
mod download;
mod files;
mod launch;
mod name;
mod secrets;
mod watch;

use aenv_protocol::api::{StartBuild, routes, word};
use anyhow::Result;
use clap::Subcommand;

use self::launch::Options;
use super::api::Api;
use super::{completion, ids, image};
use crate::listing::Listing;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Make a template of an image, as it is
    Pull {
        /// In a registry, an OCI layout or a `docker save` archive
        image: String,
        #[command(flatten)]
        options: Options,
    },
    /// Make a template from a Dockerfile
    Build(build::Build),
    /// List, watch and delete templates
    #[command(subcommand, visible_alias = "templates")]
    Template(Manage),
}

#[derive(Subcommand)]
pub(crate) enum Manage {
    /// List templates
    #[command(visible_alias = "ls")]
    List(Listing),
    /// Show the log of a template's latest build until it ends, and exit with its status
    Watch {
        #[arg(add = completion::templates())]
        template: String,
    },
    /// Delete a template with all its tags, one tag as NAME:TAG, or a snapshot
    #[command(visible_alias = "rm")]
    Delete {
        #[arg(add = completion::templates())]
        template: String,
    },
    /// Empty the node's cache of build steps
    Prune,
}

/// `api` is called only if a node is needed.
pub(super) async fn run(api: impl Fn() -> Result<Api>, command: Command) -> Result<()> {
    match command {
        Command::Pull { image, options } => {
            let (api, name) = (api()?, options.name(|| name::of_image(&image))?);
            let from_image = Some(image::fetch(&api, &image).await?);
            let mut body = StartBuild { from_image, ..StartBuild::default() };
            options.apply(&mut body);
            options.run(&api, name, body, Vec::new()).await
        }
        Command::Build(build) if build.dry_run => {
            Ok(say!("{}", serde_json::to_string_pretty(&build.prepare().await?.body())?)?)
        }
        Command::Build(build) => build.run(&api()?, build.prepare().await?).await,
        Command::Template(command) => manage(&api()?, command).await,
    }
}

async fn manage(api: &Api, command: Manage) -> Result<()> {
    match command {
        Manage::List(listing) => {
            let headings = ["NAME", "TEMPLATE ID", "STATUS", "CPU", "MEM (MiB)", "DISK (MiB)", "UPDATED"];
            listing.print(&api.list(routes::ListTemplates, &<_>::default()).await?, headings, |it| {
                [
                    it.summary.aliases.join(", "),
                    it.summary.alias.template_id.clone(),
                    word(&it.build_status),
                    it.size.cpu_count.to_string(),
                    it.size.memory_mb.to_string(),
                    it.size.disk_size_mb.to_string(),
                    format!("{:.0}", it.updated_at),
                ]
            })?;
        }
        Manage::Watch { template } => watch::latest(api, &ids::template(api, &template).await?).await?,
        Manage::Delete { template } => {
            let template = ids::template(api, &template).await?;
            api.call(routes::DeleteTemplate, &[&template], &()).await?;
            say!("Deleted template {template}")?;
        }
        Manage::Prune => {
            api.call(routes::EmptyBuildCache, &[], &()).await?;
            say!("Emptied the cache of build steps")?;
        }
    }
    Ok(())
}
