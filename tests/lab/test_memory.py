"""Free page reporting and the record of written pages, where KVM writes the guest's memory."""

import pytest
from e2b import Sandbox

from harness import wait_until
from harness.witness import LIFETIME

#: In KiB, of all processes in the lab.
ANONYMOUS = "grep ^AnonPages /proc/meminfo"


@pytest.mark.full
def test_freed_memory_returns_and_its_next_content_is_captured(node):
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
