"""Hosts and ublk: a kernel that does not survive it, the limit on devices, and udev."""

import json
import shutil
from pathlib import Path

from e2b import Sandbox

from harness import repository
from harness.witness import LIFETIME

LIMIT = "/sys/module/ublk_drv/parameters/ublks_max"
RULE = "59-aenv-ublk.rules"


def disk(node, sandbox):
    return node.lab.run(f"readlink {node.home}/vms/{sandbox.sandbox_id}/disk0").stdout.strip()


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


def test_the_limit_on_devices_is_raised_and_where_it_cannot_be_a_disk_is_on_fuse(node):
    node.lab.run(f"echo 0 >{LIMIT}")
    first = Sandbox.create(timeout=LIFETIME)
    assert disk(node, first).startswith("/dev/ublkb")

    # Before Linux 6.7 it is read-only.
    node.lab.run(f"echo 1 >{LIMIT}; mount --bind -o ro {LIMIT} {LIMIT}")
    try:
        second = Sandbox.create(timeout=LIFETIME)
        assert disk(node, second).startswith(f"{node.home}/block/mnt/")
        second.commands.run("echo kept >file; sync")
        second.pause()
    finally:
        node.lab.run(f"umount {LIMIT}")
    second.connect()
    assert disk(node, second).startswith("/dev/ublkb")
    reread = "echo 3 >/proc/sys/vm/drop_caches; cat /home/user/file"
    assert second.commands.run(reread, user="root").stdout == "kept\n"


def test_udev_does_not_parse_a_guests_disk(node):
    rules = node.lab.root / "lab/rules.d"
    rules.mkdir()
    # All that systemd 257 changed was to add ublk to the devices in these two.
    for name in ("60-block.rules", "60-persistent-storage.rules"):
        text = Path("/usr/lib/udev/rules.d", name).read_text()
        (rules / name).write_text(text.replace("loop*|", "ublkb*|loop*|"))
    shutil.copy(repository() / "deploy/host" / RULE, rules)
    device = Path(disk(node, Sandbox.create(timeout=LIFETIME))).name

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
