"""What every kind of node offers a test."""

import http.client
import json
import os
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from .waiting import wait_until


@dataclass(frozen=True)
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


class Api(ABC):
    """The address and key of a node, and raw HTTP to it, with no retries."""

    def __init__(self, port: int, address: str = "127.0.0.1") -> None:
        self.address = address
        self.port = port
        self.url = f"http://{address}:{port}"
        self.api_key = f"e2b_{secrets.token_hex(20)}"

    @abstractmethod
    def log(self) -> str:
        """What all starts of the node have printed."""

    @abstractmethod
    def leaks(self) -> list[str]:
        """What a running node with no sandboxes and no snapshots has, and should not."""

    def assert_no_leaks(self) -> None:
        """Waits for `leaks` to be empty, since files are unlinked just after a kill is answered."""
        try:
            wait_until(lambda: not self.leaks(), "nothing is left", timeout=60)
        except TimeoutError:
            raise AssertionError(f"left behind: {self.leaks()}") from None

    def backends(self) -> str:
        """The line in which the latest start named its VMM and block frontends."""
        return str(re.findall(r"backends: .*", self.log())[-1])

    def client_env(self) -> dict[str, str]:
        """The variables that point E2B's SDKs and the `aenv` CLI at this node."""
        return {
            "E2B_API_KEY": self.api_key,
            "E2B_API_URL": self.url,
            "E2B_SANDBOX_URL": self.url,
            "E2B_VOLUME_API_URL": self.url,
            "E2B_DOMAIN": f"localhost:{self.port}",
            "AENV_API_KEY": self.api_key,
            "AENV_API_URL": self.url,
        }

    def use(self) -> None:
        """Points this process's SDK calls, and its children's, at this node from now on."""
        os.environ.update(self.client_env())

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        headers: Mapping[str, str | None] | None = None,
        timeout: float = 300,
    ) -> Reply:
        """Sends `body` as JSON, or as it is if it is bytes. A header set to None is left out."""
        sent: dict[str, str | None] = {"X-API-Key": self.api_key}
        if body is not None:
            sent["Content-Type"] = "application/json"
        sent.update(headers or {})
        payload = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = http.client.HTTPConnection(self.address, self.port, timeout=timeout)
        try:
            connection.request(
                method, path, payload, {k: v for k, v in sent.items() if v is not None}
            )
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())
        finally:
            connection.close()

    def healthy(self) -> bool:
        try:
            return self.request("GET", "/health", timeout=10).status == 204
        except (OSError, http.client.HTTPException):
            return False

    def sandboxes(self) -> list[dict[str, Any]]:
        return self._all_pages("/v2/sandboxes")

    def snapshots(self) -> list[dict[str, Any]]:
        return self._all_pages("/snapshots")

    def state(self, sandbox_id: str) -> str | None:
        """`running` or `paused`, or None once the sandbox is gone."""
        reply = self.request("GET", f"/sandboxes/{sandbox_id}")
        assert reply.status in (200, 404), reply
        return str(reply.json()["state"]) if reply.status == 200 else None

    def delete_everything(self) -> None:
        """Kills every sandbox and deletes every snapshot."""
        paths = [f"/sandboxes/{sandbox['sandboxID']}" for sandbox in self.sandboxes()]
        paths += [f"/templates/{quote(s['snapshotID'], safe='')}" for s in self.snapshots()]
        for path in paths:
            reply = self.request("DELETE", path)
            assert reply.status in (204, 404), (path, reply)

    def _all_pages(self, path: str) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        query = ""
        while True:
            reply = self.request("GET", path + query)
            assert reply.status == 200, reply
            rows += reply.json()
            if not (token := reply.headers["X-Next-Token"]):
                return rows
            query = f"?nextToken={quote(token, safe='')}"
