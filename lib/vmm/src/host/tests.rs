use super::*;

const OLD: &str = "1.15.1+aa";
const NEW: &str = "1.16.1+bb";

/// One with QEMU 8.2 and both Firecrackers. A CPU template hides `hidden`.
fn host(model: &str, linux: (u32, u32), features: &[&str], hidden: &[&str]) -> Host {
    let kept = tempfile::tempdir().unwrap();
    for version in [OLD, NEW] {
        fs::create_dir(kept.path().join(version)).unwrap();
        fs::write(kept.path().join(version).join(FIRECRACKER), "").unwrap();
    }
    let cpu = KvmCpu {
        model: model.into(),
        linux: Some(linux),
        features: features::named(features),
        tsc_mhz: None,
    };
    let template = CpuTemplate { json: ().into(), hash: hidden.concat(), hidden: features::named(hidden) };
    let preferred = booting(kept.path(), NEW, &cpu, (!hidden.is_empty()).then(|| template.into()));
    Host::new(preferred, Some(("/no/qemu".into(), "8.2.2".into())), Some(cpu), kept.path().into())
}

/// The stamp that the guest goes on with, or why it cannot. The scheduler must come to the same answer.
fn restore(host: &Host, saved: &Stamp) -> Result<Stamp, String> {
    let restorer = host.restorer(saved);
    let is_offered = host.platforms().iter().any(|it| it.check(&saved.platform().0).is_ok());
    assert_eq!(is_offered, restorer.is_ok(), "{saved:?}");
    restorer.map(|it| it.stamp).map_err(|error| error.why)
}

#[test]
fn released_stamps_open_on_their_vmm_or_a_newer_qemu_and_keep_their_devices() {
    let host = host("amd", (6, 12), &["avx2"], &[]);
    for (kind, version, cpu, runs) in [
        (QEMU_EMULATED, "8.2.1", EMULATED_CPU, true),
        ("qemu-emulated-balloon", "7.2.1", EMULATED_CPU, true),
        ("qemu-emulated-balloon", "7.2.1", "Haswell", false),
        (QEMU_KVM, "7.2.19", "amd", true),
        ("qemu-kvm-balloon", "7.2.19", "amd", true),
        ("qemu-kvm-balloon", "7.2.19", "intel", false),
        ("qemu-kvm-modules-balloon", "7.2.19", "amd", true),
        (QEMU_KVM, "10.0.0", "amd", false),
        (FIRECRACKER, OLD, "amd", true),
        ("qemu-kvm-modules-prebooted-balloon", "7.2.19", "amd", true),
        ("firecracker-modules", OLD, "amd", true),
        ("firecracker-modules-prebooted", OLD, "amd", true),
        ("firecracker-modules", "1.15.1+cc", "amd", false),
        ("firecracker-balloon", OLD, "amd", false),
        ("another", "7.2.19", "amd", false),
    ] {
        let saved = Stamp { kind: kind.into(), version: version.into(), cpu: cpu.into() };
        assert_eq!(
            restore(&host, &saved).ok().map(|it| it.kind).as_deref(),
            runs.then_some(kind),
            "{saved:?}"
        );
    }
}

#[test]
fn guest_goes_to_a_newer_kernel_and_more_features_and_is_told_why_not_back() {
    let (older, newer) =
        (host("amd", (6, 1), &["avx2"], &[]), host("amd", (6, 12), &["avx2", "amx_tile"], &[]));
    let moved = restore(&newer, &older.booter().stamp).unwrap();
    assert_eq!(restore(&older, &moved).unwrap_err(), "needs a host with Linux 6.12 or later");

    let without_amx_tile = host("amd", (6, 12), &["avx2"], &[]);
    assert!(restore(&without_amx_tile, &moved).is_ok(), "Firecracker has not shown it the feature");
    assert_eq!(
        restore(&without_amx_tile, &newer.booter().stamp).unwrap_err(),
        "this host gives guests no amx_tile"
    );
    let in_qemu = restore(&newer, &older.offer(QEMU_KVM, "").unwrap().stamp).unwrap();
    assert!(restore(&without_amx_tile, &in_qemu).is_err(), "QEMU has");
}

#[test]
fn cpu_template_lets_two_models_share_guests_and_removing_it_strands_none() {
    let ice_lake = |hidden| host("Intel 6 106", (6, 12), &["avx2", "gfni"], hidden);
    let skylake = |hidden| host("Intel 6 85", (6, 12), &["avx2"], hidden);
    let saved = ice_lake(&["gfni"]).booter().stamp;
    let moved = restore(&skylake(&["gfni"]), &saved).unwrap();
    assert_eq!(restore(&ice_lake(&["gfni"]), &moved), Ok(saved.clone()));
    assert_eq!(restore(&ice_lake(&[]), &saved), Ok(saved.clone()));
    assert!(restore(&skylake(&[]), &saved).is_err());
    assert!(restore(&ice_lake(&[]), &skylake(&[]).booter().stamp).is_err());
}

#[test]
fn kept_firecracker_that_loses_cet_restores_only_guests_that_lack_it() {
    let (before, with_cet) = (host("amd", (6, 12), &[], &[]), host("amd", (6, 18), &["shstk"], &[]));
    let by = |version: &str, cpu: &str| {
        restore(&with_cet, &Stamp { kind: FIRECRACKER.into(), version: version.into(), cpu: cpu.into() })
    };
    let has_it = with_cet.booter().stamp.cpu;
    assert!(by(OLD, &has_it).unwrap_err().contains("does not save CET") && by(NEW, &has_it).is_ok());
    for cpu in ["amd", &before.booter().stamp.cpu] {
        let resumed = by(OLD, cpu).unwrap();
        assert_eq!(restore(&with_cet, &resumed), Ok(resumed));
    }
}
