//! `aenv serve`: runs a node.

use std::{
    env,
    io::Read,
    net::SocketAddr,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode, Stdio},
    sync::Arc,
};

use aenv_gateway::Registration;
use aenv_node::{Config, DaemonKind, Node};
use anyhow::Result;

/// The agent that guests boot into, as a static binary.
static AGENT: &[u8] = include_bytes!(env!("AENV_GUEST_AGENT"));

#[derive(clap::Args)]
pub(crate) struct ServeArgs {
    /// The address of the API and the proxy [default: listen_addr, or 127.0.0.1:8000]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// Replace the node that runs in this home, keeping its sandboxes and its socket
    #[arg(long)]
    takeover: bool,
    /// Return once the node serves, and leave it running with this standard error as its log
    #[arg(long)]
    detach: bool,
    /// This is the process that is left running
    #[arg(long, hide = true)]
    detached: bool,
    /// Run in this home, on the configured back ends, and apart from any cluster or repository
    #[arg(long, hide = true, value_name = "HOME")]
    throwaway: Option<PathBuf>,
}

pub(super) fn run(args: &ServeArgs, config: Config) -> Result<ExitCode> {
    if args.detach && !args.detached {
        return detach();
    }
    aenv_heap::limit_spare();
    let config = args.throwaway.iter().fold(config, |config, home| config.throwaway(home));
    super::process::run(serve(args, config)).map(|()| ExitCode::SUCCESS)
}

async fn serve(args: &ServeArgs, config: Config) -> Result<()> {
    let registration =
        config.etcd_membership().map(|it| Registration::new(it.etcd, it.advertise_url, it.cluster_key));
    let registration = registration.transpose()?.map(Arc::new);
    let (listen, is_awaited) = (args.listen.unwrap_or(config.listen_addr()), args.detached);
    let registering = registration.clone();
    let node = Node::new(config, AGENT, daemon).takeover(args.takeover).companion(async move |address| {
        if is_awaited {
            // Whoever waited may have given up.
            let _ = say!("{address}");
        }
        if let Some(registration) = registering {
            registration.run(address).await;
        }
    });
    node.serve(listen).await?;
    if let Some(registration) = registration {
        registration.retire().await;
    }
    Ok(())
}

/// Runs this same command as a process of its own, and returns once that serves, or has failed.
fn detach() -> Result<ExitCode> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).arg("--detached").process_group(0);
    let mut node = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    if node.stdout.take().is_some_and(|mut said| said.read_exact(&mut [0]).is_ok()) {
        return Ok(ExitCode::SUCCESS);
    }
    // It has said why.
    Ok(node.wait().map(|_| ExitCode::FAILURE)?)
}

fn daemon(kind: DaemonKind, dir: &Path) -> Command {
    // After an upgrade has replaced the file, only the kernel's link leads to this release.
    let program =
        env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(|| "/proc/self/exe".into());
    let mut command = Command::new(program);
    let name = match kind {
        DaemonKind::Block => "block-daemon",
        DaemonKind::Front => "front",
        DaemonKind::UblkTrial => "ublk-trial",
    };
    command.arg(name).arg(dir).env_remove("AENV_API_KEY").env_remove("AENV_CONFIG_PATH");
    command.env_remove("AENV_CLUSTER_KEY").env_remove("AENV_SANDBOX_ACCESS_TOKEN_HASH_SEED");
    command.env_remove("NOTIFY_SOCKET");
    command
}
