//! `aenv doctor --exercise`: the main job, through this CLI, on a throwaway node with the host's real back ends.

use std::{
    env,
    fs::{self, File},
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use aenv_node::{Config, Finding, Verdict};
use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tokio::signal::unix::{SignalKind, signal};

const START_PATIENCE: Duration = Duration::from_secs(600);
const START_POLL: Duration = Duration::from_millis(20);
/// Leaves a file, and a process whose memory alone knows what it will answer.
const PREPARE: &str = "echo disk >note; mkfifo ask answer; \
    setsid sh -c 'while read _ <ask; do echo memory >answer; done' </dev/null >/dev/null 2>&1 &";
const CHECK: &str = "test \"$(cat note; timeout 60 sh -c 'echo >ask; cat answer')\" = 'disk\nmemory'";

struct Throwaway<'a> {
    home: PathBuf,
    config_file: Option<&'a Path>,
    address: SocketAddr,
    key: String,
    node: Option<Child>,
    findings: Vec<Finding>,
}

/// It stops at the first step that fails, unless that is egress to `url`.
pub(super) fn run(config: &Config, config_file: Option<&Path>, url: &str) -> Result<Vec<Finding>> {
    // The throwaway node must be stopped, whatever ends the exercise. Ctrl-C still fails the step under way.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        runtime.block_on(async { signal(kind).map(drop) })?;
    }
    let home = config.home.join("exercise");
    fs::create_dir_all(&home).with_context(|| format!("cannot make {}", home.display()))?;
    let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
    let key = aenv_keys::generate();
    let mut it = Throwaway { home, config_file, address, key, node: None, findings: Vec::new() };
    let is_whole = it.exercise(url).is_some();
    let has_run = it.node.is_some() || it.findings.len() > 1;
    if has_run && it.step("stop", Throwaway::stop).is_some() && is_whole {
        fs::remove_dir_all(&it.home).with_context(|| format!("cannot remove {}", it.home.display()))?;
    }
    Ok(it.findings)
}

impl Throwaway<'_> {
    fn exercise(&mut self, url: &str) -> Option<()> {
        self.step("boot", Self::start)?;
        let id = self.step("create", |it| it.aenv(&["start", "base", "--detach", "--timeout", "900"]))?;
        self.step("command", |it| it.shell(&id, PREPARE))?;
        let fetch = ["exec", &id, "--", "curl", "-sS", "--max-time", "15", "-o", "/dev/null", "--url", url];
        if self.step("fetch", |it| it.aenv(&fetch)).is_none() {
            self.findings.last_mut()?.verdict = Verdict::Warning;
        }
        self.step("fork", |it| it.shell(&it.aenv(&["fork", &id])?, CHECK))?;
        self.step("pause", |it| it.aenv(&["pause", &id]))?;
        self.step("resume", |it| it.aenv(&["resume", &id]).and_then(|_| it.shell(&id, CHECK)))?;
        self.step("crash", |it| {
            it.signal(Signal::KILL)?;
            it.start()?;
            it.shell(&id, CHECK)
        })
    }

    fn step<T>(&mut self, check: &'static str, work: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        let (began, result) = (Instant::now(), work(self));
        let (verdict, detail) = match &result {
            Ok(_) => (Verdict::Ok, format!("{} ms", began.elapsed().as_millis())),
            Err(error) => (Verdict::Problem, format!("{error:#}. Its log is {}", self.log().display())),
        };
        self.findings.push(Finding { check, verdict, detail });
        result.ok()
    }

    fn log(&self) -> PathBuf {
        self.home.join("node.log")
    }

    fn command(&self) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command.env("AENV_API_URL", format!("http://{}", self.address)).env("AENV_API_KEY", &self.key);
        command.env_remove("NOTIFY_SOCKET").stdin(Stdio::null());
        Ok(command)
    }

    fn start(&mut self) -> Result<()> {
        let (mut command, log) =
            (self.command()?, File::options().create(true).append(true).open(self.log())?);
        command.args(self.config_file.iter().flat_map(|it| ["--config".as_ref(), it.as_os_str()]));
        command.args(["serve", "--listen", &self.address.to_string(), "--throwaway"]).arg(&self.home);
        let (node, began) = (
            self.node.insert(command.stdout(log.try_clone()?).stderr(log).process_group(0).spawn()?),
            Instant::now(),
        );
        while !is_healthy(self.address) {
            if let Some(status) = node.try_wait()? {
                self.node = None;
                bail!("the node ended ({status})");
            }
            ensure!(began.elapsed() < START_PATIENCE, "the node is not ready after {START_PATIENCE:?}");
            thread::sleep(START_POLL);
        }
        Ok(())
    }

    /// Returns whether the node then ended well.
    fn signal(&mut self, signal: Signal) -> Result<bool> {
        let mut node = self.node.take().context("no node runs")?;
        kill_process(Pid::from_child(&node), signal)?;
        Ok(node.wait()?.success())
    }

    fn stop(&mut self) -> Result<()> {
        if self.node.is_none() {
            let home = self.home.display().to_string();
            self.start().with_context(|| {
                format!("its sandboxes run until you start and stop `aenv serve --throwaway {home}`")
            })?;
        }
        ensure!(self.signal(Signal::TERM)?, "the node could not pause its sandboxes, which still run");
        Ok(())
    }

    fn aenv(&self, arguments: &[&str]) -> Result<String> {
        let output = self.command()?.args(arguments).output()?;
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        ensure!(
            output.status.success(),
            "`aenv {}` failed ({}): {}",
            arguments[0],
            output.status,
            text(&output.stderr)
        );
        Ok(text(&output.stdout))
    }

    fn shell(&self, id: &str, script: &str) -> Result<()> {
        self.aenv(&["exec", id, "--", "sh", "-c", script]).map(drop)
    }
}

fn is_healthy(address: SocketAddr) -> bool {
    let ask = || {
        let (mut stream, mut answer) = (TcpStream::connect(address)?, [0; 12]);
        stream.set_read_timeout(Some(Duration::from_secs(5)))?;
        stream.write_all(b"GET /health HTTP/1.1\r\nhost: node\r\n\r\n")?;
        stream.read_exact(&mut answer).map(|()| answer.ends_with(b"204"))
    };
    ask().unwrap_or(false)
}
