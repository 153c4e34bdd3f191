"""Standbys, and Firecrackers that are started ahead of their guests, on KVM and ublk."""

import pytest
from e2b import Sandbox

from harness import wait_until
from harness.pools import demand

POOL = "pool = { low_watermark = 1, high_watermark = 1, idle_secs = 900 }"


@pytest.mark.full
def test_a_sandbox_from_a_standby_pauses_and_resumes_into_a_slot(node, vmm):
    plain = node.config
    node.stop()
    node.config = plain.replace("pool.enabled = false", POOL)
    node.start()
    try:
        (ready,) = demand(node, count=1)
        sandbox = Sandbox.create(timeout=900)
        assert sandbox.sandbox_id == ready
        sandbox.commands.run("echo kept >/dev/shm/note")
        sandbox.pause()

        def blank():
            script = f"for vm in {node.home}/vms/*; do [ -e $vm/memory ] || cat $vm/vm.json; done"
            return node.lab.run(script, check=False).stdout

        waiting = wait_until(blank, "a VMM waits", 300) if vmm == "firecracker" else ""
        assert sandbox.connect().commands.run("cat /dev/shm/note").stdout == "kept\n"
        if waiting:
            own = node.lab.run(f"grep -h {ready} {node.home}/vms/*/vm.json").stdout
            assert own.split('"pid":')[1].split(",")[0] == waiting.split('"pid":')[1].split(",")[0]
    finally:
        node.stop()
        node.config = plain
        node.start()
