//! The part of `/init` that touches disks. An ordinary resume needs none of it.

use std::sync::Arc;

use aenv_protocol::agent::Setup;

use crate::accounts::{Accounts, User};
use crate::agent::{Agent, blocking};
use crate::disks;
use crate::filesystem::create_directories;
use crate::init::{enter_image, handover};
use crate::systemd::Systemd;
use crate::web::{HttpError, bad_request, failed};

/// Brings the guest from its present setup to `wanted`, and returns what then holds.
pub(crate) async fn apply(agent: &Arc<Agent>, mut wanted: Setup) -> Result<Setup, HttpError> {
    let previous = agent.identity.get();
    let previous = previous.as_ref().map(|identity| &identity.setup);
    if let Some(previous) = previous {
        if !wanted.drives.is_empty() && wanted.drives != previous.drives {
            return Err(bad_request("drives are mounted at boot, and cannot change afterwards"));
        }
        wanted.drives.clone_from(&previous.drives);
        if wanted.workdir == previous.workdir {
            return Ok(wanted);
        }
    }
    let (agent, is_first) = (agent.clone(), previous.is_none());
    blocking(move || {
        let is_boot = is_first && agent.settings.in_guest;
        if is_boot {
            disks::await_sizes()?;
            enter_image().map_err(|error| format!("{error:#}")).map_err(failed("use the image"))?;
        }
        // Before the drives and the working directory, since they may be in `/run`.
        let systemd = Systemd::prepare(wanted.init.as_deref().filter(|_| is_boot))?;
        if is_first {
            mount_drives(&agent, &wanted)?;
        }
        // After the drives, since it may be on one.
        create_workdir(&agent, &wanted)?;
        match systemd {
            Some(systemd) => systemd.start()?,
            None if is_boot => handover::decline(),
            None => {}
        }
        Ok(wanted)
    })
    .await
}

fn mount_drives(agent: &Agent, setup: &Setup) -> Result<(), HttpError> {
    match &agent.settings.devices {
        Some(devices) => disks::mount_drives(devices, &setup.drives),
        None if setup.drives.is_empty() => Ok(()),
        None => Err(bad_request("a local agent mounts drives only with --devices")),
    }
}

fn create_workdir(agent: &Agent, setup: &Setup) -> Result<(), HttpError> {
    let Some(workdir) = crate::accounts::workdir(setup)? else {
        return Ok(());
    };
    // A missing account fails the commands that need it, and those of root can still add it.
    let owner = Accounts::read(&agent.settings.accounts).and_then(|accounts| accounts.default_user(setup));
    create_directories(&workdir, &owner.unwrap_or_else(|_| User::root())).map_err(|error| {
        bad_request(format!("cannot create the working directory {}: {error}", workdir.display()))
    })
}
