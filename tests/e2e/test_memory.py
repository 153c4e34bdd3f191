"""Guests give their free memory back, and captures miss nothing of what they keep."""

import os
import re
import struct
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import procfs, wait_until
from harness.ballast import Ballast
from harness.failpoints import interrupted, unanswered
from harness.packing import journal_state
from harness.witness import LIFETIME

MIB = 1 << 20
PAGE = 4096
CAN_TRACK = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 7)


def post(ballast, action, body=None):
    reply = ballast.node.request("POST", f"/sandboxes/{ballast.sandbox_id}/{action}", body or {})
    assert reply.status in (201, 204), reply
    return reply.json() if reply.body else None


def fork(ballast, count=1):
    slots = post(ballast, "fork", {"count": count, "timeout": LIFETIME})
    return [Ballast(ballast.node, slot["sandbox"]["sandboxID"]) for slot in slots]


def check_snapshot(ballast):
    copy = Sandbox.create(post(ballast, "snapshots")["snapshotID"], timeout=LIFETIME)
    Ballast(ballast.node, copy.sandbox_id).do("check")
    copy.kill()


def pause_and_resume(ballast):
    post(ballast, "pause")
    Sandbox.connect(ballast.sandbox_id, timeout=LIFETIME)


def saved_memory(node, sandbox_id):
    state = journal_state(node)
    return state["sandboxes"][sandbox_id]["checkpoint"]["memory"]


def mapping(ballast):
    """What /proc/PID/smaps says of the guest's memory."""
    smaps = procfs.read(ballast.node.vm_pid(ballast.sandbox_id), "smaps")
    (found,) = (it for it in re.split(r"\n(?=[0-9a-f]+-)", smaps) if " /vm/memory\n" in it)
    return found


def private_mib(ballast):
    return procfs.kib(mapping(ballast), "Anonymous") // 1024


def is_tracked(ballast):
    return " uw" in mapping(ballast).partition("VmFlags:")[2]


def await_return(ballast, mib, free):
    before = private_mib(ballast)
    free()
    wait_until(lambda: private_mib(ballast) < before - mib, "the host has the memory back")


def test_freed_memory_returns_to_the_host_leaves_siblings_whole_and_is_not_saved(node):
    parent = Ballast.start(node)
    parent.do("fill", 0, 48)
    child, sibling = fork(parent, 2)
    assert is_tracked(parent) == CAN_TRACK

    # These are the very pages that the sibling reads from the device that they share.
    child.do("change", 0, 48)
    await_return(child, 32, lambda: child.do("free", 0, 48))
    sibling.do("check")

    post(child, "pause")
    layer = node.home / "layers" / saved_memory(node, child.sandbox_id)["layers"][-1]
    assert layer.stat().st_size < 32 * MIB


def test_node_holds_little_more_for_reading_events_and_for_captures(new_node):
    def held_mib():
        return procfs.status_kib(node.process.pid, "RssAnon") / 1024

    # What a process holds depends on all it has done, so this one has not even built `base`.
    node = new_node()
    Sandbox.create().kill()
    node.kill()
    node.start()
    fresh = held_mib()

    ballast = Ballast.start(node)
    assert node.request("GET", f"/sandboxes/{ballast.sandbox_id}/events").status == 200
    ballast.do("fill", 0, 16)
    for child in fork(ballast, 3):
        child.do("change", 0, 16)
        post(child, "pause")
    # It grows by 2 or 3 MiB. sled's histograms alone, if they were touched, would take 20.
    wait_until(lambda: held_mib() < fresh + 10, f"the node is near its first {fresh:.1f} MiB", 60)


@pytest.mark.full
def test_changing_memory_survives_snapshots_frees_pauses_and_forks(node):
    ballast = Ballast.start(node)
    ballast.do("fill", 0, 128)
    ballast.do("churn", 64)
    for _ in range(2):
        ballast.do("change", 64, 64)
        check_snapshot(ballast)
        # The chain now holds these, and the mapping reverts to something older.
        await_return(ballast, 32, lambda it=ballast: it.do("free", 64, 64))
        post(ballast, "snapshots")
        ballast.do("change", 64, 64)
        for _ in range(3):
            post(ballast, "snapshots")
        check_snapshot(ballast)
        (child,) = fork(ballast)
        pause_and_resume(ballast)
        ballast.do("check")
        Sandbox.kill(ballast.sandbox_id)
        ballast = child
    ballast.do("check")


def unsaved_pages(ballast, chain, scratch):
    """A stopped guest's private pages that the chain has other data for. Free ones are zeros."""
    node, pid = ballast.node, ballast.node.vm_pid(ballast.sandbox_id)
    layers = (str(node.home / "layers" / layer) for layer in chain)
    node.cli("layer", "flatten", "--output", str(scratch), *layers)
    start, end = (int(address, 16) for address in mapping(ballast).split()[0].split("-"))
    with (
        open(f"/proc/{pid}/pagemap", "rb") as pagemap,
        open(f"/proc/{pid}/mem", "rb") as memory,
        scratch.open("rb") as saved,
    ):
        entries = os.pread(pagemap.fileno(), (end - start) // PAGE * 8, start // PAGE * 8)
        present_and_anonymous = [
            page * PAGE
            for page, (entry,) in enumerate(struct.iter_unpack("Q", entries))
            if entry >> 61 == 0b100
        ]
        assert len(present_and_anonymous) > 32 * MIB // PAGE
        return [
            at
            for at in present_and_anonymous
            if os.pread(saved.fileno(), PAGE, at)
            not in (bytes(PAGE), os.pread(memory.fileno(), PAGE, start + at))
        ]


@pytest.mark.full
def test_no_page_is_missed_when_the_node_dies_in_a_capture(new_node, tmp_path):
    node = new_node()
    ballast = Ballast.start(node)
    ballast.do("fill", 0, 96)
    ballast.do("churn", 64)
    path = f"/sandboxes/{ballast.sandbox_id}/snapshots"
    # The first death follows the start of tracking, and the others a reset of its record.
    for step in ("memory", "memory", "sealed", "resumed"):
        ballast.do("change", 64, 32)
        assert interrupted(node, f"capture-{step}", path, {}).status == 201
        assert is_tracked(ballast) == CAN_TRACK
    check_snapshot(ballast)

    # A node that dies here leaves the guest stopped, exactly as it was saved.
    chain, before = saved_memory(node, ballast.sandbox_id)["layers"], node.layers()
    node.kill()
    node.start(env={"AENV_FAILPOINT": "capture-marked"})
    unanswered(node, lambda: node.request("POST", path, {}))
    (top,) = (name for name in node.layers() - before if name.endswith(".memory"))
    # The lowest layer is the kernel's modules.
    assert unsaved_pages(ballast, [*chain[1:], top], tmp_path / "memory") == []


@pytest.mark.full
def test_guests_of_the_release_keep_their_devices(new_node, released):
    with released():
        node = new_node()
        running = Ballast.start(node)
        running.do("fill", 0, 32)
        running.do("churn", 32)
        (paused,) = fork(running)
        post(paused, "pause")
    kind = saved_memory(node, paused.sandbox_id)["vmm"]["kind"]

    node.kill()
    node.start()
    Sandbox.connect(paused.sandbox_id, timeout=LIFETIME)
    for ballast in (running, paused):
        post(ballast, "snapshots")
        check_snapshot(ballast)
        pause_and_resume(ballast)
        ballast.do("check")
        assert saved_memory(node, ballast.sandbox_id)["vmm"]["kind"] == kind
        command = Path(f"/proc/{node.vm_pid(ballast.sandbox_id)}/cmdline").read_text()
        assert ("virtio-balloon" in command) == kind.endswith("-balloon")


def test_snapshot_leaves_out_pages_freed_just_before_it_and_keeps_those_between_them(node, sandbox):
    def run(of, script):
        return of.commands.run(f"cd /dev/shm; {script}", user="root").stdout

    # A first capture gives up on a guest that is slow to say where its kernel is.
    sandbox.create_snapshot()
    # Fragments of this size are never reported.
    sums = run(sandbox, "head -c 48M /dev/urandom | split -b 256K -d -a 3; md5sum x??[05]")
    run(sandbox, "rm x??[!05]")
    snapshot = sandbox.create_snapshot()
    layer = node.home / "layers" / saved_memory(node, sandbox.sandbox_id)["layers"][-1]
    assert 9 * MIB < layer.stat().st_size < 22 * MIB
    copy = Sandbox.create(snapshot.snapshot_id)
    for guest in (sandbox, copy):
        assert run(guest, "head -c 48M /dev/zero >new; md5sum x*") == sums
