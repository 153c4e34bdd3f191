"""Any image starts from a saved kernel, and is as much its own machine as if it had booted."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import failpoints, procfs
from harness.images import output, reboot, start_cold, tree
from harness.registry import build_layout
from harness.waiting import wait_until
from harness.witness import LIFETIME

FALLBACK = "cannot start from a saved kernel"


@pytest.fixture(scope="module")
def image(busybox, registry, tmp_path_factory):
    return registry.push(build_layout(tmp_path_factory.mktemp("layout"), [busybox]), "preboot:1")


def kernels(node, memory_mib=256):
    """The directories of the whole saved kernels of that size."""
    return [it.parent for it in node.home.glob(f"run/kernels/*.{memory_mib}.*/*.vmstate")]


def kernel_of(node, sandbox):
    """The directory of the saved kernel that a running guest began as, if any."""
    link = Path(f"/proc/{node.vm_pid(sandbox.sandbox_id)}/cwd/kernel.layer")
    saved = node.home.glob("run/kernels/*/*.disk254")
    return next((it.parent for it in saved if link.exists() and it.samefile(link)), None)


def test_a_burst_of_first_starts_shares_one_kernel_and_nothing_that_a_boot_makes_unique(
    node, image
):
    sizes = [1024, 2048, 3072]
    with ThreadPoolExecutor(len(sizes)) as pool:
        starts = [pool.submit(start_cold, node, image, memoryMB=192, diskSizeMB=it) for it in sizes]
        sandboxes = [it.result() for it in starts]
    (kernel,) = kernels(node, 192)
    assert [kernel_of(node, it) for it in sandboxes] == [kernel] * len(sizes)
    for unique in ("cat /proc/sys/kernel/random/boot_id", "head -c 16 /dev/urandom | md5sum"):
        assert len({output(it, unique) for it in sandboxes}) == len(sizes)
    for sandbox, size in zip(sandboxes, sizes, strict=True):
        before = int(time.time())
        assert before - 30 <= int(output(sandbox, "date +%s")) <= time.time() + 1
        assert int(output(sandbox, "blockdev --getsize64 /dev/vda")) == size << 20
        assert int(output(sandbox, "df -m / | tail -1").split()[1]) > 0.9 * size
        assert output(sandbox, "grep ' / ' /proc/mounts | cut -d' ' -f1,3") == "/dev/vda ext4"


def test_saved_memory_is_a_small_layer_above_the_kernels_which_is_stored_once(node, image):
    sandbox = start_cold(node, image)
    pages = next(kernel_of(node, sandbox).glob("*.disk254"))
    output(sandbox, "head -c 1000000 /dev/urandom >/dev/shm/own")
    digest = output(sandbox, "md5sum /dev/shm/own")
    before = node.layers()
    (child,) = sandbox.fork(timeout=LIFETIME)
    new = {it.partition(".")[2]: node.home / "layers" / it for it in node.layers() - before}
    assert new["disk254"].samefile(pages)
    assert new["memory"].stat().st_size < pages.stat().st_size / 2

    sandbox.kill()
    child.pause()
    assert output(child.connect(), "md5sum /dev/shm/own") == digest


def test_a_standby_serves_any_image_and_a_dead_one_costs_only_time(
    node, image, busybox, registry, tmp_path
):
    def standbys():
        return set(node.vmms()) - set(node.vms())

    for _ in range(2):
        start_cold(node, image, memoryMB=160).kill()
    own = tree(tmp_path / "own", {"name": "another"})
    another = registry.push(build_layout(tmp_path / "layout", [busybox, own]), "preboot:2")

    def ready():
        pids = {it for it in standbys() if "\x00160M\x00" in procfs.read(it, "cmdline")}
        said = node.log()
        return {it for it in pids if f"standby is ready vm={node.vmms().get(it)}" in said}

    pids = wait_until(lambda: len(found := ready()) >= 2 and found, "standbys are ready")
    sandbox = start_cold(node, another, memoryMB=160)
    assert node.vm_pid(sandbox.sandbox_id) in pids
    assert output(sandbox, "echo kept >/note; cat /name") == "another"
    sandbox.pause()
    assert output(sandbox.connect(), "cat /note") == "kept"

    for pid in wait_until(ready, "another is ready"):
        os.kill(pid, signal.SIGKILL)
    reboot(node, sandbox)
    assert output(sandbox, "cat /note") == "kept"
    assert kernel_of(node, sandbox)


def test_a_damaged_kernel_costs_a_boot_and_is_made_again(node, image):
    first = start_cold(node, image, memoryMB=144)
    (damaged,) = kernels(node, 144)
    next(damaged.glob("*.vmstate")).write_bytes(b"rubbish")
    booted = start_cold(node, image, memoryMB=144)
    assert (output(booted, "echo up"), kernel_of(node, booted)) == ("up", None)
    assert FALLBACK in node.log() and kernels(node, 144) == []

    # Its files stay for as long as a guest runs on them.
    assert damaged.exists()
    first.pause()
    wait_until(lambda: not damaged.exists(), "the kernel is collected")
    assert output(first.connect(), "echo up") == "up"
    wait_until(lambda: kernel_of(node, start_cold(node, image, memoryMB=144)), "another is used")


def test_a_root_that_cannot_be_mounted_says_so_and_is_not_blamed_on_the_kernel(node, image):
    sandbox = start_cold(node, image)
    kernel, path = kernel_of(node, sandbox), f"/sandboxes/{sandbox.sandbox_id}"
    output(sandbox, "sync; dd if=/dev/zero of=/dev/vda bs=1 seek=1080 count=2 conv=fsync")
    assert node.request("POST", f"{path}/pause", {"memory": False}).status == 204
    reply = node.request("POST", f"{path}/connect", {"timeout": LIFETIME})
    assert "cannot mount /dev/vda (ext4) as the root" in reply.json()["message"], reply
    assert node.state(sandbox.sandbox_id) == "paused"
    assert kernel in kernels(node)


@pytest.mark.full
def test_a_crash_at_any_step_leaves_nothing_and_the_start_goes_on(new_node, image):
    node = new_node(config="pool.enabled = false")
    for number, step in enumerate(["kernel-booted", "kernel-placed", "kernel-disks"]):
        size = 128 + 2 * number
        body = {"image": image, "timeout": LIFETIME, "memoryMB": size}
        reply = failpoints.interrupted(node, step, "/sandboxes-cold", body)
        assert reply.status == 201, reply
        sandbox = Sandbox.connect(reply.json()["sandboxID"])
        assert [kernel_of(node, sandbox)] == kernels(node, size)

        # An adopted guest is still saved above its kernel.
        output(sandbox, "echo kept >/dev/shm/note")
        failpoints.interrupted(node, "capture-placed", f"/sandboxes/{sandbox.sandbox_id}/pause", {})
        assert output(sandbox.connect(), "cat /dev/shm/note") == "kept"
        sandbox.kill()
    node.assert_no_leaks()
    whole = len(list(node.home.glob("run/kernels/*/*.vmstate")))
    wait_until(lambda: len(os.listdir(node.home / "run/kernels")) == whole, "the torn one is gone")


@pytest.mark.full
def test_turned_off_it_boots_and_saved_guests_outlast_their_kernel(new_node, image):
    node = new_node()
    sandbox = start_cold(node, image)
    output(sandbox, "echo kept >/dev/shm/note")
    node.config = "machine.preboot = false"
    node.restart()
    wait_until(lambda: not os.listdir(node.home / "run/kernels"), "the kernels are collected")
    assert output(sandbox.connect(), "cat /dev/shm/note") == "kept"
    assert output(Sandbox.create(), "echo up") == "up"
    assert output(start_cold(node, image), "echo up") == "up"
    assert not os.listdir(node.home / "run/kernels")
