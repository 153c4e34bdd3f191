"""The released commit, whose homes and live nodes this one must take over."""

from pathlib import Path
from typing import Any

from .api import Api
from .cluster import KEY_HEADER
from .paths import repository, target

COMMIT = (repository() / "tests/released/commit").read_text().strip()
#: A home that it wrote, and beside that `said.json`, its answers about that home.
HOME_ARCHIVE = repository() / "tests/released/home.tar.xz"
#: For nodes on that home, which has an API key of its own.
ENV = {"AENV_API_KEY": "", "AENV_CLUSTER_KEY": "the-cluster-key-of-the-released-home"}
#: The headers that open such a node's routes under `/aenv/cluster`.
CLUSTER = {KEY_HEADER: ENV["AENV_CLUSTER_KEY"]}


def released_binary() -> Path:
    path = target() / "released" / COMMIT / "aenv"
    if not path.exists():
        raise FileNotFoundError(f"UPGRADING WAS NOT TESTED: no {path}: run scripts/build-released")
    return path


def ask(
    node: Api, method: str, path: str, body: object = None, key: str | None = None
) -> list[Any]:
    """The status and the JSON of an answer. A client from afar is given no port in `domain`."""
    reply = node.request(method, path, body, headers={"Host": "node.test", "Idempotency-Key": key})
    return [reply.status, reply.json() if reply.body else None]
