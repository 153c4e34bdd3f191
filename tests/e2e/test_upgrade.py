"""A home, its VMs and its block daemon pass from the released commit to this one."""

import filecmp
import subprocess
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import aenv_binary, wait_until
from harness.images import await_commit, detail, output
from harness.released import released_binary
from harness.witness import LIFETIME, Witness, make_template

pytestmark = pytest.mark.full


def take_over(node):
    """Returns the release's node, which may still carry streams."""
    assert Path(f"/proc/{node.process.pid}/exe").samefile(released_binary())
    assert not filecmp.cmp(released_binary(), aenv_binary(), shallow=False)
    old, node.process = node.process, node.spawn("--takeover")
    wait_until(lambda: node.log().count("listening on") == 2, "the new node serves")
    return old


def test_what_the_release_left_is_whole_and_takes_new_operations(new_node, released):
    with released():
        node = new_node(config="[journal]\ncheckpoint_records = 10")
        make_template(node)
        running, paused = Witness.create(node), Witness.create(node)
        running.write()
        paused.write()
        Sandbox.pause(paused.sandbox_id)
        exported = node.cli("journal", "export", "--output", "json").stdout

    old = take_over(node)
    running.check()
    Sandbox.connect(paused.sandbox_id, timeout=LIFETIME)
    paused.check()
    await_commit(node, "witness")
    # Enough for a compaction, which the release's block daemon follows.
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


def test_a_commit_and_a_waiting_build_go_on_and_the_releases_running_build_fails(
    new_node, released
):
    def new_build(name):
        path = "/templates/{templateID}/builds/{buildID}"
        return path.format(**node.request("POST", "/v3/templates", {"name": name}).json())

    def start(build, command):
        recipe = {"fromTemplate": "base", "steps": [{"type": "RUN", "args": [command]}]}
        assert node.request("POST", f"/v2{build}", recipe).status == 202

    def status(build):
        return node.request("GET", f"{build}/status").json()

    def ending(build):
        wait_until(lambda: status(build)["status"] != "building", "the build has ended", 600)
        return status(build)

    with released():
        node = new_node()
        make_template(node)
        await_commit(node, "witness")
        running = new_build("running")
        start(running, "echo under way; sleep 900")
        wait_until(lambda: "'under way'" in str(status(running)), "the step runs", 600)
        witness = Witness.create(node)
        witness.write()
        # A repository that cannot be written to keeps the snapshot uncommitted.
        store = node.home / "snapshot-store"
        subprocess.run(["mount", "--bind", "-o", "ro", store, store], check=True)
        Sandbox.connect(witness.sandbox_id).create_snapshot(name="late")
        waiting = new_build("waiting")

    assert take_over(node).wait(timeout=120) == 0
    assert (detail(node, "late")["committed"], status(waiting)["status"]) == (False, "waiting")
    subprocess.run(["umount", "--lazy", store], check=True)
    await_commit(node, "late")
    assert [*store.glob("names/late:default/*")]
    witness.copy(Witness.create(node, "late").sandbox_id).check()

    assert "the node stopped during the build" in ending(running)["reason"]["message"]
    start(waiting, "echo built >note")
    assert ending(waiting)["status"] == "ready"
    assert output(Sandbox.create("waiting"), "cat note") == "built"
    witness.check()
    owned = {it["sandboxID"] for it in node.sandboxes()}
    wait_until(lambda: set(node.vms().values()) == owned, "no build has a VM")
    node.cli("journal", "verify")
