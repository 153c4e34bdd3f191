"""Whether the node and the block daemon keep anything of sandboxes that have ended."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Node, procfs

from .client import Client
from .density import mebibytes
from .measure import QUICK, Row

#: Cycles before the first reading, in which caches and thread pools fill, and cycles after it.
SETTLING, CYCLES = (2, 2) if QUICK else (200, 1000)
#: Pools are on, and empty soon enough for a reading to wait for that.
CONFIG = "[pool]\nidle_secs = 3\n[machine]\nmem_size_mib = 256\n"
#: Long enough for idle threads to end, and for both processes to give freed memory back.
REST_SECONDS = 1 if QUICK else 15


def cycle(client: Client) -> None:
    sandbox = client.create()
    client.pause(sandbox)
    client.resume(sandbox)
    client.kill(sandbox)


def reading_after(node: Node, cycles: int) -> dict[tuple[str, str], float]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(cycle, [Client(node)] * cycles))
    node.assert_no_leaks()
    time.sleep(REST_SECONDS)
    assert node.process is not None
    reading = {}
    servers = {"daemon": node.block_pid("server"), "front": node.front_pid("server")}
    for name, pid in {"node": node.process.pid, **servers}.items():
        assert pid is not None
        reading[f"{name}_memory", "MiB"] = mebibytes(procfs.read(pid, "status"), "RssAnon")
        reading[f"{name}_descriptors", "files"] = len(procfs.open_files(pid))
    return reading


def soak(directory: Path) -> Iterator[Row]:
    with Node(directory / "node", config=CONFIG, counts_pools=True) as node:
        before = reading_after(node, SETTLING)
        for (name, unit), after in reading_after(node, CYCLES).items():
            note = f"after {CYCLES} more cycles, against after {SETTLING}"
            yield Row.of(f"soak/{name}", after, before[name, unit], unit, note)
