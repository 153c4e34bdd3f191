//! Users and groups, read from `passwd` and `group` since a static binary has no NSS.
//!
//! The files are read for each request, so an account is usable as soon as a command has added it.

use std::fs;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use aenv_protocol::connect::{Code, Error};

use crate::rpc::invalid;

/// Linux's `PATH_MAX`.
const MAX_PATH_LEN: usize = 4096;

pub(crate) struct AccountFiles(PathBuf);

impl AccountFiles {
    pub(crate) fn new(directory: PathBuf) -> Self {
        Self(directory)
    }

    pub(crate) fn read(&self) -> Result<Accounts, Error> {
        let read = |name| {
            let path = self.0.join(name);
            match fs::read(&path) {
                Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
                Err(error) => {
                    Err(Error::new(Code::Internal, format!("cannot read {}: {error}", path.display())))
                }
            }
        };
        Ok(Accounts { passwd: read("passwd")?, group: read("group")? })
    }
}

pub(crate) struct Accounts {
    passwd: String,
    group: String,
}

impl Accounts {
    /// The named account. The default is `user`, or `root` in an image without one.
    pub(crate) fn user(&self, name: Option<&str>) -> Result<User, Error> {
        let root = || User { name: "root".into(), uid: 0, gid: 0, home: "/root".into() };
        match name {
            None | Some("") => Ok(self.find("user").or_else(|| self.find("root")).unwrap_or_else(root)),
            Some("root") => Ok(self.find("root").unwrap_or_else(root)),
            Some(name) => self.find(name).ok_or_else(|| {
                Error::new(Code::Unauthenticated, format!("invalid username: '{name}' is not in /etc/passwd"))
            }),
        }
    }

    fn find(&self, wanted: &str) -> Option<User> {
        records(&self.passwd).filter(|(name, ..)| *name == wanted).find_map(|(name, uid, rest)| {
            let mut fields = rest.split(':');
            let gid = id(fields.next()?)?;
            let home = Path::new("/").join(fields.nth(1)?);
            Some(User { name: name.into(), uid, gid, home })
        })
    }

    /// The user's own group, and those that list the user.
    pub(crate) fn groups_of(&self, user: &User) -> Vec<u32> {
        let listed = records(&self.group)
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
}

impl User {
    /// Makes a client's path absolute and free of `.` and `..`. `~` and relative paths start at home.
    pub(crate) fn resolve(&self, path: &str) -> Result<PathBuf, Error> {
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
            assert_eq!(accounts(passwd).user(None).unwrap().name, "root");
        }
    }

    #[test]
    fn paths_resolve_against_the_home() {
        let user = accounts("user:x:7:8::/home/user:/bin/sh").user(None).unwrap();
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
