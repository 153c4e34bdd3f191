"""A guest loads its own kernel's modules on demand, wherever and whenever it runs."""

from pathlib import Path

import pytest
from e2b import Sandbox

from harness import Cluster, deps_path
from harness.images import await_commit, output, reboot, start_cold, tree
from harness.registry import build_layout
from harness.witness import LIFETIME


def loaded(sandbox):
    return {line.split()[0] for line in sandbox.files.read("/proc/modules").splitlines()}


def assert_loads(sandbox, driver):
    """Has the kernel ask for the driver of a kind of interface, which nothing has read before."""
    assert driver not in loaded(sandbox)
    output(sandbox, f"ip link add {driver}0 type {driver}", user="root")
    assert driver in loaded(sandbox)


@pytest.fixture
def deps_without_modules(tmp_path):
    """As the setup of an earlier release left them."""
    deps = tmp_path / "deps"
    (deps / "kernel").mkdir(parents=True)
    for name in ("base", "kernel/format", "kernel/vmlinux", "kernel/initramfs", "kernel/modules"):
        (deps / name).symlink_to(deps_path() / name)
    return str(deps)


def test_the_kernel_loads_modules_in_forks_and_after_a_pause(sandbox):
    uses = """
        mkdir -p /mnt/a /mnt/b /mnt/c; mount -t overlay -o lowerdir=/mnt/a:/mnt/b none /mnt/c
        truncate -s 1M /mnt/disk; losetup /dev/loop0 /mnt/disk; : </dev/net/tun
    """
    assert not {"overlay", "loop", "tun"} & loaded(sandbox)
    output(sandbox, f"set -e; {uses}", user="root")
    assert {"overlay", "loop", "tun"} <= loaded(sandbox)

    (child,) = sandbox.fork(timeout=LIFETIME)
    sandbox.kill()
    assert_loads(child, "bridge")
    child.pause()
    assert_loads(child.connect(), "dummy")


def test_an_images_own_modprobe_works_beside_its_drives(node, busybox, registry, tmp_path):
    own = tree(tmp_path / "own", {"lib/modules/5.0/modules.dep": "the image's"})
    image = registry.push(build_layout(tmp_path / "layout", [busybox, own]), "modules:1")
    drives = [{"driveID": name, "source": {"image": image}} for name in "abcdefgh"]
    sandbox = start_cold(node, image, attachedDrives=drives)
    assert output(sandbox, "cat /mnt/h/lib/modules/5.0/modules.dep") == "the image's"
    assert output(sandbox, "find /lib/modules -type f") == "/lib/modules/5.0/modules.dep"
    output(sandbox, "modprobe br_netfilter")
    assert {"bridge", "br_netfilter"} <= loaded(sandbox)

    # The first capture of a booted guest takes the modules along, and a boot lets go of them.
    sandbox.pause()
    output(sandbox.connect(), "rm -rf /lib")
    assert_loads(sandbox, "dummy")
    reboot(node, sandbox)
    output(sandbox, "modprobe squashfs")
    assert "squashfs" in loaded(sandbox)


@pytest.mark.full
def test_saved_guests_keep_their_modules_when_the_nodes_change(new_node, deps_without_modules):
    node = new_node(env={"AENV_DEPS_PATH": deps_without_modules})
    assert "guests have no kernel modules" in node.log()
    sandbox = Sandbox.create(timeout=LIFETIME)
    sandbox.pause()

    node.cli("setup")
    node.restart()
    assert "dummy" not in output(sandbox.connect(), "ip link add d type dummy; ip link", "root")
    reboot(node, sandbox)
    assert_loads(sandbox, "dummy")

    node.stop()
    (node.home / "run/modules").unlink()
    (Path(deps_without_modules) / "kernel/modules.lsmt").unlink()
    node.start()
    assert_loads(sandbox.connect(), "bridge")


@pytest.mark.full
def test_modules_go_along_to_a_node_that_has_none(tmp_path, deps_without_modules):
    with Cluster(tmp_path / "cluster", 2, "", "directory") as cluster:
        first, second = cluster.nodes
        second.env["AENV_DEPS_PATH"] = deps_without_modules
        second.restart()
        first.use()
        sandbox = Sandbox.create(timeout=LIFETIME)
        snapshot = sandbox.create_snapshot().snapshot_id
        await_commit(first, snapshot)
        to = {"to": {"node": second.id, "url": second.url}}
        reply = first.cluster_request("POST", f"/sandboxes/{sandbox.sandbox_id}/move", to)
        assert reply.status == 204, reply

        second.use()
        assert_loads(Sandbox.connect(sandbox.sandbox_id), "bridge")
        assert_loads(Sandbox.create(snapshot), "bridge")
