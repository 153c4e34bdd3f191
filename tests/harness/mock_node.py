"""A stand-in for a node, for tests of discovery. Its sandboxes are only IDs."""

import json
import socket
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self


class MockNode(ThreadingHTTPServer):
    """Listens on `address`, which may be IPv6, while it is entered. It checks no key."""

    def __init__(self, address: str, port: int = 8000) -> None:
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, port), _Handler)
        self.address = address
        self.id = uuid.uuid4().hex
        #: It has one from the start.
        self.sandboxes = [uuid.uuid4().hex]
        self.closed = threading.Event()

    def server_bind(self) -> None:
        # The inherited one looks up the address's name.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.closed.set()
        self.shutdown()
        self.server_close()

    def status(self) -> dict[str, Any]:
        room = {"sandboxes": 1 << 20, "memoryMib": 1 << 40}
        return {"version": 1, "node": self.id, "ready": True, "capacity": room}


class _Handler(BaseHTTPRequestHandler):
    server: MockNode

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        is_here = name in self.server.sandboxes
        if path == "/aenv/cluster/feed":
            self._feed()
        elif path == "/aenv/cluster/status":
            self._answer(200, self.server.status())
        elif path.startswith("/aenv/cluster/sandboxes/"):
            here = {"is": "here", "epoch": 0, "paused": False, "memoryMib": 128}
            self._answer(200, here if is_here else {"is": "absent"})
        elif is_here:
            self._answer(200, {"sandboxID": name, "state": "running"})
        else:
            self._answer(404, {"code": 404, "message": "not found"})

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.endswith("/sandboxes"):
            self.server.sandboxes.append(sandbox := uuid.uuid4().hex)
            self._answer(201, {"sandboxID": sandbox})
        else:
            self._answer(404, {"code": 404, "message": "not found"})

    def log_message(self, *_: object, **__: object) -> None:
        pass

    def _answer(self, status: int, body: object) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def _feed(self) -> None:
        self.send_response(200)
        self.end_headers()
        with suppress(OSError):
            while True:
                added = [{"id": sandbox} for sandbox in self.server.sandboxes]
                line = {"position": len(added), "reset": True, "added": added}
                self.wfile.write(
                    f"{json.dumps({**line, 'status': self.server.status()})}\n".encode()
                )
                if self.server.closed.wait(0.2):
                    return
