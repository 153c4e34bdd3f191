"""What it costs to keep a checkpoint of every turn of an agent."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Node, wait_until
from harness.images import await_commit
from harness.packing import AT_ONCE, await_packing, captured

from . import workload
from .client import Client, Sandbox, unpooled_node
from .lifecycle import Lifecycle
from .measure import QUICK, Row, compare, timed

ROLLOUTS, TURNS = (2, 3) if QUICK else (16, 50)
TIMED_TURNS = 3 if QUICK else 20
TURNS_BEFORE_RESUME = 2 if QUICK else 20
MIB = 1 << 20


def stored_bytes(node: Node) -> int:
    """The blocks that layers and the repository take, directories included, and each file once."""
    parts = [node.home / it for it in ("layers", "incoming", "snapshot-store")]
    files = (path.lstat() for part in parts for path in (part, *part.rglob("*")))
    return 512 * sum({it.st_ino: it.st_blocks for it in files}.values())


def changed_bytes(node: Node, snapshots: list[str]) -> tuple[int, int]:
    """The pages and blocks that these captures saved, and their changed pages that were free."""
    paths = (captured(node, it, part) for it in snapshots for part in ("memory", "disk0"))
    lines = node.cli("layer", "inspect", "--output", "json", *map(str, paths)).stdout.splitlines()
    reports = [json.loads(line) for line in lines]
    free = (it["zeroed_bytes"] for it in reports if it["path"].endswith(".memory"))
    return sum(it["data_bytes"] for it in reports), sum(free)


def settle(node: Node, snapshots: list[str]) -> None:
    for snapshot in snapshots:
        await_commit(node, snapshot)
    await_packing(node)
    wait_until(lambda: not [*node.home.glob("snapshot-store/nodes/*/*.pin")], "no pin is left")


class Rollouts(Client):
    def checked_out(self, task: str) -> str:
        sandbox = self.create(workload.TEMPLATE)
        workload.run(self, sandbox, workload.checkout(task))
        snapshot = self.snapshot(sandbox)
        self.kill(sandbox)
        return snapshot

    def play(self, sandbox: Sandbox, turns: list[str], *, keep: bool) -> list[str]:
        """Returns the checkpoints."""
        checkpoints = []
        for turn in turns:
            workload.run(self, sandbox, turn)
            checkpoints += [self.snapshot(sandbox)] if keep else []
        return checkpoints

    def rollout(self, start: str, turns: list[str]) -> list[str]:
        sandbox = self.create(start)
        checkpoints = self.play(sandbox, turns, keep=True)
        self.kill(sandbox)
        return checkpoints

    def check(self, start: str, turns: list[str], checkpoints: list[str]) -> None:
        """Restores each checkpoint, beside a sandbox that takes the same turns unsaved."""
        reference = self.create(start)
        for turn, checkpoint in zip(turns, checkpoints, strict=True):
            workload.run(self, reference, turn)
            restored = self.create(checkpoint)
            found, wanted = (
                workload.run(self, it, workload.FINGERPRINT) for it in (restored, reference)
            )
            if found != wanted:
                raise RuntimeError(f"checkpoint {checkpoint} has {found!r}, and not {wanted!r}")
            self.kill(restored)
        self.kill(reference)


def bytes_of(node: Node, case: str, tasks: list[str]) -> Row:
    bench, before = Rollouts(node), stored_bytes(node)
    checkouts = {task: bench.checked_out(task) for task in set(tasks)}
    starts = [checkouts[task] for task in tasks]
    scripts = [workload.turns(task, number, TURNS) for number, task in enumerate(tasks)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        checkpoints = list(pool.map(bench.rollout, starts, scripts))
        snapshots = [*checkouts.values(), *(it for rollout in checkpoints for it in rollout)]
        settle(node, snapshots)
        ours, (saved, free) = stored_bytes(node) - before, changed_bytes(node, snapshots)
        list(pool.map(bench.check, starts, scripts, checkpoints))
    note = f"{ours / len(snapshots) / 1024:.0f} KiB for each of {len(snapshots)} checkpoints"
    note += f"; 1/{saved / ours:.3g} of what is not free"
    return Row.of(f"turn_bytes/{case}", ours / MIB, (saved + free) / MIB, "MiB", note)


def turn_bytes(directory: Path) -> Iterator[Row]:
    cases = {"one_task": [workload.TASKS[0]] * ROLLOUTS, "unrelated": [*workload.TASKS[:ROLLOUTS]]}
    with Node(directory / "node") as node:
        settle(node, [workload.make_template(node)])
        for case, tasks in cases.items():
            yield bytes_of(node, case, tasks)


def turn_time(directory: Path) -> Iterator[Row]:
    """Turns follow one another at once: no wait for a model hides a checkpoint, or its packing."""
    with Node(directory / "node") as node:
        workload.make_template(node)
        bench, task = Rollouts(node), workload.TASKS[0]
        start, turns = bench.checked_out(task), workload.turns(task, 0, TIMED_TURNS)

        def time_rollout(*, keep: bool) -> float:
            await_packing(node)
            sandbox = bench.answered(bench.create(start))
            elapsed, _ = timed(lambda: bench.play(sandbox, turns, keep=keep))
            bench.kill(sandbox)
            return elapsed

        yield compare(
            "turn_time",
            lambda: time_rollout(keep=True),
            lambda: time_rollout(keep=False),
            samples=5,
        )


class WorkloadLifecycle(Lifecycle):
    def create(self, template: str = workload.TEMPLATE) -> Sandbox:
        return super().create(template)


def resume_packed(directory: Path) -> Iterator[Row]:
    """Every captured layer is packed, and each resume follows a pause of its own."""
    with unpooled_node(directory) as node:
        workload.make_template(node)
        bench, task = WorkloadLifecycle(node, directory), workload.TASKS[0]
        node.config += AT_ONCE
        node.restart()
        sandbox = bench.started()
        turns = [workload.checkout(task), *workload.turns(task, 0, TURNS_BEFORE_RESUME)]
        Rollouts(node).play(sandbox, turns, keep=True)
        bench.pause(sandbox)

        def time_bare() -> float:
            await_packing(node)
            return bench.time_bare_restore()

        await_packing(node)
        yield compare("resume_packed", lambda: bench.time_resume(sandbox), time_bare, samples=21)
