"""What a confined VMM looks like from its host, be that this one or the lab."""

from collections.abc import Callable

FIRST_UID = 0x7000_0000
#: Runs a script as root on the VMM's host, and returns its output.
Shell = Callable[[str], str]


def limits(run: Shell, pid: int) -> dict[str, int]:
    """The bounds of its cgroup, in either version: microseconds in 100 ms, bytes, and threads."""
    members = [line.split(":") for line in run(f"cat /proc/{pid}/cgroup").splitlines()]
    paths = {name: f"{names}{path}" for _, names, path in members for name in names.split(",")}
    files = {"cpu": "cpu.cfs_quota_us", "memory": "memory.limit_in_bytes", "pids": "pids.max"}
    if "memory" not in paths:
        files = {name: f"{name}.max" for name in files}
    return {
        name: int(run(f"cat /sys/fs/cgroup/{paths.get(name, paths.get(''))}/{file}").split()[0])
        for name, file in files.items()
    }


def assert_confined(run: Shell, pid: int, home: str, *, vcpus: int, memory_mib: int) -> None:
    status = dict(line.split(":", 1) for line in run(f"cat /proc/{pid}/status").splitlines())
    assert set((status["Uid"] + status["Gid"] + status["Groups"]).split()) == {str(FIRST_UID + pid)}
    assert {int(value, 16) for name, value in status.items() if name.startswith("Cap")} == {0}
    assert (int(status["NoNewPrivs"]), int(status["Seccomp"])) == (1, 2)
    assert run(f"cat /proc/{pid}/environ") == ""

    root = f"/proc/{pid}/root"
    # A QEMU that is installed elsewhere is shown its own prefix.
    own = run(f"readlink /proc/{pid}/exe").split("/")[1]
    assert set(run(f"ls {root}").split()) <= {"bin", "dev", "etc", "lib", "lib64", "usr", "vm", own}
    assert set(run(f"ls {root}/dev").split()) <= {"kvm", "net", "null", "urandom"}
    assert run(f"stat -c %a {root}/vm; ls {root}{home} 2>/dev/null || true") == "711\n"
    points = [line.split() for line in run(f"cat /proc/{pid}/mounts").splitlines()]
    assert {it[1] for it in points if it[3].startswith("rw")} == {"/vm", "/vm/disk0"}

    assert limits(run, pid) == {
        "cpu": vcpus * 100_000 + 50_000,
        "memory": (2 * memory_mib + memory_mib // 32 + 256) << 20,
        "pids": vcpus + 128,
    }
