//! Reads a Dockerfile of one stage into the steps of a build.
//!
//! It is our own because the crates that parse Dockerfiles stop at the syntax, and most of the work
//! is in the quoting of words and in what each instruction means here.

mod lines;
#[cfg(test)]
mod tests;
mod words;

use std::collections::{BTreeMap, BTreeSet};

use aenv_protocol::templates::{Step, expand};
use anyhow::{Context, Result, bail, ensure};

pub(super) use self::lines::decode;
use self::lines::{Document, Instruction};

/// Guests are all of one kind.
const PLATFORM: [(&str, &str); 3] = [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64")];
/// Docker passes these on without an `ARG`.
const PROXIES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];

type Variables = BTreeMap<String, String>;

#[derive(Default)]
pub(super) struct Dockerfile {
    pub(super) image: String,
    pub(super) steps: Vec<Planned>,
    pub(super) start: Option<Program>,
    pub(super) ready: Option<String>,
    pub(super) warnings: Vec<String>,
}

pub(super) struct Planned {
    pub(super) line: usize,
    /// A COPY or ADD has its source and its hash left to fill in.
    pub(super) step: Step,
    /// Its patterns in the context.
    pub(super) sources: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Program {
    Shell(String),
    Args(Vec<String>),
}

#[derive(Default)]
struct Reader {
    file: Dockerfile,
    line: usize,
    given: Variables,
    used: BTreeSet<String>,
    /// The `ARG`s before `FROM`.
    global: Variables,
    /// What the file itself has set since. The image's variables are the node's to know.
    args: Variables,
    env: Variables,
    shell: Option<Vec<String>>,
    entrypoint: Option<Program>,
    cmd: Option<Program>,
}

pub(super) fn parse(bytes: &[u8], build_args: Variables) -> Result<Dockerfile> {
    let mut reader = Reader { given: build_args, ..Reader::default() };
    for (name, value) in PLATFORM {
        reader.global.extend(["TARGET", "BUILD"].map(|side| (format!("{side}{name}"), value.to_owned())));
    }
    for instruction in lines::split(&decode(bytes)?)? {
        reader.line = instruction.line;
        let keyword = String::from_iter(instruction.keyword.escape_debug().take(40));
        reader.read(&instruction).with_context(|| format!("line {}: {keyword}", instruction.line))?;
    }
    let Reader { mut file, given, used, entrypoint, cmd, .. } = reader;
    ensure!(!file.image.is_empty(), "it has no FROM");
    let unused = given.keys().filter(|name| !used.contains(*name));
    file.warnings.extend(unused.map(|name| format!("no ARG takes --build-arg {name}")));
    file.start = match (entrypoint, cmd) {
        (Some(Program::Args(first)), Some(Program::Args(rest))) => {
            Some(Program::Args([first, rest].concat()))
        }
        (Some(Program::Args(first)), Some(Program::Shell(text))) if !first.is_empty() => {
            Some(Program::Args([first, vec!["/bin/sh".into(), "-c".into(), text]].concat()))
        }
        (Some(Program::Args(first)), cmd) if first.is_empty() => cmd,
        (entrypoint, cmd) => entrypoint.or(cmd),
    };
    file.start.take_if(|start| *start == Program::Args(Vec::new()));
    Ok(file)
}

/// Takes the leading `--name=value` words.
fn flags(mut rest: &str) -> (Vec<(&str, &str)>, &str) {
    let mut flags = Vec::new();
    while rest.starts_with("--") {
        let (flag, after) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        flags.push(flag.split_once('=').unwrap_or((flag, "")));
        rest = after.trim_start();
    }
    (flags, rest)
}

fn json_form(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

impl Reader {
    fn read(&mut self, Instruction { keyword, rest, documents, .. }: &Instruction) -> Result<()> {
        let has_flags = matches!(&**keyword, "FROM" | "RUN" | "COPY" | "ADD" | "HEALTHCHECK");
        let (flags, rest) = if has_flags { flags(rest) } else { (Vec::new(), &**rest) };
        match &**keyword {
            "FROM" => self.from(&flags, rest)?,
            "ARG" => self.arg(rest)?,
            "ENV" => self.env(rest)?,
            "RUN" => self.run(&flags, rest, documents)?,
            "COPY" | "ADD" if !documents.is_empty() => bail!("aenv supports here-documents only in RUN"),
            "COPY" | "ADD" => self.copy(keyword, &flags, rest)?,
            "WORKDIR" | "USER" => self.push(keyword, vec![words::one(rest)?], Vec::new())?,
            "SHELL" => {
                let shell = json_form(rest).filter(|shell| !shell.is_empty());
                self.shell = Some(shell.context("it takes a JSON array, such as [\"/bin/bash\", \"-c\"]")?);
            }
            "CMD" => self.cmd = Some(self.program(rest)),
            "ENTRYPOINT" => self.entrypoint = Some(self.program(rest)),
            "HEALTHCHECK" => self.health_check(!flags.is_empty(), rest)?,
            "EXPOSE" | "VOLUME" | "LABEL" | "MAINTAINER" | "STOPSIGNAL" => {
                self.warn(&format!("{keyword} has no effect on a sandbox"));
            }
            "ONBUILD" => bail!("aenv does not support it"),
            _ => bail!("there is no such instruction"),
        }
        ensure!(!rest.is_empty(), "it needs an argument");
        ensure!(keyword == "ARG" || !self.file.image.is_empty(), "only ARG can come before FROM");
        Ok(())
    }

    fn warn(&mut self, text: &str) {
        self.file.warnings.push(format!("line {}: {text}", self.line));
    }

    fn push(&mut self, kind: &str, args: Vec<String>, sources: Vec<String>) -> Result<()> {
        if !matches!(kind, "RUN" | "EXEC") {
            // The node would refuse it too, but late, and without the line.
            args.iter().try_for_each(|arg| expand(arg, &|_| None).map(drop))?;
        }
        self.file.steps.push(Planned { line: self.line, step: Step::new(kind, args), sources });
        Ok(())
    }

    fn lookup(&self, name: &str) -> Option<String> {
        let args = if self.file.image.is_empty() { &self.global } else { &self.args };
        self.env.get(name).or(args.get(name)).cloned()
    }

    fn expand(&self, word: &str) -> Result<String> {
        Ok(expand(word, &|name| self.lookup(name))?)
    }

    /// For a word that the client needs, and that must not quietly lose a variable of the image's.
    fn expand_known(&self, word: &str) -> Result<String> {
        let marked = expand(word, &|name| self.lookup(name).or(Some("\0".into())))?;
        let has_default = word.contains(":-");
        ensure!(
            has_default || !marked.contains('\0'),
            "{word} has a variable that no ARG or ENV here has set"
        );
        self.expand(word)
    }

    fn from(&mut self, flags: &[(&str, &str)], rest: &str) -> Result<()> {
        ensure!(self.file.image.is_empty(), "aenv builds one stage only, and this is a second");
        for &(name, value) in flags {
            ensure!(name == "--platform", "aenv does not support {name}");
            ensure!(self.expand(&words::one(value)?)? == PLATFORM[0].1, "guests are linux/amd64");
        }
        let image = match &words::split(rest)?[..] {
            [image] => self.expand(image)?,
            [image, word, _] if word.eq_ignore_ascii_case("as") => self.expand(image)?,
            _ => bail!("it takes an image, and optionally AS and a name"),
        };
        ensure!(!image.is_empty(), "the image's name is empty: is a --build-arg missing?");
        ensure!(image != "scratch", "aenv does not support scratch: start from an image");
        self.file.image = image;
        let proxies = self.given.iter().filter(|(name, _)| PROXIES.contains(&&*name.to_ascii_lowercase()));
        for (name, value) in
            Vec::from_iter(proxies.map(|(name, value)| (name.clone(), words::literal(value))))
        {
            self.used.insert(name.clone());
            self.push("ARG", vec![name, value], Vec::new())?;
        }
        Ok(())
    }

    fn arg(&mut self, rest: &str) -> Result<()> {
        for word in words::split(rest)? {
            let (name, default) = word.split_once('=').map_or((&*word, None), |(name, it)| (name, Some(it)));
            ensure!(!name.is_empty(), "a variable has no name");
            self.used.insert(name.into());
            let given = self.given.get(name).map(|it| words::literal(it));
            let inherited = self.global.get(name).map(|it| words::literal(it));
            let Some(value) = given.or(default.map(String::from)).or(inherited) else { continue };
            let known = self.expand(&value)?;
            if self.file.image.is_empty() {
                self.global.insert(name.into(), known);
            } else {
                self.args.insert(name.into(), known);
                self.push("ARG", vec![name.into(), value], Vec::new())?;
            }
        }
        Ok(())
    }

    fn env(&mut self, rest: &str) -> Result<()> {
        let (first, after) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        let pairs: Vec<[String; 2]> = if first.contains('=') {
            let pair = |word: &String| {
                Some(word.split_once('=').filter(|it| !it.0.is_empty())?).map(|(a, b)| [a.into(), b.into()])
            };
            let pairs: Option<_> = words::split(rest)?.iter().map(pair).collect();
            pairs.context("each word must be NAME=VALUE: quote a value that has spaces")?
        } else {
            ensure!(!after.trim().is_empty(), "it takes NAME=VALUE");
            vec![[first.into(), words::one(after.trim())?]]
        };
        let known = pairs.iter().map(|[name, value]| Ok((name.clone(), self.expand(value)?)));
        let known = known.collect::<Result<Vec<_>>>()?;
        self.env.extend(known);
        self.push("ENV", pairs.concat(), Vec::new())
    }

    fn program(&self, text: &str) -> Program {
        json_form(text).map_or_else(|| self.script(text.into()), Program::Args)
    }

    fn script(&self, text: String) -> Program {
        match &self.shell {
            Some(shell) => Program::Args([shell.clone(), vec![text]].concat()),
            None => Program::Shell(text),
        }
    }

    fn run(&mut self, flags: &[(&str, &str)], rest: &str, documents: &[Document]) -> Result<()> {
        if let Some((name, _)) = flags.first() {
            bail!("aenv does not support {name}");
        }
        let program = match documents {
            [] => self.program(rest),
            [Document { opening, body, end }] if opening == rest => match body.strip_prefix("#!") {
                Some(script) => {
                    let interpreter = script.lines().next().unwrap_or_default();
                    let file = r#"f=$(mktemp); trap 'rm -f "$f"' EXIT"#;
                    Program::Shell(format!(
                        "{file}; cat >\"$f\" <<{}\n{body}{end}\n{interpreter} \"$f\"",
                        quote(end)
                    ))
                }
                None => self.script(body.clone()),
            },
            _ => self.script(
                documents.iter().fold(rest.into(), |text, it| format!("{text}\n{}{}", it.body, it.end)),
            ),
        };
        match program {
            Program::Shell(text) => self.push("RUN", vec![text], Vec::new()),
            Program::Args(args) if args.is_empty() => bail!("it needs a program"),
            Program::Args(args) => self.push("EXEC", args, Vec::new()),
        }
    }

    fn copy(&mut self, keyword: &str, flags: &[(&str, &str)], rest: &str) -> Result<()> {
        let (mut owner, mut mode) = ("root".to_owned(), String::new());
        for &(name, value) in flags {
            match name {
                "--chown" if value.is_empty() => bail!("--chown takes =USER or =USER:GROUP"),
                "--chown" => owner = words::one(value)?,
                "--chmod" => {
                    mode = self.expand_known(&words::one(value)?)?;
                    let is_octal = u32::from_str_radix(&mode, 8).is_ok_and(|mode| mode <= 0o7777);
                    ensure!(is_octal, "aenv supports only an octal mode, as in --chmod=755");
                }
                // It says only how BuildKit may cache the step.
                "--link" => {}
                _ => bail!("aenv does not support {name}"),
            }
        }
        let mut paths = json_form(rest).map_or_else(|| words::split(rest), Ok)?;
        let target = paths.pop().filter(|_| !paths.is_empty()).context("it takes sources and a target")?;
        let sources = paths.iter().map(|path| self.expand_known(path)).collect::<Result<Vec<_>>>()?;
        let is_remote = |source: &String| source.contains("://") || source.starts_with("git@");
        ensure!(!sources.iter().any(is_remote), "aenv does not support a URL as a source: fetch it in a RUN");
        self.push(keyword, vec![String::new(), target, owner, mode], sources)
    }

    fn health_check(&mut self, has_flags: bool, rest: &str) -> Result<()> {
        let (kind, command) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        self.file.ready = match (&*kind.to_ascii_uppercase(), command.trim()) {
            ("NONE", "") => None,
            ("CMD", command) if !command.is_empty() => Some(match self.program(command) {
                Program::Shell(text) => text,
                Program::Args(args) => Vec::from_iter(args.iter().map(|arg| quote(arg))).join(" "),
            }),
            _ => bail!("it takes NONE, or CMD and a command"),
        };
        if has_flags {
            self.warn("HEALTHCHECK is run only until it first succeeds, so its options have no effect");
        }
        Ok(())
    }
}
