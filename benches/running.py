"""What a running sandbox feels: the cost of the proxy, and of being forked."""

import http.client
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

from .bare import connect_to_guest
from .client import ENVD_PORT, Client, Sandbox, run_over, unpooled_node
from .lifecycle import CHILDREN
from .measure import Row, compare, timed


def exec_true(directory: Path) -> Iterator[Row]:
    with unpooled_node(directory) as node:
        client = Client(node)
        sandbox = client.answered(client.create())
        vmm = node.vm_pid(sandbox["sandboxID"])
        with client.connection() as proxied, connect_to_guest(vmm, ENVD_PORT) as straight:
            yield compare(
                "exec",
                lambda: timed(lambda: run_over(proxied, sandbox))[0],
                lambda: timed(lambda: run_over(straight, sandbox))[0],
                samples=200,
            )


def fork_stall(directory: Path) -> Iterator[Row]:
    with unpooled_node(directory) as node:
        client = Client(node)
        parent = client.answered(client.create())
        # The first capture has all that changed since the start.
        client.kill(*client.fork(parent, 1))
        yield compare(
            "fork_stall",
            lambda: stall(client, parent, CHILDREN),
            lambda: stall(client, parent, 1),
            samples=7,
        )


def stall(client: Client, parent: Sandbox, count: int) -> float:
    """The longest that the parent's agent keeps a request waiting that was sent during a fork.

    That is, until its capture is journalled. From then on it runs, and shares the processors with
    its children as any neighbour does.
    """
    probes: list[tuple[float, float]] = []
    probing, done = threading.Event(), threading.Event()

    def probe() -> None:
        connection = http.client.HTTPConnection("127.0.0.1", client.api.port)
        headers = {"E2b-Sandbox-Id": parent["sandboxID"], "E2b-Sandbox-Port": str(ENVD_PORT)}
        while not done.is_set():
            sent = time.time()
            connection.request("GET", "/health", headers=headers)
            if (reply := connection.getresponse()).read() or reply.status != 204:
                raise RuntimeError(f"the parent's agent answered {reply.status}")
            probes.append((sent, time.time()))
            if len(probes) > 20:
                probing.set()
        connection.close()

    with ThreadPoolExecutor(1) as pool:
        prober = pool.submit(probe)
        try:
            probing.wait(60)
            start = time.time()
            children = client.fork(parent, count)
        finally:
            done.set()
        prober.result()
    client.kill(*children)
    events = client.api.request("GET", f"/sandboxes/{parent['sandboxID']}/events").json()
    captured = [event for event in events if event["kind"] == "forked"][-1]
    end = datetime.fromisoformat(captured["time"]).timestamp()
    return 1000 * max(
        answered - sent for sent, answered in probes if answered > start and sent < end
    )
