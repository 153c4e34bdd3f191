"""Free page reporting, the record of written pages, and sleep, on KVM."""

import pytest
from e2b import Sandbox

from harness import Lab, LabNode, wait_until
from harness.memory import Hog, check_timers, events
from harness.witness import LIFETIME

#: In KiB, of all processes in the lab.
ANONYMOUS = "grep ^AnonPages /proc/meminfo"


@pytest.mark.full
def test_freed_memory_returns_and_its_next_content_is_captured(node):
    reuse_freed_memory(node)


@pytest.mark.full
def test_memory_above_3_gib_is_captured_and_given_back_as_the_rest_is(vmm, tmp_path):
    with Lab(tmp_path, 5120) as lab:
        node = LabNode(lab, vmm, config="pool.enabled = false", memory_mib=3072 + 256)
        node.start()
        node.use()
        reuse_freed_memory(node)


def reuse_freed_memory(node):
    sandbox = Sandbox.create(timeout=LIFETIME)

    def run(command, on=sandbox):
        return on.commands.run(f"cd /dev/shm && {command}", timeout=0, request_timeout=600).stdout

    def used():
        return int(node.lab.run(ANONYMOUS).stdout.split()[1])

    run("head -c 256K /dev/urandom > seed && for _ in {1..128}; do echo seed; done > list")
    run("xargs cat < list > first")
    sandbox.create_snapshot()
    before = used()
    run("rm first")
    wait_until(lambda: used() < before - (16 << 10), "the host has the memory back", 600)

    # These pages were saved, then freed, and are now used again.
    written = run("(echo shifted; xargs cat < list) > second && md5sum second")
    copy = Sandbox.create(sandbox.create_snapshot().snapshot_id, timeout=LIFETIME)
    assert run("md5sum second", copy) == written


def test_a_guest_sleeps_and_wakes_with_its_stream_on_a_host_that_is_short_of_memory(node):
    hog = Hog(sandbox := Sandbox.create(timeout=LIFETIME), 4)
    hog.await_filled()
    limit = f"$(find /sys/fs/cgroup -name {sandbox.sandbox_id})/../memory.max"
    cgroup = node.lab.run(f"realpath {limit}").stdout.strip()
    usual = node.lab.run(f"cat {cgroup}; echo 150M >{cgroup}").stdout.strip()
    try:
        wait_until(lambda: events(node, sandbox, "slept"), "it is asleep", 600)
    finally:
        node.lab.run(f"echo {usual} >{cgroup}")
    hog.check()


@pytest.mark.full
def test_an_idle_guest_sleeps_and_its_clocks_run_on(node):
    node.kill()
    node.start(env={"AENV_IDLE_SLEEP_SECS": "2"})
    try:
        check_timers(node, Sandbox.create(timeout=LIFETIME), 45, lambda: None)
    finally:
        node.kill()
        node.start()
