//! Which VMM new guests get on this host, and which saved guests it can run.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use aenv_fs::write_durably;
use aenv_protocol::platform::{Mismatch, Platform, Processor};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::{
    Found, HostError, Installed, Kind, KvmCpu, Stamp,
    cpu_template::CpuTemplate,
    features, found,
    qemu::EMULATED_CPU,
    settings::{FirecrackerSettings, VmmSettings},
    stamp::{PREBOOTED, WITH_BALLOON, WITH_MODULES},
};

pub(crate) const FIRECRACKER: &str = "firecracker";
const QEMU_KVM: &str = "qemu-kvm";
const QEMU_EMULATED: &str = "qemu-emulated";

/// Why a host cannot restore a guest.
#[derive(Clone, Debug, thiserror::Error)]
#[error("it was saved by {} {} on {}, and {why}", saved.kind, saved.version, model(saved))]
pub struct Incompatible {
    saved: Stamp,
    why: String,
}

impl Incompatible {
    pub fn new(saved: &Stamp, why: impl Into<String>) -> Self {
        Self { saved: saved.clone(), why: why.into() }
    }
}

fn model(stamp: &Stamp) -> &str {
    stamp.cpu.split(',').next().unwrap_or_default()
}

pub struct Host {
    /// What guests boot in, as the node found it. A saved guest goes back into the kind of VMM that saved it.
    pub preferred: Installed,
    pub(crate) qemu: Option<PathBuf>,
    /// A package manager replaces QEMU under a running node.
    qemu_version: Mutex<(Option<FileId>, String)>,
    /// If KVM may be used.
    pub(crate) kvm_cpu: Option<KvmCpu>,
    kept: PathBuf,
    /// The versions of Firecracker that are there.
    kept_versions: Vec<String>,
    /// With the version of QEMU that they are for.
    platforms: Mutex<Option<(String, Vec<Platform>)>>,
}

/// An inode and its time of change.
type FileId = (u64, i64, i64);

fn file_id(path: &Path) -> Option<FileId> {
    path.metadata().ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec()))
}

impl Host {
    /// `has_modules` is whether guests that boot get the disk of their kernel's modules. Copies of
    /// Firecracker go in `kept`.
    pub fn probe(
        settings: &VmmSettings,
        firecracker: &FirecrackerSettings,
        kept: PathBuf,
        has_modules: bool,
    ) -> Result<Self, HostError> {
        #[cfg(feature = "simulated")]
        if settings.simulated {
            let qemu = (PathBuf::new(), "0.0.simulated".into());
            return Ok(Self::new(qemu_on(&qemu, None), Some(qemu), None, kept));
        }
        let Found { kvm_cpu, qemu, firecracker, passed_over, cpu_template } =
            Found::on_this_host(settings, firecracker)?;
        passed_over.inspect(|why| tracing::warn!("guests run in QEMU. {why}"));
        let preferred = match firecracker.zip(kvm_cpu.as_ref()) {
            Some((firecracker, cpu)) => booting(&kept, &keep(&firecracker, &kept)?, cpu, cpu_template),
            _ => qemu_on(qemu.as_ref().ok_or(HostError::NoQemu)?, kvm_cpu.as_ref()),
        };
        Ok(Self::new(preferred.with_devices(has_modules, true), qemu, kvm_cpu, kept))
    }

    fn new(
        preferred: Installed,
        qemu: Option<(PathBuf, String)>,
        kvm: Option<KvmCpu>,
        kept: PathBuf,
    ) -> Self {
        let (qemu, version) = qemu.unzip();
        let qemu_version = Mutex::new((qemu.as_deref().and_then(file_id), version.unwrap_or_default()));
        let entries = fs::read_dir(&kept).into_iter().flatten().flatten();
        let whole = entries.filter(|it| it.path().join(FIRECRACKER).exists());
        let kept_versions = whole.filter_map(|it| it.file_name().into_string().ok()).collect();
        Self { preferred, qemu, qemu_version, kvm_cpu: kvm, kept, kept_versions, platforms: Mutex::default() }
    }

    /// Whether there are no guests at all.
    #[cfg(feature = "simulated")]
    pub fn is_simulated(&self) -> bool {
        self.preferred.binary.as_os_str().is_empty()
    }

    /// QEMU's binary, and the version that it has now.
    fn current_qemu(&self) -> Option<(PathBuf, String)> {
        let binary = self.qemu.clone()?;
        let (file, mut known) = (file_id(&binary), self.qemu_version.lock());
        // Halfway through an upgrade it may not run, and is asked again the next time.
        if file != known.0
            && let Ok(version) = found::version(&binary)
        {
            *known = (file, version);
        }
        Some((binary, known.1.clone()))
    }

    /// What a guest that boots now gets.
    pub fn booter(&self) -> Installed {
        let mut booter = self.preferred.clone();
        if let Some((_, version)) = self.current_qemu().filter(|_| booter.kind == Kind::Qemu) {
            booter.stamp.version = version;
        }
        booter
    }

    /// The VMM of a kind that names no devices, stamped with all that it can restore. Only Firecracker
    /// has several versions.
    fn offer(&self, kind: &str, version: &str) -> Option<Installed> {
        match kind {
            QEMU_EMULATED => Some(qemu_on(&self.current_qemu()?, None)),
            QEMU_KVM => Some(qemu_on(&self.current_qemu()?, Some(self.kvm_cpu.as_ref()?))),
            FIRECRACKER if self.kept_versions.iter().any(|it| it == version) => {
                let cpu = self.kvm_cpu.as_ref()?;
                let processor = Processor {
                    features: Some(cpu.features & !cpu.lost_by(version)),
                    template: self.preferred.cpu_template.as_ref().map(|it| &*it.hash),
                    ..cpu.processor()
                };
                Some(kept_firecracker(&self.kept, version, processor))
            }
            _ => None,
        }
    }

    /// The VMM that can restore a guest saved under `saved`, with the stamp that the guest has from then on.
    pub fn restorer(&self, saved: &Stamp) -> Result<Installed, Incompatible> {
        let bare = saved.kind.replace(WITH_MODULES, "").replace(PREBOOTED, "").replace(WITH_BALLOON, "");
        let lacking = || Incompatible::new(saved, "this host cannot run that VMM");
        let offer = self.offer(&bare, &saved.version).ok_or_else(lacking)?;
        let mut offer = offer.with_devices(saved.has_modules(), saved.kind.ends_with(WITH_BALLOON));
        if let Err(mismatch) = offer.stamp.platform().check(&saved.platform().0) {
            return Err(Incompatible::new(saved, self.explain(mismatch, &offer)));
        }
        // QEMU shows a restored guest all that the host has. Firecracker shows it what it had.
        if let Some(cpu) = self.kvm_cpu.as_ref().filter(|_| offer.kind == Kind::Firecracker) {
            let had = Processor::parse(&saved.cpu).unwrap_or_default();
            // One of the first release has nothing that its Firecracker loses, or its own start would have faulted.
            let features = had.features.or(Some(cpu.features & !cpu.lost_by(&saved.version)));
            offer.stamp.cpu = Processor { features, template: had.template, ..cpu.processor() }.to_string();
        }
        Ok(if saved.is_prebooted() { offer.prebooted() } else { offer })
    }

    fn explain(&self, mismatch: Mismatch, offer: &Installed) -> String {
        let is_lost = |lacking| self.kvm_cpu.as_ref().is_some_and(|cpu| lacking & !cpu.features == 0);
        match mismatch {
            Mismatch::Vmm => format!("this host has {} {}", offer.stamp.kind, offer.stamp.version),
            Mismatch::Model => {
                format!("this host has {}, and no CPU template in common", model(&offer.stamp))
            }
            Mismatch::Kernel((major, minor)) => format!("needs a host with Linux {major}.{minor} or later"),
            Mismatch::Features(lacking) if !is_lost(lacking) => {
                format!("this host gives guests no {}", features::names(lacking))
            }
            Mismatch::Features(_) => "that release does not save CET, which this host gives guests".into(),
        }
    }

    /// One of these passes [`Platform::check`] exactly for the stamps that have a [`Host::restorer`].
    pub fn platforms(&self) -> Vec<Platform> {
        let (qemu, mut known) = (self.current_qemu().unwrap_or_default().1, self.platforms.lock());
        known.take_if(|(version, _)| *version != qemu);
        known.get_or_insert_with(|| (qemu, self.list_platforms())).1.clone()
    }

    fn list_platforms(&self) -> Vec<Platform> {
        let firecrackers = self.kept_versions.iter().map(|version| (FIRECRACKER, &**version));
        let vmms = [(QEMU_EMULATED, ""), (QEMU_KVM, "")].into_iter().chain(firecrackers);
        let offers = vmms.filter_map(|(kind, version)| self.offer(kind, version)).flat_map(|offer| {
            let devices = [(false, false), (false, true), (true, false), (true, true)];
            devices.map(|(modules, balloon)| offer.clone().with_devices(modules, balloon))
        });
        BTreeSet::from_iter(offers.map(|it| it.stamp.platform().0)).into_iter().map(Platform).collect()
    }
}

fn qemu_on((binary, version): &(PathBuf, String), kvm_cpu: Option<&KvmCpu>) -> Installed {
    let (kind, cpu) = match kvm_cpu {
        Some(cpu) => (QEMU_KVM, cpu.processor().to_string()),
        None => (QEMU_EMULATED, EMULATED_CPU.into()),
    };
    let stamp = Stamp { kind: kind.into(), version: version.clone(), cpu };
    Installed { kind: Kind::Qemu, kvm: kvm_cpu.is_some(), stamp, binary: binary.clone(), cpu_template: None }
}

fn kept_firecracker(kept: &Path, version: &str, processor: Processor) -> Installed {
    let stamp = Stamp { kind: FIRECRACKER.into(), version: version.into(), cpu: processor.to_string() };
    let binary = kept.join(version).join(FIRECRACKER);
    Installed { kind: Kind::Firecracker, kvm: true, stamp, binary, cpu_template: None }
}

/// The Firecracker that guests boot in.
fn booting(kept: &Path, version: &str, cpu: &KvmCpu, cpu_template: Option<Arc<CpuTemplate>>) -> Installed {
    let (template, hidden) = cpu_template.as_ref().map(|it| (&*it.hash, it.hidden)).unzip();
    let never_shown = features::named(&["waitpkg"]);
    let features = Some(cpu.features & !hidden.unwrap_or(0) & !never_shown);
    let installed = kept_firecracker(kept, version, Processor { features, template, ..cpu.processor() });
    Installed { cpu_template, ..installed }
}

/// Copies Firecracker into the home, since its snapshot format changes with most releases.
/// Returns the version that names the copy.
fn keep((binary, release): &(PathBuf, String), kept: &Path) -> Result<String, HostError> {
    let copy = || {
        let contents = fs::read(binary)?;
        let version = format!("{release}+{}", hex::encode(&Sha256::digest(&contents)[..6]));
        let dir = kept.join(&version);
        if !dir.join(FIRECRACKER).exists() {
            fs::create_dir_all(&dir)?;
            write_durably(&dir.join(FIRECRACKER), &contents, 0o755)?;
            aenv_fs::sync(kept)?;
        }
        Ok(version)
    };
    copy().map_err(|cause| HostError::Unusable { binary: binary.into(), cause })
}

#[cfg(test)]
mod tests;
