"""How much of the host's memory many sandboxes take."""

import ctypes
import mmap
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from harness import Node, procfs
from harness.ballast import Ballast

from .bare import LIBC, PlainSnapshot
from .client import ENVD_PORT, Client, run_over, unpooled_node
from .measure import QUICK, Row

MIB = 1 << 20
GUESTS = 3 if QUICK else 50
GUEST_MIB = 1024
USED_MIB = 64 if QUICK else 512
CONFIG = f"[machine]\nmem_size_mib = {GUEST_MIB}"
#: In seconds. A guest reports some of its free pages every two.
SETTLE_STEP = 2.5 if QUICK else 5


def mebibytes(text: str, field: str) -> float:
    """The sum of a field that /proc gives in kB."""
    return sum(map(int, re.findall(rf"^{field}:\s+(\d+) kB", text, re.MULTILINE))) / 1024


def pss(pids: Iterable[int]) -> float:
    return sum(mebibytes(procfs.read(pid, "smaps_rollup"), "Pss") for pid in pids)


def cached(path: Path) -> float:
    """How much of a file or block device is in the page cache."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY) as mapped:
            address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
            pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
            if LIBC.mincore(address, ctypes.c_size_t(size), pages) != 0:
                raise OSError(ctypes.get_errno(), f"cannot tell how much of {path} is cached")
    return sum(page & 1 for page in pages.raw) * mmap.PAGESIZE / MIB


def host_memory(node: Node) -> dict[str, float]:
    """PSS, and what it misses: page tables, and guests' memory that is cached but not mapped."""
    pids = node.processes()
    devices = {link.resolve() for link in node.home.glob("vms/*/memory")}
    mapped = 0.0
    for pid in pids:
        for mapping in re.split(r"\n(?=[0-9a-f]+-)", procfs.read(pid, "smaps")):
            if mapping.partition("\n")[0].endswith(" /vm/memory"):
                mapped += mebibytes(mapping, "Pss") - mebibytes(mapping, "Anonymous")
    layers = node.home.glob("layers/*.memory")
    return {
        "PSS": pss(pids),
        "page tables": sum(mebibytes(procfs.read(pid, "status"), "VmPTE") for pid in pids),
        "unmapped cache": sum(map(cached, [*devices, *layers])) - mapped,
    }


def settled(measure: Callable[[], float]) -> float:
    """Its value once it has stopped falling."""
    now = measure()
    while True:
        time.sleep(SETTLE_STEP)
        before, now = now, measure()
        if now > 0.995 * before:
            return now


def idle_memory(directory: Path) -> Iterator[Row]:
    """Each side runs alone, since they would otherwise share the VMM's own pages."""
    with unpooled_node(directory, CONFIG) as node:
        client = Client(node)
        parent = client.answered(client.create())
        children = client.fork(parent, GUESTS)
        plain = PlainSnapshot.export(node, parent["sandboxID"], directory / "plain")
        client.kill(parent)
        for child in children:
            client.run(child)
        ours = settled(lambda: pss(node.processes()))
        shared = pss(node.processes() - node.vmms().keys())

    with plain.vms(GUESTS) as vms:
        for vm in vms:
            with vm.restore(ENVD_PORT) as connection:
                run_over(connection, parent)
        bare = settled(lambda: pss(vm.process.pid for vm in vms if vm.process))
    note = f"{GUESTS} forks; {shared:.0f} MiB in all is outside their VMMs"
    yield Row.of("idle_memory", ours / GUESTS, bare / GUESTS, "MiB", note)


def overcommit(directory: Path) -> Iterator[Row]:
    """The row's figures are the memory promised and the memory used, so more is better."""
    with unpooled_node(directory, CONFIG) as node:
        client = Client(node)
        parent = {"sandboxID": Ballast.start(node).sandbox_id}
        children = client.fork(parent, GUESTS)
        client.kill(parent)
        for child in children:
            ballast = Ballast(node, child["sandboxID"])
            ballast.do("change", 0, USED_MIB)
            ballast.do("free", 0, USED_MIB)
        settled(lambda: pss(node.processes()))
        used = host_memory(node)
        # The memory of a guest that had died would not be counted.
        for child in children:
            Ballast(node, child["sandboxID"]).do("check")
    note = f"{GUESTS} guests; " + ", ".join(f"{part} {mib:.0f}" for part, mib in used.items())
    yield Row.of("overcommit", GUESTS * GUEST_MIB, sum(used.values()), "MiB", note)
