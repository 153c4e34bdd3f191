"""Debian 12's stock kernel, which has no ublk, and guests with two processors."""

import pytest
from e2b import Sandbox

from harness import Lab, LabNode, deps_path
from harness.paths import newer_qemu, older_kernel
from harness.witness import LIFETIME

#: Has each processor write a file, and then read the other's from the disk.
ON_BOTH = """
for cpu in 0 1; do
    taskset -c $cpu sh -c "head -c 1M /dev/urandom | tee $cpu | md5sum >$cpu.md5" &
done
wait; sync
"""
CHECK = """
echo 3 >/proc/sys/vm/drop_caches; cd /home/user
for cpu in 0 1; do taskset -c $((1 - cpu)) md5sum <$cpu | cmp - $cpu.md5 && echo whole; done
"""


def run(sandbox, script, user=None):
    return sandbox.commands.run(script, user=user, timeout=0, request_timeout=600).stdout.split()


def assert_whole(sandbox):
    assert run(sandbox, CHECK, "root") == ["whole", "whole"]


@pytest.fixture(scope="module")
def node(vmm, tmp_path_factory):
    # With two emulated cores, the lab's own kernel often stalls under Firecracker.
    with Lab(tmp_path_factory.mktemp("lab"), kernel=older_kernel()) as lab:
        node = LabNode(lab, vmm, config="pool.enabled = false", vcpus=2)
        node.start()
        yield node


def pause_and_copy_a_guest_with_two_processors(node):
    node.use()
    sandbox = Sandbox.create(timeout=LIFETIME, request_timeout=600)
    assert run(sandbox, f"nproc; {ON_BOTH}") == ["2"]
    sandbox.pause(request_timeout=600)
    sandbox.connect(request_timeout=600)
    assert_whole(sandbox)
    run(sandbox, ON_BOTH)
    snapshot = sandbox.create_snapshot(request_timeout=600).snapshot_id
    sandbox.kill()
    assert_whole(Sandbox.create(snapshot, timeout=LIFETIME, request_timeout=600))
    node.delete_everything()
    node.assert_no_leaks()


@pytest.mark.full
def test_on_two_cores_a_guest_has_two_processors_by_default(tmp_path):
    with Lab(tmp_path, kernel=older_kernel(), cores=2) as lab:
        node = LabNode(lab, "qemu", config="pool.enabled = false", vcpus=None)
        node.start()
        pause_and_copy_a_guest_with_two_processors(node)


def test_a_guest_with_two_processors_and_its_disk_on_fuse_pauses_and_is_copied(node, vmm):
    assert node.lab.run("uname -r").stdout.startswith("6.1.")
    assert node.backends() == f"backends: vmm={vmm} accelerator=kvm disks=fuse memory=fuse"
    pause_and_copy_a_guest_with_two_processors(node)


@pytest.mark.full
def test_a_paused_sandbox_goes_on_after_an_upgrade_of_the_host_and_waits_out_a_downgrade(node):
    def reboot(kernel):
        node.stop()
        node.lab.cut_power()
        node.lab.kernel = kernel
        node.lab.boot()
        node.start(env={"PATH": "/lab/bin:/usr/sbin:/usr/bin"})

    node.use()
    sandbox = Sandbox.create(timeout=LIFETIME, request_timeout=600)
    run(sandbox, f"echo kept >/dev/shm/word; {ON_BOTH}")
    sandbox.pause(request_timeout=600)
    (node.lab.root / "lab/bin").mkdir()
    (node.lab.root / "lab/bin/qemu-system-x86_64").write_bytes(newer_qemu().read_bytes())
    (node.lab.root / "lab/bin/qemu-system-x86_64").chmod(0o755)

    reboot(deps_path() / "kernel")
    assert "disks=ublk" in node.backends()
    sandbox.connect(request_timeout=600)
    assert run(sandbox, "cat /dev/shm/word") == ["kept"]
    assert_whole(sandbox)
    sandbox.pause(request_timeout=600)

    reboot(older_kernel())
    reply = node.request("POST", f"/sandboxes/{sandbox.sandbox_id}/connect", {"timeout": 900})
    assert (reply.status, "Linux 6.12 or later" in reply.json()["message"]) == (409, True)
    assert node.state(sandbox.sandbox_id) == "paused"
