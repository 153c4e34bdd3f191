//! What a client asks a build to do, checked before anything starts.

use std::collections::BTreeMap;

use aenv_oci::registry::Login;
use aenv_protocol::api::{self, LARGEST_SECRET, MOST_STEPS, Mount, StartBuild};
use aenv_statemachine::{BuildId, SnapshotId, SnapshotName};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::{
    FilesHash,
    action::{Action, Step},
};

/// Each adds a layer to the disk.
const MOST_LAYERS: usize = 200;
/// Linux takes no longer argument.
const LONGEST_ARGUMENT: usize = (128 << 10) - 1;
/// The SDKs' own choice for a Dockerfile's `CMD`.
const DEFAULT_WAIT_SECS: u64 = 20;

/// A build's request, with its origins looked up. It is stored, so that the next node can make the plan again.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Recipe {
    /// The origin of each of the body's stages.
    pub(crate) earlier: Vec<Origin>,
    pub(crate) origin: Origin,
    pub(crate) body: StartBuild,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Origin {
    Image {
        name: String,
        /// The plan takes it from the body.
        #[serde(skip)]
        login: Option<Login>,
    },
    /// By name if it was asked for so, since that may move while the build waits for its turn.
    Template {
        id: SnapshotId,
        name: Option<SnapshotName>,
        /// A result that has been retained meanwhile has another ID.
        build: Option<BuildId>,
    },
    /// By its index.
    Stage(usize),
}

pub(crate) struct Plan {
    pub(super) recipe: Recipe,
    pub(super) stages: Vec<Stage>,
    pub(super) secrets: BTreeMap<String, Vec<u8>>,
    pub(super) origin: Origin,
    pub(super) unmodified: bool,
    pub(super) force: bool,
    pub(super) steps: Vec<Step>,
    pub(super) start: Option<Script>,
    pub(super) ready: Ready,
}

/// A stage before the last.
pub(super) struct Stage {
    pub(super) origin: Origin,
    pub(super) steps: Vec<Step>,
}

#[derive(Serialize)]
pub(super) enum Script {
    Shell(String),
    Args(Vec<String>),
    /// The arguments, then the build's `SHELL`, then the text.
    InShell(Vec<String>, String),
}

pub(super) enum Ready {
    Now,
    After { seconds: u64 },
    Command(Script),
    Port { port: u16, udp_too: bool },
}

impl Plan {
    pub(crate) fn new(recipe: Recipe) -> Result<Self, String> {
        let Recipe { earlier, mut origin, body } = recipe.clone();
        if let Origin::Image { login, .. } = &mut origin {
            *login = body.from_image_registry.map(|it| Login::new(it.username, it.password));
        }
        let (mut stages, mut count) = (Vec::new(), 0);
        let steps = body.stages.into_iter().flatten().map(|stage| stage.steps);
        for (origin, steps) in earlier.into_iter().zip(steps) {
            stages.push(Stage::new(origin, steps, stages.len(), &mut count)?);
        }
        let Stage { origin, steps } =
            Stage::new(origin, body.steps.unwrap_or_default(), stages.len(), &mut count)?;
        let (start_cmd, ready_cmd) = (given(body.start_cmd), given(body.ready_cmd));
        check_text(start_cmd.iter().chain(&ready_cmd).chain(body.start_args.iter().flatten()))?;
        check_text(body.start_shell.iter().chain(&body.ready_shell))?;
        let start = match (start_cmd, body.start_args, body.start_shell) {
            (None, args, Some(text)) => Some(Script::InShell(args.unwrap_or_default(), text)),
            (None, Some(args), None) if !args.is_empty() => Some(Script::Args(args)),
            (text, None, None) => text.map(Script::Shell),
            _ => {
                return Err(
                    "startArgs must name a program, and neither it nor startShell can go with startCmd"
                        .into(),
                );
            }
        };
        let ready =
            match (ready_cmd, body.ready_port, body.ready_shell) {
                (Some(text), None, None) => Ready::from_command(text),
                (None, Some(port @ 1..), None) => Ready::Port { port, udp_too: false },
                (None, None, Some(text)) => Ready::Command(Script::InShell(Vec::new(), text)),
                (None, None, None) if start.is_some() => Ready::After { seconds: DEFAULT_WAIT_SECS },
                (None, None, None) => Ready::Now,
                _ => return Err(
                    "readyPort must be from 1 to 65535, and only one of it, readyCmd and readyShell is given"
                        .into(),
                ),
            };
        let (unmodified, force) = (body.unmodified == Some(true), body.force == Some(true));
        if !unmodified && !stages.is_empty() {
            return Err("stages need unmodified: true".into());
        }
        let secrets = secrets(body.secrets.unwrap_or_default())?;
        let plan = Self { recipe, stages, secrets, origin, unmodified, force, steps, start, ready };
        let missing = plan.all_steps().flat_map(|step| step.action.mounts()).find_map(|mount| match mount {
            Mount::Secret { id, .. } if !plan.secrets.contains_key(id) => Some(id.clone()),
            _ => None,
        });
        missing
            .map_or(Ok(plan), |id| Err(format!("a step mounts the secret {id:?}, which is not in secrets")))
    }

    pub(super) fn all_steps(&self) -> impl Iterator<Item = &Step> {
        self.stages.iter().flat_map(|stage| &stage.steps).chain(&self.steps)
    }

    pub(super) fn images(&self) -> impl Iterator<Item = &str> {
        let origins = self.recipe.earlier.iter().chain([&self.origin]);
        origins.filter_map(|it| if let Origin::Image { name, .. } = it { Some(name.as_str()) } else { None })
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = FilesHash> {
        self.all_steps().flat_map(|step| step.action.uploads())
    }
}

impl Stage {
    /// `count` is how many steps the stages before `index` have, and then this one too.
    fn new(origin: Origin, given: Vec<api::Step>, index: usize, count: &mut usize) -> Result<Self, String> {
        if *count + given.len() > MOST_STEPS {
            return Err(format!("a build has at most {MOST_STEPS} steps"));
        }
        if matches!(origin, Origin::Stage(from) if from >= index) {
            return Err("fromStage must be the index of an earlier stage".into());
        }
        let mut steps = Vec::new();
        for step in given {
            *count += 1;
            steps.push(Step::new(step, index).map_err(|why| format!("step {count}: {why}"))?);
        }
        if steps.iter().filter(|it| !matches!(it.action, Action::Set(_))).count() > MOST_LAYERS {
            return Err(format!("a stage has at most {MOST_LAYERS} steps that change files"));
        }
        Ok(Self { origin, steps })
    }
}

/// No error quotes a value.
fn secrets(encoded: BTreeMap<String, String>) -> Result<BTreeMap<String, Vec<u8>>, String> {
    let decode = |(id, text): (String, String)| match BASE64_STANDARD.decode(text) {
        Ok(bytes) if bytes.len() <= LARGEST_SECRET => Ok((id, bytes)),
        _ => Err(format!("the secret {id:?} is not base64, or is larger than {} KiB", LARGEST_SECRET >> 10)),
    };
    encoded.into_iter().map(decode).collect()
}

pub(super) fn given(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.trim().is_empty())
}

pub(super) fn check_text<'a>(mut texts: impl Iterator<Item = &'a String>) -> Result<(), String> {
    if texts.any(|text| text.len() > LONGEST_ARGUMENT || text.contains('\0')) {
        return Err("a command or argument must be shorter than 128 KiB, and have no NUL".into());
    }
    Ok(())
}

impl Ready {
    /// The SDKs' `wait_for_port` runs `ss`, which E2B installs in every image and aenv does not.
    fn from_command(text: String) -> Self {
        let port = text.strip_prefix("[ -n \"$(ss -Htuln sport = :").and_then(|it| it.strip_suffix(")\" ]"));
        match port.or(text.strip_prefix("ss -tuln | grep :")).and_then(|port| port.parse().ok()) {
            Some(port) => Self::Port { port, udp_too: true },
            None => Self::Command(Script::Shell(text)),
        }
    }
}

impl Script {
    /// Enough of it to know it by.
    pub(super) fn shown(&self) -> String {
        let text = match self {
            Self::Shell(text) => text.clone(),
            Self::Args(args) => args.join(" "),
            Self::InShell(args, text) => Vec::from_iter(args.iter().chain([text]).cloned()).join(" "),
        };
        let end = text.floor_char_boundary(2000);
        format!("{}{}", &text[..end], if end < text.len() { "..." } else { "" })
    }
}
