"""Stopping a node between two steps of an operation, and checking what its successor does."""

import http.client
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from e2b import Sandbox

from .api import Api, Reply
from .lab import LabNode
from .node import Node
from .waiting import wait_until
from .witness import LIFETIME, Witness

CAPTURE_STEPS = [
    f"capture-{step}"
    for step in ("begun", "stopped", "memory", "placed", "sealed", "marked", "resumed", "synced")
]
LAUNCH_STEPS = ["launch-devices", "launch-spawned", "launch-initialised"]
SLEEP_STEPS = ["capture-stopped", "capture-synced", "sleep-keeper", "sleep-kept", "release-killed"]
WAKE_STEPS = ["launch-spawned", "wake-loaded", "wake-journalled"]


T = TypeVar("T")


def interrupted(
    node: Node | LabNode, failpoint: str, path: str, body: object, method: str = "POST"
) -> Reply:
    return across(node, failpoint, lambda: node.request(method, path, body, timeout=900))


def across(node: Node | LabNode, failpoint: str, call: Callable[[], T]) -> T:
    """Has the node die at `failpoint` during a call, which its successor answers."""
    node.kill()
    node.start(env={"AENV_FAILPOINT": failpoint})
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(call)
        wait_until(lambda: reply.done() or not node.running(), "the node is down", 900)
        assert not reply.done(), f"the node did not stop at {failpoint}: {reply.result()}"
        node.start()
        return reply.result()


def unanswered(node: Node, call: Callable[[], object]) -> None:
    """The node is to die of `call`. Its front is then killed too, so nobody repeats the call."""
    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(call)
        try:
            assert node.process is not None and node.process.wait(timeout=300) == -signal.SIGKILL
        finally:
            node.kill_front()
        with suppress(OSError, http.client.HTTPException):
            calling.result()


def pause(node: Node | LabNode, witness: Witness, failpoint: str) -> None:
    reply = interrupted(node, failpoint, f"/sandboxes/{witness.sandbox_id}/pause", {})
    assert (reply.status, node.state(witness.sandbox_id)) == (204, "paused"), reply
    Sandbox.connect(witness.sandbox_id, timeout=LIFETIME)


def snapshot(node: Node | LabNode, witness: Witness, failpoint: str) -> None:
    before = len(node.snapshots())
    reply = interrupted(node, failpoint, f"/sandboxes/{witness.sandbox_id}/snapshots", {})
    assert (reply.status, len(node.snapshots())) == (201, before + 1), reply
    check_copy(node, witness, Witness.create(node, reply.json()["snapshotID"]).sandbox_id)


def fork(node: Node | LabNode, witness: Witness, failpoint: str) -> None:
    before = len(node.sandboxes())
    path = f"/sandboxes/{witness.sandbox_id}/fork"
    reply = interrupted(node, failpoint, path, {"timeout": LIFETIME})
    assert (reply.status, len(node.sandboxes())) == (201, before + 1), reply
    check_copy(node, witness, reply.json()[0]["sandbox"]["sandboxID"])


def check_copy(node: Api, witness: Witness, sandbox_id: str) -> None:
    witness.copy(sandbox_id).check()
    assert Sandbox.kill(sandbox_id)


OPERATIONS: list[Callable[[Node | LabNode, Witness, str], None]] = [pause, snapshot, fork]
