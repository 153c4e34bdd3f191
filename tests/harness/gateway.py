"""Gateways and schedulers, in the test's own network namespace."""

import os
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .api import Api
from .isolation import free_port
from .paths import aenv_binary
from .server import Server
from .waiting import wait_until


class _Command(Server):
    """One of the two commands, any number of times on one port."""

    command = ""
    port: int

    def __init__(
        self, directory: Path, env: Mapping[str, str], *args: str, config: str = ""
    ) -> None:
        self.directory = directory.resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        #: These three apply from the next start.
        self.env, self.args, self.config = dict(env), list(args), config
        #: A command that executes its arguments, as from `Kubernetes.as_pod`.
        self.wrapper: Sequence[str] = ()

    def start(self) -> None:
        """Returns once the port is open, which may be before any node has been heard."""
        assert self.process is None, f"the {self.command} is already running"
        (self.directory / "config.toml").write_text(self.config)
        options = [f"--listen=127.0.0.1:{self.port}", f"--config={self.directory}/config.toml"]
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [*self.wrapper, aenv_binary(), self.command, *options, *self.args],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_until(self._listens, f"the {self.command} listens")

    def stop(self) -> int:
        """Sends SIGTERM, and returns the exit status."""
        assert self.process is not None
        process, self.process = self.process, None
        process.terminate()
        return process.wait(timeout=120)

    def log(self) -> str:
        return (self.directory / "log").read_text(errors="replace")

    def _listens(self) -> bool:
        assert self.process is not None
        if self.process.poll() is not None:
            raise RuntimeError(f"the {self.command} exited:\n{self.log()[-4000:]}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Scheduler(_Command):
    """Runs `aenv scheduler` with `args`. `env` has the cluster's key, as `Cluster.env` does."""

    command = "scheduler"

    def __init__(
        self, directory: Path, env: Mapping[str, str], *args: str, config: str = ""
    ) -> None:
        super().__init__(directory, env, *args, config=config)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"


class Gateway(_Command, Api):
    """Runs `aenv gateway` with `args`. `env` has the two keys, as `Cluster.env` does."""

    command = "gateway"

    def __init__(
        self, directory: Path, env: Mapping[str, str], *args: str, config: str = ""
    ) -> None:
        _Command.__init__(self, directory, env, *args, config=config)
        Api.__init__(self, free_port())
        self.api_key = env["AENV_API_KEY"]

    def leaks(self) -> list[str]:
        """A gateway keeps nothing. Ask its nodes."""
        return []

    def fleet(self) -> dict[str, dict[str, Any]]:
        """The rows of `aenv node ls`, by ID. There are none while the scheduler is away."""
        reply = self.request("GET", "/aenv/nodes")
        return {row["id"]: row for row in reply.json()} if reply.status == 200 else {}

    def wait_for(self, state: str, *nodes: str) -> None:
        """Waits until it shows the nodes with these IDs in this state."""

        def shown() -> bool:
            fleet = self.fleet()
            return all(node in fleet and fleet[node]["state"] == state for node in nodes)

        wait_until(shown, f"the gateway shows {nodes} as {state}")

    def owner(self, sandbox_id: str) -> str:
        """The ID of the sandbox's node."""
        reply = self.request("GET", f"/sandboxes/{sandbox_id}")
        assert reply.status == 200, reply
        return str(reply.headers["X-Aenv-Node"])

    def cli(self, *args: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs `aenv` as this gateway's client."""
        result = subprocess.run(
            [aenv_binary(), *args],
            env={**os.environ, **self.client_env()},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert not check or result.returncode == 0, result
        return result


def listing(urls: Sequence[str]) -> list[str]:
    """The flags for a static list of nodes."""
    return [f"--node={url}" for url in urls]
