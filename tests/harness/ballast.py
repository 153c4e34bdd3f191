"""Sandboxes that run `ballast_guest.py`, whose functions are the actions here. Sizes are in MiB."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from e2b import Sandbox

from .api import Api, Reply
from .waiting import wait_until
from .witness import LIFETIME


@dataclass(frozen=True)
class Ballast:
    node: Api
    sandbox_id: str

    @classmethod
    def start(cls, node: Api) -> Self:
        """In a new sandbox. Python is slow to start in an emulated guest, so fork it for more."""
        node.use()
        sandbox = Sandbox.create(timeout=LIFETIME)
        sandbox.files.write("ballast.py", Path(__file__).with_name("ballast_guest.py").read_text())
        sandbox.commands.run("exec python3 ballast.py", background=True, timeout=0).disconnect()
        ballast = cls(node, sandbox.sandbox_id)
        wait_until(lambda: ballast._call("check").status == 200, "the ballast listens", 300)
        return ballast

    def do(self, action: str, *numbers: int) -> None:
        """Fails if the action does, or if it is `check` and names any chunk."""
        reply = self._call("/".join([action, *map(str, numbers)]))
        assert (reply.status, reply.body) == (200, b"[]"), reply

    def _call(self, path: str) -> Reply:
        route = {"E2b-Sandbox-Id": self.sandbox_id, "E2b-Sandbox-Port": "8001"}
        return self.node.request("POST", f"/{path}", headers=route)
