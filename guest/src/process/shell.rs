//! Makes the shells that clients ask for give the right result in any image, without changing its files.
//!
//! - At `exit`, a login bash runs `~/.bash_logout`, which can print, and under `set -e` replace the
//!   script's status. Nothing turns that off. So a bash that runs a script is not started as a login
//!   shell, and reads its profiles through `profile.sh`.
//! - Debian's and Alpine's `/etc/profile` reset `PATH`, on which many images rely. So a login shell
//!   that is given a `PATH` reads `login.sh` after its profiles.
//! - Linux limits each argument, so a long script is passed in pieces.
//!
//! | Shell | Reads `login.sh` for a script | and on a terminal |
//! |---|---|---|
//! | bash | from `profile.sh`, which is its `BASH_ENV` | by `PROMPT_COMMAND` |
//! | sh | by a command put before the script, on its first line | by `ENV` |

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use aenv_protocol::connect::Error;

use crate::web::invalid;

pub(super) const BASH: &str = "/bin/bash";
pub(super) const SH: &str = "/bin/sh";
/// Linux's `MAX_ARG_STRLEN`, less the NUL. It holds for `NAME=value` too.
pub(super) const MAX_ARG_LEN: usize = (128 << 10) - 1;
/// Linux allows 2 MiB for all arguments and variables together.
const MAX_SCRIPT_LEN: usize = 1536 << 10;

/// What a shell's command line asks for.
#[derive(Debug, Default, PartialEq)]
struct Invocation {
    is_bash: bool,
    is_login: bool,
    is_interactive: bool,
    /// Whether the first operand is the script itself, and not its file.
    is_inline: bool,
    /// The index of the first argument that is not an option.
    operand: usize,
}

impl Invocation {
    /// `args` starts with the program. `None` for another program, or an option not known to be harmless.
    fn parse(args: &[String]) -> Option<Self> {
        let is_bash = match args[0].rsplit('/').next()? {
            "bash" => true,
            "sh" | "ash" | "dash" => false,
            _ => return None,
        };
        let mut shell = Self { is_bash, operand: 1, ..Self::default() };
        while let Some(letters) = args.get(shell.operand).and_then(|arg| arg.strip_prefix('-')) {
            shell.operand += 1;
            let letters = match letters {
                "" | "-" => break,
                "-login" => "l",
                "-norc" => "",
                letters => letters,
            };
            for letter in letters.chars() {
                match letter {
                    'l' => shell.is_login = true,
                    'i' => shell.is_interactive = true,
                    'c' => shell.is_inline = true,
                    'o' if args.get(shell.operand)? != "posix" => shell.operand += 1,
                    'e' | 'E' | 's' | 'u' | 'v' | 'x' => {}
                    _ => return None,
                }
            }
        }
        let has_more_options = args.get(shell.operand).is_some_and(|arg| arg.starts_with('+'));
        (!has_more_options && (!shell.is_inline || shell.operand < args.len())).then_some(shell)
    }

    fn remove_login_option(&self, args: &mut Vec<String>) {
        let options: Vec<String> = args.drain(1..self.operand).collect();
        let kept = options.into_iter().filter_map(|option| match &*option {
            "--login" => None,
            letters if letters.starts_with('-') && letters.contains('l') => {
                Some(letters.replace('l', "")).filter(|rest| rest != "-")
            }
            _ => Some(option),
        });
        // Else a bash that sees `SSH_CLIENT` reads `~/.bashrc` in place of `BASH_ENV`.
        args.splice(1..1, ["--norc".into()].into_iter().chain(kept));
    }
}

/// The paths of the installed scripts, which need no quoting.
pub(crate) struct LoginHook {
    login: String,
    profile: String,
}

impl LoginHook {
    pub(crate) fn install(directory: &Path) -> io::Result<Self> {
        let install = |name: &str, script: &str| -> io::Result<String> {
            let path = std::path::absolute(directory.join(name))?;
            let is_plain = |text: &&str| text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
            let text = path.to_str().filter(is_plain);
            let text = text.ok_or_else(|| io::Error::other("a shell would need its path quoted"))?;
            fs::write(&path, script)?;
            fs::set_permissions(&path, Permissions::from_mode(0o644))?;
            Ok(text.into())
        };
        Ok(Self {
            login: install("aenv-login.sh", include_str!("login.sh"))?,
            profile: install("aenv-profile.sh", include_str!("profile.sh"))?,
        })
    }

    /// Leaves anything but a login shell as it is. `args` starts with the program.
    pub(super) fn attach(
        &self,
        args: &mut Vec<String>,
        env: &mut BTreeMap<String, String>,
        has_own_path: bool,
        has_terminal: bool,
    ) {
        let Some(shell) = Invocation::parse(args).filter(|shell| shell.is_login) else { return };
        // A guest that has hidden the scripts must still get its profiles.
        if !Path::new(&self.profile).exists() {
            return;
        }
        let is_interactive = shell.is_interactive || (has_terminal && shell.operand == args.len());
        if shell.is_bash && !is_interactive {
            shell.remove_login_option(args);
            if let Some(own) = env.insert("BASH_ENV".into(), self.profile.clone()) {
                env.insert("AENV_BASH_ENV".into(), own);
            }
        } else if !has_own_path {
            return;
        } else if shell.is_inline {
            args[shell.operand].insert_str(0, &format!(". {}; ", self.login));
        } else {
            let (name, value) = match shell.is_bash {
                true => ("PROMPT_COMMAND", format!(". {}", self.login)),
                false => ("ENV", self.login.clone()),
            };
            if !is_interactive || env.contains_key(name) {
                return;
            }
            env.insert(name.into(), value);
        }
        if has_own_path {
            env.insert("AENV_LOGIN_PATH".into(), env["PATH"].clone());
        }
    }
}

/// Passes a script that is too long for one argument as the first positional parameters, which it
/// shifts away. That takes no file, descriptor or other program, and keeps the lines' numbers.
pub(super) fn split_long_script(args: &mut Vec<String>) -> Result<(), Error> {
    let Some(Invocation { is_inline: true, operand, .. }) = Invocation::parse(args) else { return Ok(()) };
    let mut rest = args[operand].as_str();
    if rest.len() <= MAX_ARG_LEN {
        return Ok(());
    }
    if rest.len() > MAX_SCRIPT_LEN {
        return Err(invalid(format!(
            "the command has {} bytes, over the limit of {MAX_SCRIPT_LEN}: write it to a file, and run that",
            rest.len()
        )));
    }
    let mut pieces = Vec::new();
    while !rest.is_empty() {
        let piece;
        (piece, rest) = rest.split_at(rest.floor_char_boundary(MAX_ARG_LEN));
        pieces.push(piece.to_owned());
    }
    let joined = (1..=pieces.len()).map(|number| format!("${{{number}}}")).collect::<Vec<_>>().concat();
    args[operand] = format!("eval \"shift {}; {joined}\"", pieces.len());
    // What follows the script is `$0`.
    if args.len() == operand + 1 {
        args.push(args[0].clone());
    }
    args.splice(operand + 2..operand + 2, pieces);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_login_option_is_taken_from_a_command_line() {
        for (given, expected) in [
            ("bash -l -c ls -l", Some("bash --norc -c ls -l")),
            ("/bin/bash -lc ls", Some("/bin/bash --norc -c ls")),
            ("bash --login -euo pipefail -c -- ls", Some("bash --norc -euo pipefail -c -- ls")),
            ("bash -l file -l", Some("bash --norc file -l")),
            ("bash --login --noprofile -c ls", None),
            ("bash -l -o posix -c ls", None),
            ("bash -l +e -c ls", None),
            ("bash -l -c", None),
            ("bash -c ls -l", None),
            ("ls -l", None),
        ] {
            let mut args: Vec<String> = given.split(' ').map(String::from).collect();
            let changed = Invocation::parse(&args).filter(|shell| shell.is_login).map(|shell| {
                shell.remove_login_option(&mut args);
                args.join(" ")
            });
            assert_eq!(changed.as_deref(), expected, "{given}");
        }
    }
}
