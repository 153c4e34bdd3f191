"""What a gateway adds to a command."""

import secrets
import socket
from collections.abc import Iterator
from pathlib import Path

from harness import Gateway, Node

from .client import Client, Sandbox, run_over
from .measure import Row, compare, timed


def gateway_exec(directory: Path) -> Iterator[Row]:
    keys = {"AENV_CLUSTER_KEY": secrets.token_hex(32)}
    with Node(directory / "node", config="[pool.sandbox]\nenabled = false\n", env=keys) as node:
        keys["AENV_API_KEY"] = node.api_key
        with Gateway(directory / "gateway", keys, f"--node={node.url}") as gateway:
            gateway.wait_for("ready", node.request("GET", "/nodes").json()[0]["id"])
            client = Client(gateway)
            sandbox = client.answered(client.create())
            with client.connection() as through, Client(node).connection() as straight:
                yield compare(
                    "gateway_exec",
                    lambda: run_true(through, sandbox),
                    lambda: run_true(straight, sandbox),
                    samples=200,
                )


def run_true(connection: socket.socket, sandbox: Sandbox) -> float:
    return timed(lambda: run_over(connection, sandbox))[0]
