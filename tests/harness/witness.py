"""Sandboxes that run `witness_guest.py`, and what they must remember."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from e2b import Sandbox

from .api import Api, Reply
from .waiting import wait_until

#: The name of the snapshot that `make_template` takes.
TEMPLATE = "witness"
#: Longer than any test.
LIFETIME = 7200


@dataclass
class Witness:
    node: Api
    sandbox_id: str
    #: The writes that it has acknowledged.
    notes: list[str] = field(default_factory=list)
    #: The commands that have each added a line to its file `ledger`.
    ledger: list[str] = field(default_factory=list)

    @classmethod
    def create(cls, node: Api, template: str = TEMPLATE) -> Self:
        return cls(node, Sandbox.create(template, timeout=LIFETIME).sandbox_id)

    def copy(self, sandbox_id: str) -> Self:
        """What a fork of it, or a sandbox from its snapshot, must remember."""
        return type(self)(self.node, sandbox_id, list(self.notes), list(self.ledger))

    def write(self, note: str | None = None) -> None:
        """Changes its memory and disk. Repeating a note changes nothing."""
        note = note or secrets.token_hex(4)
        reply = self.call("POST", f"/{note}")
        assert reply.status == 200, reply
        self.notes.append(note)

    def check(self) -> dict[str, Any]:
        """Asserts that memory and disk are whole, and hold exactly the acknowledged writes."""
        reply = self.call("GET", "/")
        assert reply.status == 200, reply
        report: dict[str, Any] = reply.json()
        assert (report["memory"], report["disk"], report["notes"]) == (True, True, self.notes)
        return report

    def call(self, method: str, path: str) -> Reply:
        route = {"E2b-Sandbox-Id": self.sandbox_id, "E2b-Sandbox-Port": "8000"}
        return self.node.request(method, path, headers=route)


def make_template(node: Api) -> None:
    """Snapshots a running witness, since Python is slow to start in an emulated guest."""
    sandbox = Sandbox.create(timeout=LIFETIME)
    sandbox.files.write("witness.py", Path(__file__).with_name("witness_guest.py").read_text())
    sandbox.commands.run("exec python3 witness.py", background=True, timeout=0).disconnect()
    witness = Witness(node, sandbox.sandbox_id)
    wait_until(lambda: witness.call("GET", "/").status == 200, "the witness listens", 300)
    sandbox.create_snapshot(name=TEMPLATE)
    sandbox.kill()


def incidents(node: Api, sandbox_id: str) -> dict[str, dict[str, Any]]:
    """The latest incident of each cause."""
    events = node.request("GET", f"/sandboxes/{sandbox_id}/events").json()
    return {it["cause"]: it for it in events if it["kind"] == "incident"}


def ending(node: Api, sandbox_id: str) -> dict[str, Any]:
    """Waits for a sandbox to end, and returns its last event."""

    def last() -> dict[str, Any]:
        event: dict[str, Any] = node.request("GET", f"/sandboxes/{sandbox_id}/events").json()[-1]
        return event if event["kind"] == "killed" else {}

    return wait_until(last, f"sandbox {sandbox_id} has ended", 120)
