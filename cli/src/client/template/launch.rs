//! What `pull` and `build` share: asking for a build, and seeing it through.

use std::{fs::File, time::Duration};

use aenv_protocol::{
    api::{CpuCount, MemoryMB, NewBuild, StartBuild, Step, WAIT_FOR_BUILD, routes},
    templates::INIT_LABEL,
};
use anyhow::{Context, Result, anyhow};
use clap::Args;
use http::{Method, StatusCode, header::CONTENT_LENGTH};

use super::{files::Archives, name, watch};
use crate::client::api::{Api, Refused};
use crate::{client::body, progress};

#[derive(Args)]
pub(crate) struct Options {
    /// The template's name, or NAME:TAG [default: the image's or the directory's]
    #[arg(short = 't', long, alias = "tag")]
    name: Option<String>,
    /// Processors [default: the node's]
    #[arg(long, alias = "cpu-count", value_name = "N")]
    cpu: Option<u32>,
    /// Memory [default: the node's]
    #[arg(long, aliases = ["memory-mb", "mem"], value_name = "MIB")]
    memory: Option<u32>,
    /// A shell command that is already running in every sandbox. An empty one means none
    #[arg(long, value_name = "COMMAND")]
    start_cmd: Option<String>,
    /// A shell command that succeeds once the guest is ready [default: wait 20 s after a start command]
    #[arg(long, value_name = "COMMAND")]
    ready_cmd: Option<String>,
    /// The guest is ready once something listens on this TCP port
    #[arg(long, value_name = "PORT", conflicts_with = "ready_cmd", value_parser = clap::value_parser!(u16).range(1..))]
    probe: Option<u16>,
    /// Have systemd manage its services
    #[arg(long)]
    systemd: bool,
    /// Do not wait for the build
    #[arg(short, long)]
    detach: bool,
    /// Stop waiting after this long. The build goes on
    #[arg(long, value_name = "SECS", conflicts_with = "detach")]
    timeout: Option<u32>,
}

impl Options {
    /// The options take the place of what `body` says about starting.
    pub(super) fn apply(&self, body: &mut StartBuild) {
        body.unmodified = Some(true);
        if self.systemd {
            let label = Step::new("LABEL", [INIT_LABEL, "systemd"].map(String::from).into());
            body.steps.get_or_insert_default().push(label);
        }
        if self.start_cmd.is_some() {
            (body.start_cmd, body.start_args, body.start_shell) = (self.start_cmd.clone(), None, None);
        }
        if self.ready_cmd.is_some() || self.probe.is_some() {
            (body.ready_cmd, body.ready_port, body.ready_shell) = (self.ready_cmd.clone(), self.probe, None);
        }
    }

    pub(super) fn name(&self, default: impl FnOnce() -> Option<String>) -> Result<String> {
        // Docker's names have dots and slashes. Anything else that is wrong is the node's to refuse.
        let docker = |text: &String| name::reference(text).filter(|_| text.contains(['.', '/']));
        let given = self.name.as_ref().and_then(docker).or(self.name.clone());
        given.or_else(default).context("cannot make up a name for the template: give --name")
    }

    pub(super) async fn run(&self, api: &Api, name: String, body: StartBuild, files: Archives) -> Result<()> {
        let cpu_count = self.cpu.map(|it| CpuCount(it.into()));
        let memory_mb = self.memory.map(|it| MemoryMB(it.into()));
        let new = NewBuild { name: Some(name), cpu_count, memory_mb, ..NewBuild::default() };
        let requested = api.call(routes::RequestBuild, &[], &new).await?.summary;
        let (template, build) = (requested.alias.template_id, requested.build_id);
        say!("Created template {template} (build {build})")?;
        for (archive, hash) in files {
            upload(api, &template, archive, &hash).await?;
        }
        let build = match api.call(routes::RunBuild, &[&template, &build], &body).await {
            Ok(()) => build,
            Err(error) => {
                let is_conflict = Refused::is(&error, StatusCode::CONFLICT);
                let twin = error.to_string().split_once(WAIT_FOR_BUILD).map(|(_, twin)| twin.to_owned());
                let twin = twin.filter(|_| is_conflict).ok_or(error)?;
                say!("An identical build is under way, and takes its place: {twin}")?;
                twin
            }
        };
        let hint = format!("follow it with `aenv template watch {template}`");
        if self.detach {
            return Ok(say!("Build started.\nTo see how it goes, {hint}")?);
        }
        let following = watch::follow(api, &template, &build);
        let Some(seconds) = self.timeout else { return following.await };
        let ended = tokio::time::timeout(Duration::from_secs(seconds.into()), following).await;
        ended.map_err(|_| anyhow!("the build has not ended after {seconds} s, and goes on: {hint}"))?
    }
}

async fn upload(api: &Api, template: &str, archive: File, hash: &str) -> Result<()> {
    let link = api.call(routes::GetUploadLink, &[template, hash], &()).await?;
    if link.present {
        return Ok(());
    }
    // This client's own way to the node is known to work, whatever the node takes its address to be.
    let route =
        link.url.rfind("/aenv/").map(|at| &link.url[at..]).context("the upload's URL is not a node's")?;
    let (bar, bytes) = (progress::bar("context", "sending"), archive.metadata()?.len());
    bar.set_length(bytes);
    let request = api.request(Method::PUT, route).header(CONTENT_LENGTH, bytes);
    api.send(request, body::of_file(archive, bar)).await.map(drop)
}
