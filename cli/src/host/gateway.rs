//! `aenv gateway` and `aenv scheduler`: many nodes behind one URL.

use std::{net::SocketAddr, path::Path};

use aenv_gateway::{Config, ServeError, serve_gateway, serve_scheduler};
use anyhow::Result;
use clap::Args;
use futures_util::TryFutureExt;

#[derive(Args)]
pub(crate) struct GatewayArgs {
    /// The address of the API and the proxy [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    fleet: Fleet,
    /// A scheduler to ask, in place of one in this process. Repeat it for others to fall back on
    #[arg(long = "scheduler", value_name = "URL", value_delimiter = ',', conflicts_with = "nodes")]
    schedulers: Vec<String>,
}

#[derive(Args)]
pub(crate) struct SchedulerArgs {
    /// The address for gRPC [default: 127.0.0.1:9090]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    fleet: Fleet,
}

#[derive(Args)]
struct Fleet {
    /// A node, in place of the configuration's discovery. Repeat it for each
    #[arg(long = "node", value_name = "URL", value_delimiter = ',')]
    nodes: Vec<String>,
}

impl Fleet {
    fn config(self, file: Option<&Path>) -> Result<Config> {
        let config = Config::load(file)?;
        Ok(if self.nodes.is_empty() { config } else { config.with_nodes(self.nodes) })
    }
}

pub(crate) fn gateway(args: GatewayArgs, file: Option<&Path>) -> Result<()> {
    let mut config = args.fleet.config(file)?;
    if !args.schedulers.is_empty() {
        config = config.with_schedulers(args.schedulers);
    }
    run(serve_gateway(config, args.listen))
}

pub(crate) fn scheduler(args: SchedulerArgs, file: Option<&Path>) -> Result<()> {
    run(serve_scheduler(args.fleet.config(file)?, args.listen))
}

fn run(serving: impl Future<Output = Result<(), ServeError>>) -> Result<()> {
    // Each stream takes two descriptors, and the usual soft limit is 1024.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    let _ = rustix::process::setrlimit(rustix::process::Resource::Nofile, raised);
    super::process::run(serving.err_into())
}
