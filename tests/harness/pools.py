"""Getting a node to keep standbys, and seeing which it has."""

import re

from .api import Api
from .node import Node
from .waiting import wait_until


def announced(node: Api) -> set[str]:
    """Every standby that has been ready since the node's latest start."""
    return set(re.findall(r"a standby is ready vm=(\w+)", node.log().rpartition("backends:")[2]))


def standbys(node: Node) -> set[str]:
    """The IDs that the sandboxes from the present standbys will have."""
    owned = {sandbox["sandboxID"] for sandbox in node.sandboxes()}
    return (announced(node) & set(node.vmms().values())) - owned


def demand(node: Api, template: str = "base", count: int = 2) -> set[str]:
    """Creates and kills two sandboxes, and waits for the standbys that this brings."""
    before = announced(node)
    for _ in range(2):
        created = node.request("POST", "/v2/sandboxes", {"templateID": template})
        assert created.status == 201, created
        node.request("DELETE", f"/sandboxes/{created.json()['sandboxID']}")
    wait_until(lambda: len(announced(node) - before) >= count, "standbys are ready", 600)
    return announced(node) - before
