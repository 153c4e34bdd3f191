//! The instructions of one stage.

use aenv_protocol::api::{Mount, Step};
use aenv_protocol::expand::{ExpandError, Expander};
use anyhow::{Context, Result, bail, ensure};

use super::lines::{Document, Instruction};
use super::variables::Variables;
use super::{Planned, Reader, Section, flags, words};

/// Docker passes these on without an `ARG`.
const PROXIES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];
/// Where BuildKit puts a here-document that names its interpreter.
const SCRIPTS: &str = "/dev/pipes";

/// What a stage passes on to those that start from it.
#[derive(Clone, Default)]
pub(super) struct Settings {
    pub(super) variables: Variables,
    shell: Option<Vec<String>>,
    entrypoint: Command,
    cmd: Command,
    health_check: Command,
}

/// A program, of which the end may be in the shell form.
#[derive(Clone, Default)]
pub(in crate::client) struct Command {
    pub(in crate::client) args: Vec<String>,
    /// For the `SHELL` of the image, which only the node knows.
    pub(in crate::client) text: Option<String>,
}

impl Settings {
    pub(super) fn start(&self) -> Command {
        let Self { entrypoint, cmd, .. } = self;
        // A shell takes no more than its script.
        let both = Command { args: [&*entrypoint.args, &*cmd.args].concat(), text: cmd.text.clone() };
        self.settle(if entrypoint.text.is_some() { entrypoint.clone() } else { both })
    }

    pub(super) fn ready(&self) -> Command {
        self.settle(self.health_check.clone())
    }

    /// The node knows only the last `SHELL`, which is not for what came before it.
    fn settle(&self, Command { mut args, mut text }: Command) -> Command {
        if let Some(text) = text.take_if(|_| self.shell.is_some()) {
            args.extend(["/bin/sh".into(), "-c".into(), text]);
        }
        Command { args, text }
    }
}

pub(in crate::client) fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

pub(super) struct StageReader<'a, 'b> {
    pub(super) file: &'a mut Reader<'b>,
    /// The index of its section.
    section: usize,
    line: usize,
    pub(super) settings: Settings,
    has_own_cmd: bool,
    pub(super) steps: Vec<Planned>,
}

pub(super) fn json_form(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}

/// The node would refuse it too, but late, and without the line.
pub(super) fn check_words<'a>(words: impl IntoIterator<Item = &'a String>) -> Result<()> {
    for word in words {
        match Expander::default().word(word, &|_| None) {
            Ok(_) | Err(ExpandError::Required(_)) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

impl<'a, 'b> StageReader<'a, 'b> {
    pub(super) fn read(file: &'a mut Reader<'b>, section: usize, settings: Settings) -> Result<Self> {
        let (given, Section { from, instructions, .. }) = (file.given, &file.sections[section]);
        let line = from.line;
        let mut reader = Self { file, section, line, settings, has_own_cmd: false, steps: Vec::new() };
        let proxies = given.args.iter().filter(|(name, _)| PROXIES.contains(&&*name.to_ascii_lowercase()));
        for (name, value) in proxies {
            reader.file.declared.insert(name.clone());
            let names = [name.to_ascii_lowercase(), name.to_ascii_uppercase()];
            reader.push(Step::new("PROXY", names.map(|name| [name, words::literal(value)]).concat()));
        }
        for instruction in *instructions {
            reader.line = instruction.line;
            reader.instruction(instruction).with_context(|| instruction.place())?;
        }
        Ok(reader)
    }

    fn instruction(&mut self, Instruction { keyword, rest, documents, .. }: &Instruction) -> Result<()> {
        let has_flags = matches!(&**keyword, "RUN" | "COPY" | "ADD" | "HEALTHCHECK");
        let (flags, rest) = if has_flags { flags::take(rest) } else { (Vec::new(), &**rest) };
        match &**keyword {
            "ARG" => self.arg(rest)?,
            "ENV" => {
                let pairs = self.pairs(rest)?;
                self.settings.variables.assign(&pairs)?;
                self.push_words("ENV", pairs.concat())?;
            }
            "LABEL" => self.push_words("LABEL", self.pairs(rest)?.concat())?,
            "RUN" => self.run(&flags, rest, documents)?,
            "COPY" | "ADD" => self.copy(keyword, &flags, rest, documents)?,
            "WORKDIR" | "USER" => self.push_words(keyword, vec![words::one(rest)?])?,
            "VOLUME" => self.push_words(keyword, json_form(rest).map_or_else(|| words::split(rest), Ok)?)?,
            "SHELL" => {
                let shell = json_form(rest).filter(|shell| !shell.is_empty());
                let shell = shell.context("it takes a JSON array, such as [\"/bin/bash\", \"-c\"]")?;
                self.settings.shell = Some(shell.clone());
                self.push(Step::new("SHELL", shell));
            }
            "CMD" => (self.settings.cmd, self.has_own_cmd) = (self.program(rest), true),
            "ENTRYPOINT" => {
                self.settings.entrypoint = self.program(rest);
                if !self.has_own_cmd {
                    self.settings.cmd = Command::default();
                }
            }
            "HEALTHCHECK" => self.health_check(!flags.is_empty(), rest)?,
            "EXPOSE" | "MAINTAINER" | "STOPSIGNAL" => {
                self.warn(&format!("{keyword} has no effect on a sandbox"))
            }
            "ONBUILD" => bail!("aenv does not support it"),
            _ => bail!("there is no such instruction"),
        }
        ensure!(!rest.is_empty(), "it needs an argument");
        Ok(())
    }

    fn warn(&mut self, text: &str) {
        self.file.warnings.push(format!("line {}: {text}", self.line));
    }

    pub(super) fn push(&mut self, step: Step) -> &mut Planned {
        self.steps.push_mut(Planned { line: self.line, step, local: None })
    }

    fn push_words(&mut self, kind: &str, words: Vec<String>) -> Result<()> {
        check_words(&words)?;
        self.push(Step::new(kind, words));
        Ok(())
    }

    /// A flag's value, with its variables replaced here.
    pub(super) fn known(&self, value: &str) -> Result<String> {
        self.settings.variables.expand_known(&words::one(value)?)
    }

    /// The index of the stage that `--from` names.
    pub(super) fn source(&mut self, from: &str) -> Result<usize> {
        let name = self.known(from).or_else(|_| self.file.global.expand_known(&words::one(from)?))?;
        self.file.source(&name, self.section)
    }

    fn arg(&mut self, rest: &str) -> Result<()> {
        for (name, value) in self.file.arguments(rest)? {
            match value {
                Some(value) => {
                    let pair = [name, value];
                    self.settings.variables.assign(std::slice::from_ref(&pair))?;
                    self.push_words("ARG", pair.into())?;
                }
                None => self.settings.variables.set(&name, None)?,
            }
        }
        Ok(())
    }

    /// The names and values of an `ENV` or a `LABEL`.
    fn pairs(&self, rest: &str) -> Result<Vec<[String; 2]>> {
        let (first, after) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        if !words::split(rest).is_ok_and(|all| all.first().is_some_and(|it| it.contains('=')))
            && !first.contains('=')
        {
            ensure!(!after.trim().is_empty(), "it takes NAME=VALUE");
            return Ok(vec![[self.known(first)?, words::one(after.trim())?]]);
        }
        let pair = |word: String| {
            let pair = word.split_once('=').filter(|(name, _)| !name.is_empty());
            let (name, value) =
                pair.context("each word must be NAME=VALUE: quote a value that has spaces")?;
            Ok([self.settings.variables.expand_known(name)?, value.into()])
        };
        words::split(rest)?.into_iter().map(pair).collect()
    }

    fn program(&self, text: &str) -> Command {
        match (json_form(text), &self.settings.shell) {
            (Some(args), _) => Command { args, text: None },
            (None, Some(shell)) => Command { args: [&**shell, &[text.into()]].concat(), text: None },
            (None, None) => Command { args: Vec::new(), text: Some(text.into()) },
        }
    }

    fn run(&mut self, flags: &[(String, String)], rest: &str, documents: &[Document]) -> Result<()> {
        let (mut mounts, mut offline) = (Vec::new(), false);
        for (name, value) in flags {
            match (&**name, &**value) {
                ("--mount", _) => mounts.extend(self.mount(value).context("--mount")?),
                ("--network", "default" | "host" | "none") => offline = value == "none",
                // A step has its whole guest anyway.
                ("--security", "sandbox" | "insecure") => {}
                ("--network" | "--security", _) => bail!("{name} cannot be {value:?}"),
                _ => bail!("aenv does not support {name}"),
            }
        }
        let mut step = match (documents, json_form(rest)) {
            ([], Some(args)) if args.is_empty() => bail!("it needs a program"),
            ([], Some(args)) => Step::new("EXEC", args),
            ([Document { opening, body, end, .. }], _) if opening == rest && body.starts_with("#!") => {
                let target = format!("{SCRIPTS}/{end}");
                mounts.push(Mount::Script { target: words::literal(&target), text: body.clone() });
                Step::new("RUN", vec![quote(&target)])
            }
            ([Document { opening, body, .. }], _) if opening == rest => Step::new("RUN", vec![body.clone()]),
            _ => {
                let text =
                    documents.iter().fold(rest.into(), |text, it| format!("{text}\n{}{}", it.body, it.end));
                Step::new("RUN", vec![text])
            }
        };
        (step.mounts, step.offline) = (Some(mounts).filter(|it| !it.is_empty()), offline.then_some(true));
        self.push(step);
        Ok(())
    }

    fn health_check(&mut self, has_flags: bool, rest: &str) -> Result<()> {
        let (kind, command) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        self.settings.health_check = match (&*kind.to_ascii_uppercase(), command.trim()) {
            ("NONE", "") => Command::default(),
            ("CMD", command) if !command.is_empty() => self.program(command),
            _ => bail!("it takes NONE, or CMD and a command"),
        };
        if has_flags {
            self.warn("HEALTHCHECK is run only until it first succeeds, so its options have no effect");
        }
        Ok(())
    }
}
