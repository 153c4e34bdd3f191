"""Images, drives and disk-only pauses, on KVM and ublk."""

import pytest

from harness.images import output, start_cold, tree, upload
from harness.registry import build_layout, busybox_layer


@pytest.mark.full
def test_image_boots_with_its_drives_in_order_and_boots_again_from_its_disks(node, tmp_path):
    assert "no way out" not in node.log()
    drives = []
    for name in "ab":
        layout = build_layout(tmp_path / f"{name}-layout", [tree(tmp_path / name, {"name": name})])
        drives.append({"driveID": name, "source": {"image": upload(node, layout)}})
    drives[1] |= {"readOnly": False, "diskSizeMB": 1024}
    image = upload(node, build_layout(tmp_path / "layout", [busybox_layer(tmp_path / "root")]))
    sandbox = start_cold(node, image, attachedDrives=drives, memoryMB=128)
    assert output(sandbox, "echo c > /mnt/b/more; echo d > /own; cat /mnt/*/name") == "ab"
    boot = output(sandbox, "cat /proc/sys/kernel/random/boot_id")

    path = f"/sandboxes/{sandbox.sandbox_id}"
    assert node.request("POST", f"{path}/pause", {"memory": False}).status == 204
    assert node.request("POST", f"{path}/connect", {"timeout": 900}).status == 201
    assert output(sandbox, "cat /proc/sys/kernel/random/boot_id") != boot
    assert output(sandbox, "cat /mnt/*/name /mnt/b/more /own") == "abc\nd"
