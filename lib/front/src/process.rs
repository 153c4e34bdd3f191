//! The front's two processes. Both hold the port and the control socket, so these survive the death of either.

use std::{
    fs, io,
    os::fd::{AsFd, OwnedFd},
    panic,
    path::Path,
    process,
};

use aenv_daemon::{GaveUp, Link, Part, Supervisor, log};
use serde::{Deserialize, Serialize};

use crate::{Dir, Settings, server};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Handshake {
    pub(crate) part: Part,
    /// Whether it is a server that starts this process, and not the node.
    pub(crate) has_server: bool,
    pub(crate) settings: Settings,
    pub(crate) fingerprint: String,
}

/// Runs one process of the front in `dir`. It starts the other by running the current executable again with the
/// same arguments, which must therefore lead to this call again.
pub fn run(dir: &Path) -> io::Result<()> {
    let by_hand = || io::Error::other("the node starts its front: run `aenv serve`");
    let (handshake, [port, control], link): (Handshake, _, _) =
        aenv_daemon::inherited()?.ok_or_else(by_hand)?;
    panic::set_hook(Box::new(|info| {
        log(info);
        process::abort();
    }));
    std::env::set_current_dir("/")?;
    // For people and tests. Nothing depends on it.
    let _ = fs::write(dir.join(handshake.part.pid_file()), format!("{}\n", process::id()));
    let (dir, own) = (Dir(dir.into()), handshake.clone());
    match handshake.part {
        Part::Supervisor => {
            let _ = rustix::thread::set_name(c"front-super");
            let spawn = spawner(Part::Server, handshake, [port, control]);
            aenv_daemon::supervise(own.has_server.then_some(link), spawn, || Ok(())).map_err(
                |why| match why {
                    GaveUp::CrashLoop(failures) => {
                        io::Error::other(format!("{failures} servers failed in a row"))
                    }
                    GaveUp::Unprepared(error) => error,
                },
            )
        }
        Part::Server => {
            let _ = rustix::thread::set_name(c"front-server");
            aenv_daemon::include_warnings();
            aenv_heap::limit_spare();
            let handed = [port.try_clone()?, control.try_clone()?];
            let supervisor = Supervisor::keep(link, spawner(Part::Supervisor, handshake, handed))?;
            let runtime = tokio::runtime::Runtime::new()?;
            let served = runtime.block_on(server::run(dir, own, supervisor, port.into(), control.into()));
            runtime.shutdown_background();
            served
        }
    }
}

fn spawner(part: Part, handshake: Handshake, held: [OwnedFd; 2]) -> impl Fn() -> io::Result<Link> {
    let handshake = Handshake { part, has_server: true, ..handshake };
    move || Link::again(&handshake, &held.each_ref().map(AsFd::as_fd))
}
