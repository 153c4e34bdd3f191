//! The networks that outlive their VMMs, because their guests have slept.
//!
//! Routes and relays name a network by its first VMM. Before that is ended for a sleep, the node starts a *keeper*
//! in the network, and names it in a file. Streams then go on until the keeper, and any later VMM, has exited.

use std::{fs, io, path::PathBuf};

use aenv_daemon::BACK_OFF;
use aenv_fs::unless_missing;
use aenv_network::Network;
use aenv_statemachine::VmId;
use aenv_vmm::{Identity, Process};
use serde::{Deserialize, Serialize};

use crate::{Dir, VERSION, dir::KEEPERS};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Keeping {
    pub vm: VmId,
    /// The network's first VMM.
    pub name: Identity,
    pub keeper: Identity,
    /// Its latest.
    pub vmm: Identity,
}

impl Keeping {
    /// A process that is in the network, unless that has ended.
    pub fn holder(&self) -> io::Result<Option<(Process, Network)>> {
        living(&self.vmm)?.map_or_else(|| living(&self.keeper), |it| Ok(Some(it)))
    }
}

fn living(identity: &Identity) -> io::Result<Option<(Process, Network)>> {
    let Some(process) = Process::find(identity)? else { return Ok(None) };
    Ok(process.network()?.map(|network| (process, network)))
}

fn read(path: PathBuf) -> io::Result<Option<Keeping>> {
    let parsed = serde_json::from_slice::<(u32, Keeping)>(&unless_missing(fs::read(path))?);
    Ok(parsed.ok().filter(|(version, _)| *version == VERSION).map(|(_, it)| it))
}

impl Dir {
    pub fn keep(&self, keeping: &Keeping) -> io::Result<()> {
        self.replace(&self.file_of(KEEPERS, &keeping.name), &serde_json::to_vec(&(VERSION, keeping))?)
    }

    pub fn forget(&self, name: &Identity) -> io::Result<()> {
        self.remove(self.file_of(KEEPERS, name))
    }

    /// Removes the files that a crash or a power cut has torn.
    pub fn keepings(&self) -> io::Result<Vec<Keeping>> {
        let mut all = Vec::new();
        for path in self.names(KEEPERS)?.into_iter().map(|name| self.0.join(KEEPERS).join(name)) {
            match read(path.clone())?.filter(|it| path == self.file_of(KEEPERS, &it.name)) {
                Some(keeping) => all.push(keeping),
                None => self.remove(path)?,
            }
        }
        Ok(all)
    }

    /// The network of this name, with its VMM or else its keeper. Nothing, if it has ended.
    pub(crate) fn network(&self, name: &Identity) -> io::Result<Option<(Process, Network)>> {
        if let found @ Some(_) = living(name)? {
            return Ok(found);
        }
        read(self.file_of(KEEPERS, name))?.filter(|it| it.name == *name).map_or(Ok(None), |it| it.holder())
    }

    /// Ends with the network of this name, which `holder` is in.
    pub(crate) async fn ended(&self, name: &Identity, mut holder: Process) {
        loop {
            holder.exited().await;
            match self.network(name) {
                Ok(Some((next, _))) => holder = next,
                Ok(None) => return,
                Err(_) => tokio::time::sleep(BACK_OFF).await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXTURE: &str = r#"[1,{"vm":"00000000000000000000000000000001","name":{"pid":7,"started":9,"boot_id":"b"},"keeper":{"pid":8,"started":9,"boot_id":"b"},"vmm":{"pid":9,"started":9,"boot_id":"b"}}]"#;

    #[tokio::test]
    async fn file_of_version_1_reads_and_is_written_the_same() {
        let home = tempfile::tempdir().unwrap();
        let (dir, path) = (Dir::create(home.path()).unwrap(), home.path().join("keepers/7-90"));
        fs::write(&path, FIXTURE).unwrap();
        fs::write(path.with_extension("draft"), &FIXTURE[..20]).unwrap();
        let [keeping] = &dir.keepings().unwrap()[..] else { panic!() };
        dir.keep(keeping).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), FIXTURE);
        assert!(dir.network(&keeping.name).unwrap().is_none());
        dir.forget(&keeping.name).unwrap();
        assert_eq!(dir.names(KEEPERS).unwrap(), [""; 0]);
    }
}
