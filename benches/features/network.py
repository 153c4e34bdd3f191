"""Traffic to a guest's ports and from it, beside a connection straight to the guest."""

import http.client
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from e2b import ALL_TRAFFIC

from harness import Node
from harness.internet import RESOLVER, Internet

from .. import corpus
from ..client import Client, unpooled_node
from ..measure import Row
from .cases import case, sizes
from .plain import Guest

PAGE = 1000
#: By the address that the guest's server is bound to. The agent carries traffic to the second.
PORTS = {"0.0.0.0": 8001, "127.0.0.1": 8002}
HOST = "files.test"


def contents() -> dict[str, tuple[bytes, int]]:
    """Each case's file, and how many times it is fetched."""
    large = {f"{mib}m": (corpus.text(mib * corpus.MIB), 1) for mib in sizes(2)}
    return large | {f"{count}_requests": (corpus.text(PAGE), count) for count in sizes(10)}


def proxy(directory: Path) -> Iterator[Row]:
    with unpooled_node(directory) as node:
        guest = Guest(node)
        for address, port in PORTS.items():
            guest.start(f"python3 -u -m http.server --protocol HTTP/1.1 --bind {address} {port}")
        for name, (data, count) in contents().items():
            yield from served(node, guest, name, data, count)


def served(node: Node, guest: Guest, name: str, data: bytes, count: int) -> Iterator[Row]:
    guest.sandbox.files.write(name, data)

    def fetch(connect: Callable[[], socket.socket], port: int) -> Callable[[], bytes]:
        def once() -> bytes:
            client = http.client.HTTPConnection(f"{port}-{guest.id}.localhost")
            with connect() as client.sock:
                client.request("GET", f"/{name}")
                return client.getresponse().read()

        return lambda: [once() for _ in range(count)][-1]

    public, local = PORTS.values()
    straight = fetch(lambda: guest.connect(public), public)
    yield case(node, f"proxy/{name}", fetch(Client(node).connection, public), straight, gives=data)
    through_agent = fetch(Client(node).connection, local)
    yield case(node, f"proxy/localhost_{name}", through_agent, straight, gives=data)


def egress(directory: Path) -> Iterator[Row]:
    files, internet = contents(), Internet(directory)

    def serve(client: socket.socket) -> None:
        with client.makefile("rb") as request:
            name = request.readline().split()[1].decode()
            while request.readline().strip():
                pass
        client.sendall(files[name.removeprefix("/")][0])

    internet.add_host([HOST], {80: serve})
    config = f"[network.egress]\nresolvers = ['{RESOLVER}']\n"
    with internet, unpooled_node(directory, config) as node:
        by_domain = Guest(node, network={"allow_out": [HOST], "deny_out": [ALL_TRAFFIC]})
        for policy, guest in {"open": Guest(node), "domain": by_domain}.items():
            for name, (data, count) in files.items():
                yield fetched(node, guest, policy, name, data, count)


def fetched(node: Node, guest: Guest, policy: str, name: str, data: bytes, count: int) -> Row:
    return case(
        node,
        f"egress/{policy}_{name}",
        lambda: int(guest.ask(f"fetch {HOST} /{name} {count}")),
        lambda: sum(int(guest.ask("put /dev/null", data)) for _ in range(count)),
        gives=len(data) * count,
    )
