"""What sandboxes cost while their agents wait for a model."""

import os
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

from harness import procfs, wait_until
from harness.memory import ContainedNode, contained

from . import workload
from .client import Client, Sandbox, unpooled_node
from .density import MIB, mebibytes
from .lifecycle import Lifecycle, drop_page_cache
from .measure import QUICK, Row, compare, timed

NEVER = "[orchestrator]\nidle_sleep_secs = 0\n"
#: The share of its life that a sandbox waits, and how many such one processor has time for.
CASES = {"98": 2} if QUICK else {"98": 40, "95": 16, "80": 4}
TURNS = 2 if QUICK else 8
#: In seconds. The workload's turns are shorter than real ones, on real hardware by far.
SHORTEST_TURN = 0.05 if QUICK else 1
CROWD, CROWD_MIB = (3 if QUICK else int(os.environ.get("AENV_BENCH_CROWD", "2000"))), 8192
TASK = workload.TASKS[0]


class Rollouts(Client):
    """Of one task, on a node that has a cgroup to itself."""

    def __init__(self, node: ContainedNode) -> None:
        super().__init__(node)
        self.node = node
        first = self.create(workload.make_template(node))
        workload.run(self, first, workload.checkout(TASK))
        self.template = self.snapshot(first)
        script = workload.turns(TASK, -1, 5)
        elapsed, _ = timed(lambda: [workload.run(self, first, it) for it in script])
        self.turn_seconds = max(SHORTEST_TURN, elapsed / 1000 / len(script))
        self.kill(first)

    def used_mib(self) -> float:
        """All that is charged to the cgroup: processes, the kernel's objects and the page cache."""
        names = ("memory.current", "memory.usage_in_bytes")
        (file,) = filter(Path.exists, map(self.node.container.joinpath, names))
        return int(file.read_text()) / MIB

    def guests_mib(self) -> float:
        """The private memory of all VMMs."""
        return sum(mebibytes(procfs.read(it, "status"), "RssAnon") for it in self.node.vmms())

    def roll_out(self, number: int, wait_seconds: float) -> Sandbox:
        chance = random.Random(number)
        time.sleep(chance.uniform(0, wait_seconds))
        sandbox = self.create(self.template)
        for turn in workload.turns(TASK, number, TURNS):
            workload.run(self, sandbox, turn)
            time.sleep(chance.uniform(0.5, 1.5) * wait_seconds)
        return sandbox


@contextmanager
def rollouts(directory: Path, limit_mib: int, config: str = "") -> Iterator[Rollouts]:
    with contained(directory / "node", limit_mib, config) as node:
        bench = Rollouts(node)
        # What the image's conversion has left there is no cost of waiting.
        drop_page_cache(directory)
        yield bench


def memory_over_time(directory: Path, config: str, idle: float, count: int) -> tuple[float, float]:
    """The means of all memory and of the guests', from the first start to the last end."""
    with rollouts(directory, 1 << 20, config) as bench, ThreadPoolExecutor(count) as pool:
        seconds, samples = bench.turn_seconds * idle / (1 - idle), []
        running = [
            pool.submit(lambda n: bench.kill(bench.roll_out(n, seconds)), n) for n in range(count)
        ]
        while wait(running, timeout=0.25).not_done:
            samples.append((bench.used_mib(), bench.guests_mib()))
        for it in running:
            it.result()
    used, guests = map(statistics.mean, zip(*samples, strict=True))
    return used, guests


def waiting(directory: Path) -> Iterator[Row]:
    for percent, count in CASES.items():
        ours, never = (
            memory_over_time(directory / percent / side, config, int(percent) / 100, count)
            for side, config in (("ours", ""), ("never", NEVER))
        )
        yield Row.of(f"waiting/{percent}", ours[0], never[0], "MiB", f"{count} sandboxes")
        yield Row.of(f"waiting/{percent}_guests", ours[1], never[1], "MiB")


def crowd(directory: Path) -> Iterator[Row]:
    """Each sandbox has a turn as it starts, and another once all of them run."""
    with rollouts(directory, CROWD_MIB) as bench, ThreadPoolExecutor(os.cpu_count()) as pool:
        peak = 0.0

        def begin(number: int) -> Sandbox:
            nonlocal peak
            body = {"templateID": bench.template, "timeout": 86_400}
            sandbox: Sandbox = bench.post("/v2/sandboxes", body)
            workload.run(bench, sandbox, workload.turns(TASK, number, 3)[2])
            peak = max(peak, bench.guests_mib())
            return sandbox

        def commit(sandbox: Sandbox) -> bool:
            """It would fail without the first turn's edit."""
            return workload.run(bench, sandbox, workload.turns(TASK, 0, 5)[4]) == "2\n"

        sandboxes = list(pool.map(begin, range(CROWD)))
        elapsed, results = timed(lambda: list(pool.map(commit, sandboxes)))
        rate = 1000 * CROWD / elapsed
        note = f"{rate:.2g} turns a second; VMMs had {peak:.0f} of {CROWD_MIB} MiB at most"
        yield Row.of("crowd", sum(results), 2000, "VMs", note)


def wake(directory: Path) -> Iterator[Row]:
    with unpooled_node(directory, idle_sleep_secs=1) as node:
        bench = Lifecycle(node, directory)
        sandbox = bench.started()

        def await_sleep() -> None:
            wait_until(lambda: not node.vmms(), "it is asleep")

        def ours() -> float:
            await_sleep()
            elapsed, _ = timed(lambda: bench.run(sandbox))
            await_sleep()
            return elapsed

        yield compare("wake", ours, bench.time_bare_restore, samples=31)
