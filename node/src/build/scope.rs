//! What earlier steps have set for later ones: the user, the directory and the variables.

use aenv_protocol::{
    expand::Expander,
    templates::{DEFAULT_PATH, components},
};
use aenv_statemachine::Context;
use serde::Serialize;

use super::{BuildError, action::Setting, plan::Script};
use crate::variables::{Environment, Variables};

/// As much as a sandbox may be created with. It bounds labels too.
const LARGEST_ENVIRONMENT: usize = 128 << 10;
/// The variables that describe one user, and no other.
pub(super) const PERSONAL: [&str; 3] = ["HOME", "USER", "LOGNAME"];
/// Passes `SHELL` on to the builds that start from a template, as a JSON array.
pub(super) const SHELL_LABEL: &str = "aenv.shell";

#[derive(Clone, Default, Serialize)]
pub(super) struct Scope {
    /// Whether steps mean what they do in Docker, and not what they do at E2B.
    pub(super) as_docker: bool,
    /// `name` or `name:group`. It is absent only where an image names none and no step runs.
    pub(super) user: Option<String>,
    pub(super) workdir: Option<String>,
    pub(super) home: String,
    pub(super) shell: Option<Vec<String>>,
    /// What the template's sandboxes have.
    pub(super) env: Environment,
    /// What `env` began as.
    #[serde(skip)]
    pub(super) origin: Variables,
    /// What later steps and the start command have besides. E2B's SDKs send `ARG` as `ENV`, so
    /// their `ENV` may be a token that no sandbox should get.
    pub(super) private: Environment,
    /// What later steps have besides.
    pub(super) args: Environment,
    /// What the steps' programs have besides. It is no part of a step's key.
    #[serde(skip)]
    pub(super) proxies: Environment,
    /// Whether the disk began empty.
    pub(super) from_scratch: bool,
    #[serde(skip)]
    pub(super) expander: Expander,
}

impl Scope {
    pub(super) fn user(&self) -> &str {
        self.user.as_deref().unwrap_or("root")
    }

    fn lookup(&self, name: &str) -> Option<String> {
        let set = [&self.args, &self.private, &self.env].into_iter().find_map(|it| it.get(name));
        set.cloned().or_else(|| match name {
            "PATH" => Some(DEFAULT_PATH.into()),
            _ if self.as_docker => None,
            "HOME" => Some(self.home.clone()),
            "USER" | "LOGNAME" => Some(account(self.user()).into()),
            _ => None,
        })
    }

    pub(super) fn expand(&self, text: &str) -> Result<String, BuildError> {
        Ok(self.expander.word(text, &|name| self.lookup(name))?)
    }

    pub(super) fn expand_document(&self, text: &str) -> Result<String, BuildError> {
        Ok(self.expander.document(text, &|name| self.lookup(name))?)
    }

    /// As in BuildKit, the later of an `ARG` and an `ENV` of one name is what steps see.
    pub(super) fn set(&mut self, setting: &Setting, context: &mut Context) -> Result<(), BuildError> {
        match setting {
            Setting::Env(pairs) if self.as_docker => self.env = self.with(&self.env, pairs)?,
            Setting::Env(pairs) => self.private = self.with(&self.private, pairs)?,
            Setting::Arg(pairs) => self.args = self.with(&self.args, pairs)?,
            Setting::Proxy(pairs) => self.proxies = self.with(&self.proxies, pairs)?,
            Setting::Label(pairs) => context.labels = self.with(&context.labels, pairs)?,
            Setting::Shell(args) => {
                context.labels.insert(SHELL_LABEL.into(), serde_json::json!(args).to_string());
                self.shell = Some(args.clone());
            }
            Setting::Volume(paths) => {
                let mut size: usize = context.volumes.iter().map(String::len).sum();
                for path in paths {
                    let path = self.expand(path)?;
                    size += path.len();
                    if size > LARGEST_ENVIRONMENT {
                        return Err(BuildError::Step(
                            "the volumes' paths are larger than 128 KiB together".into(),
                        ));
                    }
                    context.volumes.push(path);
                }
                context.volumes.sort();
                context.volumes.dedup();
            }
        }
        if let Setting::Env(pairs) = setting {
            for (name, _) in pairs {
                self.args.remove(name);
                self.private.retain(|other, _| !self.as_docker || other != name);
            }
        }
        Ok(())
    }

    /// As in a Dockerfile, every value sees the variables as they were before the step.
    fn with(&self, before: &Environment, pairs: &[(String, String)]) -> Result<Environment, BuildError> {
        let mut changed = before.clone();
        let cost = |name: &str, value: &str| name.len() + value.len() + 16;
        let mut size: usize = changed.iter().map(|(name, value)| cost(name, value)).sum();
        for (name, value) in pairs {
            let value = self.expand(value)?;
            size += cost(name, &value);
            size -= changed.insert(name.clone(), value).map_or(0, |old| cost(name, &old));
            if size > LARGEST_ENVIRONMENT {
                return Err(BuildError::Step(
                    "the variables or labels are larger than 128 KiB together".into(),
                ));
            }
        }
        Ok(changed)
    }

    /// An absolute path without `.` and `..`. A relative one starts at the directory, or else at home.
    pub(super) fn resolve(&self, path: &str) -> String {
        let whole = match path.strip_prefix('~').filter(|_| !self.as_docker) {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => format!("{}{rest}", self.home),
            _ if path.starts_with('/') => path.into(),
            _ => format!("{}/{path}", self.workdir.as_ref().unwrap_or(&self.home)),
        };
        format!("/{}", components(&whole).join("/"))
    }

    /// The variables of a program that runs as this scope's user, unless `user` is another.
    pub(super) fn variables(&self, user: Option<&str>) -> Environment {
        let mut env = self.env.clone();
        env.extend(self.private.clone().into_iter().chain(self.args.clone()));
        if user.is_some_and(|user| user != self.user()) {
            env.retain(|name, _| !PERSONAL.contains(&name.as_str()));
        }
        env
    }

    pub(super) fn step_args(&self, script: &Script) -> Vec<String> {
        match script {
            Script::Shell(text) if self.as_docker => self.args_of(&Script::InShell(Vec::new(), text.clone())),
            script => self.args_of(script),
        }
    }

    pub(super) fn args_of(&self, script: &Script) -> Vec<String> {
        let words = |words: &[&str]| Vec::from_iter(words.iter().map(|&word| word.to_owned()));
        match script {
            Script::Shell(text) => words(&["/bin/bash", "-l", "-c", text]),
            Script::Args(args) => args.clone(),
            Script::InShell(args, text) => [
                args.clone(),
                self.shell.clone().unwrap_or_else(|| words(&["/bin/sh", "-c"])),
                words(&[text]),
            ]
            .concat(),
        }
    }
}

/// The account in `name` or `name:group`.
pub(super) fn account(user: &str) -> &str {
    user.split(':').next().filter(|name| !name.is_empty()).unwrap_or("root")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scope() -> Scope {
        Scope { user: Some("app:staff".into()), home: "/home/app".into(), ..Scope::default() }
    }

    #[test]
    fn relative_paths_start_at_the_directory_or_else_at_home() {
        let mut scope = scope();
        assert_eq!(scope.resolve("a/./b/"), "/home/app/a/b");
        scope.workdir = Some("/srv".into());
        assert_eq!(
            ["~/a", "~a", "../../x", "/"].map(|it| scope.resolve(it)),
            ["/home/app/a", "/srv/~a", "/x", "/"]
        );
    }

    #[test]
    fn variables_reach_what_they_do_in_docker_and_at_e2b_and_cannot_grow_without_bound() {
        let pair = |name: &str, value: &str| (name.to_owned(), value.to_owned());
        for (as_docker, seen, kept) in [(true, "arg [] ", 2), (false, "arg [] app/home/app", 0)] {
            let (mut scope, mut context) = (Scope { as_docker, ..scope() }, Context::default());
            let mut set = |scope: &mut Scope, setting| scope.set(&setting, &mut context);
            set(&mut scope, Setting::Env(vec![pair("A", "env"), pair("B", "[$A] $USER$HOME")])).unwrap();
            set(&mut scope, Setting::Arg(vec![pair("A", "arg")])).unwrap();
            assert_eq!((&*scope.expand("$A $B").unwrap(), scope.env.len()), (seen, kept));
            assert!((0..20).any(|_| set(&mut scope, Setting::Env(vec![pair("A", "$A$A")])).is_err()));
        }
    }
}
