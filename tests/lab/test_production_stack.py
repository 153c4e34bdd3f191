"""The first example, and a restart, on KVM and ublk."""

import subprocess
import sys

from e2b import Sandbox

from harness import repository


def test_the_first_example_runs_on_kvm_and_ublk(node, vmm):
    assert node.backends() == f"backends: vmm={vmm} accelerator=kvm disks=ublk memory=fuse"
    example = repository() / "examples/01_pause_and_fork.py"
    subprocess.run([sys.executable, example, "--forks", "3"], check=True)


def test_a_clean_restart_keeps_what_a_guest_wrote_to_its_ublk_disk(node):
    sandbox = Sandbox.create(timeout=900)
    assert node.lab.run("ls /dev/ublkb*").stdout.split()
    written = sandbox.commands.run("head -c 2M /dev/urandom | tee data | md5sum; sync").stdout

    node.stop()
    assert node.lab.run("ls /dev/ublk[bc]*", check=False).returncode != 0
    node.start()

    sandbox.connect()
    reread = "echo 3 >/proc/sys/vm/drop_caches; md5sum </home/user/data"
    assert sandbox.commands.run(reread, user="root").stdout == written
