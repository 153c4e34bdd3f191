//! From a build's last disks to its template: the start command, the wait, and the snapshot.

use std::time::Instant;

use aenv_statemachine::{Actor, BuildId, Command, Order, Product};

use super::{
    BuildError, log::Log, plan::Plan, scope::Scope, startup::Startup, steps::Builder, workshop::Workshop,
};
use crate::{
    api::Api,
    secrets::{Environment, new_id},
};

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
    let (startup, env) = (Startup::new(plan, &scope), scope.env.clone());
    Template { shop, scope, env, startup }.save(api, build, log, began).await
}

/// A template's disks and settings, before its start command has run.
pub(super) struct Template<'a> {
    pub(super) shop: Workshop<'a>,
    pub(super) scope: Scope,
    /// The variables of its sandboxes.
    pub(super) env: Environment,
    pub(super) startup: Startup,
}

impl Template<'_> {
    /// Starts it, and makes it the build's result once it is ready.
    pub(super) async fn save(
        self,
        api: &Api,
        build: BuildId,
        log: &Log,
        began: Instant,
    ) -> Result<(), BuildError> {
        let Self { mut shop, scope, env, startup } = self;
        if startup.has_commands() {
            // What they write is then the top layer of each disk and no other, which a resize leaves out.
            shop.save_disks(&scope).await?;
        }
        startup.run(shop.guest(&scope).await?, api.settings.build.ready_timeout_secs, log).await?;

        log.info("Saving the template");
        let snapshot = shop.save_guest(&scope).await?;
        let startup = serde_json::to_string(&startup).expect("strings and numbers are JSON");
        let product =
            Product::new(snapshot, shop.context(&scope), api.secrets.seal_template(env, Some(startup)));
        let names = Vec::from_iter(api.engine.state().build(build).iter().flat_map(|it| it.order.names()));
        api.storage.adopt_holders(names).await;
        // Clients stop reading the log soon after they see the build ready.
        log.info(format!("Built in {:.1} s", began.elapsed().as_secs_f32()));
        api.engine.submit(Actor::Node, Command::FinishBuild { build, seed: new_id(), product }).await?;
        Ok(())
    }
}
