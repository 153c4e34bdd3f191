//! RUN: a program, with its mounts.
//!
//! As in Docker, the program is PID 1 of a namespace. So it survives a `pkill` that matches its own
//! command line, and the kernel kills what it leaves behind.

use std::convert::Infallible;
use std::os::unix::fs::fchown;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{fs, io};

use aenv_protocol::step::{PROGRAM, Run};
use aenv_protocol::templates::DEFAULT_PATH;
use anyhow::{Context, Result};
use rustix::mount::MountFlags;
use rustix::process::{Gid, Uid};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use super::mounts::Mounted;
use crate::accounts::User;
use crate::filesystem::create_directories;
use crate::init::{LAST_PID, LEAST_PID};
use crate::process::{self, LoginHook};
use crate::settings::STATE_DIR;
use crate::sys::{interface::Interfaces, namespace::unshare};

/// What the agent gives the copy of itself that becomes the program.
#[derive(Serialize, Deserialize)]
struct Start {
    job: Run,
    last_pid: u32,
}

/// Returns the program's exit code, as a shell would report it.
pub(super) fn run(mut job: Run) -> Result<i32> {
    // After a cached step the guest has just booted.
    crate::init::prepare_files();
    // A daemon may leave its pid in a file, which no process of a sandbox must then have.
    let last_pid = fs::read_to_string(LAST_PID)?.trim().parse::<u32>()?.max(LEAST_PID);
    if job.offline {
        unshare(UnshareFlags::NEWNET)
            .and_then(|()| Interfaces::open()?.bring_up("lo"))
            .context("cannot take the network away")?;
    }
    if let Some(workdir) = &job.workdir {
        create_directories(Path::new(workdir), &User::root())
            .with_context(|| format!("cannot make {workdir}"))?;
    }
    let mounted = Mounted::all(&std::mem::take(&mut job.mounts))?;
    unshare(UnshareFlags::NEWPID | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS)
        .context("cannot give the step its namespaces")?;
    let child = Command::new(PROGRAM[0]).arg(PROGRAM[1]).stdin(Stdio::piped()).spawn();
    let mut child = child.context("cannot start the step")?;
    let input = child.stdin.take().context("the step has no input")?;
    serde_json::to_writer(io::BufWriter::new(input), &Start { job, last_pid })?;
    let status = child.wait().context("cannot wait for the step")?;
    mounted.remove();
    status.code().or(status.signal().map(|signal| 128 + signal)).context("the step has not ended")
}

/// What PID 1 of the step's namespace does.
pub(super) fn execute() -> Result<Infallible> {
    let Start { job, last_pid } =
        serde_json::from_reader(io::stdin().lock()).context("cannot read the step")?;
    let Run { mut args, mut env, user, workdir, as_docker, .. } = job;
    let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    rustix::mount::mount("proc", "/proc", "proc", inert, None).context("cannot mount /proc")?;
    fs::write(LAST_PID, last_pid.to_string()).context("cannot number the step's processes")?;

    let (user, accounts) = super::account(&user)?;
    let home = if user.home.is_dir() { &user.home } else { Path::new("/") };
    let cwd = workdir.as_deref().map_or(home, Path::new);
    let name = args.first().context("the step names no program")?.clone();
    let program = if as_docker {
        env.entry("HOME".into()).or_insert_with(|| user.home.to_string_lossy().into());
        env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        name.clone().into()
    } else {
        let hook = LoginHook::install(Path::new(STATE_DIR)).context("cannot prepare the login shell")?;
        process::complete(&mut args, &mut env, &user, cwd, Some(&hook), false)?
    };
    let groups = Vec::from_iter(accounts.groups_of(&user).into_iter().map(Gid::from_raw));
    let start = || -> io::Result<Infallible> {
        rustix::process::setsid()?;
        std::env::set_current_dir(cwd)?;
        // Or else the user could not open `/dev/stdout`.
        fchown(io::stdout(), Some(user.uid), None)?;
        fchown(io::stderr(), Some(user.uid), None)?;
        // `Command` cannot set groups. This process has one thread.
        rustix::thread::set_thread_groups(&groups)?;
        rustix::thread::set_thread_gid(Gid::from_raw(user.gid))?;
        rustix::thread::set_thread_uid(Uid::from_raw(user.uid))?;
        let mut command = Command::new(program);
        Err(command.arg0(&args[0]).args(&args[1..]).env_clear().envs(env).stdin(Stdio::null()).exec())
    };
    start().with_context(|| format!("cannot start '{name}'"))
}
