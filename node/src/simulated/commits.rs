//! The node's group commit by itself: the engine on its thread, with no API above it.

use std::{io, path::Path};

use aenv_journal::{FsDisk, Options};
use aenv_statemachine::{
    Actor, Disk, Effect, Image, Machine, Owner, Policy, SandboxCommand, SandboxEffect, SandboxId, Seconds,
    Source, Spec,
};
use tokio::sync::mpsc;

use crate::{
    config::Settings,
    engine::{Engine, Handle, now},
    secrets::new_id,
};

/// An engine with the default settings, whose sandboxes start at once.
#[derive(Clone)]
pub struct Commits(Handle);

impl Commits {
    /// Opens the journal in `dir`. Needs a Tokio runtime.
    pub fn open(dir: &Path) -> io::Result<Self> {
        let checkpoint_records = Settings::default().journal.checkpoint_records as usize;
        let engine = Engine::recover(
            FsDisk::new(dir),
            Options::default(),
            checkpoint_records,
            Policy::default(),
            now(),
        );
        let (driver, engine) = engine.map_err(io::Error::other)?.into_driver();
        let (effects, mut owed) = mpsc::unbounded_channel();
        driver.start(effects)?;
        let executor = engine.clone();
        tokio::spawn(async move {
            while let Some((task, effect)) = owed.recv().await {
                let report = match effect {
                    Effect::Sandbox(SandboxEffect::Launch(it)) => {
                        Ok(SandboxCommand::Launched { sandbox: it.sandbox, vm: it.vm })
                    }
                    _ => Err("this engine has no other executors"),
                };
                executor.spawn(task, std::future::ready(report));
            }
        });
        Ok(Self(engine))
    }

    /// Makes a running sandbox, for commands to be about.
    pub async fn create(&self, ttl: Seconds) -> io::Result<SandboxId> {
        let disks = vec![Disk { bytes: super::DISK_BYTES, layers: Vec::new() }];
        let image = Image { machine: Machine { vcpus: 2, memory_mib: 1024 }, disks, memory: None };
        let (sandbox, source, spec) = (new_id(), Source::Image(image), Spec::default());
        self.submit(
            Actor::Node,
            SandboxCommand::Create {
                sandbox,
                op: new_id(),
                owner: Owner::Client,
                source,
                spec,
                ttl,
                key: None,
            },
        )
        .await?;
        Ok(sandbox)
    }

    /// Returns once the command's outcome is durable, as for a request to the API.
    pub async fn submit(&self, actor: Actor, command: SandboxCommand) -> io::Result<()> {
        self.0.submit(actor, command).await.map(drop).map_err(io::Error::other)
    }

    /// Ends the engine.
    pub async fn finish(self) {
        self.0.finish().await;
    }
}
