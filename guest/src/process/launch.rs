//! Turns a `Start` request into a running process. Everything here may block.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_protocol::connect::{Code, Error};
use aenv_protocol::envd::process::process_event::data_event::Output;
use aenv_protocol::envd::process::{ProcessConfig, ProcessInfo, Pty, StartRequest};
use aenv_protocol::templates::DEFAULT_PATH;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Gid, Pid, PidfdFlags, Signal, Uid, WaitOptions};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;
use tokio::io::unix::AsyncFd;

use super::Call;
use super::cgroup::Cgroups;
use super::child::{Channel, Process};
use super::shell::{BASH, LoginHook, MAX_ARG_LEN, SH, split_long_script};
use super::supervisor::Source;
use crate::accounts::User;
use crate::sys::poll;
use crate::sys::spawn::{Launch, Spawned, spawn};
use crate::web::invalid;

const PERSONAL: [&str; 3] = ["HOME", "USER", "LOGNAME"];

pub(super) fn launch(call: &Call, request: StartRequest) -> Result<(Process, Vec<Source>), Error> {
    let config = request
        .process
        .filter(|config| !config.cmd.is_empty())
        .ok_or_else(|| invalid("process.cmd must name the program to run"))?;
    let (user, accounts) = call.user()?;
    let cwd = working_directory(&user, &config)?;

    let identity = call.agent.identity.get();
    let mut env = BTreeMap::new();
    if let Some(identity) = &identity {
        env.clone_from(&identity.env);
        // An image describes its own user in these, and no other.
        let is_default = || accounts.default_user(&identity.setup).is_ok_and(|own| own.uid == user.uid);
        if PERSONAL.iter().any(|name| env.contains_key(*name)) && !is_default() {
            env.retain(|name, _| !PERSONAL.contains(&name.as_str()));
        }
    }
    env.extend(config.envs.clone());
    let mut args: Vec<String> = [&config.cmd].into_iter().chain(&config.args).cloned().collect();
    let processes = &call.service;
    let program =
        complete(&mut args, &mut env, &user, &cwd, processes.login_hook.as_ref(), request.pty.is_some())?;
    split_long_script(&mut args)?;
    let env = env.iter().map(variable).collect::<Result<Vec<_>, _>>()?;
    let args = args.into_iter().map(|arg| c_string(arg, "an argument")).collect::<Result<Vec<_>, _>>()?;

    let failed = |error| start_failure(&config.cmd, &error);
    let terminal = request.pty.map(window).transpose()?;
    let stdio = match terminal {
        Some(size) => Stdio::terminal(size, &user),
        None => Stdio::pipes(request.stdin.unwrap_or(true), &user),
    }
    .map_err(failed)?;

    let groups: Vec<Gid> = accounts.groups_of(&user).into_iter().map(Gid::from_raw).collect();
    let uid = Uid::from_raw(user.uid);
    let own = rustix::process::geteuid();
    let cgroup = processes.cgroups.as_ref().and_then(Cgroups::take);
    let Spawned { pid, is_in_cgroup } = spawn(&Launch {
        cgroup: cgroup.as_ref().map(AsFd::as_fd),
        program: &c_string(program.as_os_str().as_bytes(), "the command")?,
        args: &args,
        env: &env,
        cwd: &c_string(cwd.as_os_str().as_bytes(), "cwd")?,
        stdio: stdio.child.each_ref().map(AsFd::as_fd),
        terminal: terminal.is_some(),
        // An unprivileged local server can run commands as itself only.
        credentials: (own.is_root() || own != uid).then_some((uid, Gid::from_raw(user.gid), &groups)),
    })
    .map_err(failed)?;
    let pidfd = watch_exit(pid).map_err(failed)?;

    let info = ProcessInfo { config: Some(config), pid: pid.as_raw_pid().cast_unsigned(), tag: request.tag };
    let (id, cgroup) = (call.agent.history.begin(&info), cgroup.filter(|_| is_in_cgroup));
    Ok((Process::new(id, info, pidfd, cgroup, stdio.input, terminal.is_some()), stdio.sources))
}

/// Gives a command its user's variables and its login shell, and finds its program.
pub(crate) fn complete(
    args: &mut Vec<String>,
    env: &mut BTreeMap<String, String>,
    user: &User,
    cwd: &Path,
    hook: Option<&LoginHook>,
    has_terminal: bool,
) -> Result<PathBuf, Error> {
    let has_own_path = env.contains_key("PATH");
    let personal = [&*user.home.to_string_lossy(), &user.name, &user.name].map(String::from);
    for (name, value) in PERSONAL.into_iter().zip(personal).chain([("PATH", DEFAULT_PATH.into())]) {
        env.entry(name.into()).or_insert(value);
    }
    let (name, program) = match &*args[0] {
        BASH if !is_program(Path::new(BASH)) => stand_in_for_bash(&env["PATH"], cwd)?,
        command => (command, locate(command, &env["PATH"], cwd)?),
    };
    args[0] = name.into();
    if let Some(hook) = hook {
        hook.attach(args, env, has_own_path, has_terminal);
    }
    Ok(program)
}

fn working_directory(user: &User, config: &ProcessConfig) -> Result<PathBuf, Error> {
    let requested = config.cwd.as_deref().unwrap_or_default();
    let cwd = user.resolve(requested)?;
    if cwd.is_dir() {
        Ok(cwd)
    } else if requested.is_empty() && user.workdir.is_none() {
        // System accounts often name a home that was never made.
        Ok("/".into())
    } else {
        Err(invalid(format!("cwd '{}' does not exist, or is not a directory", cwd.display())))
    }
}

fn locate(command: &str, search: &str, cwd: &Path) -> Result<PathBuf, Error> {
    if command.contains('/') {
        return Ok(command.into());
    }
    search
        .split(':')
        .map(|directory| cwd.join(directory).join(command))
        .find(|path| is_program(path))
        .ok_or_else(|| invalid(format!("cannot start '{command}': no such program in PATH ({search})")))
}

fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// The SDKs name `/bin/bash` whatever the image has. The stand-in is started under its own name,
/// by which BusyBox knows what to be.
fn stand_in_for_bash(search: &str, cwd: &Path) -> Result<(&'static str, PathBuf), Error> {
    let found = |name| Some((name, locate(name, search, cwd).ok().filter(|path| is_program(path))?));
    ["bash", SH, "sh"].into_iter().find_map(found).ok_or_else(|| {
        invalid(format!("cannot start '{BASH}': the image has neither bash nor sh, in /bin or in PATH"))
    })
}

fn variable((name, value): (&String, &String)) -> Result<CString, Error> {
    if name.is_empty() || name.contains('=') {
        return Err(invalid(format!("{name:?} cannot name an environment variable")));
    }
    c_string(format!("{name}={value}"), "an environment variable")
}

fn c_string(bytes: impl Into<Vec<u8>>, what: &str) -> Result<CString, Error> {
    let bytes = bytes.into();
    if bytes.len() > MAX_ARG_LEN {
        return Err(invalid(format!(
            "{what} has {} bytes, over Linux's limit of {MAX_ARG_LEN}",
            bytes.len()
        )));
    }
    CString::new(bytes).map_err(|_| invalid(format!("{what} contains a NUL byte")))
}

fn start_failure(command: &str, error: &io::Error) -> Error {
    let code = match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::PermissionDenied => Code::InvalidArgument,
        ErrorKind::ArgumentListTooLong => {
            return invalid(format!(
                "cannot start '{command}': its arguments and variables together are over Linux's limit of 2 MiB"
            ));
        }
        ErrorKind::WouldBlock => {
            let message =
                format!("cannot start '{command}': the sandbox has too many processes: kill a command");
            return Error::new(Code::ResourceExhausted, message);
        }
        _ => Code::Internal,
    };
    Error::new(code, format!("cannot start '{command}': {error}"))
}

/// A process that cannot be watched is killed, since nobody would ever reap it.
fn watch_exit(pid: Pid) -> io::Result<AsyncFd<OwnedFd>> {
    let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty()).map_err(io::Error::from);
    pidfd.and_then(poll::register).inspect_err(|_| {
        let _ = rustix::process::kill_process(pid, Signal::KILL);
        let _ = rustix::process::waitpid(Some(pid), WaitOptions::empty());
    })
}

pub(super) fn window(pty: Pty) -> Result<Winsize, Error> {
    let size = pty.size.ok_or_else(|| invalid("pty.size is required"))?;
    match (size.cols.try_into(), size.rows.try_into()) {
        (Ok(ws_col), Ok(ws_row)) => Ok(Winsize { ws_col, ws_row, ws_xpixel: 0, ws_ypixel: 0 }),
        _ => Err(invalid("a terminal has at most 65535 columns and rows")),
    }
}

/// Both ends of a process's input and output. The user owns the child's ends, or it could not
/// open them again as `/dev/stdout`.
struct Stdio {
    child: [OwnedFd; 3],
    input: Option<Channel>,
    sources: Vec<Source>,
}

impl Stdio {
    fn pipes(with_stdin: bool, user: &User) -> io::Result<Self> {
        let pipe = || -> io::Result<_> {
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
            fchown(&reader, Some(user.uid), None)?;
            Ok((reader, writer))
        };
        let (stdin, input) = if with_stdin {
            let (reader, writer) = pipe()?;
            (reader, Some(channel(writer)?))
        } else {
            (File::open("/dev/null")?.into(), None)
        };
        let ((out, stdout), (err, stderr)) = (pipe()?, pipe()?);
        let sources =
            vec![Source::new(channel(out)?, Output::Stdout), Source::new(channel(err)?, Output::Stderr)];
        Ok(Self { child: [stdin, stdout, stderr], input, sources })
    }

    fn terminal(size: Winsize, user: &User) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&master)?;
        rustix::termios::tcsetwinsize(&master, size)?;
        let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
        fchown(&slave, Some(user.uid), None)?;
        let master = channel(master)?;
        Ok(Self {
            child: [slave.try_clone()?, slave.try_clone()?, slave],
            input: Some(master.clone()),
            sources: vec![Source::new(master, Output::Pty)],
        })
    }
}

fn channel(fd: OwnedFd) -> io::Result<Channel> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    poll::register(fd).map(Arc::new)
}
