"""A real etcd, with one member."""

import json
import shutil
import subprocess
from base64 import b64decode
from collections.abc import Sequence
from pathlib import Path

from .isolation import free_port
from .server import Server
from .waiting import wait_until


class Etcd(Server):
    """Runs `etcd` on `address`, which must be one of this network namespace's.

    `directory` holds its data and `etcd.log`. As a context manager, it is started on entry and
    ended on exit. `kill` and `start` make an outage that keeps the port and the data. With `tls`,
    a folder from `certificates.issue`, it speaks TLS and wants a client's certificate.
    """

    def __init__(
        self, directory: Path, address: str = "127.0.0.1", *, tls: Path | None = None
    ) -> None:
        self.directory = directory.resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.tls = tls
        self.port = free_port()
        self.url = f"{'https' if tls else 'http'}://{address}:{self.port}"
        self._peer_url = f"http://127.0.0.1:{free_port()}"
        #: Added to every `ctl`, as for a login.
        self.ctl_options: Sequence[str] = ()

    def start(self) -> None:
        """Starts the server, and waits until it answers."""
        assert self.process is None, "etcd is already running"
        program = shutil.which("etcd")
        if program is None:
            raise FileNotFoundError("no etcd: run scripts/test once, or install etcd-server")
        options = {
            "data-dir": self.directory / "data",
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": self._peer_url,
            "initial-advertise-peer-urls": self._peer_url,
            "initial-cluster": f"default={self._peer_url}",
            "logger": "zap",
            "bcrypt-cost": 4,
            # A lone member still waits for an election at each start.
            "heartbeat-interval": 20,
            "election-timeout": 200,
        }
        if self.tls:
            options |= {
                "cert-file": self.tls / "server.crt",
                "key-file": self.tls / "server.key",
                "trusted-ca-file": self.tls / "ca.crt",
                "client-cert-auth": "true",
            }
        with (self.directory / "etcd.log").open("ab") as log:
            self.process = subprocess.Popen(
                [program, *(f"--{name}={value}" for name, value in options.items())],
                env={},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_until(self._answers, "etcd answers")

    def restart(self, *, lose_data: bool = False) -> None:
        self.kill()
        if lose_data:
            shutil.rmtree(self.directory / "data")
        self.start()

    def node_config(self, advertise_url: str) -> str:
        """TOML that makes a node register here."""
        return f'[cluster]\nadvertise_url = "{advertise_url}"\n[cluster.etcd]\n{self.settings()}'

    def settings(self) -> str:
        """The keys of a node's or a scheduler's `etcd` table."""
        text = f'endpoints = ["{self.url}"]\n'
        if self.tls:
            files = {"ca_file": "ca.crt", "cert_file": "client.crt", "key_file": "client.key"}
            text += "".join(f'{key} = "{self.tls / name}"\n' for key, name in files.items())
        return text

    def ctl(self, *args: str) -> str:
        """Runs `etcdctl`, and returns what it printed."""
        patience = ["--dial-timeout=60s", "--command-timeout=60s"]
        command = ["etcdctl", f"--endpoints={self.url}", *patience, *self.ctl_options]
        if self.tls:
            files = {"cacert": "ca.crt", "cert": "client.crt", "key": "client.key"}
            command += [f"--{option}={self.tls / name}" for option, name in files.items()]
        return subprocess.run([*command, *args], capture_output=True, text=True, check=True).stdout

    def values(self, prefix: str = "/aenv/") -> dict[str, bytes]:
        """Every key that starts with `prefix`, and its value."""
        found = json.loads(self.ctl("get", "--prefix", "--write-out=json", prefix)).get("kvs", [])
        return {b64decode(kv["key"]).decode(): b64decode(kv.get("value", "")) for kv in found}

    def log(self) -> str:
        return (self.directory / "etcd.log").read_text(errors="replace")

    def _answers(self) -> bool:
        assert self.process is not None
        if self.process.poll() is not None:
            raise RuntimeError(f"etcd exited:\n{self.log()[-4000:]}")
        try:
            # Briefly, so that an exit is noticed.
            self.ctl("--dial-timeout=2s", "--command-timeout=2s", "get", "probe")
        except subprocess.CalledProcessError:
            return False
        return True
