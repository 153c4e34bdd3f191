"""A real registry, and small images to put in it."""

import gzip
import hashlib
import http.client
import io
import json
import os
import shutil
import socket
import ssl
import subprocess
import tarfile
import threading
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self

from .waiting import wait_until

USERNAME = "tester"
PASSWORD = "open-sesame"
_HTPASSWD = "tester:$2y$04$aenvaenvaenvaenvaenvaeSGF9hfmpi4S/Wl4kmEu4ZNEhup8urGq\n"
_OCI = "application/vnd.oci.image"


class Registry:
    """Runs `docker-registry` in `directory`, behind a proxy that counts what it serves.

    With `login`, it wants `USERNAME` and `PASSWORD`. With `tls`, a certificate and its key, it
    speaks HTTPS.
    """

    def __init__(
        self,
        directory: Path,
        *,
        login: bool = False,
        address: str = "127.0.0.1",
        port: int = 0,
        tls: tuple[Path, Path] | None = None,
    ) -> None:
        self.address = address
        self.port = port
        self.directory = directory.resolve()
        self.login = login
        self.tls = tls
        #: `ADDRESS:PORT`, once entered. It is the first part of an image's name.
        self.host = ""
        #: Blob bytes served, by digest.
        self._served: dict[str, int] = {}
        self._lock = threading.Lock()
        self._asked, self._open = threading.Event(), threading.Event()
        self._open.set()

    def __enter__(self) -> Self:
        self.directory.mkdir(parents=True, exist_ok=True)
        # An abstract socket needs no port, and its name is not bound by the length of `directory`.
        self._address = f"aenv-registry-{os.getpid()}-{id(self)}"
        config: dict[str, Any] = {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(self.directory / "data")}},
            "http": {"net": "unix", "addr": f"@{self._address}", "relativeurls": True},
        }
        if self.login:
            (self.directory / "htpasswd").write_text(_HTPASSWD)
            config["auth"] = {"htpasswd": {"realm": "t", "path": str(self.directory / "htpasswd")}}
        (self.directory / "config.yml").write_text(json.dumps(config))
        with (self.directory / "registry.log").open("ab") as log:
            command = ["docker-registry", "serve", str(self.directory / "config.yml")]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            wait_until(self._is_up, "the registry listens")
            self._proxy = _Proxy(self)
        except BaseException:
            self._process.kill()
            self._process.wait()
            raise
        self.host = f"{self.address}:{self._proxy.server_port}"
        threading.Thread(target=self._proxy.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._proxy.shutdown()
        self._proxy.server_close()
        self._process.kill()
        self._process.wait()

    def blob_bytes(self, digest: str | None = None) -> int:
        """The bytes served of one blob, or of all, since the last `reset()`."""
        with self._lock:
            return self._served.get(digest, 0) if digest else sum(self._served.values())

    def reset(self) -> None:
        with self._lock:
            self._served.clear()

    @contextmanager
    def stalled(self) -> Iterator[threading.Event]:
        """Meanwhile no request is answered. The event is set once one waits."""
        self._open.clear()
        self._asked.clear()
        try:
            yield self._asked
        finally:
            self._open.set()

    def push(self, layout: Path, name: str, *, tag: str = "latest") -> str:
        """Copies the image `tag` of a layout to `name`, such as `a/b:1`. Returns its full name."""
        login = [f"--dest-creds={USERNAME}:{PASSWORD}"] if self.login else []
        copy = ["skopeo", "--insecure-policy", "copy", "--quiet", "--dest-tls-verify=false"]
        target = f"{self.host}/{name}"
        ends = [f"oci:{layout}:{tag}", f"docker://{target}"]
        subprocess.run([*copy, "--preserve-digests", *login, *ends], check=True)
        return target

    def manifest(self, name: str) -> Any:
        """The manifest of `name`, which is `repository:tag`."""
        return self._document(name, f"manifests/{name.rpartition(':')[2]}")

    def config(self, name: str) -> Any:
        """What the image's config says about running it."""
        return self._document(name, f"blobs/{self.manifest(name)['config']['digest']}")["config"]

    def _document(self, name: str, path: str) -> Any:
        repository = name.removeprefix(f"{self.host}/").rpartition(":")[0]
        headers = {"Accept": f"{_OCI}.manifest.v1+json", "Authorization": f"Basic {_basic()}"}
        with closing(self._connect()) as connection:
            connection.request("GET", f"/v2/{repository}/{path}", headers=headers)
            return json.load(connection.getresponse())

    def write_docker_config(self, directory: Path) -> Path:
        """Writes the `config.json` that `docker login` would, and returns its path."""
        directory.mkdir(parents=True, exist_ok=True)
        path = directory / "config.json"
        path.write_text(json.dumps({"auths": {self.host: {"auth": _basic()}}}))
        return path

    def _connect(self) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1")
        connection.sock = socket.socket(socket.AF_UNIX)
        try:
            connection.sock.connect(f"\0{self._address}")
        except OSError:
            connection.close()
            raise
        return connection

    def _is_up(self) -> bool:
        if self._process.poll() is not None:
            raise RuntimeError((self.directory / "registry.log").read_text())
        with suppress(ConnectionRefusedError), closing(self._connect()):
            return True
        return False

    def _count(self, digest: str, size: int) -> None:
        with self._lock:
            self._served[digest] = self._served.get(digest, 0) + size


def _basic() -> str:
    return b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, registry: Registry) -> None:
        super().__init__((registry.address, registry.port), _Forward)
        self.registry = registry
        if registry.tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*registry.tls)
            self.socket = context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )


class _Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Proxy

    def handle(self) -> None:
        with suppress(ConnectionError, ssl.SSLError):
            # Clients try TLS first, and its hello need not hold the newline that ends a request.
            if not self.server.registry.tls and self.connection.recv(1, socket.MSG_PEEK) == b"\x16":
                self.connection.recv(1 << 16)
                self.wfile.write(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n")
            else:
                super().handle()

    def forward(self) -> None:
        self.server.registry._asked.set()
        self.server.registry._open.wait()
        with closing(self.server.registry._connect()) as upstream:
            upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
            for name, value in self.headers.items():
                upstream.putheader(name, value)
            upstream.endheaders()
            if self.headers["Transfer-Encoding"] == "chunked":
                while size := int(line := self.rfile.readline() or b"0", 16):
                    upstream.send(line + self.rfile.read(size + 2))
                upstream.send(line + self.rfile.readline())
            left = int(self.headers["Content-Length"] or 0)
            while piece := self.rfile.read(min(left, 1 << 20)):
                upstream.send(piece)
                left -= len(piece)
            self.relay(upstream.getresponse())

    def relay(self, reply: http.client.HTTPResponse) -> None:
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        if reply.chunked:
            self.send_header("Connection", "close")
        self.end_headers()
        _, is_blob, digest = self.path.partition("/blobs/sha256:")
        while piece := reply.read(256 << 10):
            if is_blob and reply.status < 300:
                self.server.registry._count(f"sha256:{digest}", len(piece))
            self.wfile.write(piece)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = forward


def busybox_layer(directory: Path) -> Path:
    """Fills `directory` with a root filesystem that has no bash, no glibc and no `user` account."""
    busybox = shutil.which("busybox")
    if not busybox:
        raise RuntimeError("no busybox: install busybox-static")
    for name in ("bin", "etc", "root", "tmp"):
        (directory / name).mkdir(parents=True)
    (directory / "tmp").chmod(0o1777)
    shutil.copy(busybox, directory / "bin/busybox")
    for applet in set(subprocess.check_output([busybox, "--list"], text=True).split()):
        if applet != "busybox":
            (directory / "bin" / applet).symlink_to("busybox")
    (directory / "etc/passwd").write_text("root:x:0:0:root:/root:/bin/sh\n")
    (directory / "etc/group").write_text("root:x:0:\n")
    return directory


def build_layout(
    layout: Path,
    layers: Sequence[Path],
    *,
    tag: str = "latest",
    env: Mapping[str, str] | None = None,
    user: str = "",
    workdir: str = "",
    ports: Sequence[str] = (),
    volumes: Sequence[str] = (),
    labels: Mapping[str, str] | None = None,
    entrypoint: Sequence[str] = (),
    cmd: Sequence[str] = (),
    shell: Sequence[str] = (),
    on_build: Sequence[str] = (),
) -> Path:
    """Adds the image `tag` to the OCI layout at `layout`, which is made if need be.

    `layers` are directories or plain tar files, lowest first. The same files give the same layer.
    """
    blobs = layout / "blobs/sha256"
    blobs.mkdir(parents=True, exist_ok=True)

    def store(kind: str, data: bytes) -> dict[str, Any]:
        digest = hashlib.sha256(data).hexdigest()
        (blobs / digest).write_bytes(data)
        return {"mediaType": f"{_OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    diff_ids, descriptors = [], []
    for layer in layers:
        tar = _tar(layer) if layer.is_dir() else layer.read_bytes()
        diff_ids.append(f"sha256:{hashlib.sha256(tar).hexdigest()}")
        descriptors.append(store("layer.v1.tar+gzip", gzip.compress(tar, 1, mtime=0)))
    config = {
        "architecture": "amd64",
        "os": "linux",
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
        "config": {
            "Env": [f"{name}={value}" for name, value in (env or {}).items()],
            "User": user,
            "WorkingDir": workdir,
            "ExposedPorts": {port: {} for port in ports},
            "Volumes": {volume: {} for volume in volumes},
            "Labels": dict(labels or {}),
            "Entrypoint": list(entrypoint),
            "Cmd": list(cmd),
            "Shell": list(shell),
            "OnBuild": list(on_build),
        },
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_OCI}.manifest.v1+json",
        "config": store("config.v1+json", json.dumps(config).encode()),
        "layers": descriptors,
    }
    entry = store("manifest.v1+json", json.dumps(manifest).encode())
    entry["annotations"] = {"org.opencontainers.image.ref.name": tag}
    index = layout / "index.json"
    before = json.loads(index.read_text())["manifests"] if index.exists() else []
    others = [other for other in before if other.get("annotations") != entry["annotations"]]
    index.write_text(json.dumps({"schemaVersion": 2, "manifests": [*others, entry]}))
    (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return layout


def _tar(directory: Path) -> bytes:
    def undated(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.mtime = 0
        return entry

    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for path in sorted(directory.iterdir()):
            tar.add(path, path.name, filter=undated)
    return buffer.getvalue()
