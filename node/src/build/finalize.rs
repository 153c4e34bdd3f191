//! From a build's last disks to its template: the start command, the wait, and the snapshot.

use std::time::Instant;

use aenv_statemachine::{BuildId, Order, Product};

use super::{
    BuildError, Builds, log::Log, plan::Plan, scope::Scope, startup::Startup, steps::Builder, vm::BuildVm,
};
use crate::secrets::Environment;

const MIB: u64 = 1 << 20;

pub(super) async fn run(
    builder: Builder<'_>,
    build: BuildId,
    order: &Order,
    plan: &Plan,
    began: Instant,
) -> Result<Product, BuildError> {
    let Builder { builds, log, mut vm, mut scope, is_used, .. } = builder;
    scope.args.clear();
    if let Some(mib) = order.free_disk_mib {
        let free = vm.guest(&scope).await?.envd.free_disk_bytes().await?;
        if let missing @ 1.. = (u64::from(mib) * MIB).saturating_sub(free) {
            // The filesystem takes some of the new room for itself.
            vm.save_disks(&scope).await?;
            vm.grow((missing + missing / 16).next_multiple_of(128 * MIB) + 128 * MIB).await?;
        } else if is_used {
            vm.halt().await?;
        }
    } else if is_used {
        // A template is the same whether or not its steps were cached, so their processes must go.
        vm.halt().await?;
    }

    let guest = vm.guest(&scope).await?;
    if !plan.unmodified {
        let (name, id) = (&order.name, uuid::Uuid::parse_str(&build.to_string()).unwrap_or_default());
        let written =
            guest.envd.write_text("/.e2b", format!("ENV_ID={name}\nTEMPLATE_ID={name}\nBUILD_ID={id}\n"));
        written.await.map_err(BuildError::guest("write /.e2b"))?;
    }
    let (startup, env) = (Startup::new(plan, &scope), scope.env.clone());
    Template { vm, scope, env, startup }.save(builds, build, log, began).await
}

/// A template's disks and settings, before its start command has run.
pub(super) struct Template<'a> {
    pub(super) vm: BuildVm<'a>,
    pub(super) scope: Scope,
    /// The variables of its sandboxes.
    pub(super) env: Environment,
    pub(super) startup: Startup,
}

impl Template<'_> {
    /// Starts it, and gives the build's result once it is ready.
    pub(super) async fn save(
        self,
        builds: &Builds,
        build: BuildId,
        log: &Log,
        began: Instant,
    ) -> Result<Product, BuildError> {
        let Self { mut vm, scope, env, startup } = self;
        if startup.has_commands() {
            // What they write is then the top layer of each disk and no other, which a resize leaves out.
            vm.save_disks(&scope).await?;
        }
        startup.run(vm.guest(&scope).await?, builds.settings.ready_timeout_secs, log).await?;

        log.info("Saving the template");
        let snapshot = vm.save_guest(&scope).await?;
        let startup = serde_json::to_string(&startup).expect("strings and numbers are JSON");
        let product =
            Product::new(snapshot, vm.context(&scope), builds.secrets.seal_template(env, Some(startup)));
        let names = Vec::from_iter(builds.engine.state().build(build).iter().flat_map(|it| it.order.names()));
        builds.storage.snapshots.adopt_holders(names).await;
        // Clients stop reading the log soon after they see the build ready.
        log.info(format!("Built in {:.1} s", began.elapsed().as_secs_f32()));
        Ok(product)
    }
}
