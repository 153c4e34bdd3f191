//! One step of a request, checked.

use aenv_context::{Chmod, Rules};
use aenv_protocol::api::{self, FromStage, Mount};
use serde::Serialize;

use super::{
    FilesHash,
    plan::{Script, check_text, given},
};

const MOST_MOUNTS: usize = 100;

pub(super) struct Step {
    pub(super) action: Action,
    pub(super) force: bool,
}

#[derive(Serialize)]
pub(super) enum Action {
    Run(Run),
    Copy(Copy),
    Workdir(String),
    User(String),
    Set(Setting),
}

/// A step that changes no file.
#[derive(Serialize)]
pub(super) enum Setting {
    Env(Vec<(String, String)>),
    /// Variables for later steps alone.
    Arg(Vec<(String, String)>),
    /// Variables for their programs, which no step can name.
    Proxy(Vec<(String, String)>),
    Label(Vec<(String, String)>),
    Shell(Vec<String>),
    Volume(Vec<String>),
}

#[derive(Serialize)]
pub(super) struct Run {
    pub(super) script: Script,
    pub(super) user: Option<String>,
    pub(super) mounts: Vec<Mount>,
    pub(super) offline: bool,
}

#[derive(Serialize)]
pub(super) struct Copy {
    pub(super) source: String,
    pub(super) target: String,
    pub(super) owner: Option<String>,
    pub(super) mode: Option<String>,
    pub(super) files: Files,
}

#[derive(Serialize)]
pub(super) enum Files {
    Uploaded(FilesHash),
    /// An upload whose files keep their owners.
    Unpacked(FilesHash),
    Stage(FromStage),
    Text(String),
}

impl Step {
    /// It may name the first `stages` stages.
    pub(super) fn new(step: api::Step, stages: usize) -> Result<Self, String> {
        check_text(step.args.iter())?;
        let kind = step.kind.to_ascii_uppercase();
        let takes = |what| Err(format!("the args of {kind} are {what}"));
        let action = match (kind.as_str(), &step.args[..]) {
            ("RUN", [text] | [text, _]) => run(&step, Script::Shell(text.clone()), step.args.get(1))?,
            ("RUN", _) => return takes("a command, and optionally a user"),
            ("EXEC", [_, ..]) => run(&step, Script::Args(step.args.clone()), None)?,
            ("COPY" | "ADD" | "UNPACK", [_, target, rest @ ..]) if rest.len() <= 2 && !target.is_empty() => {
                Action::Copy(Copy::new(&step, &kind)?)
            }
            ("COPY" | "ADD" | "UNPACK", _) => {
                return takes("a source, a target, and optionally an owner and a mode");
            }
            ("ENV", args) => Action::Set(Setting::Env(pairs(args)?)),
            ("ARG", args) => Action::Set(Setting::Arg(pairs(args)?)),
            ("PROXY", args) => Action::Set(Setting::Proxy(pairs(args)?)),
            ("LABEL", args) => Action::Set(Setting::Label(pairs(args)?)),
            ("SHELL", [_, ..]) => Action::Set(Setting::Shell(step.args.clone())),
            ("EXEC" | "SHELL", _) => return takes("a program and its arguments"),
            ("VOLUME", paths) => Action::Set(Setting::Volume(paths.into())),
            ("WORKDIR", [path]) if !path.is_empty() => Action::Workdir(path.clone()),
            ("WORKDIR", _) => return takes("one path"),
            ("USER", [name]) if !name.is_empty() => Action::User(name.clone()),
            ("USER", _) => return takes("one name"),
            _ => return Err(format!("aenv does not support steps of type {:?}", step.kind)),
        };
        if (step.mounts.is_some() || step.offline.is_some()) && !matches!(action, Action::Run(_)) {
            return Err("only RUN and EXEC take mounts and offline".into());
        }
        if (step.from.is_some() || step.text.is_some()) && !matches!(action, Action::Copy(_)) {
            return Err("only COPY takes from and text".into());
        }
        if let Some(stage) = action.stages().find(|stage| *stage >= stages) {
            return Err(format!("stage {stage} is not an earlier one"));
        }
        Ok(Self { action, force: step.force == Some(true) })
    }
}

fn run(step: &api::Step, script: Script, user: Option<&String>) -> Result<Action, String> {
    let mounts = step.mounts.clone().unwrap_or_default();
    if mounts.len() > MOST_MOUNTS {
        return Err(format!("a step has at most {MOST_MOUNTS} mounts"));
    }
    for mount in &mounts {
        match mount {
            Mount::Bind { stage: None, files_hash: Some(hash), .. } => drop(hash.parse::<FilesHash>()?),
            Mount::Bind { stage: Some(_), files_hash: None, .. } => {}
            Mount::Bind { .. } => return Err("a bind mount needs either stage or filesHash".into()),
            _ => {}
        }
    }
    Ok(Action::Run(Run { script, user: given(user.cloned()), mounts, offline: step.offline == Some(true) }))
}

impl Copy {
    fn new(step: &api::Step, kind: &str) -> Result<Self, String> {
        let optional = |index: usize| given(step.args.get(index).cloned());
        optional(3).as_deref().map(str::parse::<Chmod>).transpose()?;
        let files = match (given(step.files_hash.clone()), step.from.clone(), step.text.clone()) {
            (Some(hash), None, None) if kind == "UNPACK" => Files::Unpacked(hash.parse()?),
            (Some(hash), None, None) => Files::Uploaded(hash.parse()?),
            (None, Some(from), None) if kind != "UNPACK" => {
                Rules::new(from.exclude.iter().map(String::as_str)).map_err(|error| error.to_string())?;
                Files::Stage(from)
            }
            (None, None, Some(text)) if kind != "UNPACK" => Files::Text(text),
            _ => return Err(format!("{kind} needs filesHash, or for a COPY one of from and text instead")),
        };
        let (source, target) = (step.args[0].clone(), step.args[1].clone());
        Ok(Self { source, target, owner: optional(2), mode: optional(3), files })
    }
}

fn pairs(args: &[String]) -> Result<Vec<(String, String)>, String> {
    let (pairs, []) = args.as_chunks::<2>() else {
        return Err("the args of such a step are names, each followed by its value".into());
    };
    if pairs.iter().any(|[name, _]| name.is_empty() || name.contains('=')) {
        return Err("a variable's name is empty, or has an = in it".into());
    }
    Ok(pairs.iter().map(|[name, value]| (name.clone(), value.clone())).collect())
}

impl Action {
    pub(super) fn mounts(&self) -> &[Mount] {
        if let Self::Run(run) = self { &run.mounts } else { &[] }
    }

    /// The stages that it takes files from.
    pub(super) fn stages(&self) -> impl Iterator<Item = usize> {
        let copied = match self {
            Self::Copy(Copy { files: Files::Stage(from), .. }) => Some(from.stage),
            _ => None,
        };
        let bound = self.mounts().iter().filter_map(|mount| match mount {
            Mount::Bind { stage, .. } => *stage,
            _ => None,
        });
        bound.chain(copied)
    }

    /// The uploads that it reads.
    pub(super) fn uploads(&self) -> impl Iterator<Item = FilesHash> {
        let copied = match self {
            Self::Copy(Copy { files: Files::Uploaded(hash) | Files::Unpacked(hash), .. }) => {
                Some(hash.clone())
            }
            _ => None,
        };
        let bound = self.mounts().iter().filter_map(|mount| match mount {
            Mount::Bind { files_hash, .. } => files_hash.as_ref()?.parse().ok(),
            _ => None,
        });
        bound.chain(copied)
    }

    /// Leaves out the values of variables, which are often secrets.
    pub(super) fn shown(&self) -> String {
        let names = |pairs: &[(String, String)]| Vec::from_iter(pairs.iter().map(|it| &*it.0)).join(" ");
        match self {
            Self::Run(run) => format!("RUN {}", run.script.shown()),
            Self::Copy(Copy { files: Files::Stage(from), target, .. }) => {
                format!("COPY --from={} {} {target}", from.stage, from.sources.join(" "))
            }
            Self::Copy(copy) => format!("COPY {} {}", copy.source, copy.target),
            Self::Workdir(path) => format!("WORKDIR {path}"),
            Self::User(name) => format!("USER {name}"),
            Self::Set(Setting::Env(pairs)) => format!("ENV {}", names(pairs)),
            Self::Set(Setting::Arg(pairs)) => format!("ARG {}", names(pairs)),
            Self::Set(Setting::Proxy(pairs)) => format!("PROXY {}", names(pairs)),
            Self::Set(Setting::Label(pairs)) => format!("LABEL {}", names(pairs)),
            Self::Set(Setting::Shell(args)) => format!("SHELL {}", args.join(" ")),
            Self::Set(Setting::Volume(paths)) => format!("VOLUME {}", paths.join(" ")),
        }
    }
}
