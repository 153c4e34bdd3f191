"""Captured layers are packed in the background, and compaction holds no more than it must."""

import pytest
from e2b import Sandbox

from harness import S3, procfs, wait_until
from harness.failpoints import unanswered
from harness.images import MIB, await_commit, output
from harness.packing import AT_ONCE, await_packing, captured, is_packed, journal_state
from harness.witness import LIFETIME, Witness, make_template


def snapshot(node, sandbox_id):
    return node.request("POST", f"/sandboxes/{sandbox_id}/snapshots", {}).json()["snapshotID"]


def delete(node, taken):
    assert node.request("DELETE", f"/templates/{taken}").status == 204


def replaced_files(node):
    """Those that the node or the block daemon keep on the disk, although no name leads to them."""
    links = (
        it for pid in (node.process.pid, node.block_pid("server")) for it in procfs.open_files(pid)
    )
    return [it for it in links if it.startswith(str(node.home)) and it.endswith("(deleted)")]


def test_checkpoints_shrink_under_a_running_guest_and_outlive_those_that_they_refer_to(
    new_node, tmp_path
):
    node = new_node(config=AT_ONCE, env={"AENV_IDLE_SLEEP_SECS": "0"})
    sandbox = Sandbox.create(timeout=LIFETIME)
    before, sums = node.disk_use("layers", "snapshot-store"), {}
    for step in range(3):
        digest = output(sandbox, f"seq {step} 3 2000000 >{step}.txt; sync; cat *.txt | md5sum")
        sums[snapshot(node, sandbox.sandbox_id)] = digest
    *older, last = sums
    await_commit(node, last)
    await_packing(node)
    # Each file is 5 MB on the disk, and as much again in the guest's cache.
    assert node.disk_use("layers", "snapshot-store") - before < 8 * MIB
    assert all(is_packed(captured(node, last, part)) for part in ("disk0", "memory"))
    wait_until(lambda: not replaced_files(node), "the plain files are freed")
    uncached = "echo 3 >/proc/sys/vm/drop_caches; cat /home/user/*.txt | md5sum"
    assert output(sandbox, uncached, "root") == sums[last]

    node.cli("layer", "pack", "--output", str(tmp_path / "top"), str(captured(node, last, "disk0")))
    assert "tar > ZFile > LSMT" in node.cli("layer", "inspect", str(tmp_path / "top")).stdout

    sandbox.kill()
    for taken in older:
        delete(node, taken)
    restored = Sandbox.create(last)
    assert (
        output(restored, "cat *.txt | md5sum") == output(restored, uncached, "root") == sums[last]
    )
    node.delete_everything()
    node.assert_no_leaks()


def test_kill_at_any_step_of_packing_loses_and_leaves_nothing(new_node):
    node = new_node(config=AT_ONCE)
    make_template(node)
    witness, kept = Witness.create(node), {}
    for failpoint in ("pack-written", "pack-held", "pack-swapped"):
        await_packing(node)
        node.kill()
        node.start(env={"AENV_FAILPOINT": failpoint})
        witness.write()
        known = {it["snapshotID"] for it in node.snapshots()}
        unanswered(node, lambda: snapshot(node, witness.sandbox_id))
        node.start()
        (taken,) = {it["snapshotID"] for it in node.snapshots()} - known
        kept[taken] = list(witness.notes)
    await_packing(node)
    witness.check()
    for taken, notes in kept.items():
        await_commit(node, taken)
        assert is_packed(captured(node, taken, "memory"))
        Witness(node, Witness.create(node, taken).sandbox_id, notes).check()
    stored = node.home.glob("snapshot-store/layers/sha256/" + "?" * 64)
    assert all(it.stat().st_nlink > 1 for it in stored), "the repository keeps a plain copy"
    node.delete_everything()
    node.assert_no_leaks()
    node.cli("journal", "verify")


@pytest.mark.parametrize("place", ["own", pytest.param("new", marks=pytest.mark.full)])
def test_another_node_starts_a_snapshot_that_was_packed_before_it_was_shared(
    new_node, tmp_path, place
):
    first = new_node(config=AT_ONCE)
    sandbox = Sandbox.create(timeout=LIFETIME)
    digest = output(sandbox, "seq 500000 | tee file | md5sum; sync")
    taken = snapshot(first, sandbox.sandbox_id)
    sandbox.kill()
    await_commit(first, taken)
    await_packing(first)
    store = first.home / "snapshot-store" if place == "own" else tmp_path / "store"
    first.config = f'[backend.posix_fs]\nsnapshot_store = "{store}"\n'
    first.restart()
    wait_until(
        lambda: [*store.glob("snapshots/*/snapshot.json")] and not (store / "packed.json").exists(),
        "it is shared",
    )
    assert is_packed(captured(first, taken, "memory"))
    new_node(config=first.config)
    assert output(Sandbox.create(taken), "md5sum <file") == digest


def test_sandbox_that_rewrites_one_file_holds_a_few_copies_of_it(new_node):
    node = new_node(config=AT_ONCE)
    sandbox = Sandbox.create(timeout=LIFETIME)
    rewrite = "dd if=/dev/urandom of=file bs=1M count=17 conv=notrunc,fsync; md5sum file"
    for _ in range(9):
        digest = output(sandbox, rewrite)
        sandbox.pause()
        await_packing(node)
        sandbox.connect(timeout=LIFETIME)

    wait_until(lambda: node.own_layer_bytes(".disk0") < 5 * 18 * MIB, "the dead copies are gone")
    assert output(sandbox, "md5sum file") == digest


@pytest.mark.full
def test_forks_of_a_long_chain_get_no_copies_of_it(new_node):
    node = new_node(config="[snapshot]\npack = false\n")
    parent = Sandbox.create(timeout=LIFETIME)
    for step in range(21):
        output(parent, f"head -c 1M /dev/urandom >{step}; sync")
        snapshot(node, parent.sandbox_id)
    forks = node.request(
        "POST", f"/sandboxes/{parent.sandbox_id}/fork", {"count": 2, "timeout": LIFETIME}
    )
    for child in (it["sandbox"]["sandboxID"] for it in forks.json()):
        history = journal_state(node)["sandboxes"][child]["checkpoint"]["disks"][0]["layers"]
        for _ in range(26):
            snapshot(node, child)

        def chain(child=child):
            return journal_state(node)["sandboxes"][child]["checkpoint"]["disks"][0]["layers"]

        wait_until(lambda: len(chain()) < len(history) + 20, "its own layers are merged")  # noqa: B023
        assert chain()[: len(history)] == history


@pytest.mark.full
def test_nothing_is_packed_until_the_releases_block_daemon_is_replaced(new_node, released):
    with released():
        node = new_node()
        sandbox = Sandbox.create(timeout=LIFETIME)
    node.config = AT_ONCE
    node.env["AENV_LOG_LEVEL"] = "debug"
    old, node.process = node.process, node.spawn("--takeover")
    wait_until(lambda: node.log().count("listening on") == 2, "the new node serves")
    old.kill()
    old.wait()
    digest = output(Sandbox.connect(sandbox.sandbox_id), "seq 100000 | tee file | md5sum; sync")
    taken = snapshot(node, sandbox.sandbox_id)
    wait_until(lambda: "packing is put off" in node.log(), "the daemon has refused")
    assert not is_packed(captured(node, taken, "memory"))
    node.restart()
    await_packing(node)
    assert is_packed(captured(node, taken, "memory"))
    assert output(Sandbox.create(taken), "md5sum <file") == digest


@pytest.mark.full
def test_packed_layer_is_read_and_committed_after_its_base_is_evicted(new_node, tmp_path):
    with S3(tmp_path / "s3") as s3:
        shared = s3.node_config()
        node = new_node(config=shared.replace("[snapshot]\n", AT_ONCE))
        sandbox = Sandbox.create(timeout=LIFETIME)
        digest = output(sandbox, "head -c 2M /dev/urandom | tee first | md5sum; sync")
        base = captured(node, snapshot(node, sandbox.sandbox_id), "disk0")
        output(sandbox, "cp first second; sync")
        sandbox.pause()
        await_packing(node)
        assert any(base.name in it for it in journal_state(node)["packing"]["bases"].values())
        node.config += "\n[image.cache]\ncapacity_gb = 0\n"
        node.restart()

        def is_evicted():
            # Eviction looks again only after an event.
            Sandbox.create().kill()
            return base.read_bytes().startswith(b"aenv-pointer")

        wait_until(is_evicted, "the base is evicted")
        sandbox.connect(timeout=LIFETIME)
        uncached = "echo 3 >/proc/sys/vm/drop_caches; md5sum </home/user/second"
        assert output(sandbox, uncached, "root") == digest
        taken = snapshot(node, sandbox.sandbox_id)
        await_commit(node, taken)
        new_node(config=shared)
        assert output(Sandbox.create(taken), uncached, "root") == digest
