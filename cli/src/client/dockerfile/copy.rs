//! `COPY` and `ADD`.

use aenv_context::{Chmod, Rules};
use aenv_protocol::api::{FromStage, Step};
use anyhow::{Context, Result, anyhow, bail, ensure};

use super::lines::Document;
use super::stage::{StageReader, check_words, json_form};
use super::{flags, words};

/// Files that the client has to find, and to send.
#[derive(Default)]
pub(in crate::client) struct Local {
    /// Paths and patterns in the context, and for `ADD` URLs.
    pub(in crate::client) sources: Vec<String>,
    pub(in crate::client) parents: bool,
    pub(in crate::client) exclude: Vec<String>,
    /// Whether archives are unpacked. Without it, those in the context are, and downloads are not.
    pub(in crate::client) unpack: Option<bool>,
    /// Of the only source, which is a URL.
    pub(in crate::client) checksum: Option<String>,
}

pub(in crate::client) fn is_url(source: &str) -> bool {
    source.starts_with("http://") || source.starts_with("https://")
}

fn is_git(source: &str) -> bool {
    let is_repository = source.split(['#', '?']).next().is_some_and(|it| it.ends_with(".git"));
    ["git@", "git://", "ssh://"].iter().any(|it| source.starts_with(it)) || (is_url(source) && is_repository)
}

impl StageReader<'_, '_> {
    pub(super) fn copy(
        &mut self,
        keyword: &str,
        flags: &[(String, String)],
        rest: &str,
        documents: &[Document],
    ) -> Result<()> {
        let is_add = keyword == "ADD";
        let mut local = Local { unpack: (!is_add).then_some(false), ..Local::default() };
        let (mut owner, mut mode, mut from) = (String::new(), String::new(), None);
        for (name, value) in flags {
            match &**name {
                "--chown" if value.is_empty() => bail!("--chown takes =USER or =USER:GROUP"),
                "--chown" => owner = words::one(value)?,
                "--chmod" => {
                    mode = self.known(value)?;
                    if !mode.is_empty() {
                        mode.parse::<Chmod>().map_err(|why| anyhow!(why))?;
                    }
                }
                // It says only how BuildKit may cache the step.
                "--link" => drop(flags::boolean(name, value)?),
                "--exclude" => local.exclude.push(self.known(value)?),
                "--from" if !is_add => from = Some(self.source(value)?),
                "--parents" if !is_add => local.parents = flags::boolean(name, value)?,
                "--unpack" if is_add => local.unpack = Some(flags::boolean(name, value)?),
                "--checksum" if is_add => local.checksum = Some(self.known(value)?),
                _ => bail!("aenv does not support {name}"),
            }
        }
        Rules::new(local.exclude.iter().map(String::as_str))?;
        let paths = documents.iter().fold(rest.to_owned(), |rest, it| rest.replacen(&it.opening, "", 1));
        let mut paths = json_form(&paths).map_or_else(|| words::split(&paths), Ok)?;
        let target = paths.pop().filter(|_| paths.len() + documents.len() > 0);
        let mut target = target.context("it takes sources and a target")?;
        // Several sources may become several steps, of which none may take the target for a file.
        let has_no_pattern = !paths.iter().any(|path| path.contains(['*', '?', '[']));
        if paths.len() + documents.len() > 1
            && (has_no_pattern || !documents.is_empty())
            && !target.ends_with('/')
        {
            target.push('/');
        }
        check_words([&target, &owner].into_iter().chain(&paths))?;
        let step = |source: &str| {
            Step::new("COPY", vec![source.into(), target.clone(), owner.clone(), mode.clone()])
        };
        match from {
            _ if paths.is_empty() => {}
            Some(stage) => {
                let exclude = Vec::from_iter(local.exclude.iter().map(|it| words::literal(it)));
                self.push(step("")).step.from =
                    Some(FromStage { stage, sources: paths, parents: local.parents, exclude });
            }
            None => {
                for path in &paths {
                    let source = self.settings.variables.expand_known(path)?;
                    ensure!(
                        !is_git(&source),
                        "aenv does not support a Git repository as a source: clone it in a RUN"
                    );
                    ensure!(is_add || !is_url(&source), "only ADD takes a URL");
                    local.sources.push(source);
                }
                let is_one_url = matches!(&local.sources[..], [only] if is_url(only));
                ensure!(
                    local.checksum.is_none() || is_one_url,
                    "--checksum needs one source, which is a URL"
                );
                self.push(step("")).local = Some(local);
            }
        }
        for Document { body, end, is_quoted, .. } in documents {
            let text = if *is_quoted { words::literal(body) } else { words::document(body)? };
            self.push(step(end)).step.text = Some(text);
        }
        Ok(())
    }
}
