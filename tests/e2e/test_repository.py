"""Snapshots are committed to a repository that nodes share, and what nothing needs is freed."""

import shutil
from contextlib import suppress
from urllib.parse import quote

import pytest
from e2b import Sandbox

from harness import wait_until
from harness.failpoints import unanswered
from harness.images import MIB, await_commit, detail, output
from harness.packing import journal_state
from harness.s3 import S3
from harness.witness import LIFETIME, Witness, make_template

#: The 24 layers at which a sandbox's own are merged, its top one, and those of its template.
LONGEST = 30
STORED = ("layers", "snapshot-store", "incoming", "images", "block-cache")


@pytest.fixture(params=["s3", pytest.param("posix", marks=pytest.mark.full)])
def shared(request, tmp_path):
    """A repository's settings, and a function that gives the size of each of its objects."""
    if request.param == "posix":
        store = tmp_path / "store"

        def objects():
            sizes = {}
            for path in store.rglob("*"):
                with suppress(FileNotFoundError):
                    if path.is_file():
                        sizes[str(path.relative_to(store))] = path.stat().st_size
            return sizes

        yield f'[backend.posix_fs]\nsnapshot_store = "{store}"\n', objects
        return
    with S3(tmp_path / "s3") as s3:
        keys = f'access_key_id = "{s3.access_key_id}"\naccess_key_secret = "{s3.access_key_secret}"'
        place = f'endpoint = "{s3.endpoint}"\nbucket = "{s3.bucket}"\nregion = "{s3.region}"'
        yield (
            f'[snapshot]\nrepository_backend = "oss"\n[backend.oss]\n{place}\n{keys}\n',
            s3.objects,
        )


def delete(node, snapshot):
    assert node.request("DELETE", f"/templates/{quote(snapshot, safe='')}").status == 204


def test_second_node_starts_a_snapshot_lazily_and_keeps_it_alive(new_node, shared):
    config, objects = shared
    config += "[ublk.overlaybd]\ndownload_enable = false\n[image.cache]\ncapacity_gb = 0\n"
    first, second = new_node(config=config), new_node(config=config)
    first.use()
    source = Sandbox.create(
        timeout=LIFETIME, envs={"TOKEN": "hush-hush"}, allow_internet_access=False
    )
    digest = output(source, "head -c 8M /dev/urandom | tee big | md5sum; sync")
    source.commands.run("exec sleep 9999", background=True, timeout=0).disconnect()
    snapshot = source.create_snapshot(name="shared").snapshot_id
    assert detail(first, snapshot)["committed"]
    assert any(name.endswith("/snapshot.json") for name in objects())
    stored = sum(objects().values())

    # With no capacity, the first node keeps only pointers, unless they would free nothing.
    source.kill()
    if "oss" in config:
        wait_until(lambda: first.own_layer_bytes() < MIB, "its layers are evicted")
    again = Sandbox.create("shared")
    assert output(again, "pgrep -c sleep") == "1"
    again.kill()

    second.use()
    copy = Sandbox.create("shared", timeout=LIFETIME)
    assert output(copy, "echo $TOKEN; pgrep -c sleep") == "hush-hush\n1"
    assert copy.get_info().allow_internet_access is False
    assert second.disk_use("block-cache") < stored / 4

    # The snapshot goes for both, and its layers stay for the sandbox that reads them.
    delete(first, snapshot)
    wait_until(lambda: second.request("GET", "/snapshots/shared").status == 404, "it is gone")
    first.assert_no_leaks()
    first.restart()
    copy.pause()
    copy.connect()
    output(copy, "echo 3 > /proc/sys/vm/drop_caches", user="root")
    assert output(copy, "md5sum < big") == digest
    copy.kill()
    second.assert_no_leaks()
    wait_until(lambda: sum(objects().values()) < 4096, "the repository is empty")


@pytest.mark.full
def test_template_that_only_the_repository_has_is_made_public(new_node, tmp_path):
    config = f'[backend.posix_fs]\nsnapshot_store = "{tmp_path / "store"}"\n'
    first, second = new_node(config=config), new_node(config=config)
    first.use()
    source = Sandbox.create(timeout=LIFETIME)
    source.create_snapshot(name="app:v1")
    source.kill()
    assert second.request("PATCH", "/templates/app", {"public": True}).status == 200
    assert second.request("GET", "/templates/app").json()["public"]
    delete(first, "app")
    wait_until(lambda: second.request("GET", "/templates/app").status == 404, "it is gone")


@pytest.mark.parametrize("rounds", [2, pytest.param(100, marks=pytest.mark.full)])
def test_disk_use_returns_to_where_it_began(node, rounds):
    before = node.disk_use(*STORED)
    parent = Sandbox.create(timeout=LIFETIME)
    for number in range(rounds):
        (child,) = parent.fork(timeout=LIFETIME)
        child.files.write("note", str(number))
        snapshot = child.create_snapshot().snapshot_id
        if number % 2:
            await_commit(node, snapshot)
        child.kill()
        delete(node, snapshot)
    parent.kill()
    # The repository keeps its marker, and a list of this node's pins.
    wait_until(lambda: node.disk_use(*STORED) <= before + 16384, "the disk is as it was")


def longest_chain(node, sandbox_id):
    image = journal_state(node)["sandboxes"][sandbox_id]["checkpoint"]
    return max(len(image["disks"][0]["layers"]), len(image["memory"]["layers"]))


@pytest.mark.parametrize("steps", [40, pytest.param(1000, marks=pytest.mark.full)])
@pytest.mark.timeout(1800)
def test_sandbox_is_snapshotted_at_every_step_and_its_chains_stay_short(node, steps):
    make_template(node)
    witness = Witness.create(node)
    kept = {}
    for step in range(steps):
        witness.write()
        path = f"/sandboxes/{witness.sandbox_id}/snapshots"
        snapshot = node.request("POST", path, {}).json()["snapshotID"]
        if step in (0, steps // 2, steps - 1):
            kept[snapshot] = list(witness.notes)
        elif step % 2:
            delete(node, snapshot)
    wait_until(
        lambda: longest_chain(node, witness.sandbox_id) <= LONGEST, "the chains are compacted"
    )
    witness.check()
    for snapshot, notes in kept.items():
        Witness(node, Witness.create(node, snapshot).sandbox_id, notes).check()

    # The running VM lets go of the layers that were merged away.
    others = [it["sandboxID"] for it in node.sandboxes() if it["sandboxID"] != witness.sandbox_id]
    for sandbox_id in others:
        Sandbox.kill(sandbox_id)
    for snapshot in node.snapshots():
        delete(node, snapshot["snapshotID"])

    def disk_layers():
        """But for those that its packed layers refer to."""
        state = journal_state(node)
        image = state["sandboxes"][witness.sandbox_id]["checkpoint"]
        bases = state.get("packing", {}).get("bases", {})
        held, unseen = set(), [*image["disks"][0]["layers"], *image["memory"]["layers"]]
        while unseen:
            new = set(bases.get(unseen.pop(), ())) - held
            held, unseen = held | new, [*unseen, *new]
        return [name for name in node.layers() - held if name.endswith(".disk0")]

    wait_until(lambda: len(disk_layers()) <= LONGEST, "they are freed")
    assert len(node.layers()) < 250
    Sandbox.pause(witness.sandbox_id)
    Sandbox.connect(witness.sandbox_id, timeout=LIFETIME)
    witness.check()


def dies_at(node, failpoint, provoke):
    node.kill()
    node.start(env={"AENV_FAILPOINT": failpoint}, wait=False)
    wait_until(lambda: node.healthy() or not node.running(), "the node has started")

    def until_it_dies():
        while node.running():
            provoke()

    unanswered(node, until_it_dies)
    node.start()


def test_kill_in_a_commit_a_collection_or_a_compaction_loses_and_leaves_nothing(new_node):
    node = new_node()
    make_template(node)
    witness = Witness.create(node)
    node.cli("snapshot", "delete", "witness")
    node.kill()
    node.start()

    def snapshot():
        witness.write("kept")
        witness.notes = ["kept"]
        reply = node.request("POST", f"/sandboxes/{witness.sandbox_id}/snapshots", {})
        return reply.json()["snapshotID"]

    def snapshot_and_delete():
        await_commit(node, taken := snapshot())
        delete(node, taken)

    for failpoint in ("commit-begun", "commit-written", "withdraw-written", "collect-begun"):
        dies_at(node, failpoint, snapshot_and_delete)
    for failpoint in ("incoming-placed", "compact-journalled", "compact-rebased"):
        dies_at(node, failpoint, snapshot)
    witness.check()
    snapshots = [it["snapshotID"] for it in node.snapshots()]
    for taken in snapshots:
        await_commit(node, taken)
    assert len(list(node.home.glob("snapshot-store/snapshots/*/snapshot.json"))) == len(snapshots)
    for taken in (snapshots[0], snapshots[-1]):
        witness.copy(Witness.create(node, taken).sandbox_id).check()
    node.delete_everything()
    node.assert_no_leaks()
    node.cli("journal", "verify")


@pytest.mark.full
def test_share_that_is_not_mounted_is_not_taken_for_a_new_repository(new_node, tmp_path):
    store = tmp_path / "store"
    node = new_node(config=f'[backend.posix_fs]\nsnapshot_store = "{store}"\n')
    snapshot = Sandbox.create().create_snapshot().snapshot_id
    assert node.stop() == 0
    store.rename(tmp_path / "away")
    node.start()
    wait_until(lambda: "it is not mounted" in node.log(), "the node complains")
    assert output(Sandbox.create(snapshot), "echo local") == "local"
    delete(node, snapshot)
    assert not [path for path in store.rglob("*") if path.is_file()]
    shutil.rmtree(store, ignore_errors=True)
    (tmp_path / "away").rename(store)
    wait_until(lambda: not list(store.glob("snapshots/*/*")), "the deletion has reached it")
