//! What `pull` and `build` share: asking for a build, and seeing it through.

use std::time::Duration;

use aenv_protocol::{
    api::{CpuCount, MemoryMB, NewBuild, StartBuild, Step, WAIT_FOR_BUILD, routes},
    templates::INIT_LABEL,
};
use anyhow::{Context, Result, anyhow};
use clap::Args;
use http::StatusCode;

use super::{name, watch};
use crate::client::api::{Api, Refused};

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
        self.name
            .as_ref()
            .and_then(docker)
            .or(self.name.clone())
            .or_else(default)
            .context("cannot make up a name for the template: give --name")
    }
}

/// A build that waits for its files and its steps.
pub(super) struct Launch<'a> {
    api: &'a Api,
    pub(super) template: String,
    build: String,
    options: &'a Options,
}

impl<'a> Launch<'a> {
    pub(super) async fn request(api: &'a Api, name: &str, options: &'a Options) -> Result<Self> {
        let (cpu_count, memory_mb) =
            (options.cpu.map(|it| CpuCount(it.into())), options.memory.map(|it| MemoryMB(it.into())));
        let body = NewBuild { name: Some(name.into()), cpu_count, memory_mb, ..NewBuild::default() };
        let requested = api.call(routes::RequestBuild, &[], &body).await?.summary;
        let (template, build) = (requested.alias.template_id, requested.build_id);
        say!("Created template {template} (build {build})")?;
        Ok(Self { api, template, build, options })
    }

    pub(super) async fn start(self, body: StartBuild) -> Result<()> {
        let Self { api, template, build, options } = self;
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
        if options.detach {
            return Ok(say!("Build started.\nTo see how it goes, {hint}")?);
        }
        let following = watch::follow(api, &template, &build);
        let Some(seconds) = options.timeout else { return following.await };
        let ended = tokio::time::timeout(Duration::from_secs(seconds.into()), following).await;
        ended.map_err(|_| anyhow!("the build has not ended after {seconds} s, and goes on: {hint}"))?
    }
}
