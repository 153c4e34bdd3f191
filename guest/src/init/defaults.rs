//! What programs take for granted, because Docker, udev or systemd set it up wherever they run.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode};
use rustix::io::Errno;

use super::warn;
use crate::accounts::gid_in;
use crate::modules::StaticNode;

/// Below `/proc/sys`.
const SYSCTLS: [(&str, &str); 9] = [
    // Docker's.
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    // systemd's.
    ("kernel/pid_max", "4194304"),
    ("fs/file-max", "9223372036854775807"),
    ("net/unix/max_dgram_qlen", "512"),
    ("net/ipv4/conf/all/promote_secondaries", "1"),
    // That of today's distributions, below which search engines refuse to start.
    ("vm/max_map_count", "1048576"),
    // Each directory watch is an instance, and each directory below it a watch.
    ("fs/inotify/max_user_instances", "1024"),
    ("fs/inotify/max_user_watches", "524288"),
];

const LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/core", "/proc/kcore"),
];

/// udev's modes and groups. A name that ends in `*` is a prefix.
const PERMISSIONS: [(&str, u32, Option<&str>); 10] = [
    ("fuse", 0o666, None),
    ("net/tun", 0o666, None),
    ("vfio/vfio", 0o666, None),
    ("tty", 0o666, Some("tty")),
    ("ttyS*", 0o660, Some("dialout")),
    ("vd*", 0o660, Some("disk")),
    ("loop*", 0o660, Some("disk")),
    ("btrfs-control", 0o660, Some("disk")),
    ("vhost-net", 0o660, Some("kvm")),
    ("vhost-vsock", 0o660, Some("kvm")),
];

const LOOP_MAJOR: u32 = 7;
/// As many as the driver makes when it is loaded.
const LOOP_DEVICES: u32 = 8;

pub(super) fn apply() {
    for (name, value) in SYSCTLS {
        warn(format_args!("set {name}"), fs::write(Path::new("/proc/sys").join(name), value));
    }
    LINKS.into_iter().for_each(link_unless_present);
}

/// The part that needs the image's `/etc`.
pub(super) fn apply_to_image() {
    link_unless_present(("/etc/mtab", "/proc/mounts"));
    warn("set the devices' permissions", set_permissions());
}

fn link_unless_present((link, target): (&str, &str)) {
    if fs::symlink_metadata(link).is_err() {
        warn(format_args!("create {link}"), symlink(target, link));
    }
}

/// Makes the devices whose drivers are not loaded yet. Scripts name a loop device without asking for one.
pub(super) fn make_static_nodes(listed: Vec<StaticNode>) -> io::Result<()> {
    let loops = (0..LOOP_DEVICES).map(|minor| StaticNode {
        name: format!("loop{minor}"),
        kind: FileType::BlockDevice,
        number: rustix::fs::makedev(LOOP_MAJOR, minor),
    });
    for StaticNode { name, kind, number } in listed.into_iter().chain(loops) {
        let path = Path::new("/dev").join(name);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        match rustix::fs::mknodat(CWD, &path, kind, Mode::from(0o600), number) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

fn set_permissions() -> io::Result<()> {
    let groups = if Path::new("/etc/group").is_file() { fs::read("/etc/group")? } else { Vec::new() };
    let groups = String::from_utf8_lossy(&groups);
    let present: Vec<_> =
        fs::read_dir("/dev")?.flatten().filter_map(|it| it.file_name().into_string().ok()).collect();
    for (name, mode, group) in PERMISSIONS {
        let names = match name.strip_suffix('*') {
            Some(prefix) => present.iter().map(String::as_str).filter(|it| it.starts_with(prefix)).collect(),
            None => vec![name],
        };
        for path in names.into_iter().map(|name| Path::new("/dev").join(name)).filter(|path| path.exists()) {
            chown(&path, None, group.and_then(|name| gid_in(&groups, name)))?;
            fs::set_permissions(&path, Permissions::from_mode(mode))?;
        }
    }
    Ok(())
}
