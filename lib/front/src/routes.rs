//! How a front finds a running sandbox without the node: a file for each, which it reads for every request.
//!
//! The node writes the file once the start is journalled, and removes it before the guest is stopped for good.
//! A file that is missing, torn or stale only sends the front to the node, so none needs to be durable.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
};

use aenv_statemachine::SandboxId;
use aenv_vmm::{Identity, Process};
use serde::{Deserialize, Serialize};

use crate::{Dir, VERSION, dir::ROUTES};

/// What a sandbox's creator chose for its traffic, which never changes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Access {
    /// What its agent demands, if it is secure.
    pub access_token: Option<String>,
    /// What its other ports demand, if it is private.
    pub traffic_token: Option<String>,
    /// Whether traffic resumes it.
    pub resumes: bool,
    pub mask_host: Option<String>,
    pub https_ports: Vec<u16>,
    pub hide_loopback: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Route {
    /// The first VMM in the guest's network namespace, which may since have [slept](crate::Keeping).
    pub process: Identity,
    pub access: Access,
}

impl Dir {
    fn route_file(&self, sandbox: SandboxId) -> PathBuf {
        self.0.join(ROUTES).join(sandbox.to_string())
    }

    pub fn publish(&self, sandbox: SandboxId, route: &Route) -> io::Result<()> {
        if self.route(sandbox).as_ref() == Some(route) {
            return Ok(());
        }
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(self.route_file(sandbox))?;
        file.write_all(&serde_json::to_vec(&(VERSION, route))?)
    }

    pub fn withdraw(&self, sandbox: SandboxId) -> io::Result<()> {
        self.remove(self.route_file(sandbox))
    }

    pub fn published(&self) -> io::Result<impl Iterator<Item = SandboxId> + use<>> {
        Ok(self.names(ROUTES)?.into_iter().filter_map(|name| name.parse().ok()))
    }

    pub(crate) fn route(&self, sandbox: SandboxId) -> Option<Route> {
        // Noting the time could wait for the file system's journal.
        let mut file =
            File::options().read(true).custom_flags(libc::O_NOATIME).open(self.route_file(sandbox)).ok()?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        let (version, route): (u32, _) = serde_json::from_slice(&bytes).ok()?;
        (version == VERSION).then_some(route)
    }

    /// The VMM of each route, if it runs.
    pub(crate) fn guests(&self) -> impl Iterator<Item = io::Result<Option<Process>>> {
        let routes = self.published().into_iter().flatten().filter_map(|id| self.route(id));
        routes.map(|route| Ok(self.network(&route.process)?.map(|(process, _)| process)))
    }

    /// Whether a guest may still run, or have streams.
    pub(crate) fn has_guests(&self) -> bool {
        let may_sleep =
            || self.keepings().map_or(true, |all| all.iter().any(|it| !matches!(it.holder(), Ok(None))));
        self.guests().any(|it| !matches!(it, Ok(None))) || may_sleep()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXTURE: &str = r#"[1,{"process":{"pid":7,"started":9,"boot_id":"b"},"access":{"access_token":"a","traffic_token":null,"resumes":true,"mask_host":"h:${PORT}","https_ports":[443],"hide_loopback":false}}]"#;

    #[test]
    fn route_of_version_1_reads_and_one_that_is_torn_or_newer_is_missing() {
        let home = tempfile::tempdir().unwrap();
        let (dir, id) = (Dir::create(home.path()).unwrap(), SandboxId::from(1));
        let read = |text: &str| std::fs::write(dir.route_file(id), text).map(|()| dir.route(id)).unwrap();
        let route = read(FIXTURE).unwrap();
        assert!(read(&FIXTURE[..90]).is_none() && read(&FIXTURE.replacen('1', "2", 1)).is_none());
        dir.publish(id, &route).unwrap();
        assert_eq!(std::fs::read_to_string(dir.route_file(id)).unwrap(), FIXTURE);
        dir.withdraw(id).unwrap();
        assert_eq!(dir.published().unwrap().count(), 0);
    }
}
