"""Layers that a node packs."""

import json
from pathlib import Path
from typing import Any

from .node import Node
from .waiting import wait_until

#: Settings under which a layer is packed as soon as it is captured.
AT_ONCE = "[snapshot]\npack_after_secs = 0\n"


def captured(node: Node, snapshot: str, part: str) -> Path:
    """The file that a snapshot without a name added to its sandbox's `memory` or `disk0`."""
    return node.home / f"layers/{snapshot.partition(':')[0]}.{part}"


def is_packed(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(12) == b"aenv-packed\n"


def journal_state(node: Node) -> dict[str, Any]:
    state: dict[str, Any] = json.loads(node.cli("journal", "state", "--output", "json").stdout)
    return state


def await_packing(node: Node) -> None:
    def is_done() -> bool:
        return not journal_state(node).get("packing", {}).get("waiting")

    wait_until(is_done, "nothing waits to be packed", 1800)
