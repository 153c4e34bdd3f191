"""What a guest has besides its image: `/run`, the agent's own files, and the usual defaults."""

from contextlib import suppress

from e2b import PtySize, Sandbox, SandboxException
from httpx import TransportError

from harness import wait_until
from harness.images import output, reboot, start_cold, tree
from harness.registry import build_layout


def test_run_is_the_images_and_a_boot_leaves_nothing_stale_there(node, busybox, registry, tmp_path):
    # Process 2 is always one of the kernel's.
    daemon = {"note": "kept", "old.pid": "4000\n", "low.pid": "2\n"}
    files = tree(tmp_path / "files", {f"run/daemon/{name}": text for name, text in daemon.items()})
    image = registry.push(build_layout(tmp_path / "layout", [busybox, files]), "run:1")
    sandbox = start_cold(node, image)
    assert output(sandbox, "cat /run/daemon/note /run/daemon/old.pid") == "kept4000"
    assert int(output(sandbox, "echo $$")) > 4000

    log = "ln -s /run/daemon/socket /dev/log; syslogd -O /dev/null"
    output(sandbox, f"echo later >/run/later; {log}; until [ -S /dev/log ]; do sleep .1; done")
    reboot(node, sandbox)
    assert output(sandbox, "cat /run/later; ls /run/daemon") == "later\nnote\nold.pid"


def test_root_cannot_remove_what_the_agent_needs(node):
    sandbox = Sandbox.create(timeout=900, envs={"PATH": "/opt/tool/bin:/usr/bin:/bin"})
    output(sandbox, "rm -rf /run /tmp /dev /var/run || true", user="root")

    def works():
        assert output(sandbox, "echo $PATH").startswith("/opt/tool/bin:")
        sandbox.pty.create(PtySize(24, 80)).kill()
        return output(sandbox, "echo $PPID")

    server = works()
    sandbox.pause()
    assert sandbox.connect() and works() == server
    with suppress(SandboxException, TransportError):
        output(sandbox, f"kill -9 {server}", user="root")
    wait_until(sandbox.is_running, "the server is back")
    assert works() != server


def test_any_user_has_what_docker_and_udev_give(sandbox):
    script = """
import ctypes, os, socket
socket.create_server(("0.0.0.0", 80))
socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP)
for device in "fuse", "net/tun", "null", "zero", "full", "random", "urandom", "ptmx":
    open(f"/dev/{device}", "r+b", buffering=0)
assert ctypes.CDLL(None).mq_open(b"/queue", os.O_CREAT, 0o600, None) >= 0
print(*os.listdir("/dev/mqueue"), socket.gethostname(), open("/etc/hostname").read().strip())
"""
    sandbox.files.write("defaults.py", script)
    assert output(sandbox, "python3 defaults.py") == "queue sandbox sandbox"
    modes = output(sandbox, "cd /dev; stat -c '%n %a %G' vda loop0 loop-control tty mapper/control")
    assert modes.splitlines() == [
        "vda 660 disk",
        "loop0 660 disk",
        "loop-control 660 disk",
        "tty 666 tty",
        "mapper/control 600 root",
    ]
    settings = "sysctl -n kernel.pid_max vm.max_map_count; grep -c ' /dev/shm ' /etc/mtab"
    assert output(sandbox, settings, user="root").split() == ["4194304", "1048576", "1"]
