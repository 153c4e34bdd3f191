//! A process that does nothing but be in a network namespace, which lasts as long as one is.

use std::{fs::File, io, path::Path};

use aenv_network::Network;

use super::{Program, cgroup::Entrance, on_own_thread, spawn::spawn};
use crate::{Process, found::on_path};

const PROGRAM: [&str; 2] = ["sleep", "infinity"];

/// It runs in `dir`, by which it can be found.
pub fn spawn_keeper(dir: &Path, network: &Network) -> io::Result<Process> {
    let path = on_path(PROGRAM[0]).ok_or_else(|| io::Error::other("there is no `sleep` on PATH"))?;
    let descriptors = vec![File::open("/dev/null")?.into()];
    let program =
        Program { path, arguments: PROGRAM.map(Into::into).into(), descriptors, ..Program::default() };
    Process::of_child(on_own_thread(|| {
        network.enter()?;
        rustix::process::chdir(dir)?;
        spawn(program, &Entrance::Tasks(Vec::new()), None)
    })?)
}

pub fn find_keeper(dir: &Path) -> io::Result<Option<Process>> {
    aenv_fs::unless_missing(Process::search(dir, PROGRAM[1]))
}
