"""A node on this host."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any, Self

from . import procfs
from .api import Api
from .isolation import free_port
from .paths import aenv_binary, deps_path
from .waiting import wait_until


def remains(directory: Path) -> bool:
    """Tries to remove it."""
    with suppress(OSError):
        directory.rmdir()
    return directory.exists()


class Node(Api):
    """Runs `aenv serve`, any number of times, on one home and port.

    `directory` holds `home/`, `config.toml` and `node.log`. As a context manager, the node is
    started on entry, and everything it started is ended on exit. It has the default settings, but
    for `config`. `vms` and `leaks` leave out what its warm pools hold, unless `counts_pools`.
    """

    def __init__(
        self,
        directory: Path,
        *,
        config: str = "",
        env: Mapping[str, str] | None = None,
        address: str = "127.0.0.1",
        counts_pools: bool = False,
    ) -> None:
        super().__init__(free_port(), address)
        self.directory = directory.resolve()
        self.home = self.directory / "home"
        self.home.mkdir(parents=True, exist_ok=True)
        self.cgroup_name = f"aenv-{hashlib.sha256(bytes(self.home)).hexdigest()[:12]}"
        #: TOML. A change applies from the next start.
        self.config = config
        #: Added to the environment of every start. An empty value unsets the variable.
        self.env = dict(env or {})
        self.counts_pools = counts_pools
        self.process: subprocess.Popen[bytes] | None = None
        #: What `layers/` held when the node was first healthy.
        self.base_layers: set[str] | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def spawn(self, *args: str, env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
        """Runs one more `aenv serve` with `args`, which is the caller's to wait for."""
        (self.directory / "config.toml").write_text(self.config)
        with (self.directory / "node.log").open("ab") as log:
            return subprocess.Popen(
                [*self._program(), "serve", "--listen", f"{self.address}:{self.port}", *args],
                env=self._environment(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def start(self, *args: str, env: Mapping[str, str] | None = None, wait: bool = True) -> None:
        """Starts the node, with `env` for this start only, and by default waits for health."""
        assert not self.running(), "the node is already running"
        self.process = self.spawn(*args, env=env)
        if wait:
            self.wait_healthy()

    def wait_healthy(self) -> None:
        def healthy() -> bool:
            if not self.running():
                raise RuntimeError(f"the node exited:\n{self.log()[-4000:]}")
            return self.healthy()

        wait_until(healthy, "the node is healthy", timeout=300)
        if self.base_layers is None:
            self.base_layers = self.layers()

    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def stop(self) -> int:
        """Sends SIGTERM, which pauses every sandbox, and returns the exit status."""
        assert self.process is not None
        self.process.terminate()
        return self.process.wait(timeout=300)

    def kill(self) -> None:
        """`kill -9` of the node alone. Its front, VMs and block daemon run on."""
        assert self.process is not None
        self.process.kill()
        self.process.wait()

    def kill_all(self) -> None:
        """Ends every process on this home at one instant, as a power cut does."""
        for it in (signal.SIGSTOP, signal.SIGKILL):
            for pid in self.processes():
                with suppress(ProcessLookupError):
                    os.kill(pid, it)
        self.kill()
        wait_until(lambda: not self.processes(), "all have ended")

    def kill_front(self) -> None:
        """`kill -9` of every process of every front, which a running node then starts again."""
        pids = self.fronts()
        for it in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, it)
        wait_until(lambda: not any(map(procfs.alive, pids)), "the front has ended")

    def kill_front_server(self) -> None:
        """`kill -9` of the newest front's server, which its supervisor then replaces."""
        server = self.front_pid("server")
        assert server is not None
        os.kill(server, signal.SIGKILL)
        wait_until(lambda: self.front_pid("server") not in (server, None), "it has another server")

    def vanish(self) -> None:
        """Kills the node and its front, so that the port is closed. Its VMs run on."""
        self.kill()
        self.kill_front()

    def take_over(self, env: Mapping[str, str] | None = None) -> None:
        """Replaces the node, and waits until the old one has exited."""
        assert self.process is not None
        old, self.process = self.process, self.spawn("--takeover", env=env)
        assert old.wait(timeout=120) == 0

    def restart(self) -> None:
        """A clean stop, then a start."""
        status = self.stop()
        assert status == 0, f"the node stopped with status {status}"
        self.start()

    def close(self) -> None:
        """Ends everything the node started, however broken it is, and deletes its VMs' files."""
        if self.process is not None:
            self.kill()

        def all_ended() -> bool:
            remaining = self.processes()
            for pid in remaining:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not remaining

        wait_until(all_ended, "the node's processes have ended")
        wait_until(
            lambda: not [*filter(remains, self.cgroups(with_parents=True))], "no cgroup is left"
        )
        for mount in reversed(self.mounts()):
            subprocess.run(["umount", "--lazy", "--no-canonicalize", mount], check=True)
        for bulky in ("layers", "images", "block-cache", "peer-cache", "snapshot-store"):
            shutil.rmtree(self.home / bulky, ignore_errors=True)

    def cli(self, *args: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs `aenv` with this node's address, key and home."""
        result = subprocess.run(
            [aenv_binary(), *args],
            env=self._environment(None),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert not check or result.returncode == 0, result
        return result

    def log(self) -> str:
        path = self.directory / "node.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def layers(self) -> set[str]:
        return set(self._list("layers"))

    def own_layer_bytes(self, part: str = "") -> int:
        """The length of the layers besides `base_layers` that have `part` in their names."""
        total = 0
        for name in self.layers() - (self.base_layers or set()):
            with suppress(FileNotFoundError):
                total += (self.home / "layers" / name).stat().st_size if part in name else 0
        return total

    def disk_use(self, *directories: str) -> int:
        """The bytes that these parts of the home take, with each linked file counted once."""
        blocks = {}
        for directory in directories:
            for root, _, names in os.walk(self.home / directory):
                for name in names:
                    with suppress(FileNotFoundError):
                        file = os.lstat(os.path.join(root, name))
                        blocks[file.st_ino] = file.st_blocks
        return 512 * sum(blocks.values())

    def vmms(self) -> dict[int, str]:
        """The sandbox of each recorded VMM, by process ID. A standby has its future sandbox's."""
        return {it["pid"]: it["sandbox"] for it in self._manifests().values()}

    def vms(self) -> dict[int, str]:
        """Those of `vmms` that are not in a warm pool."""
        manifests = self._manifests()
        pooled = self._pooled(manifests)
        return {it["pid"]: it["sandbox"] for name, it in manifests.items() if name not in pooled}

    def vm_pid(self, sandbox_id: str) -> int:
        (pid,) = (pid for pid, sandbox in self.vmms().items() if sandbox == sandbox_id)
        return pid

    def block_pid(self, role: str) -> int | None:
        """The block daemon's `supervisor` or `server`."""
        return self._pid("block", role)

    def front_pid(self, role: str) -> int | None:
        """The same of the newest front."""
        return self._pid("front", role)

    def fronts(self) -> set[int]:
        """The processes of all fronts, retired ones included."""
        return {
            pid for pid in procfs.pids() if f"\0{self.home}/front\0" in procfs.read(pid, "cmdline")
        }

    def processes(self) -> set[int]:
        """The live processes that run on this home, whether or not the node has a record of them.

        The mount namespace of a VMM may hide the home's path, but not the mounts made from it.
        """
        ours = os.readlink("/proc/self/ns/mnt")

        def belongs(pid: int) -> bool:
            with suppress(OSError):
                return (
                    f"{self.home}/" in procfs.read(pid, "cmdline")
                    or f"AENV_HOME_PATH={self.home}\0" in procfs.read(pid, "environ")
                    or f"/{self.cgroup_name}/" in procfs.read(pid, "cgroup")
                    or os.readlink(f"/proc/{pid}/cwd").startswith(f"{self.home}/")
                    or (
                        os.readlink(f"/proc/{pid}/ns/mnt") != ours
                        and f"{self.home}/vms/" in procfs.read(pid, "mountinfo")
                    )
                )
            return False

        return {pid for pid in procfs.pids() if pid != os.getpid() and belongs(pid)}

    def cgroups(self, *, with_parents: bool = False) -> list[Path]:
        """The directories of the VMMs' cgroups, and after them those of the home's."""
        parents = [it / self.cgroup_name for it in procfs.cgroup_places()]
        children = [child for it in parents for child in it.glob("*/")]
        return [it for it in children + (parents if with_parents else []) if it.is_dir()]

    def addresses(self) -> set[str]:
        """Those that the host routes to this node's sandboxes and pools, one for each link.

        Other nodes' are left out: a killed one's last connections keep its links for minutes.
        """
        digest = int.from_bytes(hashlib.sha256(bytes(self.home / "vms")).digest()[:4])
        group = str(1 << 30 | digest % (1 << 30))
        links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "group", group]))
        return {str(IPv4Address(int(it["ifname"].removeprefix("aenv"), 16))) for it in links if it}

    def mounts(self) -> list[str]:
        points = (line.split()[1] for line in procfs.read(os.getpid(), "mounts").splitlines())
        return [point for point in points if point.startswith(f"{self.home}/")]

    def ready_in_pools(self) -> tuple[int, int]:
        """How many standbys, and how many slots."""
        if self.counts_pools:
            return 0, 0
        metrics = self.request("GET", "/metrics").body.decode()
        ready = dict(re.findall(r'^aenv_pool_ready{pool="(\w+)"} (\d+)', metrics, re.MULTILINE))
        return int(ready["sandbox"]), int(ready["network"])

    def leaks(self) -> list[str]:
        assert self.process is not None and self.base_layers is not None
        node = self.process.pid
        daemons = {node} | {pid for r in ("supervisor", "server") if (pid := self.block_pid(r))}
        fronts = {pid for r in ("supervisor", "server") if (pid := self.front_pid(r))}
        pooled, networks = self._pooled(self._manifests()), procfs.held_networks(node)
        # The pools may hold what they report as ready, and nothing else. A slot may have a VMM.
        standbys, slots = self.ready_in_pools() if pooled or networks else (0, 0)
        if len(pooled) not in (standbys, standbys + slots) or len(networks) != standbys + slots:
            pooled, networks = {}, []
        vmms = {it["pid"] for it in pooled.values()}
        devices = {name for it in pooled.values() for name in it["devices"]}
        strays = (self.processes() | procfs.children(node)) - daemons - fronts - vmms
        holds = procfs.foreign_network_holds(node, allowed=networks)
        holds += [hold for pid in fronts for hold in procfs.foreign_network_holds(pid, networks)]
        return [
            *(f"process {pid} {procfs.read(pid, 'comm').strip()}" for pid in strays),
            *(f"VM directory {name}" for name in self._list("vms") if name not in pooled),
            *(f"cgroup {path}" for path in self.cgroups() if path.name not in pooled),
            *(f"device {name}" for name in self._list("block/mnt") if name not in devices),
            *(f"layer {name}" for name in self.layers() - self.base_layers),
            *(f"route {name}" for name in self._list("front/routes")),
            *(
                f"relay {it}"
                for it in self._list("front/relays")
                if int(it.split("-")[0]) not in vmms
            ),
            *(f"keeper {name}" for name in self._list("front/keepers")),
            *(f"incoming file {name}" for name in self._list("incoming")),
            *(f"repository layer {name}" for name in self._list("snapshot-store/layers/sha256")),
            *(f"mount {m}" for m in self.mounts() if m != str(self.home / "block/mnt")),
            *(f"network namespace, by {hold}" for hold in holds),
            *(
                f"open file {link}"
                for pid in daemons
                for link in procfs.open_files(pid)
                if link.startswith((f"{self.home}/layers/", f"{self.home}/vms/"))
                and link.endswith(" (deleted)")
            ),
        ]

    def _manifests(self) -> dict[str, Any]:
        """By the name of the VM's directory."""
        manifests = {}
        for name in self._list("vms"):
            with suppress(OSError, ValueError):
                manifests[name] = json.loads((self.home / "vms" / name / "vm.json").read_text())
        return manifests

    def _pooled(self, manifests: dict[str, Any]) -> dict[str, Any]:
        """A sandbox is in the journal before it has a VM, and what a pool holds never is."""
        if self.counts_pools or not manifests:
            return {}
        sandboxes = ",".join(it["sandbox"] for it in manifests.values())
        events = self.cli("journal", "show", "--sandbox", sandboxes, "--output", "json").stdout
        return {name: it for name, it in manifests.items() if it["sandbox"] not in events}

    def _pid(self, daemon: str, role: str) -> int | None:
        try:
            return int((self.home / daemon / f"{role}.pid").read_text())
        except (OSError, ValueError):
            return None

    def _program(self) -> list[str]:
        return [str(aenv_binary())]

    def _list(self, directory: str) -> list[str]:
        try:
            return os.listdir(self.home / directory)
        except FileNotFoundError:
            return []

    def _environment(self, extra: Mapping[str, str] | None) -> dict[str, str]:
        env = {
            **os.environ,
            **self.client_env(),
            "AENV_HOME_PATH": str(self.home),
            "AENV_DEPS_PATH": str(deps_path()),
            "AENV_CONFIG_PATH": str(self.directory / "config.toml"),
            "DOCKER_CONFIG": str(self.directory / "docker"),
            **self.env,
            **(extra or {}),
        }
        return {name: value for name, value in env.items() if value}
