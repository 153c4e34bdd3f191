//! Reads a Dockerfile into the stages and steps of a build.
//!
//! It is our own because the crates that parse Dockerfiles stop at the syntax, and most of the work
//! is in the quoting of words and in what each instruction means here.

mod copy;
mod flags;
mod lines;
mod mounts;
mod stage;
#[cfg(test)]
mod tests;
mod variables;
mod words;

use std::collections::{BTreeMap, BTreeSet};

use aenv_protocol::api::{MOST_STAGES, Step};
use anyhow::{Context, Result, bail, ensure};

pub(super) use self::copy::{Local, is_url};
use self::lines::Instruction;
pub(super) use self::lines::decode;
pub(super) use self::stage::{Command, quote};
use self::stage::{Settings, StageReader};
use self::variables::Variables;

/// Guests are all of one kind.
const PLATFORM: [(&str, &str); 5] =
    [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("OSVERSION", ""), ("ARCH", "amd64"), ("VARIANT", "")];

/// What the command line adds to a Dockerfile.
#[derive(Default)]
pub(super) struct Given {
    pub(super) args: BTreeMap<String, String>,
    /// The IDs of the secrets.
    pub(super) secrets: BTreeSet<String>,
    /// The stage to build, if not the last.
    pub(super) target: Option<String>,
}

pub(super) struct Dockerfile {
    /// Only those that the result needs, each after the ones that it needs. The result is the last.
    pub(super) stages: Vec<Stage>,
    pub(super) start: Command,
    pub(super) ready: Command,
    pub(super) warnings: Vec<String>,
}

pub(super) struct Stage {
    pub(super) base: Base,
    pub(super) steps: Vec<Planned>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Base {
    /// An image or a template.
    Named(String),
    /// One that `--from` names, and that nothing is built on.
    Source(String),
    Stage(usize),
}

pub(super) struct Planned {
    pub(super) line: usize,
    /// Whatever it takes from this machine has its hash left to fill in.
    pub(super) step: Step,
    /// The sources of a COPY or ADD, unless they are a stage's or a here-document.
    pub(super) local: Option<Local>,
}

/// A `FROM`, and the instructions up to the next.
struct Section<'a> {
    from: &'a Instruction,
    /// In lower case.
    name: Option<String>,
    instructions: &'a [Instruction],
}

struct Reader<'a> {
    given: &'a Given,
    sections: &'a [Section<'a>],
    /// The `ARG`s before the first `FROM`.
    global: Variables,
    /// The names of all `ARG`s.
    declared: BTreeSet<String>,
    stages: Vec<Stage>,
    /// For each section that has been read, its index in `stages` and what it leaves to its heirs.
    done: BTreeMap<usize, (usize, Settings)>,
    warnings: Vec<String>,
}

pub(super) fn parse(bytes: &[u8], given: &Given) -> Result<Dockerfile> {
    let instructions = lines::split(&decode(bytes)?)?;
    let first = instructions.iter().position(|it| it.keyword == "FROM").context("it has no FROM")?;
    let mut sections = Vec::new();
    for section in instructions[first..].chunk_by(|_, next| next.keyword != "FROM") {
        let (from, instructions) = (&section[0], &section[1..]);
        ensure!(sections.len() < MOST_STAGES, "{}: there are more than {MOST_STAGES} stages", from.place());
        let name = stage_name(from).with_context(|| from.place())?;
        sections.push(Section { from, name, instructions });
    }
    let (global, declared, stages, done, warnings) = Default::default();
    let mut reader = Reader { given, sections: &sections, global, declared, stages, done, warnings };
    for (side, (name, value)) in
        ["TARGET", "BUILD"].into_iter().flat_map(|side| PLATFORM.map(|it| (side, it)))
    {
        reader.global.set(&format!("{side}{name}"), Some(value.into()))?;
    }
    for instruction in &instructions[..first] {
        reader.global_arg(instruction).with_context(|| instruction.place())?;
    }
    let target = match &given.target {
        Some(name) => position(&sections, name).with_context(|| format!("it has no stage {name}"))?,
        None => sections.len() - 1,
    };
    let (_, settings) = reader.section(target)?;
    let Reader { stages, declared, mut warnings, .. } = reader;
    let unused = given.args.keys().filter(|name| !declared.contains(*name));
    warnings.extend(unused.map(|name| format!("no ARG takes --build-arg {name}")));
    Ok(Dockerfile { stages, start: settings.start(), ready: settings.ready(), warnings })
}

/// Of the last section with this name.
fn position(sections: &[Section], name: &str) -> Option<usize> {
    sections.iter().rposition(|it| it.name.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(name)))
}

fn stage_name(from: &Instruction) -> Result<Option<String>> {
    match &words::split(flags::take(&from.rest).1)?[..] {
        [_] => Ok(None),
        [_, word, name] if word.eq_ignore_ascii_case("as") => Ok(Some(name.to_ascii_lowercase())),
        _ => bail!("it takes an image, and optionally AS and a name"),
    }
}

/// Takes every spelling that Docker takes for a platform whose programs a guest runs.
pub(super) fn check_platform(platform: &str) -> Result<()> {
    let lowered = platform.to_ascii_lowercase();
    let is_amd64 = |name| matches!(name, "amd64" | "x86_64" | "x86-64");
    let is_ours = match Vec::from_iter(lowered.split('/'))[..] {
        ["" | "linux"] => true,
        [name] | ["linux", name] | ["linux", name, "" | "v1" | "v2" | "v3" | "v4"] => is_amd64(name),
        _ => false,
    };
    ensure!(is_ours, "guests are linux/amd64, not {platform}");
    Ok(())
}

impl Reader<'_> {
    fn global_arg(&mut self, instruction: &Instruction) -> Result<()> {
        ensure!(instruction.keyword == "ARG", "only ARG can come before FROM");
        for (name, value) in self.arguments(&instruction.rest)? {
            let value = value.map(|it| self.global.expand(&it)).transpose()?;
            self.global.set(&name, value)?;
        }
        Ok(())
    }

    /// The names in an `ARG`, each with the word for its value: from the command line, the
    /// instruction or an `ARG` before the first `FROM`.
    fn arguments(&mut self, rest: &str) -> Result<Vec<(String, Option<String>)>> {
        let mut arguments = Vec::new();
        for word in words::split(rest)? {
            let (name, default) = word.split_once('=').map_or((&*word, None), |(name, it)| (name, Some(it)));
            ensure!(!name.is_empty(), "a variable has no name");
            self.declared.insert(name.into());
            let given = self.given.args.get(name).map(|it| words::literal(it));
            let inherited = self.global.get(name).map(|it| words::literal(&it));
            arguments.push((name.into(), given.or(default.map(String::from)).or(inherited)));
        }
        ensure!(!arguments.is_empty(), "it needs an argument");
        Ok(arguments)
    }

    /// Reads a section and what it needs, once. Returns its index in `stages`, and its settings.
    fn section(&mut self, index: usize) -> Result<(usize, Settings)> {
        if let Some(done) = self.done.get(&index) {
            return Ok(done.clone());
        }
        let from = self.sections[index].from;
        let image = self.image_in(from).with_context(|| from.place())?;
        let (base, settings) = match position(&self.sections[..index], &image) {
            Some(parent) => self.section(parent).map(|(stage, settings)| (Base::Stage(stage), settings))?,
            None => (Base::Named(image), Settings::default()),
        };
        let StageReader { steps, settings, .. } = StageReader::read(self, index, settings)?;
        self.stages.push(Stage { base, steps });
        Ok(self.done.entry(index).or_insert((self.stages.len() - 1, settings)).clone())
    }

    fn image_in(&self, from: &Instruction) -> Result<String> {
        let (flags, rest) = flags::take(&from.rest);
        for (name, value) in flags {
            ensure!(name == "--platform", "aenv does not support {name}");
            check_platform(&self.global.expand(&words::one(&value)?)?)?;
        }
        let image = self.global.expand(&words::split(rest)?[0])?;
        ensure!(!image.is_empty(), "the image's name is empty: is a --build-arg missing?");
        Ok(image)
    }

    /// The index in `stages` of what a `--from` in section `user` names: a stage, or an image.
    fn source(&mut self, name: &str, user: usize) -> Result<usize> {
        ensure!(!name.is_empty(), "--from takes a stage or an image");
        if let Some(index) = position(self.sections, name).or(name.parse().ok()) {
            ensure!(index < user, "the stage {name} does not come before this one");
            return Ok(self.section(index)?.0);
        }
        let base = Base::Source(name.into());
        let known = self.stages.iter().position(|it| it.base == base);
        ensure!(self.stages.len() < MOST_STAGES, "there are more than {MOST_STAGES} stages and images");
        Ok(known.unwrap_or_else(|| {
            self.stages.push(Stage { base, steps: Vec::new() });
            self.stages.len() - 1
        }))
    }
}
