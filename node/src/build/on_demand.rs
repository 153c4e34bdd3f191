//! Templates that the node makes because a create needs them: of an image, of a template at another size, or of
//! one whose memory cannot run here.
//!
//! They are built, listed and shared as any other. Their names follow from what went into them, so
//! the name is the cache. The reducer drops them with their source, or after `keep_secs`.

use aenv_statemachine::{IMAGE_PREFIX, Machine, Product, RESIZED_PREFIX, Snapshot, SnapshotName, VmmStamp};
use sha2::{Digest, Sha256};

use super::{
    Attempt, BuildError, finalize,
    scope::Scope,
    startup::Startup,
    vm::{BuildVm, Disks},
};
use crate::secrets::Secrets;

const LONGEST_HINT: usize = 60;

/// What such a template is made of.
#[derive(Clone)]
pub(crate) enum Basis {
    Image(String),
    Template(Box<Snapshot>),
}

impl Basis {
    /// `vmm` is what this node will save it under.
    pub(crate) fn name(&self, vmm: &VmmStamp, machine: Machine) -> SnapshotName {
        let name = match self {
            Self::Image(image) => {
                let called = image.rsplit('/').next().unwrap_or_default();
                format!("{IMAGE_PREFIX}{}-{}", hint(called), hash(image, 16))
            }
            Self::Template(source) => {
                let called = source.name.as_ref().map_or("snapshot", |it| &it.name);
                format!("{RESIZED_PREFIX}{}-{}", hint(called), contents(source))
            }
        };
        // Nodes that share a repository may be unable to restore each other's guests.
        let platform = hash(&serde_json::json!(vmm).to_string(), 4);
        SnapshotName { name, tag: format!("{}cpu-{}mb-{platform}", machine.vcpus, machine.memory_mib) }
    }
}

/// Enough of `text` for a person to know it by, as a part of a name.
fn hint(text: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    text.chars().take(LONGEST_HINT).map(plain).collect()
}

fn hash(text: &str, bytes: usize) -> String {
    hex::encode(&Sha256::digest(text)[..bytes])
}

/// The same for all tags of a build.
pub(super) fn contents(snapshot: &Snapshot) -> String {
    snapshot.build.map_or_else(|| snapshot.id.to_string(), |build| build.to_string())
}

/// A snapshot's disks, and what brings a guest that boots from them to where the snapshot is.
#[derive(Clone)]
pub(crate) struct Resize {
    pub(super) source: Snapshot,
    disks: Disks,
    startup: Startup,
}

impl Resize {
    /// The error says why the snapshot starts only from its memory.
    pub(crate) fn new(source: Snapshot, secrets: &Secrets) -> Result<Self, String> {
        let startup = Self::startup_of(&source, secrets)?;
        let disks = Disks::saved(startup.disks_before(source.image.disks.clone()), None);
        Ok(Self { source, disks, startup })
    }

    /// Fails as [`Resize::new`] would.
    pub(crate) fn check(source: &Snapshot, secrets: &Secrets) -> Result<(), String> {
        Self::startup_of(source, secrets).map(drop)
    }

    fn startup_of(source: &Snapshot, secrets: &Secrets) -> Result<Startup, String> {
        match Startup::of(source, secrets)? {
            Some(startup) => Ok(startup),
            None if source.build.is_some() => {
                Err("the release that built it did not keep its start command: build it again".into())
            }
            None if source.image.memory.is_some() && source.owner.is_client() => {
                Err("its running processes would be lost: take the snapshot with memory: false".into())
            }
            None => Ok(Startup::default()),
        }
    }

    pub(super) async fn run(&self, attempt: Attempt<'_>) -> Result<Product, BuildError> {
        let (Self { source, disks, startup }, Attempt { builds, log, .. }) = (self.clone(), attempt);
        let shown = source.name.as_ref().map_or(source.id.to_string(), ToString::to_string);
        let why =
            if source.image.machine == attempt.order.machine { "for this host" } else { "at another size" };
        log.info(format!("FROM the template {shown}, {why}"));
        let context = source.context.as_deref().cloned().unwrap_or_default();
        let (user, workdir) = (context.user.clone(), context.workdir.clone());
        let scope = Scope { user, workdir, ..Scope::default() };
        let env = builds.secrets.variables_of(&source)?;
        let mut vm = BuildVm::new(attempt, disks, context);
        // What boots from an offline sandbox's disks must not get out meanwhile.
        vm.network = source.network;
        log.enter("finalize");
        finalize::Template { vm, scope, env, startup }.save().await
    }
}
