//! A build's disks as they stand, and the hidden sandbox that runs on them.
//!
//! A guest boots only when a step needs one, so the steps that are cached cost nothing.

use std::{collections::BTreeMap, sync::Arc};

use aenv_protocol::{agent::MAX_DRIVES, templates::INIT_LABEL};
use aenv_statemachine::{Context, Disk, Image, NetworkPolicy, Owner, Seconds, SnapshotId, Source, Spec};

use super::{Attempt, BuildError, Builds, guest::Guest, scope::Scope};
use crate::{
    engine::{EngineError, Hidden},
    executor::envd::Envd,
    storage::Incoming,
};

/// A sandbox outlives its build's time limit by this much, in case nothing kills it.
const SPARE: u32 = 600;

/// Disks, the root first, with whatever keeps their layers until a snapshot does.
#[derive(Clone)]
pub(super) struct Disks {
    pub(super) list: Vec<Disk>,
    incoming: Option<Arc<Incoming>>,
    _flushed: Option<Arc<Hidden>>,
}

impl Disks {
    pub(super) fn incoming(list: Vec<Disk>, incoming: Incoming) -> Self {
        Self { list, incoming: Some(Arc::new(incoming)), _flushed: None }
    }

    pub(super) fn saved(list: Vec<Disk>, flushed: Option<Hidden>) -> Self {
        Self { list, incoming: None, _flushed: flushed.map(Arc::new) }
    }

    pub(super) async fn blank(builds: &Builds) -> Result<Self, BuildError> {
        let (disk, incoming) = builds.storage.layers.blank_disk().await?;
        Ok(Self::incoming(vec![disk], incoming))
    }

    fn exist(&self, builds: &Builds) -> bool {
        let state = builds.engine.state();
        self.incoming.is_some() || self.list.iter().flat_map(|it| &it.layers).all(|it| state.needs(*it))
    }
}

/// A disk that a guest has for its steps, and that is no part of the result.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Attachment {
    /// An earlier stage's root.
    Stage(usize),
    /// A cache mount.
    Cache(String),
    /// Room for the files of bind mounts.
    Scratch,
}

pub(super) struct BuildVm<'a> {
    pub(super) attempt: Attempt<'a>,
    /// What the next guest boots from.
    disks: Disks,
    /// The origin's settings. The scope replaces the user and the directory.
    pub(super) context: Context,
    /// What its guests run under, and so what its result keeps. Only a resize has one.
    pub(super) network: NetworkPolicy,
    guest: Option<Guest>,
    /// What the guest has after `disks`.
    attached: Vec<Attachment>,
    /// The latest snapshot of the guest, with all its disks.
    saved: Option<(SnapshotId, Vec<Disk>)>,
}

impl<'a> BuildVm<'a> {
    pub(super) fn new(attempt: Attempt<'a>, disks: Disks, context: Context) -> Self {
        let network = NetworkPolicy::default();
        Self { attempt, disks, context, network, guest: None, attached: Vec::new(), saved: None }
    }

    pub(super) fn context(&self, scope: &Scope) -> Context {
        let mut context = self.context.clone();
        (context.user, context.workdir) = (scope.user.clone(), scope.workdir.clone());
        context
    }

    /// The running guest. One that boots here is as the template's sandboxes will be.
    pub(super) async fn guest(&mut self, scope: &Scope) -> Result<&mut Guest, BuildError> {
        let guest = match self.guest.take() {
            Some(guest) => guest,
            None => self.boot(self.context(scope), Vec::new()).await?,
        };
        Ok(self.guest.insert(guest))
    }

    /// The running guest, for a step that needs no other disk.
    pub(super) async fn step_guest(&mut self, scope: &Scope) -> Result<&mut Guest, BuildError> {
        if self.guest.is_none() {
            self.boot_for_steps(scope, Vec::new()).await?;
        }
        self.guest(scope).await
    }

    /// Ends the guest, and boots another with these disks too.
    pub(super) async fn boot_for_steps(
        &mut self,
        scope: &Scope,
        attached: Vec<(Attachment, Disks)>,
    ) -> Result<(), BuildError> {
        self.halt().await?;
        let mut context = self.context(scope);
        // As in Docker, steps run without systemd.
        context.labels.remove(INIT_LABEL);
        context.image_layers.resize(self.disks.list.len(), 1);
        // Only a cache's layers are this build's to merge, and to answer for.
        context.image_layers.extend(attached.iter().map(|(attachment, disks)| match attachment {
            Attachment::Stage(_) => disks.list[0].layers.len().try_into().unwrap_or(u32::MAX),
            Attachment::Cache(_) | Attachment::Scratch => 1,
        }));
        let (attached, disks) = attached.into_iter().unzip();
        (self.guest, self.attached) = (Some(self.boot(context, disks).await?), attached);
        Ok(())
    }

    /// Ends a guest that could not become the template.
    pub(super) async fn end_steps(&mut self, scope: &Scope) -> Result<(), BuildError> {
        // Only the user that a guest boots with can have a group of choice.
        let is_fit = self.attached.is_empty()
            && !scope.user().contains(':')
            && !self.context.labels.contains_key(INIT_LABEL);
        if is_fit { Ok(()) } else { self.halt().await }
    }

    /// Ends the guest, and gives up the stage's result.
    pub(super) async fn close(mut self) -> Result<(Disks, Context), BuildError> {
        self.halt().await.map(|()| (self.disks, self.context))
    }

    /// How many disks can be attached.
    pub(super) fn room(&self) -> usize {
        (1 + MAX_DRIVES).saturating_sub(self.disks.list.len())
    }

    pub(super) fn is_running_with(&self, wanted: &[Attachment]) -> bool {
        self.guest.is_some() && wanted.iter().all(|it| self.attached.contains(it))
    }

    /// The index of each attached disk.
    pub(super) fn attached(&self) -> BTreeMap<Attachment, u8> {
        self.attached.iter().cloned().zip((0..).skip(self.disks.list.len())).collect()
    }

    /// The latest snapshot, with the index and the state of an attached disk in it.
    pub(super) fn last_saved(&self, attachment: &Attachment) -> Option<(SnapshotId, usize, Disk)> {
        let (index, (snapshot, disks)) =
            (usize::from(*self.attached().get(attachment)?), self.saved.as_ref()?);
        Some((*snapshot, index, disks.get(index)?.clone()))
    }

    async fn boot(&mut self, context: Context, mut others: Vec<Disks>) -> Result<Guest, BuildError> {
        let Attempt { builds, id, order, .. } = self.attempt;
        let mut disks = self.disks.list.clone();
        disks.extend(others.iter().map(|it| it.list[0].clone()));
        others.push(self.disks.clone());
        if !others.iter().all(|it| it.exist(builds)) {
            return Err(BuildError::Sandbox(
                "what the build began from has been deleted: build again".into(),
            ));
        }
        let spec = Spec { context: Some(Box::new(context)), ..self.network.clone().into() };
        let source = Source::Image(Image { machine: order.machine, memory: None, disks });
        let (hidden, ttl) =
            (Hidden::new(&builds.engine), Seconds(builds.settings.timeout_secs.saturating_add(SPARE)));
        let (sandbox, creating) = (hidden.id, hidden.create(Owner::Build(id), source, spec, ttl));
        // The layers must stay until the journal has answered, even if the build is abandoned.
        tokio::spawn(async move { (creating.await, others).0 })
            .await
            .unwrap_or(Err(EngineError::Stopped.into()))?;
        let vm = builds.engine.state().sandbox(sandbox).and_then(|it| builds.executor.vm(it.vm?));
        let vm =
            vm.ok_or_else(|| BuildError::Sandbox("the build's VM ended as soon as it had started".into()))?;
        Ok(Guest { hidden, envd: Envd::new(vm.clone(), builds.secrets.access_token(sandbox)), vm })
    }

    /// Ends the guest. What it wrote since the last snapshot is lost.
    pub(super) async fn halt(&mut self) -> Result<(), BuildError> {
        self.attached.clear();
        let Some(Guest { hidden, .. }) = self.guest.take() else { return Ok(()) };
        Ok(hidden.kill().await?)
    }

    /// Goes on from a snapshot's disks. Returns false if it is gone.
    pub(super) async fn switch_to(&mut self, snapshot: SnapshotId) -> Result<bool, BuildError> {
        if !self.take_disks(snapshot) {
            return Ok(false);
        }
        self.halt().await.map(|()| true)
    }

    fn take_disks(&mut self, snapshot: SnapshotId) -> bool {
        let state = self.attempt.builds.engine.state();
        let Some(all) = state.snapshot(snapshot).map(|it| it.image.disks.clone()) else { return false };
        drop(state);
        self.disks = Disks::saved(all.iter().take(self.disks.list.len()).cloned().collect(), None);
        self.saved = Some((snapshot, all));
        true
    }

    /// The guest grows its filesystem when it next boots.
    pub(super) async fn grow(&mut self, bytes: u64) -> Result<(), BuildError> {
        self.disks.list.iter_mut().take(1).for_each(|root| root.bytes += bytes);
        self.halt().await
    }

    /// Saves the guest's disks. It runs on.
    pub(super) async fn save_disks(&mut self, scope: &Scope) -> Result<SnapshotId, BuildError> {
        let snapshot = self.guest(scope).await?.hidden.snapshot(None, true).await?;
        self.take_disks(snapshot);
        Ok(snapshot)
    }

    /// Saves the guest with its memory, and ends it.
    pub(super) async fn save_guest(&mut self, scope: &Scope) -> Result<SnapshotId, BuildError> {
        let guest = self.guest(scope).await?;
        // Dropping the client closes its connection, which every sandbox would otherwise inherit.
        guest.envd = guest.envd.another();
        guest.vm.warm().await.map_err(BuildError::guest("prepare the guest for its snapshot"))?;
        let snapshot = guest.hidden.snapshot(None, false).await?;
        self.halt().await.map(|()| snapshot)
    }
}
