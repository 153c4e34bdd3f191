"""A node's disk fills up, and is cleared."""

import errno
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from e2b import Sandbox

from harness import Node, wait_until
from harness.witness import Witness, incidents, make_template

MIB = 1 << 20


@pytest.fixture(params=["ext4", pytest.param("tmpfs", marks=pytest.mark.full)])
def small_node(request, tmp_path):
    """A node whose home is on a filesystem of its own, which a test may fill."""
    image, small = tmp_path / "image", tmp_path / "small"
    small.mkdir()
    source = ["-t", "tmpfs", "-o", "size=1G", "small"]
    if request.param == "ext4":
        subprocess.run(["mkfs.ext4", "-q", "-m0", image, "1G"], check=True)
        source = ["-o", "loop", image]
    subprocess.run(["mount", *source, small], check=True)
    try:
        # Packing would free room just as a test has taken it.
        with Node(
            small, config="orchestrator.start_wait_secs = 0\nsnapshot.pack = false\n"
        ) as node:
            node.use()
            yield node
            print(node.log()[-4000:])
    finally:
        subprocess.run(["umount", "--lazy", small], check=True)
        image.unlink(missing_ok=True)


def reserve(node):
    return shutil.disk_usage(node.directory).total // MIB // 16 * MIB


@contextmanager
def full_disk(node, but=0):
    path = node.directory / "ballast"
    path.touch()
    if (bulk := shutil.disk_usage(node.directory).free - max(but, 4 * MIB)) > 0:
        subprocess.run(["fallocate", "-l", str(bulk), path], check=True)
    if not but:
        with path.open("ab", buffering=0) as ballast, pytest.raises(OSError) as refusal:
            while True:
                ballast.write(bytes(4096))
        assert refusal.value.errno == errno.ENOSPC
    try:
        yield
    finally:
        path.unlink()


def start_writing(sandbox):
    """Writes 48 files of 1 MiB, syncs each, and prints their sums as they should be."""
    script = """set -e; for n in $(seq 48); do
        (echo $n; cat /dev/shm/noise) | tee file$n | md5sum; sync file$n
    done"""
    return sandbox.commands.run(script, background=True, timeout=0)


def writer():
    sandbox = Sandbox.create(timeout=1800)
    sandbox.commands.run("head -c 1M /dev/urandom >/dev/shm/noise; md5sum /bin/tee; seq 1; sync")
    return sandbox


def read_back(sandbox):
    sandbox.commands.run("sync; echo 3 >/proc/sys/vm/drop_caches", user="root", timeout=0)
    script = "touch still-writable; for n in $(seq 48); do md5sum <file$n; done"
    return sandbox.commands.run(script, timeout=0).stdout


def wait_until_held(node, sandbox):
    held = wait_until(lambda: incidents(node, sandbox.sandbox_id), "its writes are held")
    assert {cause: it["platform_fault"] for cause, it in held.items()} == {"disk_full": True}


def test_guests_that_write_through_a_full_disk_and_its_clearing_read_back_every_byte(small_node):
    node = small_node
    plain, captured, killed = guests = [writer() for _ in range(3)]
    with full_disk(node, but=reserve(node) + 12 * MIB):
        commands = [start_writing(it) for it in guests]
        for it in guests:
            wait_until_held(node, it)
        assert shutil.disk_usage(node.directory).free > reserve(node) - 8 * MIB

        health = node.request("GET", "/health")
        refusal = node.request("POST", "/v2/sandboxes", {"templateID": "base"})
        assert (health.status, refusal.status) == (503, 429)
        for reply in (health, refusal):
            assert "reserved_disk_mib" in reply.json()["message"]
            assert "taken by files outside the home (" in reply.json()["message"]

        captured.create_snapshot()
        assert killed.kill()
        plain.set_timeout(1700)
    for sandbox, command in zip((plain, captured), commands, strict=False):
        sums = command.wait().stdout
        assert len(set(sums.splitlines())) == 48 and read_back(sandbox) == sums
    wait_until(node.healthy, "the node is healthy again")


def test_with_no_byte_left_writes_still_wait_and_kills_still_work(small_node):
    node = small_node
    kept, killed = guests = [writer() for _ in range(2)]
    with full_disk(node):
        commands = [start_writing(it) for it in guests]
        for it in guests:
            wait_until_held(node, it)
        reply = node.request("POST", f"/sandboxes/{kept.sandbox_id}/pause", {})
        assert (reply.status, "No space left" in reply.json()["message"]) == (507, True), reply
        assert killed.kill()
    assert commands[0].wait().stdout == read_back(kept)


def test_a_full_disk_refuses_changes_and_loses_nothing(small_node):
    node = small_node
    make_template(node)
    witness, spare = Witness.create(node), Sandbox.create(timeout=900)
    route = f"/sandboxes/{witness.sandbox_id}"
    sandbox = Sandbox.connect(witness.sandbox_id)
    sandbox.commands.run("head -c 16M /dev/urandom >/dev/shm/big")
    big = sandbox.commands.run("md5sum /dev/shm/big").stdout
    witness.write()

    # There is room for what the guest was writing, and not for its memory.
    with full_disk(node, but=reserve(node) // 8 + 4 * MIB):
        for operation in ("snapshots", "pause"):
            reply = node.request("POST", f"{route}/{operation}", {})
            assert (reply.status, reply.headers["Should-Retry"]) == (507, "false"), reply
            assert "No space left" in reply.json()["message"]
    witness.write()
    wait_until(node.healthy, "the node has seen the room")
    copy = Sandbox.create(sandbox.create_snapshot().snapshot_id)
    witness.copy(copy.sandbox_id).check()
    assert copy.commands.run("md5sum /dev/shm/big").stdout == big
    copy.kill()

    sandbox.pause()
    with full_disk(node):
        route, timeout = f"/sandboxes/{spare.sandbox_id}", 1000
        while (
            reply := node.request("POST", f"{route}/timeout", {"timeout": timeout})
        ).status == 204:
            acknowledged, timeout = node.request("GET", route).json(), timeout + 1
        assert (reply.status, "journal is full" in reply.json()["message"]) == (507, True), reply
        node.kill()
        start_on_full_disk(node)
        assert node.request("GET", route).json() == acknowledged
        assert spare.kill()
    wait_until(node.healthy, "the node has seen the room")
    sandbox.connect()
    witness.check()
    node.cli("journal", "verify")


def start_on_full_disk(node):
    node.start(wait=False)

    def says_so():
        assert node.running(), node.log()[-2000:]
        try:
            return b"reserved_disk_mib" in node.request("GET", "/health").body
        except OSError:
            return False

    wait_until(says_so, "the node says that its disk is full")


def test_a_stopped_node_starts_on_a_full_disk_and_can_make_room(small_node):
    node = small_node
    kept, doomed = Sandbox.create(timeout=900), Sandbox.create(timeout=900)
    kept.files.write("kept", "whole")
    assert node.stop() == 0
    with full_disk(node):
        start_on_full_disk(node)
        assert not (node.home / "block/access.json").exists()
        assert doomed.kill()
    wait_until((node.home / "block/access.json").exists, "the daemon has saved its settings")
    wait_until(node.healthy, "the node has seen the room")
    assert kept.files.read("kept") == "whole"
