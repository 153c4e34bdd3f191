"""A whole installation: nodes, S3, etcd and two gateways."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .cluster import Cluster, Member
from .etcd import Etcd
from .gateway import Gateway

#: Three nodes share this host, so guests are small, and no standby or download takes a processor.
FRUGAL = """
[machine]
mem_size_mib = 256
[pool.sandbox]
enabled = false
[ublk.overlaybd]
download_enable = false
"""


@dataclass(frozen=True)
class Site:
    cluster: Cluster
    etcd: Etcd
    #: Each has a scheduler of its own.
    gateways: tuple[Gateway, Gateway]

    def node(self, node_id: str) -> Member:
        (node,) = (node for node in self.cluster.nodes if node.id == node_id)
        return node

    def wait_ready(self) -> None:
        for gateway in self.gateways:
            gateway.wait_for("ready", *(node.id for node in self.cluster.nodes))

    def holders(self, sandbox_id: str) -> list[str]:
        """The IDs of the nodes that have the sandbox, by their own word."""
        return [node.id for node in self.cluster.nodes if node.state(sandbox_id)]

    def log(self) -> str:
        gateways = (f"--- {it.directory.name}\n{it.log()[-2000:]}" for it in self.gateways)
        return "\n".join([self.cluster.log(), *gateways])


@contextmanager
def site(directory: Path, max_sandboxes: int) -> Iterator[Site]:
    """Three nodes for small guests, each of which runs up to `max_sandboxes`."""
    config = f"{FRUGAL}[orchestrator]\nmax_sandboxes = {max_sandboxes}\n"
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(directory, 0, config))
        etcd = stack.enter_context(Etcd(directory / "etcd", cluster.address))
        for _ in range(3):
            node = cluster.add(start=False)
            node.config += "\n" + etcd.node_config(node.url)
            node.start(wait=False)
        # Emulated guests can keep a node from its processor for longer than the default allows.
        settings = "[gateway]\nnode_timeout_secs = 10\nstart_wait_secs = 5\n"
        settings += f'[discovery]\nmode = "etcd"\n[discovery.etcd]\n{etcd.settings()}'
        first, second = (
            stack.enter_context(Gateway(directory / name, cluster.env, config=settings))
            for name in ("gateway0", "gateway1")
        )
        for node in cluster.nodes:
            node.wait_healthy()
        whole = Site(cluster, etcd, (first, second))
        whole.wait_ready()
        yield whole
