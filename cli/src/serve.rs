//! `aenv serve`: runs a node.

use std::{
    env,
    io::{self, IsTerminal},
    net::SocketAddr,
    path::Path,
    process::Command,
    sync::Arc,
};

use aenv_gateway::Registration;
use aenv_node::{Config, Node};
use anyhow::Result;

/// The agent that guests boot into, as a static binary.
static AGENT: &[u8] = include_bytes!(env!("AENV_GUEST_AGENT"));

#[derive(clap::Args)]
pub(crate) struct ServeArgs {
    /// The address of the API and the proxy
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8000")]
    listen: SocketAddr,
    /// Replace the node that runs in this home, keeping its sandboxes and its socket
    #[arg(long)]
    takeover: bool,
}

pub(crate) fn run(args: &ServeArgs, config: Config) -> Result<()> {
    prepare_process();
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(serve(args, config));
    // A step that was cut short may be blocked on a VMM.
    runtime.shutdown_background();
    result
}

async fn serve(args: &ServeArgs, config: Config) -> Result<()> {
    let registration =
        config.etcd_membership().map(|it| Registration::new(it.etcd, it.advertise_url, it.cluster_key));
    let node = Node::new(config, AGENT, block_daemon).takeover(args.takeover);
    let Some(registration) = registration.transpose()?.map(Arc::new) else {
        return Ok(node.serve(args.listen).await?);
    };
    let running = registration.clone();
    node.companion(|address| async move { running.run(address).await }).serve(args.listen).await?;
    registration.retire().await;
    Ok(())
}

/// Sets up the log, and makes any panic end the process.
pub(crate) fn prepare_process() {
    // A log that cannot be written, as on a full disk, is no reason to stop.
    let log = tracing_subscriber::fmt().with_writer(io::stderr).log_internal_errors(false);
    log.with_ansi(io::stderr().is_terminal()).with_target(false).init();
    // Half a node would leave operations hanging. A crash loses nothing: the next node replays.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

fn block_daemon(dir: &Path) -> Command {
    // After an upgrade has replaced the file, only the kernel's link leads to this release.
    let program =
        env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(|| "/proc/self/exe".into());
    let mut command = Command::new(program);
    command.arg("block-daemon").arg(dir).env_remove("AENV_API_KEY").env_remove("AENV_CONFIG_PATH");
    command.env_remove("AENV_CLUSTER_KEY").env_remove("AENV_SANDBOX_ACCESS_TOKEN_HASH_SEED");
    command
}
