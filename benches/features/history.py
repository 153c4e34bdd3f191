"""Lists and the journal's commands, on a node whose sandboxes are simulated."""

import hashlib
import json
import sqlite3
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import urlopen

from e2b import Sandbox

from harness import Node, aenv_binary

from ..client import LIFETIME, Client
from ..measure import Row
from ..programs import built
from .cases import case, sizes

CLIENTS = 16


class SimulatedNode(Node):
    """Its steps succeed at once, so it can have thousands of sandboxes."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, env={"AENV_DEPS_PATH": str(directory / "deps")})

    def spawn(self, *args: str, env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
        (self.directory / "config.toml").write_text(self.config)
        command = [str(built("control")), "--serve", f"{self.address}:{self.port}"]
        with (self.directory / "node.log").open("ab") as log:
            return subprocess.Popen(command, env=self._environment(env), stdout=log, stderr=log)


def create(client: Client, number: int) -> dict[str, str]:
    labels = {"run": "benchmark", "group": str(number // 10), "rollout": str(number)}
    options = {"metadata": labels, "envVars": {"TASK": f"task-{number}"}, **LIFETIME}
    return dict(client.post("/v2/sandboxes", {"templateID": "base", **options}))


def live(client: Client, number: int) -> None:
    sandbox = create(client, number)
    client.pause(sandbox)
    client.resume(sandbox)
    client.kill(sandbox, *client.fork(sandbox, 2))


def grown(node: Node, work: Callable[[Client, int], object], counts: list[int]) -> Iterator[int]:
    """Does `work` until it has been done each of these many times."""
    for done, count in zip([0, *counts], counts, strict=False):
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(partial(work, Client(node)), range(done, count)))
        yield count


@contextmanager
def served(directory: Path) -> Iterator[str]:
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=str(directory))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def lists(directory: Path) -> Iterator[Row]:
    with SimulatedNode(directory / "node") as node, served(directory) as url:
        node.use()
        for count in grown(node, create, sizes(500, quick=10)):
            (directory / "list.json").write_text(json.dumps(node.sandboxes()))
            yield from listed(node, f"{url}/list.json", count)


def listed(node: Node, url: str, count: int) -> Iterator[Row]:
    def through_sdk() -> int:
        pages, found = Sandbox.list(), 0
        while pages.has_next:
            found += len(pages.next_items())
        return found

    def plain() -> list[dict[str, str]]:
        with urlopen(url) as answer:
            return list(json.load(answer))

    oldest = node.sandboxes()[-1]["sandboxID"][:10]
    yield case(node, f"lists/sdk_{count}", through_sdk, lambda: len(plain()), gives=count)
    yield case(node, f"lists/cli_{count}", lambda: node.cli("list"), lambda: json.dumps(plain()))
    yield case(
        node,
        f"lists/short_id_{count}",
        lambda: node.cli("timeout", oldest, str(LIFETIME["timeout"])),
        lambda: [it for it in plain() if it["sandboxID"].startswith(oldest)],
    )


def journal(directory: Path) -> Iterator[Row]:
    with SimulatedNode(directory / "node") as node:
        for count in grown(node, live, sizes(300, quick=5)):
            yield from read(node, directory / f"{count}.sqlite", f"{count}_lives")


def read(node: Node, path: Path, size: str) -> Iterator[Row]:
    """The baseline is SQLite, with the same events as JSON in a table that has no index."""
    events = node.cli("journal", "show", "--output", "json").stdout.splitlines()
    middle = next(it for it in map(json.loads, events[len(events) // 2 :]) if "sandbox" in it)
    kind, time, sandbox = (f"event ->> '{name}'" for name in ("kind", "time", "sandbox"))
    latest = f"SELECT {sandbox}, {kind}, max(rowid) FROM events"
    queries = {
        "show": (
            ["show"],
            f"SELECT rowid, {time}, {sandbox}, {kind}, event -> 'actor' FROM events",
        ),
        "show_json": (["show", "--output", "json"], "SELECT json(event) FROM events"),
        "show_sandbox": (
            ["show", "--sandbox", middle["sandbox"]],
            f"SELECT event FROM events WHERE {sandbox} = '{middle['sandbox']}'",
        ),
        "state_at": (
            ["state", "--at", middle["time"]],
            f"{latest} WHERE {time} <= '{middle['time']}' GROUP BY 1",
        ),
        "tree": (["tree"], f"{latest} GROUP BY 1"),
        "report": (["report"], f"{latest} GROUP BY 1"),
        "verify": (["verify"], "SELECT sum(json_valid(event)), max(digest(event)) FROM events"),
        "export": (["export"], "SELECT json_set(event, '$.hash', digest(event)) FROM events"),
    }
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE events (event TEXT)")
        database.executemany("INSERT INTO events VALUES (?)", zip(events))
        database.commit()
        database.create_function("digest", 1, lambda it: hashlib.sha256(it.encode()).hexdigest())
        for name, (arguments, query) in queries.items():
            command = [str(aenv_binary()), "journal", *arguments, f"--dir={node.home}/journal"]
            yield case(
                node,
                f"journal/{name}_{size}",
                partial(subprocess.check_output, command),
                partial(printed, database, query),
            )


def printed(database: sqlite3.Connection, query: str) -> bytes:
    return "\n".join(" ".join(map(str, row)) for row in database.execute(query)).encode()
