"""A client of the public API that adds as little time of its own as it can."""

import base64
import http.client
import json
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import Api, Node

ENVD_PORT = 49983
LIFETIME = {"timeout": 3600}

#: As the API returns it.
Sandbox = dict[str, Any]


def run_over(connection: socket.socket, sandbox: Sandbox, *command: str, root: bool = False) -> str:
    """Runs a command, by default `/bin/true`, and returns its output. The connection stays open.

    A login shell, as the SDKs use, would add the same time to both sides and flatter a ratio.
    """
    program, *arguments = command or ["/bin/true"]
    message = json.dumps({"process": {"cmd": program, "args": arguments}, "stdin": False}).encode()
    headers = {
        "Content-Type": "application/connect+json",
        "E2b-Sandbox-Id": sandbox["sandboxID"],
        "E2b-Sandbox-Port": str(ENVD_PORT),
        "X-Access-Token": sandbox["envdAccessToken"],
    }
    if root:
        headers["Authorization"] = "Basic " + base64.b64encode(b"root:").decode()
    client = http.client.HTTPConnection("localhost")
    client.sock = connection
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    frame = struct.pack(">BI", 0, len(message)) + message
    client.request("POST", "/process.Process/Start", frame, headers)
    if b"exit status 0" not in (stream := client.getresponse().read()):
        raise RuntimeError(f"{command} failed: {stream[-2000:]!r}")
    output = b""
    while stream:
        end = 5 + struct.unpack_from(">I", stream, 1)[0]
        data = json.loads(stream[5:end]).get("event", {}).get("data", {})
        output, stream = output + base64.b64decode(data.get("stdout", "")), stream[end:]
    return output.decode()


class Client:
    def __init__(self, api: Api) -> None:
        self.api = api

    def post(self, path: str, body: object) -> Any:
        reply = self.api.request("POST", path, body)
        if reply.status not in (200, 201, 204):
            raise RuntimeError(f"POST {path}: {reply}")
        return reply.json() if reply.body else None

    def create(self, template: str = "base") -> Sandbox:
        sandbox: Sandbox = self.post("/v2/sandboxes", {"templateID": template, **LIFETIME})
        return sandbox

    def connection(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.api.port))

    def run(self, sandbox: Sandbox, *command: str, root: bool = False) -> str:
        with self.connection() as connection:
            return run_over(connection, sandbox, *command, root=root)

    def answered(self, sandbox: Sandbox) -> Sandbox:
        """The sandbox, once it has run a first command."""
        self.run(sandbox)
        return sandbox

    def pause(self, sandbox: Sandbox) -> None:
        self.post(f"/sandboxes/{sandbox['sandboxID']}/pause", {})

    def resume(self, sandbox: Sandbox) -> Sandbox:
        resumed: Sandbox = self.post(f"/v2/sandboxes/{sandbox['sandboxID']}/connect", LIFETIME)
        return resumed

    def snapshot(self, sandbox: Sandbox) -> str:
        return str(self.post(f"/sandboxes/{sandbox['sandboxID']}/snapshots", {})["snapshotID"])

    def fork(self, sandbox: Sandbox, count: int) -> list[Sandbox]:
        slots = self.post(f"/sandboxes/{sandbox['sandboxID']}/fork", {"count": count, **LIFETIME})
        return [slot["sandbox"] for slot in slots]

    def kill(self, *sandboxes: Sandbox) -> None:
        for sandbox in sandboxes:
            self.api.request("DELETE", f"/sandboxes/{sandbox['sandboxID']}")


@contextmanager
def unpooled_node(directory: Path, config: str = "", idle_sleep_secs: int = 0) -> Iterator[Node]:
    """A node that restores no sandbox ahead of a request, and whose guests stay awake."""
    config += "\n[pool.sandbox]\nenabled = false\n"
    env = {"AENV_IDLE_SLEEP_SECS": str(idle_sleep_secs)}
    with Node(directory / "node", config=config, env=env) as node:
        print(node.backends(), file=sys.stderr)
        yield node
