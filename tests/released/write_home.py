"""Writes `home.tar.xz`: a home that a released binary has used, and what it said about that home.

    PYTHONPATH=tests target/venv/bin/python tests/released/write_home.py "$(scripts/build-released)"

Sandboxes start from an image of one text file, so that their disks are small enough to keep. Saved
memory and the disk of `base` are not, and become holes of the same length.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from e2b import Sandbox

import harness
from harness import Node, wait_until
from harness.images import await_commit, tree
from harness.registry import Registry, build_layout
from harness.released import CLUSTER, ENV, HOME_ARCHIVE, ask

#: The most that a layer of a sandbox from the small image takes.
LARGEST_KEPT = 16 << 20
MACHINE = {"cpuCount": 1, "memoryMB": 128}
DISK_ONLY = {"memory": False}


@dataclass
class Writer:
    node: Node
    image: str
    #: The IDs of sandboxes and builds, by the names that the tests know them by.
    sandboxes: dict[str, str] = field(default_factory=dict)
    builds: dict[str, str] = field(default_factory=dict)
    #: The requests that had an idempotency key.
    keyed: list[dict[str, Any]] = field(default_factory=list)

    def call(self, method: str, path: str, body: object = None) -> Any:
        status, answer = ask(self.node, method, path, body)
        assert status < 300, (path, answer)
        return answer

    def once(self, path: str, body: object) -> Any:
        """A POST that leaves a receipt."""
        key = f"key-{len(self.keyed)}"
        status, answer = ask(self.node, "POST", path, body, key)
        assert status < 300, (path, answer)
        self.keyed.append({"path": path, "body": body, "key": key})
        return answer

    def write_sandboxes(self) -> None:
        options = {
            "timeout": 900,
            "metadata": {"run": "released"},
            "envVars": {"SECRET": "sealed in the journal"},
            "pausedRetentionSeconds": 7200,
            "network": {"denyOut": ["0.0.0.0/0"], "allowOut": ["example.com"]},
        }
        cold = {"image": self.image, "secure": True, **MACHINE, **options}
        parent = self.once("/sandboxes-cold", cold)["sandboxID"]
        path, files = f"/sandboxes/{parent}", Sandbox.connect(parent).files
        # Enough for a compaction.
        for count in range(26):
            files.write("/count", str(count))
            snapshot = self.call("POST", f"{path}/snapshots", DISK_ONLY)["snapshotID"]
            self.call("DELETE", f"/templates/{snapshot}")
        files.write("/note", "in the snapshot")
        self.once(f"{path}/snapshots", {"name": "disk:v1", **DISK_ONLY})
        saved = self.call("POST", f"{path}/snapshots", {})["snapshotID"]
        files.write("/note", "rewound")
        self.call("POST", f"/aenv{path}/rewind", {"snapshotID": saved})
        forks = self.once(f"{path}/fork", {"count": 2, "timeout": 900})
        child, killed = (it["sandbox"]["sandboxID"] for it in forks)
        self.call("DELETE", f"/sandboxes/{killed}")
        self.call("PUT", f"/sandboxes/{child}/network", {"denyOut": ["203.0.113.0/24"]})
        self.call("POST", f"/sandboxes/{child}/pause", {})
        files.write("/note", "in the sandbox")
        self.call("POST", f"{path}/pause", DISK_ONLY)

        brief = {"templateID": "base", "timeout": 1, "autoPause": False}
        expired = self.call("POST", "/sandboxes", brief)["sandboxID"]
        wait_until(lambda: self.node.state(expired) is None, "the sandbox has expired")
        wakeful = {"templateID": "base", "autoResume": {"enabled": True}}
        of_base = self.once("/v2/sandboxes", wakeful)["sandboxID"]
        self.call("POST", f"/sandboxes/{of_base}/pause", {})
        self.sandboxes = {
            "without memory": parent,
            "forked": child,
            "killed": killed,
            "expired": expired,
            "of base": of_base,
        }

    def build(self, name: str, ends: str, tags: list[str], **recipe: object) -> None:
        build = self.once("/v3/templates", {"name": name, "tags": tags, **MACHINE})["buildID"]
        path = self.builds[name] = f"/templates/{name}/builds/{build}"
        if recipe:
            self.upload(name)
            self.call("POST", f"/v2{path}", {"fromImage": self.image, "unmodified": True, **recipe})
        wait_until(lambda: self.call("GET", f"{path}/status")["status"] == ends, ends, 600)

    def upload(self, template: str) -> None:
        content, archive = b"in the template", io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            entry = tarfile.TarInfo("note")
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
        if url := self.node.request("GET", f"/templates/{template}/files/note").json().get("url"):
            self.call("PUT", url.removeprefix(self.node.url), archive.getvalue())

    def write_templates(self) -> None:
        copy = {"type": "COPY", "args": ["note", "/note"], "filesHash": "note"}
        self.build("app", "ready", ["default", "v1"], steps=[copy])
        self.call("POST", "/templates/tags", {"target": "app:v1", "tags": ["stable"]})
        self.call("PATCH", "/templates/app", {"public": True})
        self.build(
            "private", "ready", ["default"], steps=[copy, {"type": "ENV", "args": ["A", "b"]}]
        )
        self.build("failed", "error", ["default"], steps=[{"type": "EXEC", "args": ["/absent"]}])
        self.build("waiting", "waiting", ["default"])

    def answers(self) -> dict[str, Any]:
        paths = ["/v2/sandboxes", "/snapshots", "/snapshots/disk:v1", "/templates"]
        for sandbox in self.sandboxes.values():
            paths += [f"/sandboxes/{sandbox}{rest}" for rest in ("", "/events", "/logs")]
        for name, build in self.builds.items():
            paths += [f"/templates/{name}{rest}" for rest in ("", "/builds", "/tags")]
            paths.append(f"{build}/status")
        return {path: ask(self.node, "GET", path) for path in paths}


def use(node: Node, image: str) -> dict[str, Any]:
    """Leaves the node stopped, and returns what it said."""
    keys = {name: node.cli("key", "create", name).stdout.strip() for name in ("trainer", "revoked")}
    node.cli("key", "revoke", "revoked")
    node.api_key = keys["trainer"]
    node.use()
    writer = Writer(node, image)
    writer.write_sandboxes()
    writer.write_templates()
    for snapshot in node.snapshots():
        await_commit(node, snapshot["snapshotID"])
    node.request("PUT", "/aenv/cluster/draining", {"draining": True}, headers=CLUSTER)
    answers = writer.answers()
    repeats = [(request, ask(node, "POST", **request)) for request in writer.keyed]
    assert all(status < 300 for _, (status, _) in repeats), repeats
    assert node.stop() == 0

    def journal(command: str, output: str = "json") -> str:
        return node.cli("journal", command, "--output", output).stdout

    return {
        "time": int(time.time()),
        "node": (node.home / "node-id").read_text().strip(),
        "keys": keys | {"default": (node.home / "secrets/api-key").read_text().strip()},
        "sandboxes": writer.sandboxes,
        "builds": writer.builds,
        "repeats": repeats,
        "answers": answers,
        "exports": {it: journal("export", it) for it in ("json", "csv", "cloudevents")},
        "journal": {it: json.loads(journal(it)) for it in ("state", "tree", "verify")},
    }


def pack(directory: Path) -> None:
    """It works on a copy, since the disk of `base` is a link to the file in the deps."""
    copy = directory / "copy"
    copy.mkdir()
    subprocess.run(["cp", "--archive", "home", "said.json", copy], cwd=directory, check=True)
    for file in [*copy.glob("home/layers/*"), copy / "home/run/initramfs"]:
        was = file.stat()
        if was.st_size > LARGEST_KEPT or file.suffix == ".memory" or file.name == "initramfs":
            os.truncate(file, 0)
            os.truncate(file, was.st_size)
            os.utime(file, ns=(was.st_atime_ns, was.st_mtime_ns))
    tar = ["tar", "--format=posix", "--sparse", "--xattrs", "--sort=name", "--exclude=*.sock"]
    subprocess.run([*tar, "-cJf", HOME_ARCHIVE, "home", "said.json"], cwd=copy, check=True)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("usage: write_home.py BINARY")
    os.environ["AENV_BIN"] = sys.argv[1]
    harness.isolate()
    with tempfile.TemporaryDirectory() as name, Registry(Path(name, "registry")) as registry:
        directory = Path(name)
        layout = build_layout(
            directory / "oci", [tree(directory / "root", {"note": "in the image"})]
        )
        with Node(directory, config="journal.checkpoint_records = 100", env=ENV) as node:
            said = use(node, registry.push(layout, "note:1"))
            (directory / "said.json").write_text(json.dumps(said, indent=1))
            pack(directory)


if __name__ == "__main__":
    main()
