"""Several nodes, each in a network namespace of its own, on one bridge with no route out.

The bridge is in the test's namespace, at `Cluster.address`. Whatever the nodes must reach, such as
etcd or a registry, listens there.
"""

import ctypes
import itertools
import os
import secrets
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal, Self

from .api import Reply
from .isolation import CLONE_NEWNET
from .node import Node
from .s3 import S3

KEY_HEADER = "x-aenv-cluster-key"
_OWN_NAMESPACE = "/proc/thread-self/ns/net"
_clusters = itertools.count()


def _ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _new_namespace() -> int:
    """It has no name or mount, and lasts as long as the descriptor or a process in it."""

    def create() -> int:
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "cannot create a network namespace")
        return os.open(_OWN_NAMESPACE, os.O_RDONLY)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(create).result()


def _enter(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


class Member(Node):
    """A node of a `Cluster`. Its `address` is its IP address on the bridge."""

    def __init__(
        self, directory: Path, *, config: str, env: Mapping[str, str], address: str, namespace: int
    ) -> None:
        super().__init__(directory, config=config, env=env, address=address)
        self.api_key = env["AENV_API_KEY"]
        self._namespace = namespace

    @property
    def id(self) -> str:
        """Known from its first start."""
        return (self.home / "node-id").read_text().strip()

    def cluster_request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        headers: Mapping[str, str | None] | None = None,
    ) -> Reply:
        """Asks a route under `/aenv/cluster`, such as `/status`, with the cluster's key alone."""
        keys = {"X-API-Key": None, KEY_HEADER: self.env["AENV_CLUSTER_KEY"], **(headers or {})}
        return self.request(method, f"/aenv/cluster{path}", body, headers=keys)

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Moves this thread to the node's namespace, from where no partition hides the node."""
        home = os.open(_OWN_NAMESPACE, os.O_RDONLY)
        try:
            _enter(self._namespace)
            yield
        finally:
            _enter(home)
            os.close(home)

    def _program(self) -> list[str]:
        return ["nsenter", f"--net=/proc/{os.getpid()}/fd/{self._namespace}", *super()._program()]


class Cluster:
    """Nodes that share their keys and a repository. Call `isolate()` first.

    As a context manager, it starts them on entry, and ends everything on exit. `config` is TOML for
    every node, and `env` is added to their environment. For nodes that differ, or that need a
    server on the bridge first, begin with none and `add` them.
    """

    def __init__(
        self,
        directory: Path,
        nodes: int = 3,
        config: str = "",
        repository: Literal["s3", "directory"] = "s3",
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.directory = directory.resolve()
        self.config = config
        self.api_key = f"e2b_{secrets.token_hex(20)}"
        self.key = secrets.token_urlsafe(32)
        #: What nodes, gateways and schedulers need in their environment.
        self.env = {"AENV_API_KEY": self.api_key, "AENV_CLUSTER_KEY": self.key, **(env or {})}
        self.nodes: list[Member] = []
        number = next(_clusters) % 256
        self._bridge, self._network = f"cluster{number}", f"198.18.{number}"
        #: The test's own address, as the nodes see it.
        self.address = f"{self._network}.1"
        self.s3 = S3(self.directory / "s3", self.address) if repository == "s3" else None
        #: The repository, unless it is in `s3`.
        self.store = self.directory / "store"
        self._first_nodes = nodes
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        routes = Path("/proc/self/net/route").read_text().splitlines()[1:]
        if any(route.split()[1] == "00000000" for route in routes):
            raise RuntimeError("a cluster must have no route out: call isolate() first")
        try:
            # Without an address of its own, a bridge takes a new one as ports come and go.
            _ip(f"link add {self._bridge} address 02:00:00:00:00:01 type bridge")
            self._stack.callback(_ip, f"link delete {self._bridge}")
            _ip(f"address add {self.address}/24 dev {self._bridge}", f"link set {self._bridge} up")
            if self.s3:
                self._stack.enter_context(self.s3)
            for _ in range(self._first_nodes):
                self.add(start=False).start(wait=False)
            for node in self.nodes:
                node.wait_healthy()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def urls(self) -> list[str]:
        return [node.url for node in self.nodes]

    def add(
        self, config: str = "", env: Mapping[str, str] | None = None, *, start: bool = True
    ) -> Member:
        """One more node, with `config` after the cluster's. A table may be in only one of them."""
        number = len(self.nodes)
        address, link = f"{self._network}.{10 + number}", f"{self._bridge}n{number}"
        namespace = _new_namespace()
        self._stack.callback(os.close, namespace)
        _ip(f"link add {link} type veth peer name eth0 netns /proc/{os.getpid()}/fd/{namespace}")
        self._stack.callback(_ip, f"link delete {link}")
        _ip(f"link set {link} master {self._bridge} up")
        directory = f'[backend.posix_fs]\nsnapshot_store = "{self.store}"\n'
        node = Member(
            self.directory / f"node{number}",
            config="\n".join(
                [self.config, config, self.s3.node_config() if self.s3 else directory]
            ),
            env={**self.env, **(env or {})},
            address=address,
            namespace=namespace,
        )
        self._stack.callback(node.close)
        with node.inside():
            _ip("link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up")
        self.nodes.append(node)
        if start:
            node.start()
        return node

    @contextmanager
    def partitioned(self, node: Member, *, only: Sequence[Member] = ()) -> Iterator[None]:
        """Drops every packet between `node` and the rest, or `only` these nodes. See `inside`."""
        others = ", ".join(other.address for other in only) or f"{self._network}.0/24"

        def nft(script: str) -> None:
            with node.inside():
                subprocess.run(["nft", "-f", "-"], input=script, text=True, check=True)

        nft(f"""table ip partition {{
            chain arriving {{
                type filter hook prerouting priority -500; iif eth0 ip saddr {{ {others} }} drop
            }}
            chain leaving {{
                type filter hook postrouting priority 500; oif eth0 ip daddr {{ {others} }} drop
            }}
        }}""")
        try:
            yield
        finally:
            nft("delete table ip partition")

    def log(self) -> str:
        """The end of each node's log."""
        return "\n".join(f"--- {node.directory.name}\n{node.log()[-4000:]}" for node in self.nodes)
