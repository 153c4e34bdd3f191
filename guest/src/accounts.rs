//! Users and groups, read from `passwd` and `group` since a static binary has no NSS.
//!
//! The files are read for each request, so an account is usable as soon as a command has added it.

use std::fs;
use std::path::{Component, Path, PathBuf};

use aenv_protocol::agent::Setup;
use aenv_protocol::connect::{Code, Error};

use crate::web::invalid;

/// Linux's `PATH_MAX`.
const MAX_PATH_LEN: usize = 4096;

pub(crate) struct Accounts {
    passwd: String,
    group: String,
}

impl Accounts {
    /// A file that `directory` lacks holds no accounts. This blocks.
    pub(crate) fn read(directory: &Path) -> Result<Self, Error> {
        let read = |name| {
            let path = directory.join(name);
            match aenv_fs::unless_missing(fs::read(&path)) {
                Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
                Err(error) => {
                    Err(Error::new(Code::Internal, format!("cannot read {}: {error}", path.display())))
                }
            }
        };
        Ok(Self { passwd: read("passwd")?, group: read("group")? })
    }

    /// The account that a request names, or else the default one.
    pub(crate) fn user(&self, name: Option<&str>, setup: &Setup) -> Result<User, Error> {
        let user = match name {
            None | Some("") => self.default_user(setup)?,
            Some(name) => self.named(name)?,
        };
        Ok(User { workdir: workdir(setup)?, ..user })
    }

    /// The image's user. If it names none, `user`, or `root` without that account.
    pub(crate) fn default_user(&self, setup: &Setup) -> Result<User, Error> {
        let Some(spec) = setup.user.as_deref().filter(|spec| !spec.is_empty()) else {
            return self.named("user").or_else(|_| self.named("root"));
        };
        let (name, group) = spec.split_once(':').unwrap_or((spec, ""));
        let user = self.named(if name.is_empty() { "root" } else { name })?;
        if group.is_empty() {
            return Ok(user);
        }
        let gid = id(group)
            .or_else(|| gid_in(&self.group, group))
            .or((group == "root").then_some(0))
            .ok_or_else(|| {
                Error::new(Code::Unauthenticated, format!("invalid group: '{group}' is not in /etc/group"))
            })?;
        Ok(User { gid, has_listed_groups: false, ..user })
    }

    /// By name or by number. As in Docker, a number needs no account.
    fn named(&self, wanted: &str) -> Result<User, Error> {
        let number = id(wanted);
        let found = records(&self.passwd)
            .filter(|(name, uid, _)| number.map_or(*name == wanted, |number| number == *uid))
            .find_map(|(name, uid, rest)| {
                let mut fields = rest.split(':');
                Some(User::new(name, uid, id(fields.next()?)?, fields.nth(1)?))
            });
        match (found, wanted, number) {
            (Some(user), ..) => Ok(user),
            (None, "root", _) | (None, _, Some(0)) => Ok(User::root()),
            (None, _, Some(uid)) => Ok(User::new(wanted, uid, 0, "/")),
            (None, _, None) => {
                let message = format!("invalid username: '{wanted}' is not in /etc/passwd");
                Err(Error::new(Code::Unauthenticated, message))
            }
        }
    }

    /// The user's own group, and those that list the user.
    pub(crate) fn groups_of(&self, user: &User) -> Vec<u32> {
        let listed = records(&self.group)
            .filter(|_| user.has_listed_groups)
            .filter(|(_, gid, members)| *gid != user.gid && members.split(',').any(|name| name == user.name))
            .map(|(_, gid, _)| gid);
        [user.gid].into_iter().chain(listed).collect()
    }

    pub(crate) fn user_name(&self, uid: u32) -> String {
        name_of(&self.passwd, uid)
    }

    pub(crate) fn group_name(&self, gid: u32) -> String {
        name_of(&self.group, gid)
    }
}

/// The name, ID and remaining fields of each well-formed line of either file.
fn records(file: &str) -> impl Iterator<Item = (&str, u32, &str)> {
    file.lines().filter_map(|line| {
        let mut fields = line.splitn(4, ':');
        Some((fields.next()?, id(fields.nth(1)?)?, fields.next()?))
    })
}

/// To the kernel, the largest ID means "leave unchanged", which here would mean root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

/// The ID of a group, in the text of a `group` file.
pub(crate) fn gid_in(file: &str, group: &str) -> Option<u32> {
    records(file).find(|(name, ..)| *name == group).map(|(_, gid, _)| gid)
}

fn name_of(file: &str, wanted: u32) -> String {
    records(file)
        .find(|(_, id, _)| *id == wanted)
        .map_or_else(|| wanted.to_string(), |(name, ..)| name.into())
}

pub(crate) struct User {
    pub(crate) name: String,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) home: PathBuf,
    /// What an empty path means, if not the home.
    pub(crate) workdir: Option<PathBuf>,
    /// False when an image names the group, which is then the only one.
    has_listed_groups: bool,
}

/// The default working directory. As in Docker, a relative one starts at the root.
pub(crate) fn workdir(setup: &Setup) -> Result<Option<PathBuf>, Error> {
    let workdir = setup.workdir.as_deref().filter(|workdir| !workdir.is_empty());
    workdir.map(|workdir| User::root().resolve(&format!("/{workdir}"))).transpose()
}

impl User {
    fn new(name: &str, uid: u32, gid: u32, home: &str) -> Self {
        let home = Path::new("/").join(home);
        Self { name: name.into(), uid, gid, home, workdir: None, has_listed_groups: true }
    }

    pub(crate) fn root() -> Self {
        Self::new("root", 0, 0, "/root")
    }

    /// Makes a client's path absolute and free of `.` and `..`. `~` and relative paths start at home.
    pub(crate) fn resolve(&self, path: &str) -> Result<PathBuf, Error> {
        if let ("", Some(workdir)) = (path, &self.workdir) {
            return Ok(workdir.clone());
        }
        if path.len() >= MAX_PATH_LEN {
            return Err(invalid(format!("a path must be shorter than {MAX_PATH_LEN} bytes")));
        }
        if path.contains('\0') {
            return Err(invalid(format!("path {path:?} contains a NUL byte")));
        }
        let path = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => rest.trim_start_matches('/'),
            Some(_) => return Err(invalid(format!("cannot expand '{path}': only ~ and ~/ name a home"))),
            None => path,
        };
        let mut resolved = PathBuf::new();
        for component in self.home.join(path).components() {
            if component == Component::ParentDir {
                resolved.pop();
            } else {
                resolved.push(component);
            }
        }
        Ok(resolved)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accounts(passwd: &str) -> Accounts {
        Accounts { passwd: passwd.into(), group: String::new() }
    }

    #[test]
    fn the_default_user_is_root_in_an_image_without_a_usable_user() {
        for passwd in ["", "user:x:oops:1::/h:/bin/sh", "user:x:4294967295:1::/h:/bin/sh"] {
            assert_eq!(accounts(passwd).user(None, &Setup::default()).unwrap().name, "root");
        }
    }

    #[test]
    fn paths_resolve_against_the_home() {
        let user = accounts("user:x:7:8::/home/user:/bin/sh").user(None, &Setup::default()).unwrap();
        for (path, resolved) in [
            ("", "/home/user"),
            ("~", "/home/user"),
            ("~//a/", "/home/user/a"),
            ("./a/../b", "/home/user/b"),
            ("/../etc/.", "/etc"),
        ] {
            assert_eq!(user.resolve(path).unwrap().to_str(), Some(resolved));
        }
        for path in ["~root/a", "a\0b", &"a".repeat(MAX_PATH_LEN)] {
            assert_eq!(user.resolve(path).unwrap_err().code, Code::InvalidArgument);
        }
    }
}
