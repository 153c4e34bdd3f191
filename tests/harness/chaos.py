"""Mixed SDK load on a node that is being killed or replaced, with a model of what it must hold."""

import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext

from e2b import Sandbox

from .api import Api
from .node import Node
from .waiting import wait_until
from .witness import LIFETIME, TEMPLATE, Witness


class Progress:
    """Shared by the clients and whoever disturbs them."""

    completed = 0
    over = False


class Trainer:
    """One client. It owns a few sandboxes, and repeats nothing: any error fails the test."""

    def __init__(self, node: Api, progress: Progress, seed: int) -> None:
        self.node = node
        self.progress = progress
        self.random = random.Random(seed)
        self.running: list[Witness] = []
        self.paused: list[Witness] = []
        self.snapshots: dict[str, Witness] = {}
        self.done: Counter[str] = Counter()

    def work(self) -> None:
        while not self.progress.over:
            crowded = len(self.running) + len(self.paused) >= 3
            choices: list[Callable[[], None]] = [self.resume] * 2 * bool(self.paused)
            choices += [] if crowded else [self.create]
            if self.running:
                choices += [
                    self.pause,
                    self.snapshot,
                    self.use,
                    self.kill if crowded else self.fork,
                ]
            action = self.random.choice(choices)
            action()
            self.done[action.__name__] += 1
            self.progress.completed += 1

    def create(self) -> None:
        template = self.random.choice([TEMPLATE, *self.snapshots])
        new = Sandbox.create(template, timeout=LIFETIME)
        self.arrived(self.snapshots.get(template, Witness(self.node, "")).copy(new.sandbox_id))

    def use(self) -> None:
        witness = self.written()
        witness.check()
        sandbox = Sandbox.connect(witness.sandbox_id)
        sandbox.files.write("note", witness.notes[-1])
        assert sandbox.files.read("note") == witness.notes[-1]
        witness.ledger.append(witness.notes[-1])
        ledger = sandbox.commands.run(f"echo {witness.ledger[-1]} >>ledger; cat ledger", timeout=0)
        assert ledger.stdout.split() == witness.ledger

    def pause(self) -> None:
        witness = self.written()
        assert Sandbox.pause(witness.sandbox_id), "it was not paused before"
        self.running.remove(witness)
        self.paused.append(witness)

    def resume(self) -> None:
        witness = self.paused.pop(0)
        assert self.node.state(witness.sandbox_id) == "paused"
        Sandbox.connect(witness.sandbox_id, timeout=LIFETIME)
        self.arrived(witness)

    def snapshot(self) -> None:
        witness = self.written()
        self.snapshots[Sandbox.create_snapshot(witness.sandbox_id).snapshot_id] = witness.copy("")
        if len(self.snapshots) > 2:
            oldest = next(iter(self.snapshots))
            assert Sandbox.delete_snapshot(oldest)
            del self.snapshots[oldest]

    def fork(self) -> None:
        parent = self.written()
        for child in Sandbox.fork(parent.sandbox_id, count=2, timeout=LIFETIME):
            assert isinstance(child, Sandbox), child
            self.arrived(parent.copy(child.sandbox_id))

    def kill(self) -> None:
        witness = self.running.pop(self.random.randrange(len(self.running)))
        witness.check()
        assert Sandbox.kill(witness.sandbox_id), "it was there"

    def written(self) -> Witness:
        witness = self.random.choice(self.running)
        witness.write()
        return witness

    def arrived(self, witness: Witness) -> None:
        witness.check()
        self.running.append(witness)


def survive(
    api: Api,
    disturb: Callable[[bool], None],
    *,
    rounds: int,
    trainers: int,
    longest_life: float,
    others: AbstractContextManager[object] | None = None,
) -> None:
    """Disturbs the node at random instants, its start-up included, then checks every sandbox.

    `disturb` is told whether the node has come up since the last time, and must not wait for it to
    answer. `others` are further clients, which have left nothing behind when they end.
    """
    progress = Progress()
    chance = random.Random(rounds)
    clients = [Trainer(api, progress, seed) for seed in range(trainers)]
    with others or nullcontext(), ThreadPoolExecutor(trainers) as pool:
        working = [pool.submit(client.work) for client in clients]

        def wait_for_progress() -> None:
            before = progress.completed
            wait_until(
                lambda: progress.completed > before or any(it.done() for it in working),
                "an operation completes",
                600,
            )

        try:
            for round in range(rounds + 1):
                is_up = round == rounds or chance.random() > 0.15
                if is_up:
                    wait_until(api.healthy, "the node is back", 300)
                    # A killed node starts its VMs afresh, so on a slow host kills that did not
                    # wait for progress would only ever hit the first create.
                    if round % 4:
                        wait_for_progress()
                # Steps last from a millisecond to seconds, and each scale is as likely.
                time.sleep(longest_life / 1000 ** chance.random() / (1 if is_up else 10))
                if round == rounds or any(client.done() for client in working):
                    break
                disturb(is_up)
        finally:
            progress.over = True
        for client in working:
            client.result()

    states = {w.sandbox_id: "running" for client in clients for w in client.running}
    states |= {w.sandbox_id: "paused" for client in clients for w in client.paused}
    assert {row["sandboxID"]: row["state"] for row in api.sandboxes()} == states
    snapshots = {f"aenv/{TEMPLATE}:default"}.union(*(client.snapshots for client in clients))
    assert {row["snapshotID"] for row in api.snapshots()} == snapshots
    for trainer in clients:
        while trainer.paused:
            trainer.resume()
        for witness in trainer.running:
            witness.check()
    done: Counter[str] = sum((client.done for client in clients), Counter())
    print(f"{rounds} rounds under {dict(done)}: no error")
    assert done.total() > trainers


def kill_or_replace(nodes: Sequence[Node]) -> Callable[[bool], None]:
    """For `survive`. One round in four is a takeover, and one in eight replaces the front too."""
    rounds = itertools.count()

    def disturb(is_up: bool) -> None:
        number = next(rounds)
        node = nodes[number // 8 % len(nodes)]
        if is_up and number % 4 == 3:
            node.wait_healthy()
            if number % 8 == 7:
                node.env["AENV_SANDBOX_PROXY_DOMAINS"] = f"localhost:{node.port},r{number}.test"
            node.take_over()
        else:
            node.kill()
            node.start(wait=False)

    return disturb
