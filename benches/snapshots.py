"""What a snapshot of a running sandbox costs, from the request until it is durable and answered."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from e2b import Sandbox

from harness import Node, procfs, wait_until
from harness.ballast import Ballast

from .bare import PlainSnapshot
from .client import ENVD_PORT, Client, unpooled_node
from .measure import QUICK, Row, compare, timed

MIB = 1 << 20
#: In MiB, as are all sizes here.
IN_USE, CHANGED = (64, 4) if QUICK else (900, 64)
MUCH, LITTLE = (32, 4) if QUICK else (1024, 16)


class Snapshots(Client):
    """One guest, which has been captured once since it took its memory."""

    def __init__(self, node: Node, in_use: int) -> None:
        super().__init__(node)
        self.node = node
        self.ballast = Ballast.start(node)
        # The 44 MiB that Linux keeps free for huge pages would leave no room for 900 in 1,024.
        reserve = "echo 4096 > /proc/sys/vm/min_free_kbytes"
        Sandbox.connect(self.ballast.sandbox_id, timeout=3600).commands.run(reserve, user="root")
        self.ballast.do("fill", 0, in_use)
        self.time_snapshot()

    def time_snapshot(self) -> float:
        elapsed, snapshot = timed(lambda: self.snapshot({"sandboxID": self.ballast.sandbox_id}))
        # Its commit to the repository would run in the background, and slow the next sample.
        self.node.request("DELETE", f"/templates/{snapshot}")
        self.await_rest()
        return elapsed

    def time_after(self, action: str, *numbers: int) -> float:
        self.ballast.do(action, *numbers)
        return self.time_snapshot()

    def await_rest(self) -> None:
        assert self.node.process is not None
        pid = self.node.process.pid

        def ticks() -> int:
            return sum(map(int, procfs.read(pid, "stat").rpartition(") ")[2].split()[11:13]))

        def rests() -> bool:
            before = ticks()
            time.sleep(0.3)
            return ticks() - before <= 1

        wait_until(rests, "the node rests", timeout=600)
        os.sync()


def discard(path: Path) -> None:
    """Frees a file's blocks now, and not during someone's measurement."""
    path.unlink()
    os.sync()


def snapshot_64m(directory: Path) -> Iterator[Row]:
    with unpooled_node(directory, "[machine]\nmem_size_mib = 1024") as node:
        bench = Snapshots(node, IN_USE)
        plain = PlainSnapshot.export(node, bench.ballast.sandbox_id, directory / "plain")
        with plain.vms(1) as (bare,):
            bare.restore(ENVD_PORT).close()
            os.sync()

            def full_snapshot() -> float:
                # The pair that warms up maps all of its pages, as they are in aenv's guest.
                elapsed, _ = timed(bare.save)
                bare.go_on()
                discard(bare.directory / "saved")
                return elapsed

            def spread_change() -> float:
                return bench.time_after("change", 0, CHANGED, IN_USE // CHANGED)

            yield compare("snapshot_64m", spread_change, full_snapshot, samples=9)


def snapshot_1gdisk(directory: Path) -> Iterator[Row]:
    with unpooled_node(directory) as node:
        bench = Snapshots(node, 0)
        yield compare(
            "snapshot_1gdisk",
            lambda: bench.time_after("store", MUCH),
            lambda: bench.time_after("store", LITTLE),
            samples=7,
        )


def snapshot_1gmem(directory: Path) -> Iterator[Row]:
    noise = os.urandom(MIB)

    def write_and_sync() -> None:
        with (directory / "plain").open("wb", buffering=0) as file:
            for _ in range(MUCH):
                file.write(noise)
            os.fsync(file.fileno())

    def plain_write() -> float:
        elapsed, _ = timed(write_and_sync)
        discard(directory / "plain")
        return elapsed

    with unpooled_node(directory, f"[machine]\nmem_size_mib = {MUCH + 256}") as node:
        bench = Snapshots(node, MUCH)
        yield compare(
            "snapshot_1gmem", lambda: bench.time_after("change", 0, MUCH), plain_write, samples=5
        )
