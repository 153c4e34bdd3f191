"""A mock internet: a network namespace with a few servers, routed from the test's own.

It has no route back to the sandboxes' addresses, so only what the node's host has masqueraded is
answered, and no route to anywhere else.
"""

import ctypes
import os
import socket
import ssl
import struct
import subprocess
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from .isolation import CLONE_NEWNET

#: The node's public address, and its router.
NODE, ROUTER = "203.0.113.1", "203.0.113.2"
#: Hosts. Each has every server.
ONE, TWO, RESOLVER = "198.51.100.10", "198.51.100.20", "198.51.100.53"
PRIVATE, LINK_LOCAL = "10.99.0.5", "169.254.99.5"
HOSTS = [ONE, TWO, RESOLVER, PRIVATE, LINK_LOCAL]
#: The port that echoes, by TCP and by UDP.
ECHO = 7
NAMES = {
    "one.test": ONE,
    "a.one.test": ONE,
    "two.test": TWO,
    "private.test": PRIVATE,
}
LINK = "internet0"

Serve = Callable[[socket.socket], None]


def _ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Internet:
    """HTTP and HTTPS answer with the address that was reached. Call `isolate()` first."""

    def __init__(self, directory: Path) -> None:
        #: Signs for all of `NAMES`.
        self.certificate = directory / "certificate.pem"
        #: What the resolver knows.
        self.names = dict(NAMES)
        #: The address that each TCP connection reached.
        self.connections: list[str] = []
        #: What reached the UDP echo port.
        self.datagrams: list[bytes] = []
        #: Each DNS query, whole.
        self.queries: list[bytes] = []
        #: The TCP servers of each host that was added, by port.
        self._added: dict[str, Mapping[int, Serve]] = {}
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        routed = Path("/proc/self/net/route").read_text().splitlines()[1:]
        if not all(route.startswith("aenv") for route in routed):
            raise RuntimeError("the mock internet changes routes: call isolate() first")
        key = self.certificate.with_name("key.pem")
        names = ",".join(f"DNS:{name}" for name in NAMES)
        request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=t"
        files = ["-keyout", str(key), "-out", str(self.certificate)]
        command = [*request.split(), "-addext", f"subjectAltName={names}", *files]
        subprocess.run(command, check=True, capture_output=True)
        self._tls.load_cert_chain(self.certificate, key)
        # A namespace belongs to a thread, and outlives it through the sockets made there.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._build).result()
        self._stack.callback(_ip, f"link delete {LINK}")
        routes = (f"route add {host} via {ROUTER}" for host in [*HOSTS, *self._added])
        _ip(f"address add {NODE}/24 dev {LINK}", f"link set {LINK} up", *routes)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add_host(self, names: Iterable[str], servers: Mapping[int, Serve]) -> None:
        """Adds a host with these names and TCP servers. Call it before entering."""
        address = f"198.51.100.{100 + len(self._added)}"
        self._added[address] = servers
        self.names |= dict.fromkeys(names, address)

    def serve_on_node(self, dns_port: int) -> None:
        """Echoes on all of the node's own addresses, with a stub resolver on its loopback."""
        self._streams("0.0.0.0", ECHO, self._echo)
        self._datagrams("127.0.0.1", dns_port, self._resolve)
        self._streams("127.0.0.1", dns_port, self._resolve_stream)

    def forget(self) -> None:
        for seen in (self.connections, self.datagrams, self.queries):
            seen.clear()

    def _build(self) -> None:
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "cannot create a network namespace")
        _ip(
            f"link add eth0 type veth peer name {LINK} netns {os.getpid()}",
            f"address add {ROUTER}/24 dev eth0",
            *(f"address add {host}/32 dev eth0" for host in [*HOSTS, *self._added]),
            "link set eth0 up",
        )
        # Packets with forged sources must be seen if they get here.
        for link in ("all", "eth0"):
            Path(f"/proc/sys/net/ipv4/conf/{link}/rp_filter").write_text("0")
        for host in HOSTS:
            self._streams(host, ECHO, self._echo)
            self._streams(host, 80, self._http)
            self._streams(host, 443, self._https)
            self._datagrams(host, ECHO, self._record)
        for host, servers in self._added.items():
            for port, serve in servers.items():
                self._streams(host, port, serve)
        self._streams(RESOLVER, 53, self._resolve_stream)
        self._datagrams(RESOLVER, 53, self._resolve)

    def _run(self, server: socket.socket, step: Callable[[], None]) -> None:
        stopping = threading.Event()

        def loop() -> None:
            while not stopping.is_set():
                with suppress(OSError):
                    step()

        def stop() -> None:
            stopping.set()
            with suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            thread.join()
            server.close()

        thread = threading.Thread(target=loop, daemon=True)
        thread.start()
        self._stack.callback(stop)

    def _streams(self, host: str, port: int, serve: Serve) -> None:
        server = socket.create_server((host, port))

        def session(client: socket.socket) -> None:
            with client, suppress(OSError):
                serve(client)

        def accept() -> None:
            client, _ = server.accept()
            self.connections.append(client.getsockname()[0])
            threading.Thread(target=session, args=[client], daemon=True).start()

        self._run(server, accept)

    def _datagrams(self, host: str, port: int, answer: Callable[[bytes], bytes]) -> None:
        server = socket.socket(type=socket.SOCK_DGRAM)
        server.bind((host, port))

        def receive() -> None:
            message, client = server.recvfrom(65535)
            if client:
                server.sendto(answer(message), client)

        self._run(server, receive)

    def _record(self, message: bytes) -> bytes:
        self.datagrams.append(message)
        return message

    def _echo(self, client: socket.socket) -> None:
        while data := client.recv(65536):
            client.sendall(data)

    def _http(self, client: socket.socket) -> None:
        """`/echo` turns the connection into a long-lived one."""
        head = b""
        while b"\r\n\r\n" not in head:
            if not (data := client.recv(4096)):
                return
            head += data
        body = client.getsockname()[0]
        client.sendall(f"HTTP/1.0 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        if head.startswith(b"GET /echo "):
            self._echo(client)

    def _https(self, client: socket.socket) -> None:
        with self._tls.wrap_socket(client, server_side=True) as secured:
            self._http(secured)

    def _resolve(self, query: bytes) -> bytes:
        self.queries.append(query)
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode().lower())
            at += 1 + length
        address, question = self.names.get(".".join(labels)), query[12 : at + 5]
        answer = b""
        if address and question.endswith(b"\0\1\0\1"):
            answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(address)
        flags = 0x8180 if address else 0x8183
        return query[:2] + struct.pack("!5H", flags, 1, bool(answer), 0, 0) + question + answer

    def _resolve_stream(self, client: socket.socket) -> None:
        while length := int.from_bytes(client.recv(2, socket.MSG_WAITALL)):
            reply = self._resolve(client.recv(length, socket.MSG_WAITALL))
            client.sendall(len(reply).to_bytes(2) + reply)
