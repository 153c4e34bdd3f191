//! What a client asks a build to do, checked before anything starts.

use aenv_image::pull::Login;
use aenv_protocol::{
    rest::Other,
    templates::{self, StartBuild},
};
use aenv_statemachine::{SnapshotId, SnapshotName};
use serde::Serialize;

use super::FilesHash;

const MOST_STEPS: usize = 1000;
/// Each adds a layer to the disk.
const MOST_LAYERS: usize = 200;
/// Linux takes no longer argument.
const LONGEST_ARGUMENT: usize = (128 << 10) - 1;
/// The SDKs' own choice for a Dockerfile's `CMD`.
const DEFAULT_WAIT_SECS: u64 = 20;

pub(crate) enum Origin {
    Image {
        name: String,
        login: Option<Login>,
    },
    /// By name if it has one, since that may move while the build waits for its turn.
    Template {
        id: SnapshotId,
        name: Option<SnapshotName>,
    },
}

pub(crate) struct Plan {
    pub(super) origin: Origin,
    pub(super) unmodified: bool,
    pub(super) force: bool,
    pub(super) steps: Vec<Step>,
    pub(super) start: Option<Script>,
    pub(super) ready: Ready,
}

pub(super) struct Step {
    pub(super) action: Action,
    pub(super) force: bool,
}

#[derive(Serialize)]
pub(super) enum Action {
    Run {
        script: Script,
        user: Option<String>,
    },
    Copy(Copy),
    Env(Vec<(String, String)>),
    /// Variables that the finished template does not have.
    Arg(Vec<(String, String)>),
    Workdir(String),
    User(String),
}

#[derive(Serialize)]
pub(super) enum Script {
    Shell(String),
    Args(Vec<String>),
}

#[derive(Serialize)]
pub(super) struct Copy {
    pub(super) source: String,
    pub(super) target: String,
    pub(super) owner: Option<String>,
    pub(super) mode: Option<u32>,
    pub(super) files: FilesHash,
}

pub(super) enum Ready {
    Now,
    After { seconds: u64 },
    Command(Script),
    Port { port: u16, udp_too: bool },
}

impl Plan {
    /// The login in `fromImageRegistry`. No error quotes a value.
    pub(crate) fn login(registry: &Other) -> Result<Login, String> {
        let text = |name| registry.get(name).and_then(|value| value.as_str());
        match (text("type"), text("username"), text("password")) {
            (Some("registry"), Some(username), Some(password)) if registry.len() == 3 => {
                Ok(Login::new(username, password))
            }
            (Some(cloud @ ("aws" | "gcp")), ..) => Err(format!(
                "aenv does not support fromImageRegistry of type {cloud}: give the registry's user name and a token"
            )),
            _ => Err("fromImageRegistry must be {type: \"registry\", username, password}".into()),
        }
    }

    pub(crate) fn new(origin: Origin, body: StartBuild) -> Result<Self, String> {
        let steps = body.steps.unwrap_or_default();
        if steps.len() > MOST_STEPS {
            return Err(format!("a build has at most {MOST_STEPS} steps"));
        }
        let numbered = |(index, step)| Step::new(step).map_err(|why| format!("step {}: {why}", index + 1));
        let steps = steps.into_iter().enumerate().map(numbered).collect::<Result<Vec<_>, _>>()?;
        if steps.iter().filter(|it| !matches!(it.action, Action::Env(_) | Action::Arg(_))).count()
            > MOST_LAYERS
        {
            return Err(format!("a build has at most {MOST_LAYERS} steps besides ENV and ARG"));
        }
        let (start_cmd, ready_cmd) = (given(body.start_cmd), given(body.ready_cmd));
        check_text(start_cmd.iter().chain(&ready_cmd).chain(body.start_args.iter().flatten()))?;
        let start = match (start_cmd, body.start_args) {
            (None, Some(args)) if !args.is_empty() => Some(Script::Args(args)),
            (text, None) => text.map(Script::Shell),
            _ => return Err("startArgs must name a program, and cannot go with startCmd".into()),
        };
        let ready = match (ready_cmd, body.ready_port) {
            (Some(text), None) => Ready::from_command(text),
            (None, Some(port @ 1..)) => Ready::Port { port, udp_too: false },
            (None, None) if start.is_some() => Ready::After { seconds: DEFAULT_WAIT_SECS },
            (None, None) => Ready::Now,
            _ => return Err("readyPort must be from 1 to 65535, and cannot go with readyCmd".into()),
        };
        let (unmodified, force) = (body.unmodified == Some(true), body.force == Some(true));
        Ok(Self { origin, unmodified, force, steps, start, ready })
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &FilesHash> {
        self.steps.iter().filter_map(|step| match &step.action {
            Action::Copy(copy) => Some(&copy.files),
            _ => None,
        })
    }
}

fn given(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.trim().is_empty())
}

fn check_text<'a>(mut texts: impl Iterator<Item = &'a String>) -> Result<(), String> {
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

impl Step {
    fn new(step: templates::Step) -> Result<Self, String> {
        // The SDKs send along what they have themselves acted on.
        let is_done = |name: &str| ["forceUpload", "resolveSymlinks", "gzip"].contains(&name);
        if let Some((name, _)) = step.other.iter().find(|(name, value)| !value.is_null() && !is_done(name)) {
            return Err(format!("aenv does not support the option {name:?}"));
        }
        check_text(step.args.iter())?;
        let kind = step.kind.to_ascii_uppercase();
        let optional = |index: usize| given(step.args.get(index).cloned());
        let takes = |what| Err(format!("the args of {kind} are {what}"));
        let action = match (kind.as_str(), &step.args[..]) {
            ("RUN", [text] | [text, _]) => {
                Action::Run { script: Script::Shell(text.clone()), user: optional(1) }
            }
            ("RUN", _) => return takes("a command, and optionally a user"),
            ("EXEC", [_, ..]) => Action::Run { script: Script::Args(step.args.clone()), user: None },
            ("EXEC", _) => return takes("a program and its arguments"),
            ("COPY" | "ADD", [source, target, rest @ ..]) if rest.len() <= 2 && !target.is_empty() => {
                let mode = optional(3).map(|text| {
                    let mode = u32::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o7777);
                    mode.ok_or(format!("the mode {text:?} is not octal, as 0755 is"))
                });
                let files = step.files_hash.as_deref().ok_or(format!("{kind} needs filesHash"))?.parse()?;
                let (source, target) = (source.clone(), target.clone());
                Action::Copy(Copy { source, target, owner: optional(2), mode: mode.transpose()?, files })
            }
            ("COPY" | "ADD", _) => return takes("a source, a target, and optionally an owner and a mode"),
            ("ENV", args) => Action::Env(pairs(args)?),
            ("ARG", args) => Action::Arg(pairs(args)?),
            ("WORKDIR", [path]) if !path.is_empty() => Action::Workdir(path.clone()),
            ("WORKDIR", _) => return takes("one path"),
            ("USER", [name]) if !name.is_empty() => Action::User(name.clone()),
            ("USER", _) => return takes("one name"),
            _ => return Err(format!("aenv does not support steps of type {:?}", step.kind)),
        };
        Ok(Self { action, force: step.force == Some(true) })
    }
}

fn pairs(args: &[String]) -> Result<Vec<(String, String)>, String> {
    let (pairs, []) = args.as_chunks::<2>() else {
        return Err("the args of ENV and ARG are names, each followed by its value".into());
    };
    if pairs.iter().any(|[name, _]| name.is_empty() || name.contains('=')) {
        return Err("a variable's name is empty, or has an = in it".into());
    }
    Ok(pairs.iter().map(|[name, value]| (name.clone(), value.clone())).collect())
}

impl Script {
    pub(super) fn args(&self) -> Vec<String> {
        match self {
            Self::Shell(text) => ["/bin/bash", "-l", "-c", text].map(String::from).into(),
            Self::Args(args) => args.clone(),
        }
    }

    /// Enough of it to know it by.
    pub(super) fn shown(&self) -> String {
        let text = match self {
            Self::Shell(text) => text.clone(),
            Self::Args(args) => args.join(" "),
        };
        let end = text.floor_char_boundary(2000);
        format!("{}{}", &text[..end], if end < text.len() { "..." } else { "" })
    }
}

impl Action {
    /// Leaves out the values of variables, which are often secrets.
    pub(super) fn shown(&self) -> String {
        let names = |pairs: &[(String, String)]| Vec::from_iter(pairs.iter().map(|it| &*it.0)).join(" ");
        match self {
            Self::Run { script, .. } => format!("RUN {}", script.shown()),
            Self::Copy(copy) => format!("COPY {} {}", copy.source, copy.target),
            Self::Env(pairs) => format!("ENV {}", names(pairs)),
            Self::Arg(pairs) => format!("ARG {}", names(pairs)),
            Self::Workdir(path) => format!("WORKDIR {path}"),
            Self::User(name) => format!("USER {name}"),
        }
    }
}
