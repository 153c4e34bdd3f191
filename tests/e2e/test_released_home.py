"""A home that the released commit wrote opens, with all that was in it.

`tests/released/write_home.py` made it. Its guests' saved memory is not kept, so `test_upgrade.py`
is what resumes those.
"""

import json
import subprocess
import time
from contextlib import closing

import pytest
from e2b import Sandbox

from harness import Node, wait_until
from harness.images import await_commit, output
from harness.released import CLUSTER, ENV, HOME_ARCHIVE, ask

FAKETIME = "/usr/lib/x86_64-linux-gnu/faketime/libfaketimeMT.so.1"
#: As the changelog says, a tag is now listed from its build's start.
CHANGED = {"/templates/failed/tags"}


@pytest.fixture
def said(tmp_path):
    """What the release said about the home, which is now in `tmp_path`."""
    subprocess.run(["tar", "-xf", HOME_ARCHIVE, "--xattrs", "-C", tmp_path], check=True)
    return json.loads((tmp_path / "said.json").read_text())


@pytest.fixture
def node(said, tmp_path):
    """Not started. Receipts and builds expire, so its clock goes on from the release's."""
    clock = {
        "LD_PRELOAD": FAKETIME,
        "FAKETIME": f"{said['time'] + 2 - int(time.time()):+}",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "NO_FAKE_STAT": "1",
    }
    with closing(Node(tmp_path, env=ENV | clock)) as node:
        node.api_key = said["keys"]["default"]
        node.use()
        (tmp_path / "config.toml").touch()
        yield node


def cut_to(new, old):
    """`new`, without the fields that have been added since `old`."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: cut_to(value, old[key]) for key, value in new.items() if key in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return [*map(cut_to, new, old)]
    return new


def journal(node, *args):
    return node.cli("journal", *args).stdout


def test_its_journal_reads_as_it_did_and_exports_byte_for_byte(node, said):
    last = json.loads(said["exports"]["json"].splitlines()[-1])
    checkpoints = [int(it.stem) for it in node.home.glob("journal/*.checkpoint")]
    assert 0 < max(checkpoints) < last["lsn"]

    for form, text in said["exports"].items():
        assert journal(node, "export", "--output", form) == text
    # The state names an `owner` in its place.
    state = said["journal"]["state"]
    for it in [*state["snapshots"].values(), *(it["spec"] for it in state["sandboxes"].values())]:
        del it["recipe"]
    for command, old in said["journal"].items():
        assert cut_to(json.loads(journal(node, command, "--output", "json")), old) == old
    journal(node, "verify", "--head", said["journal"]["verify"]["head"])


def test_a_node_answers_as_the_release_did(node, said):
    def without_base(answer):
        """Which is built again, with today's agent."""
        status, body = answer
        if isinstance(body, list):
            body = [row for row in body if not row.get("isDefault")]
        return [status, body]

    node.start()
    for _ in ("from the release's checkpoint", "after a stop of its own"):
        for path, old in said["answers"].items():
            old, new = without_base(old), without_base(ask(node, "GET", path))
            if new[0] == 404:
                # It now goes on to say why a sandbox has ended.
                new[1]["message"] = new[1]["message"].partition(": it ended as ")[0]
            assert (cut_to(new, old) == old) != (path in CHANGED), (path, old, new)
        for request, old in said["repeats"]:
            assert cut_to(ask(node, "POST", **request), old) == old, request

        assert [row["id"] for row in node.request("GET", "/nodes").json()] == [said["node"]]
        assert node.request("GET", "/aenv/cluster/status", headers=CLUSTER).json()["draining"]
        assert node.request("POST", "/sandboxes", {"templateID": "base"}).status == 503
        statuses = {
            name: node.request("GET", "/v2/sandboxes", headers={"X-API-Key": key}).status
            for name, key in said["keys"].items()
        }
        assert statuses == {"default": 200, "trainer": 200, "revoked": 401}
        node.restart()


def test_its_disks_start_its_build_goes_on_and_a_kept_cursor_resumes(node, said, tmp_path):
    node.start()
    drained = node.request("PUT", "/aenv/cluster/draining", {"draining": False}, headers=CLUSTER)
    assert drained.status == 204

    waiting = said["builds"]["waiting"]
    recipe = {"fromTemplate": "app:stable", "unmodified": True}
    assert node.request("POST", f"/v2{waiting}", recipe).status == 202
    paused = Sandbox.connect(said["sandboxes"]["without memory"])
    assert [paused.files.read(it) for it in ("/note", "/count")] == ["in the sandbox", "25"]
    token = said["answers"][f"/sandboxes/{paused.sandbox_id}"][1]["envdAccessToken"]
    route = {"E2b-Sandbox-Id": paused.sandbox_id, "E2b-Sandbox-Port": "49983"}
    variables = node.request("GET", "/envs", headers=route | {"X-Access-Token": token}).json()
    assert variables["SECRET"] == "sealed in the journal"
    assert Sandbox.create("disk:v1").files.read("/note") == "in the snapshot"

    def status():
        return node.request("GET", f"{waiting}/status").json()["status"]

    wait_until(lambda: status() != "building", "the build has ended", 600)
    assert status() == "ready"
    assert Sandbox.create("waiting").files.read("/note") == "in the template"
    await_commit(node, "waiting")
    wait_until(lambda: " ready\n" in node.log(), "base has been built again", 300)
    assert output(Sandbox.create(), "id -un") == "user"

    node.delete_everything()
    assert node.stop() == 0
    kept = said["exports"]["json"]
    resumed = journal(node, "export", "--cursor", json.loads(kept.splitlines()[-1])["cursor"])
    assert resumed and kept + resumed == journal(node, "export")
    (tmp_path / "audit").write_text(kept + resumed)
    head = json.loads(resumed.splitlines()[-1])["cursor"]
    journal(node, "verify", "--export", tmp_path / "audit", "--head", head)
    journal(node, "verify", "--head", said["journal"]["verify"]["head"])
