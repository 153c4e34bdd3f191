"""Confinement on KVM and ublk, and the installed service under a real systemd."""

import json
import shutil
import time

from e2b import Sandbox

from harness import repository, wait_until
from harness.confinement import assert_confined
from harness.lab import NODE_PORT, PATIENCE


def vmm_pid(node):
    return json.loads(node.lab.run(f"cat {node.home}/vms/*/vm.json").stdout)["pid"]


def test_a_vmm_is_confined_and_its_disk_is_held_to_its_rate(node):
    usual = node.config
    node.config = (
        usual + "[machine.disk_rate_limit]\nenabled = true\nbandwidth_bytes_per_sec = 500_000"
    )
    node.kill()
    node.start()
    node.config = usual

    sandbox = Sandbox.create(timeout=900)
    pid = vmm_pid(node)
    assert_confined(lambda it: node.lab.run(it).stdout, pid, node.home, vcpus=1, memory_mib=256)
    sandbox.commands.run("dd --version")
    began = time.monotonic()
    sandbox.commands.run("dd if=/dev/zero of=file bs=256k count=16 oflag=direct", timeout=0)
    # A slow machine only makes this more true.
    assert time.monotonic() - began > 6
    node.kill()
    node.start()


class Systemd:
    """The init of a PID namespace in the lab, with no units but those in `/etc`."""

    def __init__(self, node):
        self.lab = node.lab
        root, units = node.lab.root, "/etc/systemd/system"
        for part in ("scripts", "deploy/host"):
            shutil.copytree(repository() / part, root / "lab/source" / part)
        variables = node.environment() | {"API_ADDR": f"0.0.0.0:{NODE_PORT}"}
        self.lab.run(f"""
            mkdir -p {units}/aenv.service.d /etc/default /sys/fs/cgroup/machine
            echo root:x:0:0::/root:/bin/sh >/etc/passwd
            printf '%s\\n' {" ".join(f"{k}={v}" for k, v in variables.items())} >/etc/default/aenv
            for it in sysinit basic multi-user; do echo [Unit] >{units}/$it.target; done
            echo [Service] >{units}/aenv.service.d/log.conf
            echo StandardOutput=append:/lab/node.log >>{units}/aenv.service.d/log.conf
            (
                echo 0 >/sys/fs/cgroup/machine/cgroup.procs
                export container=lab SYSTEMD_UNIT_PATH={units}
                exec unshare --pid --fork --mount-proc /lib/systemd/systemd --unit=multi-user.target
            ) >/lab/systemd.log 2>&1 &
            echo $! >/run/unshare.pid
            until [ -S /run/systemd/private ]; do kill -0 $!; sleep .2; done
        """)
        self.pid = int(self.lab.run("ps -o pid= --ppid $(cat /run/unshare.pid)").stdout)

    def run(self, command, check=True):
        return self.lab.run(f"nsenter -t {self.pid} --pid --mount {command}", check=check)

    def main_pid(self):
        return int(self.run("systemctl show aenv --value --property MainPID").stdout)

    def end(self):
        self.lab.run(f"kill -9 {self.pid}; while [ -e /proc/{self.pid} ]; do sleep .1; done")


def test_the_service_takes_over_on_reload_adopts_after_a_crash_and_pauses_on_stop(node):
    node.stop()
    systemd = Systemd(node)
    try:
        install = "env AENV_BIN=/lab/aenv PREFIX=/data/prefix /lab/source/scripts/install"
        assert "The node is running" in systemd.run(install).stdout
        node.lab.run("test -f /etc/udev/rules.d/59-aenv-ublk.rules")
        wait_until(node.healthy, "the service is healthy", PATIENCE)
        sandbox = Sandbox.create(timeout=900)
        sandbox.files.write("/dev/shm/word", "kept")
        vmm, mains = vmm_pid(node), [systemd.main_pid()]

        def runs_on():
            wait_until(lambda: node.healthy() and systemd.main_pid() > 0, "it serves", PATIENCE)
            mains.append(systemd.main_pid())
            assert (vmm_pid(node), sandbox.files.read("/dev/shm/word")) == (vmm, "kept")

        # An upgrade, which reloads.
        systemd.run(install)
        runs_on()
        systemd.run(f"kill -9 {mains[-1]}")
        runs_on()
        assert len(set(mains)) == 3

        node.lab.run("cp /run/config.toml /run/good.toml; echo oops >>/run/config.toml")
        assert systemd.run("systemctl reload aenv", check=False).returncode != 0
        node.lab.run("cp /run/good.toml /run/config.toml")
        runs_on()
        assert mains[-1] == mains[-2]

        systemd.run("systemctl stop aenv")
        assert systemd.run("ps -eo comm=").stdout.split() == ["systemd", "ps"]
    finally:
        systemd.end()
        node.lab.run("rm -rf /etc/udev/rules.d")
        node.start()
    assert sandbox.files.read("/dev/shm/word") == "kept"
