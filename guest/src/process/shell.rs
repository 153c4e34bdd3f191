//! Makes the login shells that the SDKs ask for work in any image, without changing its files.
//!
//! Debian's and Alpine's `/etc/profile` reset `PATH`, on which many images rely. So a shell that is
//! given a `PATH` reads `login.sh` after its profiles:
//!
//! | Shell | `-l -c SCRIPT` | `-i -l` |
//! |---|---|---|
//! | bash | by `BASH_ENV`; as below, if that is taken | by `PROMPT_COMMAND` |
//! | sh | by a command put before the script, on its first line | by `ENV` |

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub(super) const BASH: &str = "/bin/bash";
pub(super) const SH: &str = "/bin/sh";

/// The path of the installed `login.sh`, which needs no quoting.
pub(super) struct LoginHook(String);

impl LoginHook {
    pub(super) fn install(directory: &Path) -> io::Result<Self> {
        let path = std::path::absolute(directory.join("aenv-login.sh"))?;
        let is_plain = |text: &&str| text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
        let text = path.to_str().filter(is_plain);
        let text = text.ok_or_else(|| io::Error::other("a shell would need its path quoted"))?;
        fs::write(&path, include_str!("login.sh"))?;
        fs::set_permissions(&path, Permissions::from_mode(0o644))?;
        Ok(Self(text.into()))
    }

    /// Leaves anything but the SDKs' two forms of login shell as it is. `args` starts with the program.
    pub(super) fn attach(&self, args: &mut [String], env: &mut BTreeMap<String, String>) {
        let is_bash = match args[0].rsplit('/').next() {
            Some("bash") => true,
            Some("sh" | "ash" | "dash") => false,
            _ => return,
        };
        let hook = &self.0;
        let is_free = |name| !env.contains_key(name);
        let words: Vec<&str> = args[1..].iter().map(String::as_str).collect();
        let variable = match words[..] {
            ["-l", "-c", _, ..] if is_bash && is_free("BASH_ENV") => Some(("BASH_ENV", hook.clone())),
            ["-l", "-c", _, ..] => None,
            ["-i", "-l"] if is_bash && is_free("PROMPT_COMMAND") => {
                Some(("PROMPT_COMMAND", format!(". {hook}")))
            }
            ["-i", "-l"] if !is_bash && is_free("ENV") => Some(("ENV", hook.clone())),
            _ => return,
        };
        match variable {
            Some((name, value)) => drop(env.insert(name.into(), value)),
            None => args[3].insert_str(0, &format!(". {hook}; ")),
        }
        env.insert("AENV_LOGIN_PATH".into(), env["PATH"].clone());
    }
}
