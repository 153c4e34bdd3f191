//! The empty files by which the first release marked a node as draining, and a template as public.

use std::{fs, io};

use aenv_fs::unless_missing;
use aenv_statemachine::{Actor, BuildCommand, HostCommand};

use crate::{engine::Handle, home::Home};

/// Journals what the files say, and removes them. After a failure the next start does.
pub(super) async fn import(home: &Home, engine: &Handle) -> io::Result<()> {
    if home.draining().try_exists()? {
        engine
            .submit(Actor::Node, HostCommand::SetDraining { draining: true })
            .await
            .map_err(io::Error::other)?;
        fs::remove_file(home.draining())?;
    }
    let dir = home.builds().join("public");
    if dir.try_exists()? {
        for entry in fs::read_dir(&dir)? {
            let template = entry?.file_name().to_string_lossy().into();
            let marked = engine.submit(Actor::Node, BuildCommand::SetPublic { template, public: true });
            marked.await.map_err(io::Error::other)?;
        }
        unless_missing(fs::remove_dir_all(dir))?;
    }
    // A power cut must not bring back a mark that a client has since taken away.
    aenv_fs::sync(&home.builds()).and(aenv_fs::sync(home.root()))
}
