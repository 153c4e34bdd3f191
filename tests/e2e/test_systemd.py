"""An image with the label `aenv.init=systemd` has its services managed by systemd."""

from contextlib import suppress

import pytest
from e2b import CommandExitException, Sandbox, SandboxException
from httpx import TransportError

from harness import standins, wait_until
from harness.images import output, reboot, tree
from harness.registry import build_layout
from harness.witness import LIFETIME

UNIT = """
[Service]
ExecStart=/bin/sh -c 'echo $$$$ >/run/daemon/pid; cat /run/daemon/note; exec sleep infinity'
[Install]
WantedBy=multi-user.target
"""


@pytest.mark.parametrize(
    ("init", "cause"), [("systemd", "the image has no /usr/lib/systemd"), ("runit", "is known")]
)
def test_an_init_that_cannot_be_had_is_refused(node, busybox, registry, tmp_path, init, cause):
    layout = build_layout(tmp_path / "layout", [busybox], labels={"aenv.init": init})
    body = {"image": registry.push(layout, f"init:{init}"), "memoryMB": 256}
    reply = node.request("POST", "/sandboxes-cold", body)
    assert reply.status == 400, reply
    assert "aenv.init" in reply.json()["message"] and cause in reply.json()["message"]


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_systemd_runs_the_services_and_leaves_commands_alone(new_node, registry, tmp_path):
    node = new_node()
    dockerfile = f"""
        FROM {registry.push(standins.layout("systemd"), "systemd:1")}
        COPY mine.service /etc/systemd/system/
        RUN mkdir /run/daemon && echo hello >/run/daemon/note && touch /tmp/kept
    """
    context = tree(tmp_path, {"Dockerfile": dockerfile, "mine.service": UNIT})
    node.cli("build", str(context), "--name=services", "--systemd", "--memory=512")
    sandbox = Sandbox.create("services", timeout=LIFETIME)

    assert output(sandbox, "systemctl is-system-running --wait || systemctl --failed") == "running"
    assert output(sandbox, "ls /tmp/kept; hostname").split() == ["/tmp/kept", "sandbox"]
    output(sandbox, "systemctl enable --now mine; until [ -s /run/daemon/pid ]; do sleep .1; done")
    pid = output(sandbox, "cat /run/daemon/pid")
    assert output(sandbox, "ps -o comm= -p $(systemctl show -P MainPID mine)") == "sleep"
    assert f"Main PID: {pid} " in output(sandbox, "systemctl status mine", user="nobody")
    wait_until(lambda: "hello" in output(sandbox, "journalctl -u mine"), "the journal has its line")

    bystander = sandbox.commands.run("head -n 1", background=True, stdin=True, timeout=0)
    for doing in ("reboot", "poweroff"):
        with pytest.raises(CommandExitException):
            output(sandbox, f"systemctl {doing}")
    output(sandbox, "systemctl daemon-reexec && systemctl isolate multi-user.target")
    bystander.send_stdin("alive\n")
    assert bystander.wait().stdout == "alive\n"
    assert output(sandbox, "cat /proc/self/cgroup").startswith("0::/aenv/")
    assert "pids" in output(sandbox, "cat /sys/fs/cgroup/aenv/cgroup.subtree_control")

    (child,) = sandbox.fork(timeout=LIFETIME)
    assert output(child, "systemctl show -P MainPID mine") == pid
    for _ in range(2):
        server = output(child, "echo $PPID")
        with suppress(SandboxException, TransportError):
            output(child, f"kill -9 {server}")
        wait_until(child.is_running, "the server is back")
        assert output(child, "echo $PPID") != server

    reboot(node, sandbox)
    assert output(
        sandbox, "systemctl is-system-running --wait; systemctl is-active mine"
    ).split() == ["running", "active"]
