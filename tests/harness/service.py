"""One API with a registry beside it, for tests that must hold on a node and through a gateway."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .cluster import Cluster
from .gateway import Gateway, listing
from .node import Node
from .registry import Registry


@dataclass(frozen=True)
class Service:
    api: Node | Gateway
    nodes: Sequence[Node]
    #: Where the nodes look for an image whose name has no registry.
    registry: Registry

    def templates(self) -> dict[str, int]:
        """How many builds each template but `base` has."""
        rows = self.api.request("GET", "/templates").json()
        return {row["templateID"]: row["buildCount"] for row in rows if not row["isDefault"]}

    def empty(self) -> None:
        """Leaves no sandbox, snapshot or template but `base`."""
        self.api.delete_everything()
        for name in self.templates():
            self.api.request("DELETE", f"/templates/{name}")


@contextmanager
def service(kind: str, directory: Path, room: int = 100, nodes: int = 2) -> Iterator[Service]:
    """A `node`, or a `gateway` to `nodes` with one repository, with `room` for sandboxes in all.

    Guests are small, and starts wait only briefly, so that clients also meet refusals.
    """

    def config(registry: Registry, max_sandboxes: int) -> str:
        return f"""
            machine = {{ vcpu_count = 1, mem_size_mib = 256 }}
            orchestrator.max_sandboxes = {max_sandboxes}
            orchestrator.start_wait_secs = 1
            image.resolver.search_registries = ["{registry.host}"]
            image.resolver.insecure_registries = ["{registry.host}"]
        """

    with ExitStack() as stack:
        if kind == "node":
            registry = stack.enter_context(Registry(directory / "registry"))
            node = stack.enter_context(Node(directory, config=config(registry, room)))
            yield Service(node, [node], registry)
            return
        cluster = stack.enter_context(Cluster(directory, 0, repository="directory"))
        registry = stack.enter_context(Registry(directory / "registry", address=cluster.address))
        members = [cluster.add(config(registry, room // nodes)) for _ in range(nodes)]
        # Emulated guests can keep a node from its processor for longer than the default allows.
        patient = "[gateway]\nnode_timeout_secs = 30\nstart_wait_secs = 1\n"
        gateway = Gateway(
            directory / "gateway", cluster.env, *listing(cluster.urls), config=patient
        )
        stack.enter_context(gateway).wait_for("ready", *(node.id for node in members))
        yield Service(gateway, members, registry)
