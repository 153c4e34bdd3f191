//! From a RUN or a COPY to what the guest's agent is given, with its variables replaced.

use std::{collections::BTreeMap, fs::File};

use aenv_protocol::{
    api::Mount,
    step::{self, Job, Source},
    templates::{Access, components},
};

use super::{
    BuildError, FilesHash, Uploads,
    action::{Action, Copy, Files, Run},
    origin::Point,
    plan::given,
    scope::Scope,
    vm::Attachment,
};

const SCRIPT: Access = Access { uid: 0, gid: 0, mode: 0o755 };

/// A tar archive for the guest.
pub(super) enum Archive {
    /// Plain or gzipped.
    Uploaded(File),
    Made(Vec<u8>),
}

/// Gathers one job.
pub(super) struct Preparation<'a> {
    pub(super) scope: &'a Scope,
    pub(super) stages: &'a [Point],
    pub(super) uploads: &'a Uploads,
    pub(super) secrets: &'a BTreeMap<String, Vec<u8>>,
    /// The index of each disk that the guest has for its steps.
    pub(super) disks: BTreeMap<Attachment, u8>,
    pub(super) archives: Vec<Archive>,
}

/// The disks that a step needs besides the root.
pub(super) fn attachments(action: &Action, scope: &Scope) -> Result<Vec<Attachment>, BuildError> {
    let mut needed = Vec::from_iter(action.stages().map(Attachment::Stage));
    for mount in action.mounts() {
        match mount {
            Mount::Bind { stage: None, .. } => needed.push(Attachment::Scratch),
            Mount::Cache { id, access, .. } => needed.push(cache(id, *access, scope)?),
            _ => {}
        }
    }
    needed.sort();
    needed.dedup();
    Ok(needed)
}

/// As in BuildKit, a cache with another owner or mode is another cache.
fn cache(id: &str, Access { uid, gid, mode }: Access, scope: &Scope) -> Result<Attachment, BuildError> {
    Ok(Attachment::Cache(format!("{uid}:{gid} {mode:o} {}", components(&scope.expand(id)?).join("/"))))
}

impl Preparation<'_> {
    fn upload(&mut self, hash: &FilesHash) -> Result<(), BuildError> {
        self.archives.push(Archive::Uploaded(self.uploads.get(hash).map_err(BuildError::Archive)?));
        Ok(())
    }

    fn expand_all(&self, words: &[String]) -> Result<Vec<String>, BuildError> {
        words.iter().map(|word| self.scope.expand(word)).collect()
    }

    pub(super) fn run(&mut self, run: &Run) -> Result<Job, BuildError> {
        let scope = self.scope;
        let (mut env, mut mounts) = (scope.proxies.clone(), Vec::new());
        env.extend(scope.variables(run.user.as_deref()));
        for mount in &run.mounts {
            let (target, source, writable) = match mount {
                Mount::Bind { target, source, stage: Some(stage), writable, .. } => {
                    let disk = self.disks[&Attachment::Stage(*stage)];
                    (target, Source::Disk { disk, path: scope.expand(source)? }, *writable)
                }
                Mount::Bind { target, source, files_hash, writable, .. } => {
                    let hash = files_hash.as_deref().unwrap_or_default().parse();
                    self.upload(&hash.map_err(|rule: &str| BuildError::Step(rule.into()))?)?;
                    let disk = self.disks[&Attachment::Scratch];
                    (target, Source::Archive { disk, path: source.clone() }, *writable)
                }
                &Mount::Cache { ref target, ref id, access, writable } => {
                    (target, Source::Cache { disk: self.disks[&cache(id, access, scope)?], access }, writable)
                }
                Mount::Tmpfs { target, size } => (target, Source::Tmpfs { size: *size }, true),
                Mount::Script { target, text } => {
                    (target, Source::File { contents: text.clone().into(), access: SCRIPT }, false)
                }
                Mount::Secret { id, target, env: name, access } => {
                    let contents = self.secrets[id].clone();
                    if let Some(name) = name {
                        let text = String::from_utf8(contents.clone()).ok().filter(|it| !it.contains('\0'));
                        let not_text =
                            || BuildError::Step(format!("the secret {id} is not text, as {name} must be"));
                        env.insert(name.clone(), text.ok_or_else(not_text)?);
                    }
                    let Some(target) = target else { continue };
                    (target, Source::File { contents, access: *access }, false)
                }
            };
            let target = scope.resolve(&scope.expand(target)?);
            if target == "/" {
                return Err(BuildError::Step("nothing can be mounted on /".into()));
            }
            mounts.push(step::Mount { target, source, writable });
        }
        Ok(Job::Run(step::Run {
            args: scope.step_args(&run.script),
            env,
            user: run.user.as_deref().unwrap_or(scope.user()).into(),
            workdir: scope.workdir.clone(),
            mounts,
            offline: run.offline,
            as_docker: scope.as_docker,
        }))
    }

    pub(super) fn copy(&mut self, copy: &Copy) -> Result<Job, BuildError> {
        let scope = self.scope;
        let files = match &copy.files {
            Files::Uploaded(hash) | Files::Unpacked(hash) => {
                self.upload(hash)?;
                step::Files::Archive { source: copy.source.clone() }
            }
            Files::Text(text) => {
                let archive = one_file(&copy.source, &scope.expand_document(text)?);
                self.archives.push(Archive::Made(archive.map_err(BuildError::Archive)?));
                step::Files::Archive { source: copy.source.clone() }
            }
            Files::Stage(from) => step::Files::Disk {
                disk: self.disks[&Attachment::Stage(from.stage)],
                from_scratch: self.stages[from.stage].scope.from_scratch,
                sources: self.expand_all(&from.sources)?,
                parents: from.parents,
                exclude: self.expand_all(&from.exclude)?,
            },
        };
        let owner = match (given(copy.owner.as_deref().map(|it| scope.expand(it)).transpose()?), &copy.files)
        {
            (Some(owner), _) => Some(owner),
            (None, Files::Stage(_) | Files::Unpacked(_)) => None,
            (None, _) if scope.as_docker => Some("0".into()),
            (None, _) => Some(scope.user().into()),
        };
        let target = scope.expand(&copy.target)?;
        Ok(Job::Copy(step::Copy {
            files,
            into_directory: matches!(target.rsplit('/').next(), Some("" | "." | "..")),
            target: scope.resolve(&target),
            owner,
            mode: copy.mode.clone(),
            replaces: matches!(copy.files, Files::Unpacked(_)),
            as_docker: scope.as_docker,
        }))
    }
}

fn one_file(name: &str, text: &str) -> std::io::Result<Vec<u8>> {
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_mode(0o644);
    header.set_mtime(crate::engine::now().0 / 1000);
    header.set_size(text.len() as u64);
    archive.append_data(&mut header, name, text.as_bytes())?;
    archive.into_inner()
}
