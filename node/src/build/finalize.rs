//! From a build's last disks to its template: the start command, the wait, and the snapshot.

use std::time::Instant;

use aenv_statemachine::{Actor, BuildId, Command, Order, Product};

use super::{BuildError, plan::Plan, startup::Startup, steps::Builder};
use crate::secrets::new_id;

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
    Startup::new(plan, &scope).run(guest, api.settings.build.ready_timeout_secs, log).await?;

    log.info("Saving the template");
    let snapshot = shop.save_guest(&scope).await?;
    let product = Product::new(snapshot, shop.context(&scope), api.secrets.seal(&scope.env));
    // Clients stop reading the log soon after they see the build ready.
    log.info(format!("Built in {:.1} s", began.elapsed().as_secs_f32()));
    api.engine.submit(Actor::Node, Command::FinishBuild { build, seed: new_id(), product }).await?;
    Ok(())
}
