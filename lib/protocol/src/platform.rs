//! Which saved guests a node can restore. The node and the scheduler both go by [`Platform::check`].

use std::fmt;

use serde::{Deserialize, Serialize};

/// `KIND/VERSION/PROCESSOR`: what a saved guest needs, or what a node offers. See [`Processor`] for the last.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Platform(pub String);

/// Why a guest cannot be restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    Vmm,
    Model,
    /// The guest needs this series of Linux, or a later one.
    Kernel(Series),
    /// The guest may be using these.
    Features(u128),
}

/// The major and minor numbers of a version.
pub type Series = (u32, u32);

pub fn series(version: &str) -> Option<Series> {
    let mut numbers = version.split(['.', '-', '+']).map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

/// A processor as a guest sees it, written as in `AuthenticAMD 25 1,linux=6.12,features=1ff`.
///
/// An emulated one has only a model, as has one that the first release stamped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Processor<'a> {
    /// On KVM: the vendor, the family and the model.
    pub model: &'a str,
    /// The host's kernel, whose KVM defines what the saved registers mean.
    pub linux: Option<Series>,
    /// A bit for each feature in the table of `aenv_vmm`.
    pub features: Option<u128>,
    /// Roughly the rate of the time stamp counter. Most processors can scale theirs, so it rules nothing out,
    /// but a restore at another rate is one that may fail.
    pub tsc_mhz: Option<u32>,
    /// The hash of a CPU template, which makes a vendor's models look alike.
    pub template: Option<&'a str>,
}

impl<'a> Processor<'a> {
    /// `None` if a newer release has said more of it than this one can check.
    pub fn parse(text: &'a str) -> Option<Self> {
        let mut parts = text.split(',');
        let mut processor = Self { model: parts.next()?, ..Self::default() };
        for part in parts {
            match part.split_once('=') {
                Some(("linux", value)) => processor.linux = Some(series(value)?),
                Some(("features", value)) => processor.features = Some(u128::from_str_radix(value, 16).ok()?),
                Some(("tsc", value)) => processor.tsc_mhz = Some(value.parse().ok()?),
                Some(("template", value)) => processor.template = Some(value),
                _ => return None,
            }
        }
        Some(processor)
    }

    fn check(&self, saved: &Self) -> Result<(), Mismatch> {
        let vendor = |it: &Self| it.model.split(' ').next();
        let looks_alike =
            saved.template.is_some() && (saved.template, vendor(saved)) == (self.template, vendor(self));
        let lacking = saved.features.unwrap_or(0) & !self.features.unwrap_or(0);
        match saved.linux {
            _ if saved.model != self.model && !looks_alike => Err(Mismatch::Model),
            Some(needed) if saved.linux > self.linux => Err(Mismatch::Kernel(needed)),
            _ if lacking != 0 => Err(Mismatch::Features(lacking)),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Processor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.model)?;
        self.linux.map_or(Ok(()), |(major, minor)| write!(f, ",linux={major}.{minor}"))?;
        self.features.map_or(Ok(()), |features| write!(f, ",features={features:x}"))?;
        self.tsc_mhz.map_or(Ok(()), |mhz| write!(f, ",tsc={mhz}"))?;
        self.template.map_or(Ok(()), |template| write!(f, ",template={template}"))
    }
}

impl Platform {
    /// Patch releases of QEMU are interchangeable. Firecracker's version names one binary.
    pub fn new(kind: &str, version: &str, processor: &str) -> Self {
        Self(match series(version).filter(|_| is_qemu(kind)) {
            Some((major, minor)) => format!("{kind}/{major}.{minor}/{processor}"),
            None => format!("{kind}/{version}/{processor}"),
        })
    }

    /// Whether a node that offers this can restore a guest that was `saved` on that platform.
    pub fn check(&self, saved: &str) -> Result<(), Mismatch> {
        if self.0 == saved {
            return Ok(());
        }
        let ((kind, version, processor), saved) = parts(&self.0).zip(parts(saved)).ok_or(Mismatch::Vmm)?;
        // QEMU reads the state of its earlier releases, and not of later ones.
        let is_successor = || is_qemu(kind) && series(saved.1).is_some_and(|it| Some(it) <= series(version));
        if kind != saved.0 || !(version == saved.1 || is_successor()) {
            return Err(Mismatch::Vmm);
        }
        let (offered, needed) =
            Processor::parse(processor).zip(Processor::parse(saved.2)).ok_or(Mismatch::Model)?;
        offered.check(&needed)
    }
}

fn parts(platform: &str) -> Option<(&str, &str, &str)> {
    let (kind, rest) = platform.split_once('/')?;
    rest.split_once('/').map(|(version, processor)| (kind, version, processor))
}

fn is_qemu(kind: &str) -> bool {
    kind.starts_with("qemu")
}

#[cfg(test)]
mod tests {
    use super::{Mismatch::*, *};

    #[test]
    fn qemu_restores_its_earlier_releases_and_firecracker_only_itself() {
        let check = |kind, offered, saved| {
            Platform::new(kind, offered, "cpu").check(&Platform::new(kind, saved, "cpu").0)
        };
        assert_eq!(check("qemu-kvm", "10.0.2", "7.2.22"), Ok(()));
        assert_eq!(check("qemu-kvm", "7.2.1", "7.2.22"), Ok(()));
        assert_eq!(check("qemu-kvm", "7.2.22", "10.0.2"), Err(Vmm));
        assert_eq!(check("firecracker", "1.16.1+aa", "1.16.1+aa"), Ok(()));
        assert_eq!(check("firecracker", "1.16.1+aa", "1.16.1+bb"), Err(Vmm));
        assert_eq!(check("firecracker", "1.17.0+aa", "1.16.1+aa"), Err(Vmm));
        assert_eq!(Platform("qemu-kvm/7.2/cpu".into()).check("qemu-kvm-balloon/7.2/cpu"), Err(Vmm));
    }

    #[test]
    fn guest_needs_its_features_a_kernel_as_new_and_its_model_or_its_template() {
        let host = "Intel 6 85,linux=6.12,features=7,tsc=2500,template=aa";
        assert_eq!(Processor::parse(host).unwrap().to_string(), host);
        for (saved, expected) in [
            ("Intel 6 85", Ok(())),
            ("Intel 6 106", Err(Model)),
            ("Intel 6 85,linux=6.8,features=3", Ok(())),
            ("Intel 6 85,linux=6.12,features=3,tsc=3100", Ok(())),
            ("Intel 6 85,linux=6.18,features=3", Err(Kernel((6, 18)))),
            ("Intel 6 85,linux=6.12,features=1b", Err(Features(0x18))),
            ("Intel 6 106,linux=6.12,features=3", Err(Model)),
            ("Intel 6 106,linux=6.12,features=3,template=aa", Ok(())),
            ("Intel 6 106,linux=6.12,features=b,template=aa", Err(Features(8))),
            ("Intel 6 106,linux=6.12,features=3,template=bb", Err(Model)),
            ("Intel 6 85,linux=6.12,features=3,template=bb", Ok(())),
            ("AMD 25 1,linux=6.12,features=3,template=aa", Err(Model)),
            ("Intel 6 85,linux=6.12,features=3,microcode=9", Err(Model)),
        ] {
            let platform = |processor| Platform::new("firecracker", "1.16.1+aa", processor);
            assert_eq!(platform(host).check(&platform(saved).0), expected, "{saved}");
        }
    }

    #[test]
    fn node_of_the_first_release_is_offered_no_stamp_that_it_cannot_read() {
        let released = Platform::new("qemu-kvm", "7.2.1", "Intel 6 85");
        assert!(released.check("qemu-kvm/7.2/Intel 6 85,linux=6.1,features=0").is_err());
    }
}
