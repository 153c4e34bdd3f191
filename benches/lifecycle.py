"""Starting, pausing and forking through the public API, each beside the bare VMM."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from harness import Node

from .bare import BareVm, PlainSnapshot
from .client import ENVD_PORT, Client, Sandbox, run_over, unpooled_node
from .measure import QUICK, Row, compare, timed

CHILDREN = 2 if QUICK else 16
CROWD = 2 if QUICK else 50
DEPTH = 3 if QUICK else 200
#: The kernel clears each page of a buffer for `dd`, and no program of the guest's does any work.
TOUCH = ["/bin/dd", "if=/dev/zero", "of=/dev/null", f"bs={16 if QUICK else 512}M", "count=1"]


class Lifecycle(Client):
    """One snapshot, as the node holds it and in plain files."""

    def __init__(self, node: Node, directory: Path) -> None:
        super().__init__(node)
        self.directory = directory
        #: Both sides start from one snapshot of this sandbox, so bare guests have its token.
        self.source = self.answered(self.create())
        self.template = self.snapshot(self.source)
        self.plain = PlainSnapshot.export(node, self.source["sandboxID"], directory / "plain")
        self.kill(self.source)
        os.sync()

    def started(self) -> Sandbox:
        return self.answered(self.create(self.template))

    def paused(self) -> Sandbox:
        sandbox = self.started()
        self.pause(sandbox)
        return sandbox

    def time_create(self) -> float:
        elapsed, sandbox = timed(self.started)
        self.kill(sandbox)
        return elapsed

    def time_pause(self) -> float:
        sandbox = self.started()
        elapsed, _ = timed(lambda: self.pause(sandbox))
        self.kill(sandbox)
        return elapsed

    def time_resume(self, *sandboxes: Sandbox, cold: bool = False) -> float:
        """Resumes them all at once, and leaves them paused again."""
        if cold:
            drop_page_cache(self.directory)
        with ThreadPoolExecutor(len(sandboxes)) as pool:
            elapsed, _ = timed(
                lambda: list(pool.map(lambda it: self.answered(self.resume(it)), sandboxes))
            )
            list(pool.map(self.pause, sandboxes))
        return elapsed

    def time_fork(self) -> float:
        parent = self.started()
        with ThreadPoolExecutor(CHILDREN) as pool:
            elapsed, children = timed(
                lambda: list(pool.map(self.answered, self.fork(parent, CHILDREN)))
            )
        self.kill(parent, *children)
        return elapsed

    def time_bare_restore(self, count: int = 1, *, cold: bool = False) -> float:
        with self.plain.vms(count, in_memory=not cold) as vms, ThreadPoolExecutor(count) as pool:
            if cold:
                drop_page_cache(self.directory)
            return timed(lambda: list(pool.map(self.bare_command, vms)))[0]

    def time_bare_pause(self) -> float:
        with self.plain.vms(1) as (vm,):
            self.bare_command(vm)
            return timed(vm.save)[0] + timed(vm.end)[0]

    def bare_command(self, vm: BareVm) -> None:
        with vm.restore(ENVD_PORT) as connection:
            run_over(connection, self.source)


def drop_page_cache(directory: Path) -> None:
    """Drops both sides' snapshots, and leaves the rest of the host's cache alone."""
    os.sync()
    for folder in (directory / "plain", directory / "node/home/layers"):
        for path in filter(Path.is_file, folder.rglob("*")):
            with suppress(FileNotFoundError), path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def unpooled(directory: Path) -> Iterator[Lifecycle]:
    with unpooled_node(directory) as node:
        yield Lifecycle(node, directory)


def create_warm(directory: Path) -> Iterator[Row]:
    """Creates arrive at a steady rate, and the pool has to keep up with it.

    The baseline's samples are taken between runs of creates, since a refill would slow them.
    """
    runs, length = (1, 4) if QUICK else (3, 10)
    with Node(directory / "node") as node:
        bench = Lifecycle(node, directory)
        bare = [bench.time_bare_restore() for _ in range(3)]
        # A refill costs a restore and a rehearsal, and a create its first command and its kill.
        interval = 2 * min(bare) / 1000
        ours: list[float] = []
        for run in range(runs + 1):
            start = time.monotonic()
            for number in range(length if run else 4):
                ours += [bench.time_create()]
                time.sleep(max(0, start + (number + 1) * interval - time.monotonic()))
            bare += [bench.time_bare_restore() for _ in range(length // 2)]
        # The first run is what makes the node keep a pool.
        yield Row.of_samples("create_warm", ours[4:], bare[1:], note=f"{1 / interval:.3g} a second")


def create_unpooled(directory: Path) -> Iterator[Row]:
    with unpooled(directory) as bench:
        yield compare("create_unpooled", bench.time_create, bench.time_bare_restore, samples=41)


def pause(directory: Path) -> Iterator[Row]:
    with unpooled(directory) as bench:
        yield compare("pause", bench.time_pause, bench.time_bare_pause, samples=7)


def resume(directory: Path) -> Iterator[Row]:
    with unpooled(directory) as bench:
        sandbox = bench.paused()
        yield compare(
            "resume", lambda: bench.time_resume(sandbox), bench.time_bare_restore, samples=41
        )


def resume_cold(directory: Path) -> Iterator[Row]:
    with unpooled(directory) as bench:
        sandbox = bench.paused()
        yield compare(
            "resume_cold",
            lambda: bench.time_resume(sandbox, cold=True),
            lambda: bench.time_bare_restore(cold=True),
            samples=31,
        )


def resume_deep(directory: Path) -> Iterator[Row]:
    with unpooled(directory) as bench:
        sandboxes = {depth: bench.started() for depth in (DEPTH, 1)}
        for depth, sandbox in sandboxes.items():
            for number in range(depth):
                change = f"head -c 65536 /dev/urandom >/var/tmp/{number}; sync /var/tmp/{number}"
                bench.run(sandbox, "/bin/sh", "-c", change)
                bench.snapshot(sandbox)
            bench.pause(sandbox)
        yield compare(
            "resume_deep",
            lambda: bench.time_resume(sandboxes[DEPTH]),
            lambda: bench.time_resume(sandboxes[1]),
            samples=11,
        )


def concurrent_resume(directory: Path) -> Iterator[Row]:
    with unpooled(directory) as bench, ThreadPoolExecutor(os.cpu_count()) as pool:
        crowd = list(pool.map(lambda _: bench.paused(), range(CROWD)))
        yield compare(
            "concurrent_resume",
            lambda: bench.time_resume(*crowd),
            lambda: bench.time_bare_restore(CROWD),
            samples=5,
        )


def fork_16(directory: Path) -> Iterator[Row]:
    with unpooled(directory) as bench:
        yield compare(
            "fork_16", bench.time_fork, lambda: bench.time_bare_restore(CHILDREN), samples=9
        )


def fresh_memory(directory: Path) -> Iterator[Row]:
    """Each guest is the only one from its snapshot, so no sibling has read a page for it."""
    with unpooled(directory) as bench:

        def ours() -> float:
            sandbox = bench.started()
            elapsed, _ = timed(lambda: bench.run(sandbox, *TOUCH))
            bench.kill(sandbox)
            return elapsed

        def bare() -> float:
            with bench.plain.vms(1) as (vm,), vm.restore(ENVD_PORT) as connection:
                run_over(connection, bench.source)
                return timed(lambda: run_over(connection, bench.source, *TOUCH))[0]

        yield compare("fresh_memory", ours, bare, samples=5)


def summary(directory: Path) -> Iterator[Row]:
    """The four main rows, under the names that `scripts/bench lifecycle` gives them."""
    rows = {"create": create_unpooled, "pause": pause, "resume": resume, "fork_16": fork_16}
    for name, run in rows.items():
        yield from (replace(row, name=f"lifecycle/{name}") for row in run(directory / name))
