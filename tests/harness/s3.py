"""An S3 server: SeaweedFS."""

import hashlib
import hmac
import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Self
from urllib.parse import quote
from xml.etree import ElementTree

from .waiting import wait_until

PARTS = ("master", "volume", "filer", "s3")


def _sockets(port: int) -> list[Path]:
    """The parts of SeaweedFS reach each other by these, which no network namespace hides."""
    return list(Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"))


def _free_ports(count: int) -> list[int]:
    """Drawn at random, below those of `free_port`, so that two runs do not share `_sockets`."""
    ports: list[int] = []
    while len(ports) < count:
        port = 10000 + secrets.randbelow(10000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in ports and not _sockets(port):
                ports.append(port)
    return ports


class S3:
    """Runs `weed`, from `AENV_WEED` or the `PATH`, with one bucket and one pair of keys.

    `directory` holds its data and `weed.log`. As a context manager, it is started on entry and
    ended on exit. `stop` and `start` make an outage that keeps the port and the objects.
    """

    bucket = "aenv-test"
    region = "us-east-1"

    def __init__(self, directory: Path, address: str = "127.0.0.1") -> None:
        self.address = address
        self.directory = directory.resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.access_key_id = secrets.token_hex(10)
        self.access_key_secret = secrets.token_hex(20)
        names = [f"{part}.port{kind}" for part in PARTS for kind in ("", ".grpc")]
        self._ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.port = self._ports["s3.port"]
        self.endpoint = f"http://{address}:{self.port}"
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Starts the server, and waits until it stores objects, which takes 16 s."""
        assert self.process is None, "the server is already running"
        weed = shutil.which(os.environ.get("AENV_WEED") or "weed")
        if weed is None:
            raise FileNotFoundError("no weed: install SeaweedFS, or set AENV_WEED to its program")
        keys = {"accessKey": self.access_key_id, "secretKey": self.access_key_secret}
        identity = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
        (self.directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = {
            **self._ports,
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumePreallocate": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 256,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.ip.bind": self.address,
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        with (self.directory / "weed.log").open("ab") as log:
            self.process = subprocess.Popen(
                [os.path.abspath(weed), "server", *(f"-{k}={v}" for k, v in options.items())],
                cwd=self.directory,
                env={},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_until(self._stores, "SeaweedFS stores an object")

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None
            for port in self._ports.values():
                for path in _sockets(port):
                    path.unlink()

    def node_config(self) -> str:
        """The settings that make this a node's repository."""
        return (
            '[snapshot]\nrepository_backend = "oss"\n[backend.oss]\n'
            f'endpoint = "{self.endpoint}"\nbucket = "{self.bucket}"\nregion = "{self.region}"\n'
            f'access_key_id = "{self.access_key_id}"\n'
            f'access_key_secret = "{self.access_key_secret}"\n'
        )

    def objects(self, prefix: str = "") -> dict[str, int]:
        """The size of each object whose key starts with `prefix`."""
        query = {"list-type": "2", "prefix": prefix}
        sizes = {}
        while True:
            status, body = self.request("GET", query=query)
            assert status == 200, body
            page = ElementTree.fromstring(body)
            for entry in page.iterfind("{*}Contents"):
                sizes[entry.findtext("{*}Key", "")] = int(entry.findtext("{*}Size", ""))
            if page.findtext("{*}IsTruncated") != "true":
                return sizes
            query["continuation-token"] = page.findtext("{*}NextContinuationToken", "")

    def unfinished_uploads(self) -> list[str]:
        """The keys of the multipart uploads that have been neither completed nor aborted."""
        status, body = self.request("GET", query={"uploads": ""})
        assert status == 200, body
        return [key.text or "" for key in ElementTree.fromstring(body).iterfind("{*}Upload/{*}Key")]

    def request(
        self, method: str, key: str = "", body: bytes = b"", query: dict[str, str] | None = None
    ) -> tuple[int, bytes]:
        """Sends a signed request for an object, or for the bucket. Returns the status and body."""
        path = quote(f"/{self.bucket}/{key}" if key else f"/{self.bucket}")
        search = "&".join(f"{k}={quote(v, safe='')}" for k, v in sorted((query or {}).items()))
        connection = http.client.HTTPConnection(self.address, self.port, timeout=120)
        try:
            headers = self._sign(method, path, search, body)
            connection.request(method, f"{path}?{search}" if search else path, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read()
        finally:
            connection.close()

    def _sign(self, method: str, path: str, search: str, body: bytes) -> dict[str, str]:
        """AWS's signature version 4, which is less to carry than boto3."""
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        payload = hashlib.sha256(body).hexdigest()
        headers = {
            "host": f"{self.address}:{self.port}",
            "x-amz-content-sha256": payload,
            "x-amz-date": now,
        }
        names = ";".join(headers)
        lines = [
            method,
            path,
            search,
            *(f"{k}:{v}" for k, v in headers.items()),
            "",
            names,
            payload,
        ]
        scope = f"{now[:8]}/{self.region}/s3/aws4_request"
        digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        signature = f"AWS4{self.access_key_secret}".encode()
        for text in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest}"]:
            signature = hmac.digest(signature, text.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self.access_key_id}/{scope}, "
            f"SignedHeaders={names}, Signature={signature.hex()}"
        )
        return headers

    def _stores(self) -> bool:
        assert self.process is not None
        if self.process.poll() is not None:
            log = (self.directory / "weed.log").read_text(errors="replace")
            raise RuntimeError(f"SeaweedFS exited:\n{log[-4000:]}")
        try:
            return (
                self.request("PUT")[0] in (200, 409)
                # The first write makes a volume. Later ones wait until the master is 15 s old.
                and all(self.request("PUT", "probe", b"probe")[0] == 200 for _ in range(2))
                and self.request("DELETE", "probe")[0] == 204
            )
        except (OSError, http.client.HTTPException):
            return False
