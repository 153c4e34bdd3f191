//! What a host has, which backends a node would get on it, and how to get the faster ones.
//!
//! Nothing is mounted or started, and nothing stays, so it is safe beside a running node.

mod production;

use std::{fs, path::Path};

use aenv_deps::Deps;
use aenv_network::Outlook;
use aenv_ublkd::Frontend;
use aenv_vmm::{
    Found, Kind, Reading, check_capabilities, describe_cgroups, has_virtualisation,
    settings::{AcceleratorChoice, CgroupChoice, VmmChoice},
};
use serde::Serialize;

use crate::{Config, config::Settings, executor::Frontends};

const OLDEST_KERNEL: (u32, u32) = (5, 12);
/// From here on, FUSE requests outlive the block daemon's server.
const BEST_KERNEL: (u32, u32) = (6, 9);
const UDEV_RULE: &str = "59-aenv-ublk.rules";
const LITTLE_DISK: u64 = 10 << 30;

/// How a part of the host bears on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// As good as it gets.
    Ok,
    /// A node runs, but more slowly or less safely than it could.
    Warning,
    /// A node does not start.
    Problem,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub verdict: Verdict,
    /// What was found, and unless that is fine, what to do.
    pub detail: String,
}

type Judged = (Verdict, String);

fn ok(detail: impl ToString) -> Judged {
    (Verdict::Ok, detail.to_string())
}

fn warning(detail: impl ToString) -> Judged {
    (Verdict::Warning, detail.to_string())
}

fn problem(detail: impl ToString) -> Judged {
    (Verdict::Problem, detail.to_string())
}

/// Looks at this host as a node with this configuration would.
pub fn diagnose(config: &Config) -> Vec<Finding> {
    let (settings, is_root) = (&config.settings, rustix::process::geteuid().is_root());
    let user =
        if is_root { ok("root") } else { problem("a node needs root, and so do these checks: use sudo") };
    let found = Found::on_this_host(&settings.vmm, &settings.firecracker);
    let kind =
        if found.as_ref().is_ok_and(|it| it.firecracker.is_some()) { Kind::Firecracker } else { Kind::Qemu };
    let findings = [
        ("user", user),
        ("kernel", kernel(&rustix::system::uname().release().to_string_lossy())),
        ("accelerator", accelerator(settings, found.as_ref().ok())),
        ("vmm", found.map_or_else(problem, |found| vmm(settings, found))),
        ("disks", disks(settings, kind, &config.home)),
        ("fuse", device("/dev/fuse", "fuse")),
        ("network", device("/dev/net/tun", "tun")),
        ("egress", egress(settings)),
        ("confinement", confinement(settings)),
        ("cgroups", cgroups(settings)),
        ("setup", setup(&config.deps)),
        ("memory", memory(settings)),
        ("home", home(&config.home)),
    ];
    let findings = findings.into_iter().chain(production::checks(Path::new("/")));
    findings.map(|(check, (verdict, detail))| Finding { check, verdict, detail }).collect()
}

fn setup(deps: &Path) -> Judged {
    match Deps::open(deps).map(|deps| deps.modules_layer()) {
        Ok(Some(_)) => ok(deps.display()),
        Ok(None) => warning("guests have no kernel modules: run `aenv setup`"),
        Err(error) => problem(error),
    }
}

fn kernel(release: &str) -> Judged {
    let mut numbers = release.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
    match (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) {
        series if series < OLDEST_KERNEL => problem(format!("Linux {release}: a node needs 5.12 or later")),
        series if series < BEST_KERNEL => warning(format!(
            "Linux {release}: with 6.9 or later, sandboxes outlive a crash of the block daemon's server"
        )),
        _ => ok(format!("Linux {release}")),
    }
}

fn accelerator(settings: &Settings, found: Option<&Found>) -> Judged {
    let can = has_virtualisation(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default());
    let remedy = match found {
        Some(Found { kvm_cpu: Some(_), .. }) => return ok("kvm"),
        _ if settings.vmm.accelerator == AcceleratorChoice::Emulated => "remove [vmm] accelerator",
        _ if !can => "turn on VT-x or AMD-V in the firmware, or nested virtualisation for this machine",
        _ if !Path::new("/dev/kvm").exists() => {
            "load kvm_intel or kvm_amd, or pass /dev/kvm to the container"
        }
        Some(_) => "let this user open /dev/kvm",
        None => return ok("kvm, once there is a VMM"),
    };
    warning(format!("emulated, which is many times slower. For KVM, {remedy}"))
}

fn vmm(settings: &Settings, found: Found) -> Judged {
    let is_firecracker = found.firecracker.is_some();
    let (binary, version) = found.firecracker.or(found.qemu).unwrap_or_default();
    let named =
        format!("{} {version} at {}", if is_firecracker { "firecracker" } else { "qemu" }, binary.display());
    if let Some(why) = found.passed_over {
        return warning(format!("{named}. {why}"));
    }
    if is_firecracker || found.kvm_cpu.is_none() || settings.vmm.kind == VmmChoice::Qemu {
        return ok(named);
    }
    warning(format!("{named}. Firecracker is smaller: run `aenv setup --firecracker`"))
}

fn disks(settings: &Settings, kind: Kind, home: &Path) -> Judged {
    let has_rule = |dir| Path::new(dir).join("udev/rules.d").join(UDEV_RULE).exists();
    let is_probed = Path::new("/run/udev/control").exists() && !["/etc", "/lib"].into_iter().any(has_rule);
    match Frontends::choose(&settings.block, kind, home) {
        Ok((Frontends { disks: Frontend::Ublk, .. }, _)) if is_probed => warning(format!(
            "ublk. udev may parse guests' disks: copy deploy/host/{UDEV_RULE} to /etc/udev/rules.d"
        )),
        Ok((Frontends { disks: Frontend::Ublk, .. }, _)) => ok("ublk"),
        Ok((_, Some(hazard))) => warning(format!("fuse, since {hazard}")),
        Ok(_) if aenv_ublkd::ublk_available() => warning("fuse. For ublk, remove [block] disks"),
        Ok(_) => warning("fuse. For ublk, run `modprobe ublk_drv`, on Linux 6.5 or later"),
        Err(error) => problem(error),
    }
}

fn device(path: &str, module: &str) -> Judged {
    match Path::new(path).exists() {
        true => ok(path),
        false => problem(format!("no {path}: run `modprobe {module}`, or pass it to the container")),
    }
}

fn egress(settings: &Settings) -> Judged {
    match aenv_network::probe(&settings.network) {
        Ok(Outlook::Passes) => ok("a packet passes the host's firewall. `--exercise` also tries replies"),
        Ok(Outlook::NeedsRules(chain)) => {
            ok(format!("packets are dropped until a node adds its two rules to {chain}"))
        }
        Ok(Outlook::NoRoute) => warning("the host has no default route, so sandboxes have no internet"),
        Ok(Outlook::Blocked(cure)) => warning(cure),
        Err(error) => warning(format!("cannot try it: {error}")),
    }
}

fn confinement(settings: &Settings) -> Judged {
    match check_capabilities() {
        _ if !settings.confinement.enabled => warning("VMMs run as root: remove [confinement] enabled"),
        Ok(()) => ok("each VMM gets a user, a root and a seccomp filter of its own"),
        Err(error) => problem(error),
    }
}

fn cgroups(settings: &Settings) -> Judged {
    match (settings.confinement.cgroups, describe_cgroups()) {
        (CgroupChoice::Off, _) => warning("VMMs get none: remove [confinement] cgroups"),
        (_, Ok(version)) => ok(version),
        (CgroupChoice::Auto, Err(error)) => warning(format!("VMMs get none: {error}")),
        (CgroupChoice::Required, Err(error)) => problem(error),
    }
}

fn memory(settings: &Settings) -> Judged {
    let Some(Reading { total, available, reserved, .. }) = settings.gauge().read() else {
        return warning("unknown, so admission cannot go by it");
    };
    let said = format!("{available} of {total} MiB are available, and {reserved} are kept from guests");
    if available > reserved { ok(said) } else { warning(format!("{said}: no sandbox would be admitted")) }
}

fn home(path: &Path) -> Judged {
    let volume = path.ancestors().find_map(|it| rustix::fs::statvfs(it).ok());
    let free = volume.map_or(0, |it| it.f_bavail * it.f_frsize);
    let said = format!("{} has {} GiB free", path.display(), free >> 30);
    if free < LITTLE_DISK { warning(format!("{said}: set home_path to a larger disk")) } else { ok(said) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_compare_as_numbers() {
        let verdicts = ["5.4.0-1", "6.1.0-amd64", "6.12-rc1", "7.0.1"].map(|release| kernel(release).0);
        assert_eq!(verdicts, [Verdict::Problem, Verdict::Warning, Verdict::Ok, Verdict::Ok]);
    }
}
