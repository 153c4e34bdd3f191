//! One step of a build, in a process of its own: see [`aenv_protocol::step`].
//!
//! It has namespaces of its own. So its processes and mounts end with it, and the next step finds
//! the same files whether this one ran or came from the cache.

mod copy;
mod input;
mod mounts;
mod run;
mod unpack;

use std::path::Path;

use aenv_protocol::agent::Setup;
use aenv_protocol::step::{FAILURE, Job};
use anyhow::{Context, Result, anyhow};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::thread::UnshareFlags;

use self::input::Part;
pub(crate) use self::unpack::Target;
use crate::accounts::{Accounts, User};
use crate::filesystem::create_directories;
use crate::sys::namespace::unshare;

/// What a shell gives for a command that it could not run.
const FAILED: i32 = 127;

pub(crate) fn main() -> ! {
    let ended = if std::process::id() == 1 { run::execute().map(|never| match never {}) } else { perform() };
    std::process::exit(ended.unwrap_or_else(|error| {
        eprintln!("{FAILURE}{}", format!("{error:#}").replace('\n', " "));
        FAILED
    }))
}

fn perform() -> Result<i32> {
    unshare(UnshareFlags::NEWNS)
        .and_then(|()| Ok(mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?))
        .context("cannot give the step mounts of its own")?;
    match serde_json::from_reader(Part::next()).context("cannot read the step")? {
        Job::Run(job) => run::run(job),
        Job::Copy(job) => copy::run(&job).map(|()| 0),
        Job::MakeDirectories { paths, owner } => {
            let (owner, _) = account(&owner)?;
            for path in paths {
                create_directories(Path::new(&path), &owner)
                    .with_context(|| format!("cannot make the directory {path}"))?;
            }
            Ok(0)
        }
    }
}

/// Finds `user` or `user:group`.
fn account(name: &str) -> Result<(User, Accounts)> {
    let setup = Setup { user: Some(name.into()), ..Setup::default() };
    let accounts = Accounts::read(Path::new("/etc"))?;
    // Worded as E2B words it, since its clients look for that.
    let user =
        accounts.default_user(&setup).map_err(|error| anyhow!("unauthenticated: {}", error.message))?;
    Ok((user, accounts))
}
