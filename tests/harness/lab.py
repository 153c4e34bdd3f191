"""The lab: an emulated host with KVM and ublk, which this host need not have.

QEMU emulates a processor with AMD's virtualisation, and boots the guest kernel on it. The lab's
root is a directory shared by virtiofs, holding this host's `/usr` read-only. `/data` is an ext4
disk that survives a power cut. Only the node runs inside; clients reach it by a forwarded port.
"""

import base64
import os
import re
import shlex
import shutil
import socket
import subprocess
from collections.abc import Mapping, Sequence
from io import BufferedRWPair
from pathlib import Path
from typing import Self

from .api import Api
from .isolation import free_port
from .paths import aenv_binary, deps_path
from .waiting import wait_until

NODE_PORT = 8000
VIRTIOFSD_PATH = "/usr/libexec:/usr/lib/qemu"
#: A limit on hangs. Everything is slow under two layers of emulation.
PATIENCE = 600
EARLY_INIT = """#!/busybox sh
for module in /*.ko; do [ ! -e $module ] || /busybox insmod $module; done
/busybox mount -t virtiofs root /root
exec /busybox switch_root /root /lab/init
"""


def tsc_khz() -> int:
    """The rate of this host's time stamp counter. Linux reports twice that as its BogoMIPS."""
    bogomips = re.findall(r"bogomips\s*: (\S+)", Path("/proc/cpuinfo").read_text())[0]
    return round(float(bogomips) * 500)


class Lab:
    """One emulated host. As a context manager, it is booted on entry and switched off on exit."""

    def __init__(
        self,
        directory: Path,
        memory_mib: int = 3072,
        *,
        shared: Sequence[Path] = (),
        kernel: Path | None = None,
        cores: int = 1,
    ) -> None:
        """The lab sees the `shared` directories of this host at their own paths, read-only."""
        self.directory = directory.resolve()
        #: The lab's `/`. What the lab writes here can be read from outside at once.
        self.root = self.directory / "root"
        self.memory_mib = memory_mib
        #: A directory with `vmlinuz` and `modules/`. It and the next two apply at each boot.
        self.kernel = kernel or deps_path() / "kernel"
        #: A model of QEMU's, and features to add or remove.
        self.processor = "EPYC"
        self.cores = cores
        self._shared = shared
        #: The port on loopback that reaches the lab's `NODE_PORT`.
        self.port = free_port()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._serial: BufferedRWPair | None = None
        self._make_root()
        self._disk = self.directory / "disk.ext4"
        subprocess.run(["mke2fs", "-qt", "ext4", self._disk, "8G"], check=True, capture_output=True)

    def __enter__(self) -> Self:
        try:
            self.boot()
        except BaseException:
            self.cut_power()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.cut_power()
        self._disk.unlink()

    def boot(self) -> None:
        assert not self._processes, "the lab is already on"
        self._install_kernel()
        self._line, theirs = socket.socketpair()
        with self._line as ours, theirs:
            self._share_root()
            self._spawn(self._qemu(theirs.fileno()), theirs.fileno())
            ours.settimeout(PATIENCE)
            self._serial = ours.makefile("rwb")
        while not self._read_line().endswith("ready"):
            pass

    def cut_power(self) -> None:
        """Whatever the lab's kernel has not written to its disk is lost."""
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.wait()
        if self._serial is not None:
            self._serial.close()
            self._serial = None

    def run(
        self, script: str, *, check: bool = True, patience: float = PATIENCE
    ) -> subprocess.CompletedProcess[str]:
        """Runs `script` with `bash -e` as root in the lab. `stdout` has both output streams."""
        assert self._serial is not None, "the lab is off"
        self._line.settimeout(patience)
        self._serial.write(base64.b64encode(script.encode()) + b"\n")
        self._serial.flush()
        status, _, encoded = self._read_line().partition(" ")
        output = base64.b64decode(encoded).decode(errors="replace")
        assert not check or status == "0", f"`{script}` ended with status {status}:\n{output}"
        return subprocess.CompletedProcess(script, int(status), output)

    def install(self, program: Path) -> None:
        """Copies a program of this host to the same path in the lab."""
        shutil.copy(program, self.root / "lab" / program.name)
        self.run(shlex.join(["install", "-D", f"/lab/{program.name}", str(program)]))

    def console(self) -> str:
        """What the lab's kernel, its init and QEMU have printed."""
        return (self.directory / "console.log").read_text(errors="replace")

    def _read_line(self) -> str:
        assert self._serial is not None
        if not (line := self._serial.readline()):
            raise RuntimeError(f"the lab went down:\n{self.console()[-4000:]}")
        return line.decode(errors="replace").strip()

    def _make_root(self) -> None:
        for name in ("data", "deps", "dev", "etc", "lab", "proc", "run", "sys", "tmp", "usr"):
            (self.root / name).mkdir(parents=True)
        for name in ("bin", "lib", "lib64", "sbin"):
            (self.root / name).symlink_to(f"usr/{name}")
        lab = self.root / "lab"
        shutil.copy(Path(__file__).with_name("lab_init.sh"), lab / "init")
        shutil.copy(aenv_binary(), lab / "aenv")
        if firecracker := os.environ.get("AENV_FIRECRACKER"):
            shutil.copy(firecracker, lab / "firecracker")

    def _install_kernel(self) -> None:
        """Its modules, and an initramfs with those that it needs in order to mount its root."""
        lab, tree = self.root / "lab", self.directory / "initramfs"
        (modules,) = (self.kernel / "modules").iterdir()
        if not (lab / "lib/modules" / modules.name).exists():
            shutil.copytree(modules, lab / "lib/modules" / modules.name)
            subprocess.run(["depmod", "--basedir", lab, modules.name], check=True)
        ask = ["modprobe", "--dirname", str(lab), "--set-version", modules.name, "--show-depends"]
        steps = subprocess.check_output([*ask, "--all", "virtio_pci", "virtiofs"], text=True)
        needed = [line.split()[1] for line in steps.splitlines() if line.startswith("insmod")]
        shutil.rmtree(tree, ignore_errors=True)
        (tree / "root").mkdir(parents=True)
        for number, module in enumerate(dict.fromkeys(needed)):
            shutil.copy(module, tree / f"{number:02}.ko")
        shutil.copy("/bin/busybox", tree)
        (tree / "init").write_text(EARLY_INIT)
        (tree / "init").chmod(0o755)
        pack = "find . | ./busybox cpio -o -H newc >../initramfs.cpio"
        subprocess.run(pack, shell=True, cwd=tree, check=True, capture_output=True)

    def _share_root(self) -> None:
        virtiofsd = shutil.which("virtiofsd", path=VIRTIOFSD_PATH)
        if virtiofsd is None:
            raise FileNotFoundError(f"no virtiofsd in {VIRTIOFSD_PATH}: install virtiofsd")
        listener = self.directory / "virtiofs.sock"
        listener.unlink(missing_ok=True)
        # The mounts exist for virtiofsd alone, so deleting the lab's directory cannot reach them.
        # It locks a file in /run named after its socket, which would shut out a second lab.
        script = """
            mount --bind -o ro "$1" root/deps
            shift
            for shared in /usr "$@"; do
                mkdir -p "root$shared"
                mount --bind -o ro "$shared" "root$shared"
            done
            mount -t tmpfs tmpfs /run
            exec "$0" --socket-path=virtiofs.sock -o "source=$PWD/root,cache=always"
        """
        arguments = map(str, (virtiofsd, deps_path(), *self._shared))
        self._spawn(["unshare", "--mount", "sh", "-ec", script, *arguments])
        wait_until(listener.exists, f"virtiofsd listens (see {self.directory}/console.log)", 30)

    def _qemu(self, serial_fd: int) -> list[str]:
        kernel_options = (
            "console=ttyS0 quiet panic=-1 "
            # See AVOID_CMPXCHG16B in lib/vmm/src/qemu.rs.
            "mitigations=off init_on_alloc=0 clearcpuid=cx16 "
            # Its own measure differs from boot to boot on a busy host, and the emulated KVM cannot
            # restore a guest at another rate.
            f"tsc_early_khz={tsc_khz()} "
            # On two cores it would distrust the counter, and let a guest's two drift apart.
            "tsc=reliable"
        )
        options = f"""
            -M q35,memory-backend=ram -accel tcg -cpu {self.processor},+svm,+npt
            -smp {self.cores} -m {self.memory_mib} -initrd initramfs.cpio
            -object memory-backend-memfd,id=ram,size={self.memory_mib}M,share=on
            -nodefaults -display none -no-reboot -serial stdio
            -chardev socket,id=commands,fd={serial_fd} -serial chardev:commands
            -chardev socket,id=root,path=virtiofs.sock
            -device vhost-user-fs-pci,chardev=root,tag=root
            -drive file={self._disk.name},format=raw,if=virtio,cache=unsafe
            -netdev user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{self.port}-:{NODE_PORT}
            -device virtio-net-pci,netdev=net,romfile=
        """
        kernel = str(self.kernel / "vmlinuz")
        return [
            "qemu-system-x86_64",
            *options.split(),
            "-kernel",
            kernel,
            "-append",
            kernel_options,
        ]

    def _spawn(self, command: list[str], *fds: int) -> None:
        with (self.directory / "console.log").open("ab") as log:
            self._processes.append(
                subprocess.Popen(
                    command,
                    cwd=self.directory,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=fds,
                )
            )


class LabNode(Api):
    """Runs `aenv serve` in the lab, on KVM and ublk, any number of times on one home.

    `vmm` is `qemu` or `firecracker`. A lab has room for one running node. Without `vcpus`,
    guests get the default number.
    """

    def __init__(
        self,
        lab: Lab,
        vmm: str,
        *,
        name: str = "node",
        config: str = "",
        vcpus: int | None = 1,
        memory_mib: int = 256,
    ) -> None:
        super().__init__(lab.port)
        self.lab = lab
        #: A path in the lab.
        self.home = f"/data/{name}"
        #: TOML. A change applies from the next start.
        self.config = f"""
            {config}
            [vmm]
            kind = "{vmm}"
            [machine]
            {f"vcpu_count = {vcpus}" if vcpus else ""}
            mem_size_mib = {memory_mib}
            [envd]
            init_timeout_secs = {PATIENCE}
        """
        self.pid: int | None = None
        #: What `layers/` held when the node was first healthy.
        self.base_layers: set[str] | None = None
        self._log = f"lab/{name}.log"

    def start(self, *args: str, env: Mapping[str, str] | None = None, wait: bool = True) -> None:
        """Starts the node, with `env` for this start only, and by default waits for health."""
        serve = self._aenv("serve", "--listen", f"0.0.0.0:{NODE_PORT}", *args, env=env)
        script = f"""
            echo {shlex.quote(self.config)} >/run/config.toml
            {serve} >>/{self._log} 2>&1 &
            echo $!
        """
        self.pid = int(self.lab.run(script).stdout)
        if wait:
            self.wait_healthy()

    def wait_healthy(self) -> None:
        def healthy() -> bool:
            if not self.running():
                raise RuntimeError(f"the node exited:\n{self.log()[-4000:]}")
            return self.healthy()

        wait_until(healthy, "the node is healthy", PATIENCE)
        if self.base_layers is None:
            self.base_layers = self.layers()

    def running(self) -> bool:
        # Polling takes the lab's only processor from the guest that is booting.
        return self.lab.run(f"sleep 1; kill -0 {self.pid}", check=False).returncode == 0

    def stop(self) -> None:
        """Sends SIGTERM, which pauses every sandbox, and waits for the node to end."""
        self._end("TERM")

    def kill(self) -> None:
        """`kill -9` of the node alone. Its front, VMs and block daemon run on."""
        self._end("KILL")

    def cli(self, *args: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs `aenv` in the lab, with this node's key and home."""
        return self.lab.run(self._aenv(*args), check=check)

    def log(self) -> str:
        return (self.lab.root / self._log).read_text(errors="replace")

    def layers(self) -> set[str]:
        return set(self.lab.run(f"ls {self.home}/layers").stdout.split())

    def leaks(self) -> list[str]:
        assert self.base_layers is not None
        script = f"""
            shopt -s nullglob
            printf '%s\\n' {self.home}/vms/* {self.home}/block/mnt/* /dev/ublk[bc]*
            printf '%s\\n' /sys/fs/cgroup/aenv-*/*/
            ps -eo comm= | grep -E '^(qemu|firecracker)' || true
        """
        return [*self.lab.run(script).stdout.split(), *(self.layers() - self.base_layers)]

    def _end(self, signal: str) -> None:
        self.lab.run(f"kill -{signal} {self.pid}; while [ -e /proc/{self.pid} ]; do sleep .1; done")

    def environment(self) -> dict[str, str]:
        variables = {
            "AENV_API_KEY": self.api_key,
            "AENV_API_URL": f"http://127.0.0.1:{NODE_PORT}",
            "AENV_CONFIG_PATH": "/run/config.toml",
            "AENV_DEPS_PATH": "/deps",
            "AENV_HOME_PATH": self.home,
            # Any step takes longer here than a guest waits before it sleeps.
            "AENV_IDLE_SLEEP_SECS": "0",
        }
        if (self.lab.root / "lab/firecracker").exists():
            variables["AENV_FIRECRACKER"] = "/lab/firecracker"
        return variables

    def _aenv(self, *args: str, env: Mapping[str, str] | None = None) -> str:
        variables = {**self.environment(), **(env or {})}
        return shlex.join(["env", *(f"{k}={v}" for k, v in variables.items()), "/lab/aenv", *args])
