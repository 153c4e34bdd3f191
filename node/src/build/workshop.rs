//! A build's disks as they stand, and the hidden sandbox that runs on them.
//!
//! A guest boots only when a step needs one, so the steps that are cached cost nothing.

use aenv_statemachine::{
    Actor, BuildId, Command, Context, Image, Machine, OnTimeout, Outcome, Refusal, SandboxId, Seconds,
    SnapshotId, Source, Spec,
};

use super::{BuildError, RECIPE, guest::Guest, scope::Scope};
use crate::{
    api::Api,
    engine::{EngineError, Reply},
    executor::envd::Envd,
    secrets::new_id,
    storage::Incoming,
};

/// A sandbox outlives its build's time limit by this much, in case nothing kills it.
const SPARE: u32 = 600;

pub(super) struct Workshop<'a> {
    api: &'a Api,
    build: BuildId,
    machine: Machine,
    /// What the next guest boots from.
    disks: Image,
    /// Holds the layers of `disks` until a sandbox does.
    incoming: Option<Incoming>,
    /// The origin's settings, of which the steps replace the user and the directory.
    context: Context,
    guest: Option<Guest>,
}

impl<'a> Workshop<'a> {
    pub(super) fn new(
        api: &'a Api,
        build: BuildId,
        machine: Machine,
        disks: Image,
        incoming: Option<Incoming>,
        context: Context,
    ) -> Self {
        Self { api, build, machine, disks, incoming, context, guest: None }
    }

    pub(super) fn context(&self, scope: &Scope) -> Context {
        let mut context = self.context.clone();
        (context.user, context.workdir) = (scope.user.clone(), scope.workdir.clone());
        context
    }

    /// The running guest. One that boots here has the scope's user and directory.
    pub(super) async fn guest(&mut self, scope: &Scope) -> Result<&mut Guest, BuildError> {
        let guest = match self.guest.take() {
            Some(guest) => guest,
            None => self.boot(scope).await?,
        };
        Ok(self.guest.insert(guest))
    }

    async fn boot(&mut self, scope: &Scope) -> Result<Guest, BuildError> {
        let (api, sandbox): (_, SandboxId) = (self.api, new_id());
        let mut spec = Spec::default();
        (spec.on_timeout, spec.secure) = (OnTimeout::Kill, true);
        spec.recipe = Some(format!("{RECIPE}{}", self.build));
        spec.context = Some(Box::new(self.context(scope)));
        let source = Source::Image(Image { machine: self.machine, memory: None, ..self.disks.clone() });
        let ttl = Seconds(api.settings.build.timeout_secs.saturating_add(SPARE));
        let create = Command::Create { sandbox, op: new_id(), source, spec, ttl, key: None };
        succeeded(match self.incoming.take() {
            Some(incoming) => incoming.submit(Actor::Node, create).await,
            None if !self
                .disks
                .disks
                .iter()
                .flat_map(|it| &it.layers)
                .all(|it| api.engine.state().needs(*it)) =>
            {
                return Err(BuildError::Sandbox(
                    "what the build began from has been deleted: build again".into(),
                ));
            }
            None => api.engine.submit(Actor::Node, create).await,
        })?;
        let vm = api.engine.state().sandbox(sandbox).and_then(|it| api.executor.vm(it.vm?));
        let vm =
            vm.ok_or_else(|| BuildError::Sandbox("the build's VM ended as soon as it had started".into()))?;
        Ok(Guest { sandbox, envd: Envd::new(vm.clone(), api.secrets.access_token(sandbox)), vm })
    }

    /// Ends the guest. What it wrote since the last snapshot is lost.
    pub(super) async fn halt(&mut self) -> Result<(), BuildError> {
        let Some(Guest { sandbox, .. }) = self.guest.take() else { return Ok(()) };
        match self.api.engine.submit(Actor::Node, Command::Kill { sandbox, op: new_id() }).await {
            Ok(_) | Err(EngineError::Refused(Refusal::NoSandbox(_))) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Goes on from a snapshot's disks. Returns false if it is gone.
    pub(super) async fn switch_to(&mut self, snapshot: SnapshotId) -> Result<bool, BuildError> {
        if !self.take_disks(snapshot) {
            return Ok(false);
        }
        self.incoming = None;
        self.halt().await.map(|()| true)
    }

    fn take_disks(&mut self, snapshot: SnapshotId) -> bool {
        self.api.engine.state().snapshot(snapshot).map(|it| self.disks = it.image.clone()).is_some()
    }

    /// The guest grows its filesystem when it next boots.
    pub(super) async fn grow(&mut self, bytes: u64) -> Result<(), BuildError> {
        self.disks.disks.iter_mut().take(1).for_each(|root| root.bytes += bytes);
        self.halt().await
    }

    /// Saves the guest's disks. It runs on.
    pub(super) async fn save_disks(&mut self, scope: &Scope) -> Result<SnapshotId, BuildError> {
        let sandbox = self.guest(scope).await?.sandbox;
        let snapshot =
            self.save(Command::SnapshotDisk { sandbox, op: new_id(), name: None, key: None }).await?;
        self.take_disks(snapshot);
        Ok(snapshot)
    }

    /// Saves the guest with its memory, and ends it.
    pub(super) async fn save_guest(&mut self, scope: &Scope) -> Result<SnapshotId, BuildError> {
        let api = self.api;
        let guest = self.guest(scope).await?;
        // Dropping the client closes its connection, which every sandbox would otherwise inherit.
        guest.envd = Envd::new(guest.vm.clone(), api.secrets.access_token(guest.sandbox));
        guest.vm.warm().await.map_err(BuildError::guest("prepare the guest for its snapshot"))?;
        let sandbox = guest.sandbox;
        let snapshot = self.save(Command::Snapshot { sandbox, op: new_id(), name: None, key: None }).await?;
        self.halt().await.map(|()| snapshot)
    }

    async fn save(&self, command: Command) -> Result<SnapshotId, BuildError> {
        match succeeded(self.api.engine.submit(Actor::Node, command).await)? {
            Outcome::Snapshot(snapshot, _) => Ok(snapshot),
            other => {
                Err(BuildError::Sandbox(format!("a snapshot had an outcome of another kind: {other:?}")))
            }
        }
    }
}

fn succeeded(reply: Reply) -> Result<Outcome, BuildError> {
    match reply? {
        Outcome::Failed(failure) => Err(BuildError::Sandbox(failure.message)),
        outcome => Ok(outcome),
    }
}
