//! Accounts in a build's guest. Their files are edited through envd, since many images have no `useradd`.

use aenv_protocol::envd::filesystem::FileType;

use super::{
    BuildError,
    action::{Action, Run, Step},
    guest::Guest,
    log::Log,
    plan::Script,
    scope::account,
};

/// The account that E2B's clients expect in every template.
pub(super) const USER: &str = "user";
/// Just above the range that `useradd` chooses from, so that a step's own accounts get the IDs that
/// they would in Docker, and `useradd -u 1000` works.
const FIRST_ID: u32 = 60_900;
/// Without `!fqdn`, sudo asks DNS for the host's name on every call.
const SUDOERS: &str = "Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n";
const OPEN_UP: &str = "chmod 440 /etc/sudoers.d/user; chmod -R a+rwX /usr/local /code";
const FURNISH: &str = r#"[ ! -d /etc/skel ] || { cp -RP /etc/skel/. "$1" && chown -Rh "$2" "$1"; }"#;

/// `/etc/passwd` or `/etc/group`.
struct Table {
    path: &'static str,
    bytes: Vec<u8>,
}

impl Table {
    async fn read(guest: &mut Guest, path: &'static str) -> Result<Self, BuildError> {
        let bytes = guest.envd.read(path).await.map_err(BuildError::guest(format!("read {path}")))?;
        Ok(Self { path, bytes: bytes.unwrap_or_default().into() })
    }

    /// A field of the line with this name or number.
    fn field(&self, wanted: &str, index: usize) -> Option<String> {
        let key = if is_number(wanted) { 2 } else { 0 };
        let text = String::from_utf8_lossy(&self.bytes);
        let line = text.lines().find(|line| line.split(':').nth(key) == Some(wanted))?;
        Some(line.split(':').nth(index).unwrap_or_default().into())
    }

    fn free_id(&self, from: u32) -> u32 {
        let text = String::from_utf8_lossy(&self.bytes);
        let ids = text.lines().filter_map(|line| line.split(':').nth(2)?.parse().ok());
        let taken: std::collections::BTreeSet<u32> = ids.collect();
        (from..).find(|id| !taken.contains(id)).unwrap_or(from)
    }

    /// `root` is the line that the file begins with, if it is new.
    async fn add(&mut self, guest: &mut Guest, root: &str, line: String) -> Result<(), BuildError> {
        if self.bytes.is_empty() {
            self.bytes.extend(root.bytes());
        }
        if !self.bytes.ends_with(b"\n") {
            self.bytes.push(b'\n');
        }
        self.bytes.extend(line.bytes().chain([b'\n']));
        let written = guest.envd.write_text(self.path, self.bytes.clone()).await;
        written.map_err(BuildError::guest(format!("write {}", self.path)))
    }
}

fn is_number(text: &str) -> bool {
    text.parse::<u32>().is_ok()
}

fn check_name(name: &str) -> Result<(), BuildError> {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    if !is_plain || name.len() > 32 || name.starts_with(['-', '.']) {
        let rule = "up to 32 letters, digits, dots, - and _, and begins with neither a dot nor -";
        return Err(BuildError::Step(format!("the name of a new user or group is {rule}; {name:?} is not")));
    }
    Ok(())
}

/// The home of an account, as the guest's agent sees it.
pub(super) async fn home(guest: &mut Guest, name: &str) -> Result<String, BuildError> {
    let listed = Table::read(guest, "/etc/passwd").await?.field(name, 5);
    let listed = listed.filter(|home| home.starts_with('/') && home.len() < 4096);
    Ok(listed.unwrap_or_else(|| if matches!(name, "root" | "0") { "/root" } else { "/" }.into()))
}

/// Makes what is missing of `name` or `name:group`, and returns the account's home. As in Docker,
/// a number needs no account.
pub(super) async fn ensure(guest: &mut Guest, user: &str) -> Result<String, BuildError> {
    let (name, group) = (account(user), user.split_once(':').map_or("", |(_, group)| group));
    let is_given = |name: &str| name.is_empty() || name == "root" || is_number(name);
    let mut passwd = Table::read(guest, "/etc/passwd").await?;
    if !is_given(name) && passwd.field(name, 0).is_none() {
        let uid = passwd.free_id(FIRST_ID);
        let gid = ensure_group(guest, name, uid).await?;
        let shell = if guest.envd.kind("/bin/bash").await? == Some(FileType::File) { "bash" } else { "sh" };
        // With `*` in place of `x`, PAM looks for no line in /etc/shadow.
        let line = format!("{name}:*:{uid}:{gid}::/home/{name}:/bin/{shell}");
        passwd.add(guest, "root:x:0:0:root:/root:/bin/sh", line).await?;
        let home = format!("/home/{name}");
        guest.envd.make_dir("/home", "root").await.map_err(BuildError::guest("make /home"))?;
        let is_new =
            guest.envd.make_dir(&home, name).await.map_err(BuildError::guest(format!("make {home}")))?;
        if is_new && guest.envd.kind("/etc/skel").await?.is_some() && guest.has_shell().await? {
            guest.script("copy /etc/skel", FURNISH, &[&home, &format!("{uid}:{gid}")]).await?;
        }
    }
    if !is_given(group) {
        ensure_group(guest, group, FIRST_ID).await?;
    }
    home(guest, name).await
}

async fn ensure_group(guest: &mut Guest, name: &str, from: u32) -> Result<u32, BuildError> {
    check_name(name)?;
    let mut groups = Table::read(guest, "/etc/group").await?;
    if let Some(gid) = groups.field(name, 2).and_then(|gid| gid.parse().ok()) {
        return Ok(gid);
    }
    let gid = groups.free_id(from);
    groups.add(guest, "root:x:0:", format!("{name}:x:{gid}:")).await.map(|()| gid)
}

/// How many steps come before [`provision`]. None, unless they make [`USER`] themselves without
/// having needed it, as in `RUN useradd -u 1000 user`.
pub(super) fn steps_before_provision(steps: &[Step]) -> usize {
    let mut current = USER;
    for (index, step) in steps.iter().enumerate() {
        let runs_as = match &step.action {
            Action::Set(_) => continue,
            Action::User(name) => {
                current = name;
                current
            }
            Action::Run(run) => run.user.as_deref().unwrap_or(current),
            Action::Copy(copy) => copy.owner.as_deref().unwrap_or(current),
            Action::Workdir(_) => current,
        };
        match &step.action {
            _ if account(runs_as) == USER => break,
            Action::Run(Run { script: Script::Shell(text), .. }) if adds_user(text) => {
                return index + 1;
            }
            _ => {}
        }
    }
    0
}

/// Whether a script has a `useradd` or an `adduser` whose only operand is [`USER`].
fn adds_user(script: &str) -> bool {
    let takes_no_value = |option: &str| {
        let letters = option.strip_prefix('-').filter(|it| !it.starts_with('-'));
        let has_value =
            ["uid", "gid", "groups", "ingroup", "home", "home-dir", "shell", "gecos", "comment", "password"];
        letters
            .map_or(!has_value.contains(&&option[2..]), |it| !it.ends_with(|c| "bcdefgGhkKpsu".contains(c)))
    };
    script.split([';', '&', '|', '\n', '>']).filter_map(shlex::split).any(|words| {
        let mut words =
            words.iter().map(String::as_str).skip_while(|it| ["sudo", "then", "(", "{"].contains(it));
        let is_adding = words.next().is_some_and(|it| it.ends_with("useradd") || it.ends_with("adduser"));
        let mut operands = Vec::new();
        while let Some(word) = words.next() {
            if !word.starts_with('-') {
                operands.push(word);
            } else if !takes_no_value(word) {
                words.next();
            }
        }
        is_adding && operands == [USER]
    })
}

/// Adds what E2B adds to every template, as far as that needs no network.
pub(super) async fn provision(guest: &mut Guest, log: &Log) -> Result<(), BuildError> {
    ensure(guest, USER).await?;
    // What a template's own steps have since made of these is to stay.
    if guest.envd.kind("/.e2b").await?.is_some() {
        return Ok(());
    }
    let written = guest.envd.write_text("/etc/sudoers.d/user", SUDOERS).await;
    written.map_err(BuildError::guest("write /etc/sudoers.d/user"))?;
    let has_shell = guest.has_shell().await?;
    for (path, owner) in [("/usr", "root"), ("/usr/local", USER), ("/code", USER)] {
        guest.envd.make_dir(path, owner).await.map_err(BuildError::guest(format!("make {path}")))?;
    }
    if has_shell && let Err(error) = guest.script("make /usr/local writable", OPEN_UP, &[]).await {
        log.warn(error.to_string());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_making_the_account_itself_counts() {
        for script in
            ["useradd -m -u 1000 user", "a && adduser --gecos '' --system user", "useradd user -ms /bin/sh"]
        {
            assert!(super::adds_user(script), "{script}");
        }
        for script in ["adduser user sudo", "useradd -g user bob", "useradd -G user", "echo useradd user"] {
            assert!(!super::adds_user(script), "{script}");
        }
    }
}
