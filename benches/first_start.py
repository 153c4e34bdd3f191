"""An image that has never run, from a saved kernel and from a boot."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from harness import Node, standins
from harness.images import pull, tree
from harness.packing import journal_state
from harness.registry import Registry, build_layout
from harness.waiting import wait_until

from . import workload
from .client import LIFETIME, Client, unpooled_node
from .measure import QUICK, Row, timed

BOOTS = "[machine]\npreboot = false\n"
SAMPLES = 1 if QUICK else 7
#: The starts after which a node keeps a warm pool.
WARM_UPS = 2
#: Longer than a layer waits to be packed.
SETTLED_SECS = 1 if QUICK else 30


def workspaces(registry: Registry, directory: Path, count: int) -> Iterator[str]:
    """Images that have Debian in common, and each a task's repository on top."""
    debian = standins.unpack("debian", directory)
    for task in workload.TASKS[:count]:
        own = tree(directory / task, {"repo/task.sh": workload.checkout(task)})
        yield registry.push(build_layout(directory / "layout", [debian, own]), f"{task}:1")


def time_cold_start(node: Node, image: str) -> float:
    client = Client(node)
    body = {"image": image, **LIFETIME}
    elapsed, sandbox = timed(lambda: client.answered(client.post("/sandboxes-cold", body)))
    client.kill(sandbox)
    return elapsed


def first_start(directory: Path) -> Iterator[Row]:
    """Each image is converted beforehand, and started once on each node.

    A refill of the warm pool ends before the next sample begins, so that it slows neither side.
    """
    with ExitStack() as stack:
        registry = stack.enter_context(Registry(directory / "registry"))
        pooled = stack.enter_context(Node(directory / "pooled"))
        unpooled = stack.enter_context(unpooled_node(directory / "unpooled"))
        booting = stack.enter_context(Node(directory / "booting", config=BOOTS))
        samples: dict[Node, list[float]] = {pooled: [], unpooled: [], booting: []}
        images = list(workspaces(registry, directory, WARM_UPS + SAMPLES))
        for node in samples:
            for image in images:
                pull(node, image)
        os.sync()
        for number, image in enumerate(images, 1):
            for node, times in samples.items():
                times.append(time_cold_start(node, image))
                if number >= WARM_UPS:
                    wait_until(lambda: pooled.ready_in_pools()[0] >= 2, "the pool is full")
        boots = samples[booting][WARM_UPS:]
        yield Row.of_samples("first_start", samples[pooled][WARM_UPS:], boots)
        yield Row.of_samples("first_start/unpooled", samples[unpooled][WARM_UPS:], boots)


def mib_on_disk(files: list[Path]) -> float:
    return sum(file.stat().st_blocks for file in files) / 2048


def saved_kernels(node: Node) -> list[Path]:
    return list(node.home.glob("run/kernels/*/*.disk254"))


def own_memory(node: Node, template: str) -> list[Path]:
    """The files of a template's memory and VMM state, but for links to those of its node."""
    state = journal_state(node)
    named = [it for it in state["snapshots"].values() if it["name"] == f"{template}:default"]
    memory = named[0]["image"]["memory"]
    files = [node.home / "layers" / name for name in [*memory["layers"], memory["vm_state"]]]
    shared = [node.home / "run/modules", *saved_kernels(node)]
    return [file for file in files if not any(map(file.samefile, shared))]


def template_bytes(directory: Path) -> Iterator[Row]:
    """The baseline is the memory of a guest that booted, as it was captured."""
    with Node(directory / "booting", config=BOOTS) as node:
        baseline = mib_on_disk(own_memory(node, workload.make_template(node)))
    with Node(directory / "node") as node:
        template = workload.make_template(node)
        captured = settled = mib_on_disk(own_memory(node, template))
        while True:
            time.sleep(SETTLED_SECS)
            before, settled = settled, mib_on_disk(own_memory(node, template))
            if settled == before:
                break
        client = Client(node)
        client.kill(client.answered(client.create(template)))
        kernel = mib_on_disk(saved_kernels(node))
        note = f"{captured:.3g} as captured, above a kernel of {kernel:.3g} that is stored once"
        yield Row.of("template_bytes", settled, baseline, "MiB", note)
