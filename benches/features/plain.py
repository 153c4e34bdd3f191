"""A sandbox with a plain server in it, which is reached without the proxy or the agent."""

import socket
from pathlib import Path
from typing import Any

from e2b import Sandbox

from harness import Node

from ..bare import connect_to_guest
from ..client import LIFETIME

PORT = 7000


class Guest:
    def __init__(self, node: Node, **options: Any) -> None:
        node.use()
        self.sandbox = Sandbox.create(timeout=LIFETIME["timeout"], **options)
        self.id = self.sandbox.sandbox_id
        self._vmm = node.vm_pid(self.id)
        script = Path(__file__).with_name("plain_guest.py").read_text()
        self.sandbox.files.write("/tmp/plain.py", script)
        self.start(f"python3 /tmp/plain.py {PORT}")

    def start(self, server: str) -> None:
        """Starts a server that prints one line once it listens."""
        self.run(f"rm -f up; mkfifo up; {server} >up 2>/dev/null & read <up")

    def run(self, command: str) -> str:
        return self.sandbox.commands.run(command, timeout=0).stdout

    def connect(self, port: int) -> socket.socket:
        return connect_to_guest(self._vmm, port)

    def ask(self, line: str, data: bytes = b"") -> bytes:
        """See `plain_guest.py`."""
        with self.connect(PORT) as connection, connection.makefile("rb") as answer:
            connection.sendall(f"{line}\n".encode())
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return answer.read()
