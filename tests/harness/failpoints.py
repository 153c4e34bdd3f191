"""Stopping a node between two steps of an operation, and checking what its successor does."""

import http.client
import secrets
from collections.abc import Callable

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


def interrupted(node: Node | LabNode, failpoint: str, path: str, body: object) -> Reply:
    """Has the node die at `failpoint` during a POST, and repeats that POST to its successor."""
    headers = {"Idempotency-Key": secrets.token_hex(8)}
    node.kill()
    node.start(env={"AENV_FAILPOINT": failpoint})
    try:
        reply = node.request("POST", path, body, headers=headers)
        raise AssertionError(f"the node did not stop at {failpoint}: {reply}")
    except (OSError, http.client.HTTPException):
        wait_until(lambda: not node.healthy(), "the node is down")
    if isinstance(node, Node):
        node.kill()
    node.start()
    return node.request("POST", path, body, headers=headers)


def pause(node: Node | LabNode, witness: Witness, failpoint: str) -> None:
    reply = interrupted(node, failpoint, f"/sandboxes/{witness.sandbox_id}/pause", {})
    assert (reply.status, node.state(witness.sandbox_id)) == (409, "paused"), "done only once"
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
