//! From a build's last disks to its template: the start command, the wait, and the snapshot.

use aenv_statemachine::Product;

use super::{Attempt, BuildError, plan::Plan, scope::Scope, startup::Startup, steps::Builder, vm::BuildVm};
use crate::variables::Variables;

const MIB: u64 = 1 << 20;

pub(super) async fn run(builder: Builder<'_>, plan: &Plan) -> Result<Product, BuildError> {
    let Builder { mut vm, mut scope, is_used, .. } = builder;
    let Attempt { id: build, order, .. } = vm.attempt;
    scope.args.clear();
    let missing = match order.free_disk_mib {
        Some(mib) => {
            (u64::from(mib) * MIB).saturating_sub(vm.guest(&scope).await?.envd.free_disk_bytes().await?)
        }
        None => 0,
    };
    if missing > 0 {
        // The filesystem takes some of the new room for itself.
        vm.save_disks(&scope).await?;
        vm.grow((missing + missing / 16).next_multiple_of(128 * MIB) + 128 * MIB).await?;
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
    let (startup, env) = (Startup::new(plan, &scope), scope.origin.built_upon(scope.env.clone()));
    Template { vm, scope, env, startup }.save().await
}

/// A template's disks and settings, before its start command has run.
pub(super) struct Template<'a> {
    pub(super) vm: BuildVm<'a>,
    pub(super) scope: Scope,
    /// The variables of its sandboxes.
    pub(super) env: Variables,
    pub(super) startup: Startup,
}

impl Template<'_> {
    /// Starts it, and gives the build's result once it is ready.
    pub(super) async fn save(self) -> Result<Product, BuildError> {
        let Self { mut vm, scope, env, startup } = self;
        let Attempt { builds, id: build, log, began, .. } = vm.attempt;
        if startup.has_commands() {
            // What they write is then the top layer of each disk and no other, which a resize leaves out.
            vm.save_disks(&scope).await?;
        }
        startup.run(vm.guest(&scope).await?, builds.settings.ready_timeout_secs, log).await?;

        log.info("Saving the template");
        let snapshot = vm.save_guest(&scope).await?;
        let startup = serde_json::to_string(&startup).expect("strings and numbers are JSON");
        let product = Product::new(snapshot, vm.context(&scope), builds.secrets.seal(env, Some(startup)));
        let names = Vec::from_iter(builds.engine.state().build(build).iter().flat_map(|it| it.order.names()));
        builds.storage.snapshots.adopt_holders(names).await;
        // Clients stop reading the log soon after they see the build ready.
        log.info(format!("Built in {:.1} s", began.elapsed().as_secs_f32()));
        Ok(product)
    }
}
