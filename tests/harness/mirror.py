"""A folder of files, served in the mock internet under the names of real hosts."""

import socket
import ssl
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

from .internet import Internet


class Mirror:
    """Answers `http://HOST/PATH` and `https://HOST/PATH` with the file `root/HOST/PATH`.

    `identity` is a key and a certificate for every `HOST`, in one PEM file.
    """

    def __init__(self, root: Path, identity: Path) -> None:
        self.root = root
        #: Each `HOST/PATH` that was asked for, and is not there.
        self.missing: list[str] = []
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(identity)

    def join(self, internet: Internet) -> None:
        """Call this before `internet` is entered."""
        names = [host.name for host in self.root.iterdir()]
        internet.add_host(names, {80: self._http, 443: self._https})

    def _http(self, client: socket.socket) -> None:
        mirror = self

        class Handler(SimpleHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def translate_path(self, path: str) -> str:
                return super().translate_path(f"/{self.headers['Host']}{path}")

            def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
                if code == 404:
                    mirror.missing.append(f"{self.headers['Host']}{self.path}")

            def log_message(self, format: str, *args: object) -> None:
                pass

        Handler(client, client.getpeername(), None, directory=self.root)  # type: ignore[arg-type]

    def _https(self, client: socket.socket) -> None:
        with self._tls.wrap_socket(client, server_side=True) as secured:
            self._http(secured)
