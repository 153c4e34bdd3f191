//! Which VMMs this host has, which one new guests get, and which saved guests it can run.

use std::{
    collections::BTreeSet,
    env, fs, io,
    path::{Path, PathBuf},
    process::Command,
};

use aenv_fs::write_durably;
use aenv_protocol::cluster::Platform;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Kind, qemu::EMULATED_CPU};
use crate::settings::{AcceleratorChoice, FirecrackerSettings, VmmChoice, VmmSettings};

pub(crate) const FIRECRACKER: &str = "firecracker";
const QEMU_KVM: &str = "qemu-kvm";
const QEMU_EMULATED: &str = "qemu-emulated";
/// Ends the kind of a QEMU guest that has a balloon. QEMU restores a guest only into the devices
/// that it was saved with.
const WITH_BALLOON: &str = "-balloon";
/// In the kind of a guest that has the disk of its kernel's modules.
const WITH_MODULES: &str = "-modules";
/// Before this, diff snapshots of guests above 3 GiB were corrupt.
const OLDEST_FIRECRACKER: (u32, u32) = (1, 15);

#[derive(Debug, thiserror::Error)]
pub enum HostError {
    #[error("cannot open /dev/kvm ({0}): load the kvm module, or set [vmm] accelerator = \"emulated\"")]
    NoKvm(io::Error),
    #[error(
        "Firecracker needs KVM, which this host lacks or [vmm] accelerator turns off: set [vmm] kind = \"qemu\""
    )]
    FirecrackerNeedsKvm,
    #[error(
        "no Firecracker: run `aenv setup --firecracker`, put it on PATH, or set [firecracker] binary_path"
    )]
    NoFirecracker,
    #[error("no qemu-system-x86_64 on PATH: install qemu-system-x86")]
    NoQemu,
    #[error("cannot use {}: {cause}", binary.display())]
    Unusable { binary: PathBuf, cause: io::Error },
    #[error("Firecracker {0} is too old: use 1.15 or later")]
    OldFirecracker(String),
    #[error("Firecracker is {0}, and not the one in [firecracker] version: run `aenv setup`")]
    OtherFirecracker(String),
}

/// What runs a guest, and so where that guest can be restored once it is saved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    /// The VMM, its accelerator and its optional devices, such as `qemu-kvm-balloon`.
    pub kind: String,
    pub version: String,
    /// The processor that the guest sees.
    pub cpu: String,
}

impl Stamp {
    pub fn has_modules(&self) -> bool {
        self.kind.contains(WITH_MODULES)
    }

    /// As much of a stamp as [`Host::restorer`] goes by.
    pub fn platform(&self) -> Platform {
        let Self { kind, version, cpu } = self;
        Platform(match series(version).filter(|_| !kind.starts_with(FIRECRACKER)) {
            Some((major, minor)) => format!("{kind}/{major}.{minor}/{cpu}"),
            None => format!("{kind}/{version}/{cpu}"),
        })
    }
}

/// A VMM that can be run here.
#[derive(Clone, Debug)]
pub struct Installed {
    pub kind: Kind,
    pub kvm: bool,
    /// What the guests that it saves are marked with.
    pub stamp: Stamp,
    pub(crate) binary: PathBuf,
}

impl Installed {
    /// Whether a process of the one will do for the other, before it has been given any device.
    pub fn is_same_program(&self, other: &Self) -> bool {
        (self.kind, self.kvm, &self.binary) == (other.kind, other.kvm, &other.binary)
    }

    /// Whether QEMU is to have a balloon. Firecracker finds its devices in the saved state.
    pub(crate) fn has_balloon(&self) -> bool {
        self.stamp.kind.ends_with(WITH_BALLOON)
    }

    fn with_balloon(mut self) -> Self {
        self.stamp.kind += WITH_BALLOON;
        self
    }

    /// The balloon stays last in the kind.
    fn with_modules(mut self) -> Self {
        let place = self.stamp.kind.strip_suffix(WITH_BALLOON).unwrap_or(&self.stamp.kind).len();
        self.stamp.kind.insert_str(place, WITH_MODULES);
        self
    }
}

pub struct Host {
    /// What guests boot in. A saved guest goes back into the VMM that saved it.
    pub preferred: Installed,
    /// Its binary and version.
    pub(crate) qemu: Option<(PathBuf, String)>,
    /// The processor's model, if KVM may be used.
    pub(crate) kvm_cpu: Option<String>,
    kept: PathBuf,
}

/// What there is to run guests with. Looking changes nothing.
pub struct Found {
    /// The processor's model, if KVM may be used.
    pub kvm_cpu: Option<String>,
    /// Its binary and version.
    pub qemu: Option<(PathBuf, String)>,
    /// The same, if new guests are to get it.
    pub firecracker: Option<(PathBuf, String)>,
}

impl Found {
    /// Fails if there is nothing that the settings allow.
    pub fn on_this_host(settings: &VmmSettings, wanted: &FirecrackerSettings) -> Result<Self, HostError> {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let open_kvm = || fs::File::options().read(true).write(true).open("/dev/kvm");
        let kvm = match settings.accelerator {
            AcceleratorChoice::Emulated => false,
            AcceleratorChoice::Kvm => open_kvm().map(|_| true).map_err(HostError::NoKvm)?,
            // A /dev/kvm without either flag is PVM, which may need a guest kernel of its own.
            AcceleratorChoice::Auto => has_virtualisation(&cpuinfo) && open_kvm().is_ok(),
        };
        let kvm_cpu =
            kvm.then(|| ["vendor_id", "cpu family", "model"].map(|name| cpu_field(&cpuinfo, name)).join(" "));
        let firecracker = match (settings.kind, wanted.binary(), kvm) {
            (VmmChoice::Firecracker, _, false) => return Err(HostError::FirecrackerNeedsKvm),
            (VmmChoice::Firecracker, None, _) => return Err(HostError::NoFirecracker),
            (VmmChoice::Firecracker | VmmChoice::Auto, binary, true) => binary,
            _ => None,
        };
        let with_version = |binary: PathBuf| version(&binary).map(|found| (binary, found));
        let (qemu, firecracker) =
            (on_path("qemu-system-x86_64").map(with_version), firecracker.map(with_version));
        match (qemu.transpose()?, firecracker.transpose()?) {
            (_, Some((_, release))) if series(&release) < Some(OLDEST_FIRECRACKER) => {
                Err(HostError::OldFirecracker(release))
            }
            (_, Some((_, release))) if !wanted.accepts(&release) => Err(HostError::OtherFirecracker(release)),
            (None, None) => Err(HostError::NoQemu),
            (qemu, firecracker) => Ok(Self { kvm_cpu, qemu, firecracker }),
        }
    }
}

/// Whether `/proc/cpuinfo` shows VT-x or AMD-V.
pub fn has_virtualisation(cpuinfo: &str) -> bool {
    cpu_field(cpuinfo, "flags").split(' ').any(|flag| ["vmx", "svm"].contains(&flag))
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
            return Ok(Self { preferred: qemu_on(&qemu, None), qemu: Some(qemu), kvm_cpu: None, kept });
        }
        let Found { kvm_cpu, qemu, firecracker } = Found::on_this_host(settings, firecracker)?;
        let preferred = match firecracker.zip(kvm_cpu.as_ref()) {
            Some((firecracker, cpu)) => kept_firecracker(&kept, &keep(&firecracker, &kept)?, cpu),
            _ => qemu_on(qemu.as_ref().ok_or(HostError::NoQemu)?, kvm_cpu.as_deref()).with_balloon(),
        };
        let preferred = if has_modules { preferred.with_modules() } else { preferred };
        Ok(Self { preferred, qemu, kvm_cpu, kept })
    }

    /// Whether there are no guests at all.
    #[cfg(feature = "simulated")]
    pub fn is_simulated(&self) -> bool {
        self.preferred.binary.as_os_str().is_empty()
    }

    /// The VMM that can restore a guest saved under `saved`.
    pub fn restorer(&self, saved: &Stamp) -> Option<Installed> {
        if saved.has_modules() {
            let without = Stamp { kind: saved.kind.replace(WITH_MODULES, ""), ..saved.clone() };
            return self.restorer(&without).map(Installed::with_modules);
        }
        if let Some(kind @ (QEMU_EMULATED | QEMU_KVM)) = saved.kind.strip_suffix(WITH_BALLOON) {
            let without = Stamp { kind: kind.into(), ..saved.clone() };
            return self.restorer(&without).map(Installed::with_balloon);
        }
        let kvm_cpu = self.kvm_cpu.as_deref().filter(|cpu| *cpu == saved.cpu);
        // The `microvm` machine has no versions, so only QEMU's own patch releases are interchangeable.
        let qemu = self.qemu.as_ref().filter(|(_, version)| series(version) == series(&saved.version));
        match saved.kind.as_str() {
            QEMU_EMULATED if saved.cpu == EMULATED_CPU => Some(qemu_on(qemu?, None)),
            QEMU_KVM => Some(qemu_on(qemu?, Some(kvm_cpu?))),
            FIRECRACKER => {
                Some(kept_firecracker(&self.kept, &saved.version, kvm_cpu?)).filter(|it| it.binary.exists())
            }
            _ => None,
        }
    }

    /// The [`Stamp::platform`] of every stamp that has a [`Host::restorer`].
    pub fn platforms(&self) -> Vec<Platform> {
        let kvm_cpu = self.kvm_cpu.as_deref();
        let qemus = self.qemu.iter().flat_map(|qemu| [qemu_on(qemu, None), qemu_on(qemu, kvm_cpu)]);
        let qemus = qemus.flat_map(|qemu| [qemu.clone().with_balloon(), qemu]);
        let firecrackers = fs::read_dir(&self.kept).into_iter().flatten().filter_map(|kept| {
            Some(kept_firecracker(&self.kept, kept.ok()?.file_name().to_str()?, kvm_cpu?))
        });
        let usable = qemus
            .chain(firecrackers)
            .flat_map(|it| [it.clone().with_modules(), it])
            .filter(|it| self.restorer(&it.stamp).is_some());
        let names = BTreeSet::from_iter(usable.map(|it| it.stamp.platform().0));
        names.into_iter().map(Platform).collect()
    }
}

fn qemu_on((binary, version): &(PathBuf, String), kvm_cpu: Option<&str>) -> Installed {
    let (kind, cpu) = kvm_cpu.map_or((QEMU_EMULATED, EMULATED_CPU), |cpu| (QEMU_KVM, cpu));
    let stamp = Stamp { kind: kind.into(), version: version.clone(), cpu: cpu.into() };
    Installed { kind: Kind::Qemu, kvm: kvm_cpu.is_some(), stamp, binary: binary.clone() }
}

fn kept_firecracker(kept: &Path, version: &str, cpu: &str) -> Installed {
    let stamp = Stamp { kind: FIRECRACKER.into(), version: version.into(), cpu: cpu.into() };
    Installed { kind: Kind::Firecracker, kvm: true, stamp, binary: kept.join(version).join(FIRECRACKER) }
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

pub(crate) fn version(binary: &Path) -> Result<String, HostError> {
    let parse = |output: std::process::Output| {
        let text = String::from_utf8_lossy(&output.stdout);
        let mut words = text.split_whitespace().map(|word| word.trim_start_matches('v'));
        let version = words.find(|word| series(word).is_some()).map(str::to_owned);
        version.ok_or_else(|| io::Error::other("it prints no version"))
    };
    let output = Command::new(binary).arg("--version").output();
    output.and_then(parse).map_err(|cause| HostError::Unusable { binary: binary.into(), cause })
}

/// The major and minor numbers of a version.
fn series(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

pub fn cpu_field<'a>(cpuinfo: &'a str, name: &str) -> &'a str {
    let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
}

/// Without links, which a confined VMM could not follow.
pub(crate) fn on_path(name: &str) -> Option<PathBuf> {
    let found =
        env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(name)).find(|path| path.is_file())?;
    found.canonicalize().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saved_guest_runs_only_on_its_own_vmm_series_and_processor() {
        let qemu = (PathBuf::from("qemu"), "7.2.19".to_owned());
        let kept = tempfile::tempdir().unwrap();
        fs::create_dir(kept.path().join("1.15.0+aa")).unwrap();
        fs::write(kept.path().join("1.15.0+aa/firecracker"), "").unwrap();
        let preferred = qemu_on(&qemu, Some("amd"));
        let host =
            Host { preferred, qemu: Some(qemu), kvm_cpu: Some("amd".into()), kept: kept.path().into() };
        for (kind, version, cpu, runs) in [
            (QEMU_EMULATED, "7.2.1", EMULATED_CPU, true),
            (QEMU_KVM, "7.2.19", "amd", true),
            ("qemu-emulated-balloon", "7.2.1", EMULATED_CPU, true),
            ("qemu-kvm-balloon", "7.2.19", "amd", true),
            ("qemu-kvm-balloon", "7.2.19", "intel", false),
            ("qemu-kvm-modules-balloon", "7.2.19", "amd", true),
            ("firecracker-modules", "1.15.0+aa", "amd", true),
            ("firecracker-modules", "1.15.0+bb", "amd", false),
            ("firecracker-balloon", "1.15.0+aa", "amd", false),
            (QEMU_KVM, "8.0.0", "amd", false),
            (QEMU_KVM, "7.2.19", "intel", false),
            (FIRECRACKER, "1.15.0+aa", "amd", true),
            (FIRECRACKER, "1.16.0+bb", "amd", false),
            ("another", "7.2.19", "amd", false),
        ] {
            let saved = Stamp { kind: kind.into(), version: version.into(), cpu: cpu.into() };
            assert_eq!(host.platforms().contains(&saved.platform()), runs, "{saved:?}");
            // Later captures are stamped by the restorer, so a guest keeps its devices for good.
            let restored_as = host.restorer(&saved).map(|restorer| restorer.stamp.kind);
            assert_eq!(restored_as.as_deref(), runs.then_some(kind), "{saved:?}");
        }
    }
}
