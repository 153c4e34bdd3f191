"""Create, pause, resume and fork through the public API, each beside the bare VMM."""

import http.client
import json
import socket
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness import Node

from .bare import BareVm, PlainSnapshot
from .measure import Row, compare, timed

ENVD_PORT = 49983
CHILDREN = 16
LIFETIME = {"timeout": 3600}


def run_true(connection: socket.socket, sandbox: dict[str, Any]) -> None:
    """Runs `/bin/true`. A login shell, as the SDKs use, would hide our share of the time."""
    message = json.dumps({"process": {"cmd": "/bin/true"}, "stdin": False}).encode()
    headers = {
        "Content-Type": "application/connect+json",
        "E2b-Sandbox-Id": sandbox["sandboxID"],
        "E2b-Sandbox-Port": str(ENVD_PORT),
        "X-Access-Token": sandbox["envdAccessToken"],
    }
    client = http.client.HTTPConnection("localhost")
    client.sock = connection
    with connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        frame = struct.pack(">BI", 0, len(message)) + message
        client.request("POST", "/process.Process/Start", frame, headers)
        if b"exit status 0" not in (events := client.getresponse().read()):
            raise RuntimeError(f"the command failed: {events!r}")


class Lifecycle:
    def __init__(self, node: Node, directory: Path) -> None:
        self.node = node
        self.directory = directory
        #: Both sides start from one snapshot of this sandbox, so bare guests have its token.
        self.source = self.post("/v2/sandboxes", {"templateID": "base", **LIFETIME})
        self.first_command(self.source)
        taken = self.post(f"/sandboxes/{self.source['sandboxID']}/snapshots", {})
        self.template = taken["snapshotID"]
        self.plain = PlainSnapshot.export(node, self.source["sandboxID"], directory / "plain")
        self.kill(self.source)

    def post(self, path: str, body: object) -> Any:
        reply = self.node.request("POST", path, body)
        if reply.status not in (201, 204):
            raise RuntimeError(f"POST {path}: {reply}")
        return reply.json() if reply.body else None

    def first_command(self, sandbox: dict[str, Any]) -> dict[str, Any]:
        run_true(socket.create_connection(("127.0.0.1", self.node.port)), sandbox)
        return sandbox

    def started(self) -> dict[str, Any]:
        body = {"templateID": self.template, **LIFETIME}
        return self.first_command(self.post("/v2/sandboxes", body))

    def kill(self, *sandboxes: dict[str, Any]) -> None:
        for sandbox in sandboxes:
            self.node.request("DELETE", f"/sandboxes/{sandbox['sandboxID']}")

    def create(self) -> float:
        time, sandbox = timed(self.started)
        self.kill(sandbox)
        return time

    def pause(self) -> float:
        sandbox = self.started()
        time, _ = timed(lambda: self.post(f"/sandboxes/{sandbox['sandboxID']}/pause", {}))
        self.kill(sandbox)
        return time

    def resume(self) -> float:
        sandbox = self.started()
        route = f"/sandboxes/{sandbox['sandboxID']}"
        self.post(f"{route}/pause", {})
        time, _ = timed(lambda: self.first_command(self.post(f"/v2{route}/connect", LIFETIME)))
        self.kill(sandbox)
        return time

    def fork(self) -> float:
        parent = self.started()

        def fork_and_ask_all() -> list[dict[str, Any]]:
            body = {"count": CHILDREN, **LIFETIME}
            slots = self.post(f"/sandboxes/{parent['sandboxID']}/fork", body)
            with ThreadPoolExecutor(CHILDREN) as pool:
                return list(pool.map(self.first_command, (slot["sandbox"] for slot in slots)))

        time, children = timed(fork_and_ask_all)
        self.kill(parent, *children)
        return time

    def bare_restore(self, count: int = 1) -> float:
        with ExitStack() as stack, ThreadPoolExecutor(count) as pool:
            directories = (self.directory / f"bare{number}" for number in range(count))
            vms = [stack.enter_context(BareVm(self.plain, path)) for path in directories]
            return timed(lambda: list(pool.map(self.bare_command, vms)))[0]

    def bare_pause(self) -> float:
        with BareVm(self.plain, self.directory / "bare") as vm:
            self.bare_command(vm)
            return timed(vm.save_and_end)[0]

    def bare_command(self, vm: BareVm) -> None:
        run_true(vm.restore(ENVD_PORT), self.source)


def rows(directory: Path) -> Iterator[Row]:
    # The baseline drives QEMU, so the node must too, even where it would choose Firecracker.
    with Node(directory / "node", config='[vmm]\nkind = "qemu"\n') as node:
        bench = Lifecycle(node, directory)
        yield compare("lifecycle/create", bench.create, bench.bare_restore, samples=21)
        yield compare("lifecycle/pause", bench.pause, bench.bare_pause, samples=11)
        yield compare("lifecycle/resume", bench.resume, bench.bare_restore, samples=21)
        yield compare(
            f"lifecycle/fork_{CHILDREN}",
            bench.fork,
            lambda: bench.bare_restore(CHILDREN),
            samples=3,
        )
