//! A template's start command, and the wait until its guest is ready.
//!
//! The template keeps both, so that it can be started again at another size. That makes [`Startup`]
//! a stored format.

use std::time::Duration;

use aenv_statemachine::{Disk, Snapshot};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::{
    BuildError,
    guest::{Guest, follow},
    log::Log,
    plan::{Plan, Ready, Script},
    scope::Scope,
};
use crate::{
    executor::envd::{Envd, Program, ProgramEvent},
    secrets::Secrets,
    variables::Environment,
};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);
/// The SDKs give every Dockerfile's `CMD` the ready command `sleep 20`, which nobody chose.
const SDK_WAIT_SECS: u64 = 20;
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ash", "zsh"];

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Startup {
    start: Option<Invocation>,
    ready: Option<Check>,
    /// The variables that the builds which start from the template get, and its sandboxes do not.
    #[serde(default, skip_serializing_if = "Environment::is_empty")]
    pub(super) private: Environment,
}

/// A script, with the user, directory and variables that the build gave it.
#[derive(Clone, Serialize, Deserialize)]
struct Invocation {
    shown: String,
    args: Vec<String>,
    user: Option<String>,
    cwd: Option<String>,
    env: Environment,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Check {
    /// Nothing tells when the start command is ready. It gets this long, unless all of it ends first.
    Grace {
        seconds: u64,
    },
    Command(Invocation),
    Port {
        port: u16,
        udp_too: bool,
    },
}

impl Invocation {
    fn new(script: &Script, scope: &Scope) -> Self {
        // envd can be given no group, so a user with one is the sandbox's own.
        let user = scope.user.clone().filter(|user| !user.contains(':'));
        let (args, cwd, env) = (scope.args_of(script), scope.workdir.clone(), scope.variables(None));
        Self { shown: script.shown(), args, user, cwd, env }
    }

    fn program(&self) -> Program {
        let (args, env) = (self.args.clone(), self.env.clone());
        Program { args, user: self.user.clone(), cwd: self.cwd.clone(), env, ..Program::default() }
    }
}

impl Startup {
    pub(super) fn new(plan: &Plan, scope: &Scope) -> Self {
        let mut start = plan.start.as_ref().map(|script| Invocation::new(script, scope));
        if let Some(idle) = start.as_mut().filter(|it| is_idle(&it.args)) {
            // A sandbox can read the variables of a process that runs in it, and this one needs no token.
            idle.env.retain(|name, _| name == "PATH" || !scope.private.contains_key(name));
        }
        let grace =
            |seconds| start.as_ref().filter(|it| !is_idle(&it.args)).map(|_| Check::Grace { seconds });
        let ready = match &plan.ready {
            Ready::Now => None,
            Ready::After { seconds } => grace(*seconds),
            Ready::Command(script)
                if start.is_some() && script.shown() == format!("sleep {SDK_WAIT_SECS}") =>
            {
                grace(SDK_WAIT_SECS)
            }
            Ready::Command(script) => Some(Check::Command(Invocation::new(script, scope))),
            &Ready::Port { port, udp_too } => Some(Check::Port { port, udp_too }),
        };
        Self { start, ready, private: scope.private.clone() }
    }

    /// What a template has kept. A snapshot of a sandbox has none.
    pub(super) fn of(template: &Snapshot, secrets: &Secrets) -> Result<Option<Self>, String> {
        let text = secrets.unseal_startup(template.env.as_ref()).map_err(|error| error.to_string())?;
        text.map(|it| serde_json::from_str(&it).map_err(|_| "a newer release built it: upgrade aenv".into()))
            .transpose()
    }

    /// Its template's disks, without what its commands wrote.
    pub(super) fn disks_before(&self, mut disks: Vec<Disk>) -> Vec<Disk> {
        if self.has_commands() {
            disks.iter_mut().for_each(|disk| _ = disk.layers.pop());
        }
        disks
    }

    pub(super) fn has_commands(&self) -> bool {
        self.start.is_some() || self.ready.is_some()
    }

    /// Returns once the guest is ready, which it has `seconds` for.
    pub(super) async fn run(&self, guest: &mut Guest, seconds: u32, log: &Log) -> Result<(), BuildError> {
        let failed = |cause: String| BuildError::Command {
            command: self.start.iter().map(|it| it.shown.as_str()).collect(),
            cause,
        };
        let mut running = None;
        if let Some(start) = &self.start {
            log.info(format!("Starting: {}", start.shown));
            let started = guest.envd.start(start.program()).await;
            let started = running.insert(started.map_err(|error| failed(error.to_string()))?);
            let first = started.next().await.map_err(|error| failed(error.to_string()))?;
            if !matches!(first, ProgramEvent::Started) {
                return Err(failed("the guest did not announce it".into()));
            }
        }
        let Some(ready) = &self.ready else { return Ok(()) };
        let mut watcher = guest.envd.another();
        let ending = async {
            if let Some(running) = running {
                follow(running, |line| log.output(line)).await.map_err(failed)?;
                if matches!(ready, Check::Grace { .. }) {
                    while has_processes(&mut watcher).await? {
                        sleep(FIRST_RETRY).await;
                    }
                    log.info("The start command has ended");
                    return Ok(());
                }
            }
            // It may have left a daemon behind, which the check is about.
            std::future::pending().await
        };
        let mut last = "the first check has not ended".to_owned();
        let waited = tokio::select! {
            biased;
            ended = ending => return ended,
            waited = timeout(Duration::from_secs(seconds.into()), ready.wait(guest, log, &mut last)) => waited,
        };
        waited.unwrap_or(Err(BuildError::NotReady { seconds, last }))
    }
}

impl Check {
    /// Leaves in `last` why the latest try failed.
    async fn wait(&self, guest: &mut Guest, log: &Log, last: &mut String) -> Result<(), BuildError> {
        log.info(match self {
            Self::Grace { seconds } => format!("Waiting up to {seconds} s, since there is no ready command"),
            Self::Command(command) => format!("Waiting until this succeeds: {}", command.shown),
            Self::Port { port, .. } => format!("Waiting for port {port}"),
        });
        let mut pause = FIRST_RETRY;
        loop {
            *last = match *self {
                Self::Grace { seconds } => {
                    sleep(Duration::from_secs(seconds)).await;
                    return Ok(());
                }
                Self::Command(ref command) => {
                    let running = guest.envd.start(command.program()).await?;
                    let mut said = String::new();
                    match follow(running, |line| said = format!(", after {line:?}")).await {
                        Ok(()) => return Ok(()),
                        Err(how) => format!("the ready command ended with {how}{said}"),
                    }
                }
                Self::Port { port, udp_too } if is_listening(guest, port, udp_too).await? => return Ok(()),
                Self::Port { port, .. } => format!("nothing listens on port {port}"),
            };
            sleep(pause).await;
            pause = SLOWEST_RETRY.min(pause * 2);
        }
    }
}

/// Whether anything that a command started is still running, such as a daemon that needs its time.
async fn has_processes(envd: &mut Envd) -> Result<bool, BuildError> {
    let events = envd.read("/sys/fs/cgroup/aenv/cgroup.events").await?.unwrap_or_default();
    Ok(String::from_utf8_lossy(&events).contains("populated 1"))
}

/// Asks the guest's kernel, so that the image needs no tool for it.
async fn is_listening(guest: &mut Guest, port: u16, udp_too: bool) -> Result<bool, BuildError> {
    let tables = [("tcp", "0A"), ("tcp6", "0A"), ("udp", "07"), ("udp6", "07")];
    let suffix = format!(":{port:04X}");
    for (name, listening) in tables.into_iter().take(if udp_too { 4 } else { 2 }) {
        let table = guest.envd.read(&format!("/proc/net/{name}")).await?.unwrap_or_default();
        let is_it = |line: &str| {
            let mut fields = line.split_whitespace();
            fields.nth(1).is_some_and(|local| local.ends_with(&suffix)) && fields.nth(1) == Some(listening)
        };
        if String::from_utf8_lossy(&table).lines().any(is_it) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether a program does nothing but keep a container alive. A bare interpreter, such as `python3`,
/// need not be known here: it finds its input empty, and ends.
fn is_idle(args: &[String]) -> bool {
    let Some((program, args)) = args.split_first() else { return false };
    let args = Vec::from_iter(args.iter().map(String::as_str));
    let are_flags = |words: &[&str]| words.iter().all(|word| word.starts_with('-'));
    match (program.rsplit('/').next().unwrap_or_default(), &args[..]) {
        ("sleep", [time]) => {
            ["infinity", "inf"].contains(time)
                || time.trim_end_matches(['s', 'm', 'h', 'd']).parse::<f64>().is_ok()
        }
        ("tail", [flags @ .., "/dev/null"]) => are_flags(flags),
        (shell, flags) if SHELLS.contains(&shell) && are_flags(flags) => true,
        (shell, [flags @ .., last, script]) if SHELLS.contains(&shell) && are_flags(flags) => {
            last.starts_with('-') && last.ends_with('c') && is_idle_script(script)
        }
        _ => false,
    }
}

fn is_idle_script(script: &str) -> bool {
    let script = script.trim();
    let looped = ["while true; do ", "while :; do "].iter().find_map(|head| script.strip_prefix(head));
    let command = looped.and_then(|rest| rest.trim_end_matches(';').strip_suffix("; done")).unwrap_or(script);
    let command = command.strip_prefix("exec ").unwrap_or(command);
    !command.contains(['\n', ';', '&', '|', '$', '`', '<'])
        && shlex::split(command).is_some_and(|it| is_idle(&it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_command_that_starts_nothing_is_idle() {
        let idle = [
            "bash",
            "/bin/sh -l",
            "sleep infinity",
            "exec /usr/bin/sleep 365d",
            "tail -f /dev/null",
            "sh -c 'tail -F /dev/null'",
            "while true; do sleep 1000; done",
        ];
        let busy = [
            "bash serve.sh",
            "bash -e sleep",
            "sh -c ./serve",
            "./serve & sleep infinity",
            "sleep 5; ./serve",
            "sleep 5\n./serve",
            "sleep $(./serve)",
            "tail -f /var/log/app",
            "while true; do ./serve; sleep 1; done",
        ];
        let run = |text: &str| is_idle(&["/bin/bash", "-l", "-c", text].map(String::from));
        assert_eq!(Vec::from_iter(idle.into_iter().chain(busy).filter(|it| run(it))), idle);
    }

    #[test]
    fn what_a_template_has_stored_is_read_whole() {
        let stored: serde_json::Value =
            serde_json::from_str(include_str!("../../fixtures/startup-v1.json")).unwrap();
        let read: Vec<Startup> = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(serde_json::json!(read), stored);
    }
}
