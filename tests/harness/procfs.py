"""What /proc says about processes. Each may end at any moment, which reads as "has nothing"."""

import os
import re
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


def foreign_network_holds(pid: int) -> list[str]:
    """The threads and descriptors by which `pid` keeps another network namespace alive."""
    ours = os.readlink(f"/proc/{pid}/ns/net")
    listed = "".join(read(pid, f"net/{t}") for t in ("tcp", "tcp6", "udp", "unix", "netlink"))
    our_sockets = {f"socket:[{word}]" for word in listed.split()}
    return [
        link
        for link in open_files(pid) + _links(pid, "task", "/ns/net")
        if (link.startswith("net:") and link != ours)
        or (link.startswith("socket:") and link not in our_sockets)
        or link == "/dev/net/tun"
    ]


def _links(pid: int, directory: str, suffix: str) -> list[str]:
    links = []
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/{directory}"):
            with suppress(OSError):
                links.append(os.readlink(f"/proc/{pid}/{directory}/{name}{suffix}"))
    return links
