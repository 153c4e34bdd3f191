"""Snapshots, and the routes of our own that build on them."""

import pytest
from e2b import Sandbox, SandboxException

MARKS = ("on-disk", "/dev/shm/in-memory")


def mark(sandbox, text):
    sandbox.commands.run(f"echo -n {text} | tee {' '.join(MARKS)}; sync")


def marks(sandbox):
    sandbox.commands.run("echo 3 >/proc/sys/vm/drop_caches", user="root")
    return {sandbox.files.read(path) for path in MARKS}


def test_each_snapshot_keeps_its_instant_and_outlives_its_source(sandbox):
    snapshots = {}
    for text in ("first", "second", "third"):
        mark(sandbox, text)
        snapshots[text] = sandbox.create_snapshot().snapshot_id
    sandbox.kill()
    assert Sandbox.delete_snapshot(snapshots.pop("second"))
    for text, snapshot in snapshots.items():
        assert marks(Sandbox.create(snapshot)) == {text}


def test_a_name_starts_its_latest_snapshot(sandbox):
    for text in ("old", "new"):
        mark(sandbox, text)
        snapshot = sandbox.create_snapshot(name="prepared")
    assert snapshot.snapshot_id == "aenv/prepared:default"
    for reference in ("prepared", "prepared:default", snapshot.snapshot_id):
        assert marks(Sandbox.create(reference)) == {"new"}


def test_snapshots_are_listed_by_source_and_in_pages(sandbox):
    Sandbox.create().create_snapshot()
    ours = {sandbox.create_snapshot().snapshot_id for _ in range(3)}
    pages = sandbox.list_snapshots(limit=2)
    first, second = pages.next_items(), pages.next_items()
    assert (len(first), len(second), pages.has_next) == (2, 1, False)
    assert {snapshot.snapshot_id for snapshot in first + second} == ours


def test_a_deleted_snapshot_starts_nothing_new_but_its_sandboxes_live_on(sandbox):
    mark(sandbox, "kept")
    snapshot = sandbox.create_snapshot().snapshot_id
    copy = Sandbox.create(snapshot)
    sandbox.kill()
    assert Sandbox.delete_snapshot(snapshot)
    assert not Sandbox.delete_snapshot(snapshot)
    with pytest.raises(SandboxException, match="404"):
        Sandbox.create(snapshot)
    copy.pause()
    copy.connect()
    assert marks(copy) == {"kept"}


def test_network_options_pass_through_a_snapshot_and_its_tags_unless_a_create_gives_them(node):
    def options(template, route="/v2/sandboxes", headers=None, **given):
        body = {"templateID": template, "timeout": 900, **given}
        created = node.request("POST", route, body, headers=headers)
        assert created.status == 201, created
        path = f"/sandboxes/{created.json()['sandboxID']}"
        found = node.request("GET", path).json()
        node.request("DELETE", path)
        network = found["network"]
        return found["allowInternetAccess"], network["allowOut"], network["allowPublicTraffic"]

    allowed = ["198.51.100.10"]
    network = {"allow_out": allowed, "allow_public_traffic": False}
    source = Sandbox.create(timeout=900, allow_internet_access=False, network=network)
    source.create_snapshot(name="branch:a")
    assert (
        node.request("POST", "/templates/tags", {"target": "branch:a", "tags": ["b"]}).status == 201
    )
    assert node.request("GET", "/snapshots/branch:b").json()["allowInternetAccess"] is False

    assert options("branch:b") == (False, allowed, False)
    assert options("branch:a", network={"allowPublicTraffic": True}) == (False, allowed, True)
    assert options("branch:a", network={"denyOut": []}) == (True, [], False)
    assert options("branch:a", "/sandboxes", allow_internet_access=True) == (True, [], False)
    # An older SDK's default is no choice of its caller's.
    by_default = options("branch:a", "/sandboxes", {"publisher": "e2b"}, allow_internet_access=True)
    assert by_default == (False, allowed, False)


def test_a_paused_sandbox_forks_without_waking(node, sandbox):
    mark(sandbox, "asleep")
    sandbox.pause()
    reply = node.request("POST", f"/aenv/sandboxes/{sandbox.sandbox_id}/fork", {"count": 2})
    assert reply.status == 201
    assert node.state(sandbox.sandbox_id) == "paused"
    children = [Sandbox.connect(slot["sandbox"]["sandboxID"]) for slot in reply.json()]
    assert [marks(child) for child in children] == [{"asleep"}] * 2


def test_a_rewind_restores_disk_and_memory_under_the_same_id_and_token(node, sandbox):
    mark(sandbox, "good")
    snapshot = sandbox.create_snapshot().snapshot_id
    mark(sandbox, "ruined")
    route = f"/aenv/sandboxes/{sandbox.sandbox_id}/rewind"
    assert node.request("POST", route, {"snapshotID": snapshot}).status == 204
    assert marks(sandbox) == {"good"}
