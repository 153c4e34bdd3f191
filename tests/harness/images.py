"""Sandboxes from images, and files to put in them."""

import hashlib
import json
import random
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from e2b import Sandbox

from .api import Api
from .waiting import wait_until
from .witness import LIFETIME

MIB = 1 << 20


def start_cold(node: Api, image: str, **options: object) -> Sandbox:
    body = {"image": image, "timeout": LIFETIME, "memoryMB": 256, **options}
    reply = node.request("POST", "/sandboxes-cold", body)
    assert reply.status == 201, reply
    node.use()
    sandbox: Sandbox = Sandbox.connect(reply.json()["sandboxID"], timeout=LIFETIME)
    return sandbox


def reboot(node: Api, sandbox: Sandbox) -> None:
    """Pauses a sandbox without its memory, and resumes it."""
    reply = node.request("POST", f"/sandboxes/{sandbox.sandbox_id}/pause", {"memory": False})
    assert reply.status == 204, reply
    sandbox.connect(timeout=LIFETIME)


def pull(node: Api, image: str) -> dict[str, Any]:
    """Has the node pull an image and boot nothing. Returns the last line of its answer."""
    reply = node.request("POST", "/aenv/images/pull", {"image": image})
    last: dict[str, Any] = json.loads(reply.body.splitlines()[-1])
    return last


def upload(node: Api, layout: Path) -> str:
    """Sends the node an image, and returns the name under which it is kept."""
    archive = subprocess.run(["tar", "-cC", layout, "."], capture_output=True, check=True).stdout
    reply = node.request("POST", "/aenv/images/import", archive)
    return str(json.loads(reply.body.splitlines()[-1])["image"])


def output(sandbox: Sandbox, command: str, user: str | None = None) -> str:
    return sandbox.commands.run(command, user=user, timeout=0).stdout.strip()


def tree(directory: Path, files: Mapping[str, str]) -> Path:
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def noise(directory: Path, count: int, size: int, seed: int = 0) -> dict[str, str]:
    """Writes incompressible files in `directory/noise`, and returns their MD5s by guest path."""
    (directory / "noise").mkdir(parents=True)
    generator, sums = random.Random(seed), {}
    for index in range(count):
        name, content = f"noise/{seed}-{index:04}", generator.randbytes(size)
        (directory / name).write_bytes(content)
        sums[f"/{name}"] = hashlib.md5(content).hexdigest()
    return sums


def read_noise(sandbox: Sandbox) -> dict[str, str]:
    lines = output(sandbox, "md5sum /noise/*").splitlines()
    return {path: digest for digest, path in map(str.split, lines)}


def detail(node: Api, snapshot: str) -> dict[str, Any]:
    reply = node.request("GET", f"/snapshots/{quote(snapshot, safe='')}")
    assert reply.status == 200, reply
    found: dict[str, Any] = reply.json()
    return found


def await_commit(node: Api, snapshot: str) -> None:
    wait_until(lambda: detail(node, snapshot)["committed"], f"{snapshot} is committed", 600)
