//! Starting: whatever can be checked is checked before a running node is disturbed, and no
//! VM, device or layer is touched before the journal's lock is held.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_deps::Deps;
use aenv_front::{Dir, Front};
use aenv_fs::{unless_missing, write_durably};
use aenv_journal::{FsDisk, OpenError, Options, Retention};
use aenv_statemachine::{HostCommand, Machine, Policy};
use aenv_vmm::{BOOT_ARGUMENTS, Confinement, Host};
use rustix::process::{Resource, Rlimit};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};
use tokio_util::task::TaskTracker;

use super::{
    Cause, Node, Running,
    dispatch::Executors,
    front::{self, FrontError},
    markers, systemd,
};
use crate::{
    DaemonKind,
    api::{Membership, Parts},
    base::{Builder, Recipe},
    blocking,
    build::Builds,
    engine::{Engine, RecoverError, now},
    executor::{Block, Boot, Executor, Frontends, import_modules, kernel_recipe},
    history::History,
    home::Home,
    mobility::{Courier, Mobility},
    secrets::{Secrets, SharedSeed, open_keyring},
    storage::{self, Storage},
    takeover::{self, TakeoverListener},
};

/// A node that was just killed holds its lock until the kernel has torn it down.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
const LOCK_RETRY: Duration = Duration::from_millis(5);

impl Node {
    pub(super) async fn start(self, address: SocketAddr) -> Result<Running, Cause> {
        check_host()?;
        let settings = &self.config.settings;
        let deps = Deps::open(&self.config.deps)?;
        let initramfs = deps.initramfs(self.agent)?;
        let home = Home::create(&self.config.home).map_err(unwritable(&self.config.home))?;
        let made_modules = deps.modules_layer();
        if made_modules.is_none() {
            tracing::warn!("guests have no kernel modules: run `aenv setup`, and restart the node");
        }
        let host = Host::probe(&settings.vmm, &settings.firecracker, home.vmms(), made_modules.is_some())?;
        let vmm = &host.preferred;
        let frontends = Frontends::prove(&settings.block, vmm.kind, home.root(), self.daemons).await?;
        let has_two_cores = std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1);
        let vcpus = settings.machine.vcpu_count.unwrap_or(if vmm.kvm && has_two_cores { 2 } else { 1 });
        let machine = Machine { vcpus, memory_mib: settings.machine.mem_size_mib };
        let words = [&vmm.stamp.kind, &vmm.stamp.version, &vmm.stamp.cpu, BOOT_ARGUMENTS].concat();
        let ingredients = [&initramfs, words.as_bytes()];
        let recipe = Recipe::new(deps.base_layer(), machine, &ingredients)
            .map_err(|cause| Cause::Read { path: deps.base_layer(), cause })?;
        let gauge = settings.gauge();
        let confinement = Confinement::open(&settings.confinement, home.root(), &home.run(), &host, gauge)?;
        let keys = open_keyring(&home.secrets(), &self.config.api_keys)?;
        let (fronting, domains) = front::settings(settings, &keys, confinement.gauge.clone())?;
        let (seed, courier) = (SharedSeed::of(settings), Courier::new(settings)?);

        let timeout = Duration::from_secs(settings.envd.init_timeout_secs.into());
        let modules = made_modules.as_ref().map(|_| home.run().join("modules"));
        let kernel = deps.kernel();
        let saved = kernel_recipe(&initramfs, [&kernel].into_iter().chain(&made_modules))
            .map_err(|cause| Cause::Read { path: kernel.clone(), cause })?;
        let boot = Boot {
            kernel,
            initramfs: home.run().join("initramfs"),
            modules,
            recipe: settings.machine.preboot.then_some(saved),
            timeout,
        };
        let prepare = async |access: Option<_>| -> Result<Block, Cause> {
            // Writing only a changed one lets a node restart on a full disk, where it is needed to kill.
            if std::fs::read(&boot.initramfs).ok().as_ref() != Some(&initramfs) {
                let trial = boot.initramfs.with_extension("trial");
                unless_missing(std::fs::remove_file(&trial)).map_err(unwritable(&trial))?;
                // During a rehearsal the running node still boots guests from its own.
                let path = if access.is_some() { &boot.initramfs } else { &trial };
                write_durably(path, &initramfs, 0o644).map_err(unwritable(path))?;
            }
            if let Some((made, kept)) = made_modules.as_ref().zip(boot.modules.as_ref()) {
                import_modules(made, kept).map_err(unwritable(kept))?;
            }
            Ok(Block::attach(home.block(), self.daemons, frontends, access).await?)
        };
        let dir = Dir::create(&home.front()).map_err(unwritable(&home.front()))?;
        let mut inherited = None;
        if self.takeover {
            // A rehearsal: if it fails, the running node has not been told to go.
            prepare(None).await?;
            Storage::check_settings(&home, settings)?;
            seed.as_ref().map_or(Ok(()), |seed| seed.check_takeover(&home.secrets()))?;
            inherited = self.take_over(&home, address).await?;
        }
        let mut engine = self.recover(&home).await?;
        let membership = Membership::open(settings, &mut engine);
        let (port, dir) =
            blocking(move || (inherited.map_or_else(|| front::port(&dir, address), Ok), dir)).await;
        let port = port.map_err(|cause| Cause::Listen { address, cause })?;
        let address = port.local_addr().unwrap_or(address);
        // The node's own sandboxes end at start, and no client has their tokens.
        let has_tokens = engine.state().sandboxes().any(|it| it.owner.is_client());
        seed.map_or(Ok(()), |seed| seed.adopt(&home.secrets(), has_tokens))?;
        let is_empty =
            engine.state().sandboxes().next().is_none() && engine.state().snapshots().next().is_none();
        let secrets = Arc::new(Secrets::open(&home.secrets(), keys, is_empty)?);
        let accelerator = if vmm.kvm { "kvm" } else { "emulated" };
        let (kind, Frontends { disks, memory }) = (vmm.kind, frontends);
        let backends = format!("vmm={kind:?} accelerator={accelerator} disks={disks:?} memory={memory:?}");
        tracing::info!("backends: {}", backends.to_lowercase());

        let block = prepare(Some(settings.access(&home))).await?;
        let command = move |dir: &Path| (self.daemons)(DaemonKind::Front, dir);
        let front = blocking(move || Front::start(dir, port, fronting, command)).await;
        let front = Arc::new(front.map_err(FrontError::Start)?);
        let (driver, engine) = engine.into_driver();
        let executor = Executor::new(
            home.clone(),
            (host, confinement),
            (block, front.clone()),
            boot,
            secrets.clone(),
            engine.clone(),
            settings,
        );
        let executor = Arc::new(executor);
        let storage = Storage::open(&home, settings, engine.clone(), executor.clone(), secrets.clone())?;
        let builds =
            Builds::open(&home, settings, engine.clone(), executor.clone(), storage.clone(), secrets.clone());
        let builds = builds.map_err(unwritable(&home.builds()))?;
        let mobility =
            Mobility::new(engine.clone(), executor.clone(), storage.snapshots.clone(), &secrets, courier);
        executor.watch_memory().map_err(Cause::Runtime)?;
        let adopted = executor.adopt().await?;
        let ((tasks, owed), background) = (mpsc::unbounded_channel(), TaskTracker::new());
        let executors = Executors {
            sandboxes: executor.clone(),
            storage: storage.clone(),
            builds: builds.clone(),
            moves: mobility.clone(),
            background: background.clone(),
        };
        tokio::spawn(executors.run(engine.clone(), owed));
        storage.layers.glance_at_disk();
        driver.start(tasks).map_err(Cause::Runtime)?;
        if let Err(error) = markers::import(&home, &engine).await {
            tracing::warn!(%error, "cannot journal whether this node is draining, and which templates are public");
        }
        if membership.is_none() {
            // Nobody could tell it to stop draining.
            engine.report(HostCommand::SetDraining { draining: false });
        } else if engine.state().is_draining() {
            tracing::warn!("this node is draining, and starts no sandbox");
        }

        executor.keep_pools();
        let builder =
            Builder { recipe, home: home.clone(), engine: engine.clone(), executor: executor.clone() };
        let (readiness, ready) = watch::channel(builder.readiness());
        let mut chores = JoinSet::new();
        chores.spawn(builder.run(readiness));
        chores.spawn(executor.clone().supervise_block_daemon());
        chores.spawn(executor.clone().watch_incidents());
        chores.spawn(executor.clone().collect_kernels());
        let door = TakeoverListener::open(&home).map_err(unwritable(&home.run()))?;
        let listener = front.dir.listen().map_err(unwritable(&home.front()))?;
        chores.spawn(front.supervise());
        tracing::info!(adopted, "listening on http://{address}");
        chores.spawn(storage.snapshots.clone().keep_surveying());
        let (settings, history) = (Arc::new(settings.clone()), Arc::new(History::new(&home)));
        chores.spawn(storage.layers.clone().watch_disk(settings.clone()));
        let parts = Arc::new(Parts {
            history,
            home,
            settings,
            machine,
            engine,
            executor,
            storage,
            builds,
            secrets,
            ready,
            membership,
            mobility,
        });
        Ok(Running { parts, address, domains, listener, door, chores, background })
    }

    async fn take_over(&self, home: &Home, address: SocketAddr) -> Result<Option<TcpListener>, Cause> {
        // The address is either the running node's, or must be ours before that node is told to go.
        let own = match front::bind(address) {
            Err(cause) if cause.kind() != io::ErrorKind::AddrInUse => {
                return Err(Cause::Listen { address, cause });
            }
            own => own.ok(),
        };
        systemd::claim_service();
        let home = home.clone();
        let inherited = blocking(move || takeover::take(&home)).await.map_err(Cause::Takeover)?;
        let Some(inherited) = inherited.filter(|_| own.is_none()) else { return Ok(own) };
        if inherited.local_addr().ok() != Some(address) {
            tracing::warn!("{address} is in use, so this node keeps the address of the one it replaces");
        }
        Ok(Some(inherited))
    }

    async fn recover<C>(&self, home: &Home) -> Result<Engine<C, FsDisk>, Cause> {
        let settings = &self.config.settings;
        let (journal, limits) = (&settings.journal, &settings.orchestrator);
        let policy = Policy {
            max_sandboxes: limits.max_sandboxes,
            max_memory_mib: limits.max_memory_mib,
            reserved_disk_mib: limits.reserved_disk_mib(home),
            idle_sleep: Some(limits.idle_sleep_secs).filter(|it| *it > 0).map(aenv_statemachine::Seconds),
            long_stretch: Some(storage::LONG),
            shares_repository: settings.shares_repository(),
            builds: settings.build.policy(),
        };
        let retention = journal
            .archive_max_mib
            .map_or(Retention::Everything, |mib| Retention::Bytes(u64::from(mib) << 20));
        let options = Options { retention, ..Options::default() };
        let deadline = Instant::now() + LOCK_PATIENCE;
        loop {
            match Engine::recover(
                FsDisk::new(home.journal()),
                options,
                journal.checkpoint_records as usize,
                policy,
                now(),
            ) {
                Err(RecoverError::Journal(OpenError::Locked)) if Instant::now() < deadline => {
                    tokio::time::sleep(LOCK_RETRY).await;
                }
                Err(RecoverError::Journal(OpenError::Locked)) => {
                    return Err(Cause::AlreadyRunning(self.config.home.clone()));
                }
                recovered => return Ok(recovered?),
            }
        }
    }
}

fn unwritable(path: &Path) -> impl FnOnce(io::Error) -> Cause {
    move |cause| Cause::Write { path: path.into(), cause }
}

fn check_host() -> Result<(), Cause> {
    if !rustix::process::geteuid().is_root() {
        return Err(Cause::NotRoot);
    }
    if let Some(missing) =
        ["/dev/fuse", "/dev/net/tun"].into_iter().find(|device| !Path::new(device).exists())
    {
        return Err(Cause::NoDevice(missing));
    }
    // When memory runs out a VM should go, and not the node, whose end in a container is that of all.
    // This needs a capability that a node can do without.
    let _ = std::fs::write("/proc/self/oom_score_adj", "-900");
    // Each sandbox takes a few descriptors, and the usual soft limit is 1024.
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .map_err(|errno| Cause::Runtime(errno.into()))
}
