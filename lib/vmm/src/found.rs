//! What a host has to run guests with. Looking changes nothing.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use aenv_protocol::platform::{Processor, Series, series};

use crate::{
    cpu_template::{CpuTemplate, CpuTemplateError},
    features,
    settings::{AcceleratorChoice, FirecrackerSettings, VmmChoice, VmmSettings},
};

/// Before this, diff snapshots of guests above 3 GiB were corrupt.
const OLDEST_FIRECRACKER: Series = (1, 15);
/// The first to save `IA32_XSS`. A guest that has CET faults after a restore without it.
const FIRST_FIRECRACKER_FOR_CET: [u32; 3] = [1, 16, 1];

#[derive(Debug, thiserror::Error)]
pub enum HostError {
    #[error("cannot use /dev/kvm ({0}): load the kvm module, or set [vmm] accelerator = \"emulated\"")]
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
    #[error("Firecracker {0} is too old: use 1.16.1 or later")]
    OldFirecracker(String),
    #[error(
        "Firecracker {0} cannot restore guests on this host, whose kernel gives them CET: use 1.16.1 or later, which `aenv setup --firecracker` installs"
    )]
    FirecrackerLosesCet(String),
    #[error("Firecracker is {0}, and not the one in [firecracker] version: run `aenv setup`")]
    OtherFirecracker(String),
    #[error("[firecracker] cpu_template is set, but guests would run in QEMU: remove it, or use Firecracker")]
    TemplateNeedsFirecracker,
    #[error(transparent)]
    CpuTemplate(#[from] CpuTemplateError),
}

/// The processor that KVM gives a guest here.
#[derive(Clone, Debug)]
pub struct KvmCpu {
    pub(crate) model: String,
    pub(crate) linux: Option<Series>,
    pub(crate) features: u128,
    pub(crate) tsc_mhz: Option<u32>,
}

impl KvmCpu {
    fn read(cpuinfo: &str) -> io::Result<Self> {
        Ok(Self {
            model: ["vendor_id", "cpu family", "model"].map(|name| cpu_field(cpuinfo, name)).join(" "),
            linux: series(&rustix::system::uname().release().to_string_lossy()),
            features: features::of_kvm()?,
            tsc_mhz: tsc_mhz(cpuinfo),
        })
    }

    pub(crate) fn processor(&self) -> Processor<'_> {
        let Self { ref model, linux, features, tsc_mhz } = *self;
        Processor { model, linux, features: Some(features), tsc_mhz, ..Processor::default() }
    }

    /// The features of this host that a version of Firecracker would not save.
    pub(crate) fn lost_by(&self, version: &str) -> u128 {
        let numbers = version.split(['.', '-', '+']).map_while(|it| it.parse::<u32>().ok());
        if numbers.lt(FIRST_FIRECRACKER_FOR_CET) { self.features & features::cet() } else { 0 }
    }
}

pub struct Found {
    /// If KVM may be used.
    pub kvm_cpu: Option<KvmCpu>,
    /// Its binary and version.
    pub qemu: Option<(PathBuf, String)>,
    /// The same, if new guests are to get it.
    pub firecracker: Option<(PathBuf, String)>,
    /// Why they are not, if this host has one.
    pub passed_over: Option<HostError>,
    pub(crate) cpu_template: Option<Arc<CpuTemplate>>,
}

impl Found {
    /// Fails if there is nothing that the settings allow.
    pub fn on_this_host(settings: &VmmSettings, wanted: &FirecrackerSettings) -> Result<Self, HostError> {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let kvm_cpu = match settings.accelerator {
            AcceleratorChoice::Emulated => None,
            AcceleratorChoice::Kvm => Some(KvmCpu::read(&cpuinfo).map_err(HostError::NoKvm)?),
            // A /dev/kvm without either flag is PVM, which may need a guest kernel of its own.
            AcceleratorChoice::Auto if !has_virtualisation(&cpuinfo) => None,
            AcceleratorChoice::Auto => KvmCpu::read(&cpuinfo).ok(),
        };
        let firecracker = match (settings.kind, wanted.binary(), &kvm_cpu) {
            (VmmChoice::Firecracker, _, None) => return Err(HostError::FirecrackerNeedsKvm),
            (VmmChoice::Firecracker, None, _) => return Err(HostError::NoFirecracker),
            (VmmChoice::Firecracker | VmmChoice::Auto, binary, Some(_)) => binary,
            _ => None,
        };
        let with_version = |binary: PathBuf| version(&binary).map(|found| (binary, found));
        let qemu = on_path("qemu-system-x86_64").map(with_version).transpose()?;
        let firecracker = firecracker.map(with_version).transpose()?;
        Self { kvm_cpu, qemu, firecracker, passed_over: None, cpu_template: None }.checked(settings, wanted)
    }

    fn checked(mut self, settings: &VmmSettings, wanted: &FirecrackerSettings) -> Result<Self, HostError> {
        if let Some(((_, release), cpu)) = self.firecracker.clone().zip(self.kvm_cpu.as_ref()) {
            if series(&release) < Some(OLDEST_FIRECRACKER) {
                return Err(HostError::OldFirecracker(release));
            }
            if !wanted.accepts(&release) {
                return Err(HostError::OtherFirecracker(release));
            }
            if cpu.lost_by(&release) == 0 {
                let template = wanted.cpu_template.as_ref().map(|it| CpuTemplate::read(it, cpu.features));
                return Ok(Self { cpu_template: template.transpose()?.map(Arc::new), ..self });
            }
            // A new kernel must not keep a node from starting, if it has another VMM.
            let unfit = HostError::FirecrackerLosesCet(release);
            if settings.kind == VmmChoice::Firecracker || self.qemu.is_none() || wanted.cpu_template.is_some()
            {
                return Err(unfit);
            }
            (self.firecracker, self.passed_over) = (None, Some(unfit));
        }
        match (&self.qemu, &wanted.cpu_template) {
            (None, _) => Err(HostError::NoQemu),
            (_, Some(_)) => Err(HostError::TemplateNeedsFirecracker),
            _ => Ok(self),
        }
    }
}

/// Linux reports twice the counter's rate as its BogoMIPS. Each boot measures it a little differently, and
/// processors are sold in steps of 50 MHz.
fn tsc_mhz(cpuinfo: &str) -> Option<u32> {
    let bogomips: u32 = cpu_field(cpuinfo, "bogomips").split('.').next()?.parse().ok()?;
    Some((bogomips + 50) / 100 * 50)
}

/// Whether `/proc/cpuinfo` shows VT-x or AMD-V.
pub fn has_virtualisation(cpuinfo: &str) -> bool {
    cpu_field(cpuinfo, "flags").split(' ').any(|flag| ["vmx", "svm"].contains(&flag))
}

pub fn cpu_field<'a>(cpuinfo: &'a str, name: &str) -> &'a str {
    let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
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
    fn counters_rate_is_the_same_at_each_boot() {
        let rates =
            ["4890.86", "4899.99", "4900.01", "5200.00"].map(|it| tsc_mhz(&format!("bogomips\t: {it}")));
        assert_eq!(rates, [2450, 2450, 2450, 2600].map(Some));
    }

    #[test]
    fn firecracker_that_would_lose_cet_gives_way_to_qemu_or_is_refused() {
        let choose = |kind, release: &str, features| {
            let found = Found {
                kvm_cpu: Some(KvmCpu { model: "cpu".into(), linux: Some((6, 18)), features, tsc_mhz: None }),
                qemu: Some(Default::default()),
                firecracker: Some((PathBuf::new(), release.into())),
                passed_over: None,
                cpu_template: None,
            };
            let found = found.checked(&VmmSettings { kind, ..Default::default() }, &Default::default());
            found.map(|it| (it.firecracker.is_some(), it.passed_over.is_some())).ok()
        };
        let shstk = features::named(&["shstk"]);
        for release in ["1.15.0", "1.15.1", "1.16.0", "1.16.0-dev"] {
            assert_eq!(choose(VmmChoice::Auto, release, shstk), Some((false, true)));
            assert_eq!(choose(VmmChoice::Firecracker, release, shstk), None);
            assert_eq!(choose(VmmChoice::Firecracker, release, !features::cet()), Some((true, false)));
        }
        for release in ["1.16.1", "1.16.10", "1.17.0-dev", "2.0.0"] {
            assert_eq!(choose(VmmChoice::Firecracker, release, shstk), Some((true, false)));
        }
    }
}
