"""Hosts and ublk: a kernel that does not survive it, a device that is refused, and udev."""

import json
import shutil
from pathlib import Path

from e2b import Sandbox

from harness import repository
from harness.witness import LIFETIME

RULE = "59-aenv-ublk.rules"


def disk(node):
    """Of its only VM."""
    return node.lab.run(f"readlink {node.home}/vms/*/disk0").stdout.strip()


def test_a_kernel_that_went_down_at_its_first_device_is_not_given_another(node):
    node.stop()
    node.lab.run(f"rm {node.home}/ublk-trial; sync")
    node.start(env={"AENV_FAILPOINT": "ublk-trying"})
    assert "disks=fuse" in node.backends()
    node.lab.cut_power()
    node.lab.boot()
    node.start()
    assert "disks=fuse" in node.backends()
    findings = json.loads(node.cli("doctor", "--output", "json").stdout)
    (advice,) = (it["detail"] for it in findings if it["check"] == "disks")

    node.stop()
    node.lab.run(f"rm {advice.partition('To try again, remove ')[2]}")
    node.start()
    assert "disks=ublk" in node.backends()


def test_a_disk_that_cannot_be_had_on_ublk_is_on_fuse(node):
    # This kernel has the later rule, by which `ublks_max` does not bind root.
    node.lab.run("mv /dev/ublk-control /dev/hidden")
    try:
        sandbox = Sandbox.create(timeout=LIFETIME)
        assert disk(node).startswith(f"{node.home}/block/mnt/")
        sandbox.commands.run("echo kept >file; sync")
        sandbox.pause()
    finally:
        node.lab.run("mv /dev/hidden /dev/ublk-control")
    sandbox.connect()
    assert disk(node).startswith("/dev/ublkb")
    reread = "echo 3 >/proc/sys/vm/drop_caches; cat /home/user/file"
    assert sandbox.commands.run(reread, user="root").stdout == "kept\n"


def test_udev_does_not_parse_a_guests_disk(node):
    rules = node.lab.root / "lab/rules.d"
    rules.mkdir()
    # All that systemd 257 changed was to add ublk to the devices in these two.
    for name in ("60-block.rules", "60-persistent-storage.rules"):
        text = Path("/usr/lib/udev/rules.d", name).read_text()
        (rules / name).write_text(text.replace("loop*|", "ublkb*|loop*|"))
    shutil.copy(repository() / "deploy/host" / RULE, rules)
    Sandbox.create(timeout=LIFETIME)
    device = Path(disk(node)).name

    def found(pattern):
        script = f"""
            mount -t tmpfs tmpfs /usr/lib/udev/rules.d
            cp /lab/rules.d/{pattern} /usr/lib/udev/rules.d
            mount -t tmpfs tmpfs /run
            udevadm test /sys/block/{device}
        """
        return node.lab.run(f"unshare --mount sh -ec '{script}'").stdout

    assert "ID_FS_TYPE=ext4" in found("60-*")
    assert "ID_FS_" not in found("*")
