"""The floor: the node's own VMM, restored by hand from a snapshot in plain files.

Whatever can be done ahead is done before the clock starts: the network namespace, the copy of the
disk, and reading the files into the page cache. The guest gets no new identity, clock or entropy.
"""

import ctypes
import fcntl
import http.client
import json
import os
import shutil
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, TextIO

from harness import Node
from harness.isolation import CLONE_NEWNET
from harness.packing import journal_state

from .holes import punch_no_holes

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
        command = Path(f"/proc/{node.vm_pid(sandbox_id)}/cmdline").read_text().split("\0")[:-1]
        state = journal_state(node)
        image = state["sandboxes"][sandbox_id]["checkpoint"]
        layers = node.home / "layers"
        directory.mkdir()
        # First, since the node will soon pack it.
        shutil.copy(layers / image["memory"]["vm_state"], directory / "vmstate")
        chains = {"memory": image["memory"]["layers"], "disk0": image["disks"][0]["layers"]}
        if "-modules" in image["memory"]["vmm"]["kind"]:
            chains["modules"] = [chains["memory"].pop(0)]
        for name, chain in chains.items():
            paths = (str(layers / layer) for layer in chain)
            node.cli("layer", "flatten", "--output", str(directory / name), *paths)
        return cls(directory, unconfined(command))

    @contextmanager
    def vms(self, count: int, *, in_memory: bool = True) -> Iterator[list["BareVm"]]:
        """Readies `count` restores. They share one copy of the disk, as aenv's share its layers.

        That is sound only while they write next to nothing. The copy is in memory by default,
        where its write-back cannot run during someone's measurement.
        """
        kind = BareFirecracker if Path(self.command[0]).name == "firecracker" else BareQemu
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(TemporaryDirectory(dir=self.directory)))
            disk = scratch / "disk0"
            if in_memory:
                descriptor = os.memfd_create("disk0")
                stack.callback(os.close, descriptor)
                disk = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
            subprocess.run(["cp", self.directory / "disk0", disk], check=True)
            subprocess.run(["sync", disk], check=True)
            yield [stack.enter_context(kind(self, scratch / str(n), disk)) for n in range(count)]


def unconfined(command: list[str]) -> list[str]:
    """QEMU's command line without its seccomp filter, and with no descriptor but the first two."""
    if "-sandbox" in command:
        at = command.index("-sandbox")
        command = command[:at] + command[at + 2 :]
    tap = "tap,id=net,ifname=tap0,script=no,downscript=no"
    return [
        tap if word.startswith("tap,") else word.replace("qmp,fd=3", "qmp,fd=0") for word in command
    ]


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


class BareVm(ABC):
    """A directory and a network, ready for one restore.

    Its VMM gets a session of its own, as aenv's do, since the kernel shares processors by session.
    """

    def __init__(self, snapshot: PlainSnapshot, directory: Path, disk: Path) -> None:
        self.snapshot = snapshot
        self.directory = directory
        self.process: subprocess.Popen[bytes] | None = None
        self.control = socket.socket(socket.AF_UNIX)
        self.control.settimeout(PATIENCE)
        directory.mkdir()
        for name in ("memory", "modules"):
            (directory / name).symlink_to(snapshot.directory / name)
        (directory / "disk0").symlink_to(disk)
        with leaving_this_namespace():
            checked(LIBC.unshare(CLONE_NEWNET))
            subprocess.run(["ip", "-batch", "-"], input=LINK, text=True, check=True)
            self.namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()
        self.control.close()
        os.close(self.namespace)

    def restore(self, port: int) -> socket.socket:
        """Starts the VMM, and returns a connection to a port of the guest."""
        with leaving_this_namespace():
            checked(LIBC.setns(self.namespace, CLONE_NEWNET))
            self._start()
            return socket.create_connection((GUEST, port), timeout=PATIENCE)

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def save(self) -> None:
        """Stops the guest, and takes the VMM's own full snapshot, synced."""

    @abstractmethod
    def go_on(self) -> None:
        """Lets the guest run again after `save`."""

    def end(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()


def connect_to_guest(vmm: int, port: int) -> socket.socket:
    """A connection straight to the guest of the VMM with this process ID."""
    with leaving_this_namespace(), open(f"/proc/{vmm}/ns/net") as namespace:
        checked(LIBC.setns(namespace.fileno(), CLONE_NEWNET))
        return socket.create_connection((GUEST, port), timeout=PATIENCE)


class BareQemu(BareVm):
    replies: TextIO | None = None

    def __init__(self, snapshot: PlainSnapshot, directory: Path, disk: Path) -> None:
        super().__init__(snapshot, directory, disk)
        #: QEMU inherits this thread's network and filter.
        self.spawner = ThreadPoolExecutor(1)
        self.spawner.submit(lambda: checked(LIBC.setns(self.namespace, CLONE_NEWNET))).result()
        self.spawner.submit(punch_no_holes).result()
        reader, writer = os.pipe()
        #: Newer QEMUs take a state from a pipe, and not from a plain file.
        self.state = os.fdopen(reader, "rb")
        with os.fdopen(writer, "wb") as pipe:
            state = (self.snapshot.directory / "vmstate").read_bytes()
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, len(state))
            pipe.write(state)

    def end(self) -> None:
        super().end()
        self.spawner.shutdown()
        self.state.close()
        if self.replies is not None:
            self.replies.close()

    def _start(self) -> None:
        with socket.socket(socket.AF_UNIX) as listener, self.state as state:
            listener.bind(str(self.directory / "qmp"))
            listener.listen()
            self.process = self.spawner.submit(
                lambda: subprocess.Popen(
                    self.snapshot.command,
                    cwd=self.directory,
                    stdin=listener.fileno(),
                    stdout=state,
                    start_new_session=True,
                )
            ).result()
            self.control.connect(str(self.directory / "qmp"))
        # With our copy of the listener closed, a VMM that fails is an error and not a hang.
        self.replies = self.control.makefile()
        self._execute("qmp_capabilities")

    def save(self) -> None:
        with (self.directory / "saved").open("wb") as saved:
            self._execute("stop")
            self._execute("migrate-set-parameters", {"max-bandwidth": 1 << 40})
            events = [{"capability": "events", "state": True}]
            self._execute("migrate-set-capabilities", {"capabilities": events})
            self._execute("getfd", {"fdname": "saved"}, saved.fileno())
            self._execute("migrate", {"uri": "fd:saved"})
            while (status := self._next_message().get("data", {}).get("status")) != "completed":
                if status == "failed":
                    raise RuntimeError("the bare VMM could not save its guest")
            os.fsync(saved.fileno())

    def go_on(self) -> None:
        self._execute("cont")

    def _execute(self, command: str, arguments: object = None, *descriptors: int) -> None:
        request = json.dumps({"execute": command, "arguments": arguments or {}}).encode()
        socket.send_fds(self.control, [request], descriptors)
        while "return" not in (reply := self._next_message()):
            if "error" in reply:
                raise RuntimeError(f"the bare VMM refused {command}: {reply}")

    def _next_message(self) -> Any:
        assert self.replies is not None
        return json.loads(self.replies.readline())


class BareFirecracker(BareVm):
    def _start(self) -> None:
        command = [self.snapshot.command[0], "--api-sock", "api", "--level", "off"]
        self.process = subprocess.Popen(
            command,
            cwd=self.directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        while self.control.connect_ex(str(self.directory / "api")) != 0:
            if self.process.poll() is not None:
                raise RuntimeError("the bare VMM exited")
            time.sleep(0.0002)
        memory = {"backend_type": "File", "backend_path": "memory"}
        state = str(self.snapshot.directory / "vmstate")
        load = {"snapshot_path": state, "mem_backend": memory, "resume_vm": True}
        self._call("PUT", "/snapshot/load", load)

    def save(self) -> None:
        self._call("PATCH", "/vm", {"state": "Paused"})
        # Firecracker syncs both files itself.
        files = {"snapshot_path": "saved.vmstate", "mem_file_path": "saved"}
        self._call("PUT", "/snapshot/create", {"snapshot_type": "Full", **files})

    def go_on(self) -> None:
        self._call("PATCH", "/vm", {"state": "Resumed"})

    def _call(self, method: str, path: str, body: object) -> None:
        client = http.client.HTTPConnection("localhost")
        client.sock = self.control
        client.request(method, path, json.dumps(body), {"Content-Type": "application/json"})
        reply = client.getresponse()
        if (fault := reply.read()) or reply.status != 204:
            raise RuntimeError(f"the bare VMM refused {path}: {fault!r}")
