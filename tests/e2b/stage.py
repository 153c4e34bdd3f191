"""What E2B's tests expect around them: a node, their images, and a name for every sandbox."""

import socket
import struct
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import Node, standins
from harness.registry import Registry

DOMAIN = "sandboxes.test"
#: The images that the tests build templates from.
IMAGES = ("ubuntu:22.04", "e2bdev/base:latest")
#: An nftables counter of the packets that carry data to the node.
COUNTER = "ip suite requests"
CONFIG = """
[sandbox_proxy]
domains = ["{domain}"]
tls_cert_path = "cert.pem"
tls_key_path = "key.pem"

[image.resolver]
search_registries = ["{registry}"]
"""


@contextmanager
def stage(directory: Path, logs: Path) -> Iterator[dict[str, str]]:
    """Gives the variables that point the tests at a new node. Call `isolate()` first."""
    _serve_names(directory)
    with Registry(directory / "registry") as registry:
        for image in IMAGES:
            registry.push(standins.layout("debian"), image)
        node = Node(directory / "node")
        domain = f"{DOMAIN}:{node.port}"
        node.config = CONFIG.format(domain=domain, registry=registry.host)
        certificate = _issue_certificate(node.directory)
        (logs / "node.log").write_text("")
        (node.directory / "node.log").symlink_to(logs / "node.log")
        _count_requests(node.port)
        with node:
            print(node.backends(), flush=True)
            yield {
                **node.client_env(),
                "E2B_DOMAIN": domain,
                "SSL_CERT_FILE": str(certificate),
                "AENV_SUITE_COUNTER": COUNTER,
            }


def _issue_certificate(directory: Path) -> Path:
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    options = f"-subj /CN=node -keyout key.pem -out cert.pem -addext subjectAltName=DNS:*.{DOMAIN}"
    subprocess.run(f"{request} {options}".split(), cwd=directory, check=True, capture_output=True)
    return directory / "cert.pem"


def _count_requests(port: int) -> None:
    """Counts in the kernel, since the SDK has several HTTP clients and the tests add their own."""
    rules = f"""
        add table ip suite
        add counter {COUNTER}
        add chain ip suite input {{ type filter hook input priority 0; }}
        add rule ip suite input iif lo tcp dport {port} tcp flags psh counter name requests
    """
    subprocess.run(["nft", "--file", "-"], input=rules, text=True, check=True)


def _serve_names(directory: Path) -> None:
    """Makes a resolver on loopback the only one in this mount namespace."""
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind(("127.0.0.1", 53))

    def serve() -> None:
        while True:
            query, client = server.recvfrom(4096)
            server.sendto(_answer(query), client)

    threading.Thread(target=serve, daemon=True).start()
    (directory / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    subprocess.run(["mount", "--bind", directory / "resolv.conf", "/etc/resolv.conf"], check=True)


def _answer(query: bytes) -> bytes:
    """Every name under `DOMAIN` is loopback, and no other name exists."""
    name = query[12:].partition(b"\0")[0]
    question = query[12 : 12 + len(name) + 5]
    suffix = b"".join(bytes([len(label)]) + label for label in DOMAIN.encode().split(b"."))
    known, record = name.lower().endswith(suffix), b""
    if known and question.endswith(b"\0\1\0\1"):
        record = struct.pack("!HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton("127.0.0.1")
    flags = 0x8180 if known else 0x8183
    return query[:2] + struct.pack("!5H", flags, 1, bool(record), 0, 0) + question + record
