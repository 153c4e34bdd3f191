"""Standbys, and Firecrackers that are started ahead of their guests, on KVM and ublk."""

import pytest
from e2b import Sandbox

from harness import wait_until
from harness.images import output, start_cold, upload
from harness.packing import await_packing
from harness.pools import demand
from harness.registry import build_layout, busybox_layer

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


@pytest.mark.full
def test_an_image_is_given_to_a_saved_kernel_and_to_its_standby(node, tmp_path):
    plain = node.config
    node.stop()
    node.config = plain.replace("pool.enabled = false", POOL)
    node.start()
    try:
        image = upload(node, build_layout(tmp_path / "layout", [busybox_layer(tmp_path / "root")]))
        for size in (1024, 2048):
            sandbox = start_cold(node, image, memoryMB=128, diskSizeMB=size)
            assert output(sandbox, "blockdev --getsize64 /dev/vda") == str(size << 20)
            sandbox.kill()
        wait_until(lambda: "a kernel's standby is ready" in node.log(), "a kernel waits", 300)
        sandbox = start_cold(node, image, memoryMB=128)
        assert b'aenv_pool_hits_total{pool="sandbox"} 1' in node.request("GET", "/metrics").body

        output(sandbox, "echo in memory >/dev/shm/note; echo on disk >/note; sync")
        sandbox.pause()
        await_packing(node)
        read = "echo 3 >/proc/sys/vm/drop_caches; cat /dev/shm/note /note"
        assert output(sandbox.connect(), read) == "in memory\non disk"
        assert "cannot start from a saved kernel" not in node.log()
        assert "cannot save a booted kernel" not in node.log()
    finally:
        node.stop()
        node.config = plain
        node.start()
