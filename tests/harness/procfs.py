"""What /proc says about processes. Each may end at any moment, which reads as "has nothing"."""

import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def alive(pid: int) -> bool:
    """False also for a zombie, once all of its threads have let go of what they held."""
    fields = status(pid)
    return bool(fields) and (fields["State"][0] != "Z" or fields["Threads"] != "1")


def children(pid: int) -> set[int]:
    """Zombies included."""
    return {child for child in pids() if status(child).get("PPid") == str(pid)}


def status(pid: int) -> dict[str, str]:
    fields = (line.partition(":") for line in read(pid, "status").splitlines())
    return {name: value.strip() for name, _, value in fields}


def kib(text: str, field: str) -> int:
    """A size from a `status` or a mapping. It must be there, or a dead process would seem small."""
    (size,) = re.findall(rf"^{field}:\s+(\d+) kB", text, re.MULTILINE)
    return int(size)


def status_kib(pid: int, field: str) -> int:
    return kib(read(pid, "status"), field)


def cgroup_places() -> list[Path]:
    """Where a node that this process starts may put its home's cgroup, in either version."""
    places = set()
    for line in read(os.getpid(), "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        root = Path("/sys/fs/cgroup", controllers)
        own = root / path.lstrip("/")
        places |= {root, own, own.parent}
    return sorted(places)


def open_files(pid: int) -> list[str]:
    return _links(pid, "fd", "")


def held_networks(pid: int) -> list[Path]:
    """One of its descriptors for each network namespace but its own that `pid` has open."""
    held = {}
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            if (link := os.readlink(descriptor)).startswith("net:"):
                held[link] = descriptor
    held.pop(os.readlink(f"/proc/{pid}/ns/net"), None)
    return list(held.values())


def foreign_network_holds(pid: int, allowed: Sequence[Path] = ()) -> list[str]:
    """The threads and descriptors by which `pid` keeps another network namespace alive.

    It may have descriptors of the `allowed` namespaces, and sockets in them.
    """
    ours = Path(f"/proc/{pid}/ns/net")
    tables = [f"/proc/self/net/{it}" for it in ("tcp", "tcp6", "udp", "unix", "netlink")]
    known = set()
    for network in (ours, *allowed):
        with suppress(OSError):
            listing = ["nsenter", f"--net={network}", "cat", *tables]
            words = subprocess.run(listing, capture_output=True, text=True).stdout.split()
            known |= {os.readlink(network), *(f"socket:[{word}]" for word in words)}
    return [
        link
        for link in open_files(pid)
        if (link.startswith(("net:", "socket:")) and link not in known) or link == "/dev/net/tun"
    ] + [link for link in _links(pid, "task", "/ns/net") if link != os.readlink(ours)]


def _links(pid: int, directory: str, suffix: str) -> list[str]:
    links = []
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/{directory}"):
            with suppress(OSError):
                links.append(os.readlink(f"/proc/{pid}/{directory}/{name}{suffix}"))
    return links
