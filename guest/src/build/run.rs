//! RUN: a program, with its mounts.

use std::fs;
use std::os::unix::fs::fchown;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::{io, thread};

use aenv_protocol::step::Run;
use aenv_protocol::templates::DEFAULT_PATH;
use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::mount::MountFlags;
use rustix::process::{Gid, Pid, Signal, Uid, WaitOptions};
use rustix::thread::UnshareFlags;

use super::mounts::Mounted;
use crate::accounts::User;
use crate::filesystem::create_directories;
use crate::process::{self, LoginHook};
use crate::settings::STATE_DIR;
use crate::sys::{interface::Interfaces, namespace::unshare};

/// A daemon may leave its pid in a file. In a sandbox, a lower number would be a kernel thread's.
const FIRST_PID: &str = "1000";

/// Returns the program's exit code.
pub(super) fn run(job: Run) -> Result<i32> {
    let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    rustix::mount::mount("proc", "/proc", "proc", inert, None).context("cannot mount /proc")?;
    fs::write("/proc/sys/kernel/ns_last_pid", FIRST_PID).context("cannot number the step's processes")?;
    // After a cached step the guest has just booted.
    crate::init::prepare_files();
    if job.offline {
        unshare(UnshareFlags::NEWNET)
            .and_then(|()| Interfaces::open()?.bring_up("lo"))
            .context("cannot take the network away")?;
    }
    let (user, accounts) = super::account(&job.user)?;
    let cwd = match &job.workdir {
        Some(workdir) => PathBuf::from(workdir),
        None if user.home.is_dir() => user.home.clone(),
        None => "/".into(),
    };
    create_directories(&cwd, &User::root()).with_context(|| format!("cannot make {}", cwd.display()))?;

    let mounted = Mounted::all(&job.mounts)?;
    let groups = Vec::from_iter(accounts.groups_of(&user).into_iter().map(Gid::from_raw));
    let name = job.args.first().context("the step names no program")?.clone();
    let child = start(command(job, &user, &cwd)?, &user, &groups);
    let status = wait(&child.with_context(|| format!("cannot start '{name}'"))?)?;
    mounted.remove();
    Ok(super::exit_code(status))
}

fn command(Run { mut args, mut env, as_docker, .. }: Run, user: &User, cwd: &Path) -> Result<Command> {
    let program = if as_docker {
        env.entry("HOME".into()).or_insert_with(|| user.home.to_string_lossy().into());
        env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        args[0].clone().into()
    } else {
        let hook = LoginHook::install(Path::new(STATE_DIR)).context("cannot prepare the login shell")?;
        process::complete(&mut args, &mut env, user, cwd, Some(&hook), false)?
    };
    let mut command = Command::new(program);
    command.arg0(&args[0]).args(&args[1..]).env_clear().envs(env).current_dir(cwd).stdin(Stdio::null());
    Ok(command)
}

/// The child takes the credentials of a thread of its own, since `Command` cannot set groups.
fn start(mut command: Command, user: &User, groups: &[Gid]) -> io::Result<Child> {
    // Or else the user could not open `/dev/stdout`.
    fchown(io::stdout(), Some(user.uid), None)?;
    fchown(io::stderr(), Some(user.uid), None)?;
    let as_user = || {
        rustix::thread::set_thread_groups(groups)?;
        rustix::thread::set_thread_gid(Gid::from_raw(user.gid))?;
        rustix::thread::set_thread_uid(Uid::from_raw(user.uid))?;
        command.spawn()
    };
    thread::scope(|scope| scope.spawn(as_user).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Reaps orphans until the child has ended, then kills all that is left.
fn wait(child: &Child) -> Result<ExitStatus> {
    let mut status = None;
    loop {
        match rustix::process::wait(WaitOptions::empty()) {
            Ok(Some((pid, ended))) if pid == Pid::from_child(child) => {
                status = Some(ExitStatus::from_raw(ended.as_raw()));
                // To `kill`, group 1 is every process but this one.
                let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return status.with_context(|| format!("cannot wait for the program: {error}")),
        }
    }
}
