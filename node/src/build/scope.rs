//! What earlier steps have set for later ones: the user, the directory and the variables.

use aenv_protocol::templates::components;
use aenv_protocol::templates::expand;
use serde::Serialize;

use super::{BuildError, plan::Script};
use crate::{executor::envd::Program, secrets::Environment};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// As much as a sandbox may be created with.
const LARGEST_ENVIRONMENT: usize = 128 << 10;
/// The variables that describe one user, and no other.
pub(super) const PERSONAL: [&str; 3] = ["HOME", "USER", "LOGNAME"];

#[derive(Default, Serialize)]
pub(super) struct Scope {
    /// `name` or `name:group`. It is absent only where an image names none and no step runs.
    pub(super) user: Option<String>,
    pub(super) workdir: Option<String>,
    pub(super) home: String,
    pub(super) env: Environment,
    pub(super) args: Environment,
}

impl Scope {
    pub(super) fn user(&self) -> &str {
        self.user.as_deref().unwrap_or("root")
    }

    pub(super) fn expand(&self, text: &str) -> Result<String, BuildError> {
        let lookup = |name: &str| {
            self.env.get(name).or(self.args.get(name)).cloned().or_else(|| match name {
                "PATH" => Some(DEFAULT_PATH.into()),
                "HOME" => Some(self.home.clone()),
                "USER" | "LOGNAME" => Some(account(self.user()).into()),
                _ => None,
            })
        };
        Ok(expand(text, &lookup)?)
    }

    /// As in a Dockerfile, every value sees the variables as they were before the step.
    pub(super) fn set(&mut self, pairs: &[(String, String)], is_kept: bool) -> Result<(), BuildError> {
        let mut changed = if is_kept { self.env.clone() } else { self.args.clone() };
        let cost = |name: &str, value: &str| name.len() + value.len() + 16;
        let mut size: usize = changed.iter().map(|(name, value)| cost(name, value)).sum();
        for (name, value) in pairs {
            let value = self.expand(value)?;
            size += cost(name, &value);
            size -= changed.insert(name.clone(), value).map_or(0, |old| cost(name, &old));
            if size > LARGEST_ENVIRONMENT {
                return Err(BuildError::Step("the variables are larger than 128 KiB together".into()));
            }
        }
        *(if is_kept { &mut self.env } else { &mut self.args }) = changed;
        Ok(())
    }

    /// An absolute path without `.` and `..`. A relative one starts at the directory, or else at home.
    pub(super) fn resolve(&self, path: &str) -> String {
        let whole = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => format!("{}{rest}", self.home),
            _ if path.starts_with('/') => path.into(),
            _ => format!("{}/{path}", self.workdir.as_ref().unwrap_or(&self.home)),
        };
        format!("/{}", components(&whole).join("/"))
    }

    /// A step's program, as this scope's user unless `user` is another.
    pub(super) fn program(&self, script: &Script, user: Option<&str>) -> Program {
        let mut env = self.args.clone();
        env.extend(self.env.clone());
        if user.is_some_and(|user| user != self.user()) {
            env.retain(|name, _| !PERSONAL.contains(&name.as_str()));
        }
        // envd can be given no group, so a user with one is the sandbox's own.
        let user = user.or(self.user.as_deref().filter(|user| !user.contains(':')));
        Program {
            args: script.args(),
            user: user.map(String::from),
            cwd: self.workdir.clone(),
            env,
            tag: None,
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
        let (env, args) = Default::default();
        Scope { user: Some("app:staff".into()), workdir: None, home: "/home/app".into(), env, args }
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
    fn env_beats_arg_and_cannot_grow_without_bound() {
        let mut scope = scope();
        let pair = |name: &str, value: &str| (name.to_owned(), value.to_owned());
        scope.set(&[pair("A", "env"), pair("B", "[$A] $USER $HOME")], true).unwrap();
        scope.set(&[pair("A", "arg")], false).unwrap();
        assert_eq!(scope.expand("$A $B").unwrap(), "env [] app /home/app");
        assert!((0..20).any(|_| scope.set(&[pair("A", "$A$A")], true).is_err()));
    }
}
