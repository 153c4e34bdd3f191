//! From a build's last disks to its template: the start command, the wait, and the snapshot.

use std::time::{Duration, Instant};

use aenv_statemachine::{Actor, BuildId, Command, Order, Product};
use tokio::time::{sleep, timeout};

use super::{
    BuildError,
    guest::{Guest, follow},
    log::Log,
    plan::{Plan, Ready},
    scope::Scope,
    steps::Builder,
};
use crate::{executor::envd::Happening, secrets::new_id};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);
const MIB: u64 = 1 << 20;

pub(super) async fn run(
    builder: Builder<'_>,
    build: BuildId,
    order: &Order,
    plan: &Plan,
    began: Instant,
) -> Result<(), BuildError> {
    let Builder { api, log, mut shop, mut scope, is_used, .. } = builder;
    scope.args.clear();
    if let Some(mib) = order.free_disk_mib {
        let free = shop.guest(&scope).await?.envd.free_disk_bytes().await?;
        if let missing @ 1.. = (u64::from(mib) * MIB).saturating_sub(free) {
            // The filesystem takes some of the new room for itself.
            shop.save_disks(&scope).await?;
            shop.grow((missing + missing / 16).next_multiple_of(128 * MIB) + 128 * MIB).await?;
        } else if is_used {
            shop.halt().await?;
        }
    } else if is_used {
        // A template is the same whether or not its steps were cached, so their processes must go.
        shop.halt().await?;
    }

    let guest = shop.guest(&scope).await?;
    if !plan.unmodified {
        let (name, id) = (&order.name, uuid::Uuid::parse_str(&build.to_string()).unwrap_or_default());
        let written =
            guest.envd.write_text("/.e2b", format!("ENV_ID={name}\nTEMPLATE_ID={name}\nBUILD_ID={id}\n"));
        written.await.map_err(BuildError::guest("write /.e2b"))?;
    }
    start_and_wait(guest, &scope, plan, api.settings.build.ready_timeout_secs, log).await?;

    log.info("Saving the template");
    let snapshot = shop.save_guest(&scope).await?;
    let product = Product::new(snapshot, shop.context(&scope), api.secrets.seal(&scope.env));
    // Clients stop reading the log soon after they see the build ready.
    log.info(format!("Built in {:.1} s", began.elapsed().as_secs_f32()));
    api.engine.submit(Actor::Node, Command::FinishBuild { build, seed: new_id(), product }).await?;
    Ok(())
}

async fn start_and_wait(
    guest: &mut Guest,
    scope: &Scope,
    plan: &Plan,
    seconds: u32,
    log: &Log,
) -> Result<(), BuildError> {
    let failed = |cause: String| BuildError::Command {
        command: plan.start.iter().map(|script| script.shown()).collect(),
        cause,
    };
    let mut running = None;
    if let Some(script) = &plan.start {
        log.info(format!("Starting: {}", script.shown()));
        let started = guest.envd.start(scope.program(script, None)).await;
        let started = running.insert(started.map_err(|error| failed(error.to_string()))?);
        if !matches!(started.next().await.map_err(|error| failed(error.to_string()))?, Happening::Started) {
            return Err(failed("the guest did not announce it".into()));
        }
    }
    // A start command may end well, and leave a daemon behind.
    let failure = async {
        if let Some(running) = running
            && let Err(cause) = follow(running, |line| log.output(line)).await
        {
            return failed(cause);
        }
        std::future::pending().await
    };
    let mut last = "the first check has not ended".to_owned();
    let waiting =
        timeout(Duration::from_secs(seconds.into()), wait(guest, scope, &plan.ready, log, &mut last));
    let waited = tokio::select! {
        biased;
        error = failure => return Err(error),
        waited = waiting => waited,
    };
    waited.unwrap_or(Err(BuildError::NotReady { seconds, last }))
}

/// Leaves in `last` why the latest check failed.
async fn wait(
    guest: &mut Guest,
    scope: &Scope,
    ready: &Ready,
    log: &Log,
    last: &mut String,
) -> Result<(), BuildError> {
    match ready {
        Ready::Now => {}
        Ready::After { seconds } => log.info(format!("Waiting {seconds} s, since there is no ready command")),
        Ready::Command(script) => log.info(format!("Waiting until this succeeds: {}", script.shown())),
        Ready::Port { port, .. } => log.info(format!("Waiting for port {port}")),
    }
    let mut pause = FIRST_RETRY;
    loop {
        *last = match *ready {
            Ready::Now => return Ok(()),
            Ready::After { seconds } => {
                sleep(Duration::from_secs(seconds)).await;
                return Ok(());
            }
            Ready::Command(ref script) => {
                let running = guest.envd.start(scope.program(script, None)).await?;
                let mut said = String::new();
                match follow(running, |line| said = format!(", after {line:?}")).await {
                    Ok(()) => return Ok(()),
                    Err(how) => format!("the ready command ended with {how}{said}"),
                }
            }
            Ready::Port { port, udp_too } if is_listening(guest, port, udp_too).await? => return Ok(()),
            Ready::Port { port, .. } => format!("nothing listens on port {port}"),
        };
        sleep(pause).await;
        pause = SLOWEST_RETRY.min(pause * 2);
    }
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
