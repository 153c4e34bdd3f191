"""A VMM is confined, and what a guest does costs the host a bounded amount."""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import Node, procfs, wait_until
from harness.confinement import assert_confined
from harness.memory import outgrow

MIB = 1 << 20


def run(script):
    return subprocess.check_output(["bash", "-ec", script], text=True)


@pytest.fixture
def neighbour(node):
    """Has to work after the test, by which time the node and its front have grown by little."""
    pids, sandbox = (node.process.pid, node.front_pid("server")), Sandbox.create(timeout=900)
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = sum(procfs.status_kib(pid, "VmHWM") for pid in pids)
    yield sandbox
    assert sandbox.commands.run("echo alive", timeout=0).stdout == "alive\n"
    assert sum(procfs.status_kib(pid, "VmHWM") for pid in pids) - before < 32 << 10


def test_each_vmm_is_confined_on_its_own_also_after_a_crash_of_its_node(node, sandbox):
    (child,) = sandbox.fork(count=1, timeout=900)
    node.kill()
    node.start()
    for it in (sandbox, child):
        pid, info = node.vm_pid(it.sandbox_id), it.get_info()
        assert_confined(run, pid, str(node.home), vcpus=info.cpu_count, memory_mib=info.memory_mb)
        assert int(procfs.status(pid)["Seccomp_filters"]) >= 2, "ours, and QEMU's own"
        assert not [file for file in procfs.open_files(pid) if "journal" in file or "key" in file]
    child.files.write("kept", "by an adopted VM")
    child.pause()
    assert child.connect().files.read("kept") == "by an adopted VM"


@pytest.mark.full
def test_a_guest_that_fills_its_memory_evicts_no_page_that_it_shares(node, sandbox):
    outgrow([sandbox], sandbox.get_info().memory_mb * 3 // 4)
    (cgroup,) = (
        it
        for it in node.cgroups()
        if it.name == sandbox.sandbox_id and (it / "memory.stat").exists()
    )
    if (cgroup / "memory.events").exists():
        assert "max 0" in (cgroup / "memory.events").read_text()
    else:
        assert (cgroup / "memory.failcnt").read_text() == "0\n"


def test_a_fork_bomb_stays_in_its_guest(node, neighbour, sandbox):
    sandbox.commands.run("b() { b | b & }; b; sleep inf", user="root", background=True)
    pid = node.vm_pid(sandbox.sandbox_id)

    def ticks():
        return int(procfs.read(pid, "stat").split()[13])

    busy = ticks() + 200
    wait_until(lambda: ticks() > busy, "the guest has been at it for a while")
    assert neighbour.commands.run("echo alive", timeout=0).stdout == "alive\n"
    assert int(procfs.status(pid)["Threads"]) < 80 and not procfs.children(pid)
    assert sandbox.kill()


def test_an_agent_that_talks_rubbish_for_ever_harms_only_its_own_sandbox(node, neighbour, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}"
    sandbox.files.write("/tmp/garbage.py", Path(__file__).with_name("garbage_guest.py").read_text())
    sandbox.commands.run("sleep 1; python /tmp/garbage.py", user="root", background=True, timeout=0)
    token = node.request("GET", path).json()["envdAccessToken"]
    route = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49983"}

    def proxied(timeout):
        with suppress(TimeoutError):
            headers = {**route, "X-Access-Token": token}
            return node.request("HEAD", "/health", headers=headers, timeout=timeout).status

    wait_until(lambda: proxied(2) == 200, "the rubbish has begun")
    assert {proxied(60) for _ in range(6)} == {200, 502}
    assert node.request("GET", f"{path}/metrics").status == 200
    # Each of these asks the agent for something, and does without.
    for body in ({}, {"memory": False}, {"memory": False}, {"memory": False}):
        assert node.request("POST", f"{path}/snapshots", body).status == 201
    assert node.request("DELETE", path).status == 204


def test_a_disk_that_is_written_again_and_again_takes_its_size_once(node, neighbour, sandbox):
    write = "dd if=/dev/zero of=file bs=1M count=32 oflag=direct conv=notrunc"
    sandbox.commands.run(f"for _ in {{1..6}}; do {write}; done", timeout=0)
    assert node.disk_use(f"vms/{sandbox.sandbox_id}") < 48 * MIB


@pytest.mark.full
def test_a_guest_that_fills_its_disk_takes_that_much_and_no_more(node, neighbour, sandbox):
    script = "dd if=/dev/zero of=/file bs=8M oflag=direct 2>&1 || true"
    assert "No space left" in sandbox.commands.run(script, user="root", timeout=0).stdout
    assert node.disk_use(f"vms/{sandbox.sandbox_id}") <= 4096 * MIB


@pytest.mark.full
def test_a_flood_on_the_console_and_of_output_is_not_kept(node, neighbour, sandbox):
    sandbox.commands.run("yes", background=True, timeout=0)
    sandbox.commands.run("yes > /dev/ttyS0", user="root", background=True, timeout=0)
    console = node.home / "vms" / sandbox.sandbox_id / "console.log"
    wait_until(lambda: console.stat().st_size > 3 * MIB, "much has been written", timeout=600)
    wait_until(lambda: console.stat().st_blocks * 512 < 2 * MIB, "most of it is gone")


def test_limits_hold_under_a_strict_umask_and_a_full_host_admits_nothing(tmp_path):
    rate = "machine.disk_rate_limit = { enabled = true, bandwidth_bytes_per_sec = 4194304 }"
    usual = os.umask(0o077)
    try:
        with Node(tmp_path) as node:
            node.config = rate
            node.restart()
            node.use()
            sandbox = Sandbox.create(timeout=900)
            began = time.monotonic()
            sandbox.commands.run("dd if=/dev/zero of=file bs=1M count=16 oflag=direct", timeout=0)
            # A slow machine only makes this more true.
            assert time.monotonic() - began > 2.5

            node.kill()
            node.config = (
                "orchestrator.reserved_memory_mib = 100_000_000\n"
                "orchestrator.start_wait_secs = 0\nconfinement.cgroups = 'off'"
            )
            node.start()
            for path in ("/v2/sandboxes", f"/sandboxes/{sandbox.sandbox_id}/fork"):
                reply = node.request("POST", path, {"templateID": "base"} if "v2" in path else {})
                assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
                assert reply.json()["error_code"] == "sandbox_capacity_unavailable"
                assert "reserved_memory_mib" in reply.json()["message"]
            sandbox.pause()

            node.config = "confinement.enabled = false"
            node.restart()
            assert sandbox.connect().files.get_info("file").size == 16 * MIB
            assert procfs.status(node.vm_pid(sandbox.sandbox_id))["Uid"].split()[0] == "0"
            sandbox.pause()
    finally:
        os.umask(usual)
