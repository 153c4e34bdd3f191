"""The floor: the node's own VMM, restored by hand from a snapshot in plain files.

Whatever can be done ahead is done before the clock starts: the network namespace, the copy of the
disk, and reading the files into the page cache. The guest gets no new identity, clock or entropy.
"""

import ctypes
import json
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from harness import Node
from harness.isolation import CLONE_NEWNET

GUEST = "169.254.0.21"
#: The link that the guest expects, as `aenv_protocol::agent` has it.
LINK = f"""
tuntap add tap0 mode tap vnet_hdr
link set tap0 address 02:ae:a9:fe:00:16 addrgenmode none
address add 169.254.0.22/30 dev tap0
link set tap0 up
neighbour add {GUEST} lladdr 02:ae:a9:fe:00:15 dev tap0 nud permanent
"""
PATIENCE = 120
LIBC = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class PlainSnapshot:
    directory: Path
    #: The VMM's command line, whose paths are all relative.
    command: list[str]

    @classmethod
    def export(cls, node: Node, sandbox_id: str, directory: Path) -> Self:
        """Flattens the last checkpoint of a running sandbox that was itself restored."""
        state = json.loads(node.cli("journal", "state", "--output", "json").stdout)
        image = state["sandboxes"][sandbox_id]["checkpoint"]
        layers = node.home / "layers"
        directory.mkdir()
        for name, chain in (("memory", image["memory"]), ("disk0", image["disks"][0])):
            paths = (str(layers / layer) for layer in chain["layers"])
            node.cli("layer", "flatten", "--output", str(directory / name), *paths)
        shutil.copy(layers / image["memory"]["vm_state"], directory / "vmstate")
        command = Path(f"/proc/{node.vm_pid(sandbox_id)}/cmdline").read_text().split("\0")[:-1]
        return cls(directory, command)


@contextmanager
def leaving_this_namespace() -> Iterator[None]:
    with open("/proc/thread-self/ns/net") as home:
        try:
            yield
        finally:
            checked(LIBC.setns(home.fileno(), CLONE_NEWNET))


def checked(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), "cannot change network namespace")


class BareVm:
    """A directory and a network, ready for one restore."""

    def __init__(self, snapshot: PlainSnapshot, directory: Path) -> None:
        self.snapshot = snapshot
        self.directory = directory
        self.process: subprocess.Popen[bytes] | None = None
        self.monitor = socket.socket(socket.AF_UNIX)
        self.monitor.settimeout(PATIENCE)
        self.replies = self.monitor.makefile()
        directory.mkdir()
        (directory / "memory").symlink_to(snapshot.directory / "memory")
        # On a real disk, the copy's write-back would run during someone's measurement.
        self.disk = os.memfd_create("disk0")
        in_memory = f"/proc/{os.getpid()}/fd/{self.disk}"
        subprocess.run(["cp", snapshot.directory / "disk0", in_memory], check=True)
        (directory / "disk0").symlink_to(in_memory)
        with leaving_this_namespace():
            checked(LIBC.unshare(CLONE_NEWNET))
            subprocess.run(["ip", "-batch", "-"], input=LINK, text=True, check=True)
            self.namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()
        self.replies.close()
        self.monitor.close()
        os.close(self.namespace)
        os.close(self.disk)
        shutil.rmtree(self.directory)

    def restore(self, port: int) -> socket.socket:
        """Starts the VMM, and returns a connection to a port of the guest."""
        with (
            leaving_this_namespace(),
            socket.socket(socket.AF_UNIX) as listener,
            (self.snapshot.directory / "vmstate").open("rb") as state,
        ):
            checked(LIBC.setns(self.namespace, CLONE_NEWNET))
            listener.bind(str(self.directory / "qmp"))
            listener.listen()
            self.process = subprocess.Popen(
                self.snapshot.command,
                cwd=self.directory,
                stdin=listener.fileno(),
                stdout=state,
            )
            self.monitor.connect(str(self.directory / "qmp"))
            # With our copy closed, a VMM that fails to start is an error and not a hang.
            listener.close()
            self.execute("qmp_capabilities")
            return socket.create_connection((GUEST, port), timeout=PATIENCE)

    def save_and_end(self) -> None:
        """The VMM's own pause: a full snapshot, synced, and then its exit."""
        with (self.directory / "saved").open("wb") as saved:
            self.execute("stop")
            self.execute("migrate-set-parameters", {"max-bandwidth": 1 << 40})
            events = [{"capability": "events", "state": True}]
            self.execute("migrate-set-capabilities", {"capabilities": events})
            self.execute("getfd", {"fdname": "saved"}, saved.fileno())
            self.execute("migrate", {"uri": "fd:saved"})
            while (status := self.next_message().get("data", {}).get("status")) != "completed":
                if status == "failed":
                    raise RuntimeError("the bare VMM could not save its guest")
            os.fsync(saved.fileno())
        self.end()

    def end(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def execute(self, command: str, arguments: object = None, *descriptors: int) -> None:
        request = json.dumps({"execute": command, "arguments": arguments or {}}).encode()
        socket.send_fds(self.monitor, [request], descriptors)
        while "return" not in (reply := self.next_message()):
            if "error" in reply:
                raise RuntimeError(f"the bare VMM refused {command}: {reply}")

    def next_message(self) -> Any:
        return json.loads(self.replies.readline())
