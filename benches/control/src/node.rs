//! A simulated node as a process of its own, which is this program under another subcommand.

use std::{
    cell::Cell,
    env, fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU16, Ordering},
    time::{Duration, Instant},
};

use aenv_journal::Reader;
use aenv_node::{Config, DaemonKind};
use anyhow::{Result, bail, ensure};
use futures_util::future::try_join_all;
use rustix::process::{Pid, Signal, kill_process};

use crate::client::{API_KEY, Client};

pub(crate) const SERVE: &str = "--serve";
pub(crate) const BLOCK_DAEMON: &str = "--block-daemon";
pub(crate) const FRONT: &str = "--front";
const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_micros(200);
/// How many clients fill a node at once.
const CLIENTS: usize = 64;

/// Below the ephemeral ports, where a client that polls could connect to itself.
static NEXT_PORT: AtomicU16 = AtomicU16::new(8100);

/// What `aenv serve` does.
pub(crate) fn serve(address: SocketAddr) -> Result<()> {
    let daemon = |kind, dir: &Path| {
        let mut command = this_program();
        command.arg(if matches!(kind, DaemonKind::Block) { BLOCK_DAEMON } else { FRONT }).arg(dir);
        command
    };
    aenv_heap::limit_spare();
    let node = aenv_node::simulated::node(Config::load(None)?, daemon)?;
    Ok(tokio::runtime::Runtime::new()?.block_on(node.serve(address))?)
}

fn this_program() -> Command {
    Command::new(env::current_exe().unwrap_or_else(|_| "/proc/self/exe".into()))
}

pub(crate) struct Node {
    home: PathBuf,
    address: SocketAddr,
    process: Child,
}

impl Node {
    /// Starts one in a new home, with the default settings, and waits until it can create.
    pub(crate) async fn start(home: PathBuf) -> Result<Self> {
        // A node sets up forwarding and a firewall table wherever it runs.
        let has_routes = fs::read_to_string("/proc/net/route")?.lines().count() > 1;
        ensure!(!has_routes, "run this in a network namespace of its own, with only loopback up");
        let address = SocketAddr::from(([127, 0, 0, 1], NEXT_PORT.fetch_add(1, Ordering::Relaxed)));
        let mut node = Self { process: spawn(&home, address)?, home, address };
        let (mut client, began) = (node.connect().await?, Instant::now());
        while let Err(error) = client.health().await {
            ensure!(began.elapsed() < PATIENCE, error);
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(node)
    }

    /// Connects as soon as the node listens.
    pub(crate) async fn connect(&mut self) -> Result<Client> {
        let began = Instant::now();
        loop {
            match (Client::connect(self.address).await, self.process.try_wait()?) {
                (_, Some(status)) => bail!("the node has ended: {status}"),
                // Tokio's timer counts whole milliseconds.
                (Err(_), None) if began.elapsed() < PATIENCE => std::thread::sleep(POLL),
                (result, None) => return result,
            }
        }
    }

    /// `kill -9`.
    pub(crate) fn kill(&mut self) -> Result<()> {
        self.process.kill()?;
        Ok(self.process.wait().map(drop)?)
    }

    /// Starts another process in the home of the one that was killed.
    pub(crate) fn respawn(&mut self) -> Result<()> {
        self.process = spawn(&self.home, self.address)?;
        Ok(())
    }

    pub(crate) fn journal(&self) -> Result<Reader> {
        Ok(Reader::open(self.home.join("journal"))?)
    }

    /// The process's resident memory, as the kernel words it.
    pub(crate) fn resident(&self) -> Result<String> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        Ok(status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap_or_default().trim().into())
    }

    /// Does `work` for each number below `count`, over many connections.
    pub(crate) async fn fill<T>(
        &self,
        count: usize,
        work: impl AsyncFn(&mut Client, usize) -> Result<T>,
    ) -> Result<Vec<T>> {
        let next = Cell::new(0);
        let share = async |_| {
            let (mut client, mut results) = (Client::connect(self.address).await?, Vec::new());
            while next.get() < count {
                results.push(work(&mut client, next.replace(next.get() + 1)).await?);
            }
            anyhow::Ok(results)
        };
        Ok(try_join_all((0..CLIENTS.min(count)).map(share)).await?.into_iter().flatten().collect())
    }

    pub(crate) async fn populate(&self, count: usize) -> Result<Vec<String>> {
        self.fill(count, async |client, number| client.create(number).await?.sandbox()).await
    }
}

fn spawn(home: &Path, address: SocketAddr) -> Result<Child> {
    let mut command = this_program();
    command.args([SERVE, &address.to_string()]).stdin(Stdio::null());
    // The caller's settings must not lead it to a real home, real deps or a real repository.
    command.env_clear().env("AENV_HOME_PATH", home).env("AENV_API_KEY", API_KEY);
    Ok(command.envs(env::var_os("PATH").map(|path| ("PATH", path))).spawn()?)
}

impl Drop for Node {
    /// Only a node that stops in order takes its block daemon with it. A front goes with its home.
    fn drop(&mut self) {
        if matches!(self.process.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&self.process), Signal::TERM);
        }
        if !self.process.wait().is_ok_and(|status| status.success()) {
            let dir = self.home.join("block");
            let shut_down = async {
                // If there is no daemon, none is to be started.
                Ok(aenv_ublkd::Client::attach(&dir, Command::new("false")).await?.shutdown().await?)
            };
            let _ = std::thread::scope(|scope| scope.spawn(|| crate::on_one_thread(shut_down)).join());
        }
    }
}
