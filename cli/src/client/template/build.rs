//! `aenv build`. Whatever is wrong with the Dockerfile or its context is found before the node is asked.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aenv_context::{Context, Rules};
use aenv_protocol::api::{Stage, StartBuild, Step};
use anyhow::{Context as _, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;

use super::files::{Archives, Packer, read_start};
use super::launch::Options;
use super::{base, name, secrets};
use crate::client::api::Api;
use crate::client::dockerfile::{self, Base, Given, Planned};
use crate::client::image;

const LARGEST_FILE: usize = 1 << 20;

#[derive(Args)]
pub(crate) struct Build {
    /// The context directory, or a Dockerfile whose directory is the context
    #[arg(default_value = ".")]
    path: PathBuf,
    /// The Dockerfile [default: Dockerfile in the context]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// A value for an ARG. Without =VALUE, it is this shell's variable
    #[arg(long, value_name = "NAME=VALUE")]
    build_arg: Vec<String>,
    /// A secret for RUN --mount=type=secret: id=ID,src=FILE or id=ID,env=NAME
    #[arg(long, value_name = "id=ID,src=FILE")]
    secret: Vec<String>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Only linux/amd64, in any spelling
    #[arg(long)]
    platform: Option<String>,
    /// Run every step, cached or not
    #[arg(long)]
    no_cache: bool,
    /// Build on this image, and not on the one in FROM
    #[arg(long, alias = "user-image")]
    image: Option<String>,
    /// Print the steps as JSON, and build nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    #[command(flatten)]
    options: Options,
}

/// A build as the node will be asked for it, with the archives that its steps name.
pub(super) struct Prepared {
    /// Without its origin, its stages and its secrets.
    body: StartBuild,
    /// With the names that the Dockerfile has. The last has given its steps to `body`.
    stages: Vec<Stage>,
    secrets: BTreeMap<String, String>,
    archives: Archives,
    context: PathBuf,
}

impl Prepared {
    /// All but the secrets.
    pub(super) fn body(&self) -> StartBuild {
        let (mut body, mut stages) = (self.body.clone(), self.stages.clone());
        let last = stages.pop().unwrap_or_default();
        (body.from_image, body.from_template) = (last.from_image, last.from_template);
        (body.from_stage, body.stages) = (last.from_stage, Some(stages).filter(|it| !it.is_empty()));
        body
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = read_start(path, LARGEST_FILE)?;
    ensure!(bytes.len() <= LARGEST_FILE, "{} is larger than 1 MiB", path.display());
    Ok(bytes)
}

impl Build {
    /// The Dockerfile and the context.
    fn paths(&self) -> Result<(PathBuf, PathBuf)> {
        if self.path.is_dir() {
            let usual = ["Dockerfile", "dockerfile", "Containerfile"].map(|name| self.path.join(name));
            let file = self.file.as_ref().or(usual.iter().find(|it| it.exists())).unwrap_or(&usual[0]);
            return Ok((file.clone(), self.path.clone()));
        }
        ensure!(self.file.is_none(), "with --file, {} must be a directory", self.path.display());
        Ok((self.path.clone(), Path::new(".").join(&self.path).parent().unwrap_or(Path::new("/")).into()))
    }

    pub(super) async fn prepare(&self) -> Result<Prepared> {
        let (path, root) = self.paths()?;
        self.platform.as_deref().map(dockerfile::check_platform).transpose()?;
        let args = self.build_arg.iter().filter_map(|arg| match arg.split_once('=') {
            Some((name, value)) => Some((name.into(), value.into())),
            None => Some((arg.clone(), std::env::var(arg).ok()?)),
        });
        let secrets =
            self.secret.iter().map(|it| secrets::read(it).map(|(id, it)| (id, BASE64_STANDARD.encode(it))));
        let secrets: BTreeMap<_, _> = secrets.collect::<Result<_>>()?;
        let given = Given {
            args: args.collect(),
            secrets: secrets.keys().cloned().collect(),
            target: self.target.clone(),
        };
        let file = dockerfile::parse(&read(&path)?, &given).with_context(|| path.display().to_string())?;
        file.warnings.iter().for_each(|warning| eprintln!("warning: {}: {warning}", path.display()));
        let ignore = [path.with_added_extension("dockerignore"), root.join(".dockerignore")];
        let ignore = ignore.iter().find(|it| it.exists()).map(|it| {
            let rules = dockerfile::decode(&read(it)?).and_then(|text| Ok(Rules::new(text.lines())?));
            rules.with_context(|| it.display().to_string())
        });
        let context = Context::new(&root, ignore.transpose()?.unwrap_or_default())?;

        let mut packer = Packer { context, downloads: !self.dry_run, archives: Vec::new() };
        let mut stages = Vec::new();
        for dockerfile::Stage { base, steps } in file.stages {
            let is_built_on = matches!(base, Base::Named(_));
            let stage = stages.push_mut(Stage::default());
            match base {
                Base::Named(name) | Base::Source(name) => stage.from_image = Some(name),
                Base::Stage(index) => stage.from_stage = Some(index),
            }
            for Planned { line, mut step, local } in steps {
                let packed = match local {
                    Some(local) => packer.copy(step, &local).await,
                    None => packer.bind(&mut step).map(|()| vec![step]),
                };
                stage.steps.extend(packed.with_context(|| format!("{}: line {line}", path.display()))?);
            }
            if is_built_on && stage.steps.is_empty() {
                // A node takes a stage without steps for the image as it is, and not for a FROM.
                stage.steps.push(Step::new("ARG", Vec::new()));
            }
        }
        let first = first_ancestor(&stages);
        stages[first].from_image = self.image.clone().or(stages[first].from_image.take());
        let steps = stages.last_mut().map(|last| std::mem::take(&mut last.steps)).filter(|it| !it.is_empty());
        let (start, ready) =
            (file.start, Vec::from_iter(file.ready.args.iter().map(|it| dockerfile::quote(it))));
        let mut body = StartBuild {
            steps,
            start_args: Some(start.args).filter(|it| !it.is_empty()),
            start_shell: start.text,
            ready_cmd: Some(ready.join(" ")).filter(|it| !it.is_empty()),
            ready_shell: file.ready.text,
            force: Some(self.no_cache),
            ..StartBuild::default()
        };
        self.options.apply(&mut body);
        Ok(Prepared { body, stages, secrets, archives: packer.archives, context: root.canonicalize()? })
    }

    pub(super) async fn run(&self, api: &Api, mut prepared: Prepared) -> Result<()> {
        let name = self.options.name(|| name::valid(&prepared.context.file_name()?.to_string_lossy()))?;
        let first = first_ancestor(&prepared.stages);
        for (index, stage) in prepared.stages.iter_mut().enumerate() {
            match self.image.as_ref().filter(|_| index == first) {
                Some(image) => stage.from_image = Some(image::fetch(api, image).await?),
                None => base::resolve(api, stage).await?,
            }
        }
        let mut body = prepared.body();
        body.secrets = Some(prepared.secrets).filter(|it| !it.is_empty());
        self.options.run(api, name, body, prepared.archives).await
    }
}

/// The stage whose image the result is built on.
fn first_ancestor(stages: &[Stage]) -> usize {
    let ancestors = std::iter::successors(stages.len().checked_sub(1), |index| stages[*index].from_stage);
    ancestors.last().unwrap_or_default()
}
