"""Mixed SDK load on a node that is being killed, with a model of what it must hold afterwards."""

import random
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from e2b import Sandbox

from .api import Api
from .waiting import wait_until
from .witness import LIFETIME, TEMPLATE, Witness

T = TypeVar("T")


class Weather:
    """Tells a request that failed because the node went down from one that just failed."""

    def __init__(self) -> None:
        self.up = threading.Event()
        self.up.set()
        self.outages = 0
        self.completed = 0
        self.over = False

    def retry(self, attempt: Callable[[], T]) -> T:
        # A connection from before an outage can fail once more after it.
        stale_connections = 2
        while True:
            assert self.up.wait(600), "the node did not come back"
            before = self.outages
            try:
                return attempt()
            except Exception as error:
                from_the_node = isinstance(error, AssertionError) or str(error)[:3].isdigit()
                if self.outages == before and self.up.is_set():
                    stale_connections -= 1
                    if stale_connections < 0:
                        raise
                if from_the_node:
                    raise


class Trainer:
    """One client. It owns a few sandboxes, and repeats each request until it is answered."""

    def __init__(self, node: Api, weather: Weather, seed: int) -> None:
        self.node = node
        self.weather = weather
        self.random = random.Random(seed)
        self.running: list[Witness] = []
        self.paused: list[Witness] = []
        self.snapshots: dict[str, Witness] = {}
        self.done: Counter[str] = Counter()

    def work(self) -> None:
        while not self.weather.over:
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
            self.weather.completed += 1

    def create(self) -> None:
        template = self.random.choice([TEMPLATE, *self.snapshots])
        key = secrets.token_hex(8)
        new = self.weather.retry(
            lambda: Sandbox.create(template, timeout=LIFETIME, idempotency_key=key)
        )
        self.arrived(self.snapshots.get(template, Witness(self.node, "")).copy(new.sandbox_id))

    def use(self) -> None:
        witness = self.written()
        self.weather.retry(witness.check)
        sandbox = self.weather.retry(lambda: Sandbox.connect(witness.sandbox_id))
        self.weather.retry(lambda: sandbox.files.write("note", witness.notes[-1]))
        assert self.weather.retry(lambda: sandbox.files.read("note")) == witness.notes[-1]

    def pause(self) -> None:
        witness = self.written()
        self.weather.retry(lambda: Sandbox.pause(witness.sandbox_id))
        self.running.remove(witness)
        self.paused.append(witness)

    def resume(self) -> None:
        witness = self.paused.pop(0)
        assert self.weather.retry(lambda: self.node.state(witness.sandbox_id)) == "paused"
        self.weather.retry(lambda: Sandbox.connect(witness.sandbox_id, timeout=LIFETIME))
        self.arrived(witness)

    def snapshot(self) -> None:
        witness, once = self.written(), keyed()
        taken = self.weather.retry(lambda: Sandbox.create_snapshot(witness.sandbox_id, **once))
        self.snapshots[taken.snapshot_id] = witness.copy("")
        if len(self.snapshots) > 2:
            oldest = next(iter(self.snapshots))
            self.weather.retry(lambda: Sandbox.delete_snapshot(oldest))
            del self.snapshots[oldest]

    def fork(self) -> None:
        parent, once = self.written(), keyed()
        children = self.weather.retry(
            lambda: Sandbox.fork(parent.sandbox_id, count=2, timeout=LIFETIME, **once)
        )
        for child in children:
            assert isinstance(child, Sandbox), child
            self.arrived(parent.copy(child.sandbox_id))

    def kill(self) -> None:
        witness = self.running.pop(self.random.randrange(len(self.running)))
        self.weather.retry(witness.check)
        self.weather.retry(lambda: Sandbox.kill(witness.sandbox_id))

    def written(self) -> Witness:
        witness, note = self.random.choice(self.running), secrets.token_hex(4)
        self.weather.retry(lambda: witness.write(note))
        return witness

    def arrived(self, witness: Witness) -> None:
        self.weather.retry(witness.check)
        self.running.append(witness)


def keyed() -> dict[str, Any]:
    return {"api_headers": {"Idempotency-Key": secrets.token_hex(8)}}


def survive(
    node: Api,
    kill: Callable[[], None],
    start: Callable[[], None],
    *,
    kills: int,
    trainers: int,
    longest_life: float,
) -> None:
    """Kills the node at random instants, its start-up included, then checks every sandbox.

    `start` must not wait for the node to answer.
    """
    weather = Weather()
    chance = random.Random(kills)
    clients = [Trainer(node, weather, seed) for seed in range(trainers)]
    with ThreadPoolExecutor(trainers) as pool:
        working = [pool.submit(client.work) for client in clients]

        def wait_for_progress() -> None:
            before = weather.completed
            wait_until(
                lambda: weather.completed > before or any(it.done() for it in working),
                "an operation completes",
                600,
            )

        try:
            for round in range(kills + 1):
                if round < kills and chance.random() < 0.15:
                    time.sleep(chance.uniform(0, longest_life / 10))
                else:
                    wait_until(node.healthy, "the node is back", 300)
                    weather.up.set()
                    # A killed node starts its VMs afresh, so on a slow host kills that did not
                    # wait for progress would only ever hit the first create.
                    if round % 4:
                        wait_for_progress()
                    # Steps last from a millisecond to seconds, and each scale is as likely.
                    time.sleep(longest_life / 1000 ** chance.random())
                if round == kills or any(client.done() for client in working):
                    break
                weather.up.clear()
                weather.outages += 1
                kill()
                start()
        finally:
            weather.over = True
            weather.up.set()
        for client in working:
            client.result()

    states = {w.sandbox_id: "running" for client in clients for w in client.running}
    states |= {w.sandbox_id: "paused" for client in clients for w in client.paused}
    assert {row["sandboxID"]: row["state"] for row in node.sandboxes()} == states
    snapshots = {f"aenv/{TEMPLATE}:default"}.union(*(client.snapshots for client in clients))
    assert {row["snapshotID"] for row in node.snapshots()} == snapshots
    for trainer in clients:
        while trainer.paused:
            trainer.resume()
        for witness in trainer.running:
            witness.check()
    done: Counter[str] = sum((client.done for client in clients), Counter())
    print(f"{weather.outages} kills under {dict(done)}: no sandbox lost")
    assert weather.outages == kills and done.total() > trainers
