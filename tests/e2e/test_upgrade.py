"""A home, its VMs and its block daemon pass from an earlier release to this one."""

import os

import pytest
from e2b import Sandbox

from harness import wait_until
from harness.images import await_commit
from harness.witness import LIFETIME, Witness, make_template

PREVIOUS = os.environ.get("AENV_PREVIOUS_BIN")


@pytest.mark.full
@pytest.mark.skipif(not PREVIOUS, reason="UPGRADING WAS NOT TESTED: set AENV_PREVIOUS_BIN")
def test_what_an_earlier_release_left_is_whole_and_takes_new_operations(new_node, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setenv("AENV_BIN", PREVIOUS)
        node = new_node(config="[journal]\ncheckpoint_records = 10")
        make_template(node)
        running, paused = Witness.create(node), Witness.create(node)
        running.write()
        paused.write()
        Sandbox.pause(paused.sandbox_id)
        exported = node.cli("journal", "export", "--output", "json").stdout

    old, node.process = node.process, node.spawn("--takeover")
    wait_until(lambda: node.log().count("listening on") == 2, "the new node serves")
    running.check()
    Sandbox.connect(paused.sandbox_id, timeout=LIFETIME)
    paused.check()
    await_commit(node, "witness")
    # Enough for a compaction, which the earlier block daemon follows.
    for _ in range(30):
        running.write()
        assert node.request("POST", f"/sandboxes/{running.sandbox_id}/snapshots", {}).status == 201
    assert node.request("GET", f"/sandboxes/{running.sandbox_id}/metrics").status == 200
    old.kill()
    old.wait()

    node.restart()
    for witness in (running, paused):
        Sandbox.connect(witness.sandbox_id, timeout=LIFETIME)
        witness.check()
    Witness.create(node).check()
    node.cli("journal", "verify")
    assert node.cli("journal", "export", "--output", "json").stdout.startswith(exported)
