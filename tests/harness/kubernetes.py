"""A real Kubernetes API server with RBAC, on a real etcd. There is no kubelet, so no pod runs."""

import json
import secrets
import shutil
import ssl
import subprocess
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from . import certificates
from .etcd import Etcd
from .isolation import free_port
from .waiting import wait_until

NAMESPACE = "aenv-system"


class Kubernetes:
    """Runs `kube-apiserver` on loopback, with its files and logs in `directory`.

    As a context manager, it is started on entry and ended on exit. `kill` and `start` make an
    outage that keeps the port and the objects.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.etcd = Etcd(self.directory / "etcd")
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.process: subprocess.Popen[bytes] | None = None
        self._tls = certificates.issue(self.directory / "tls")
        self._token = secrets.token_hex(16)
        self._stack = ExitStack()
        (self.directory / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        cluster = {"server": self.url, "certificate-authority": str(self._tls / "ca.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self._kubeconfig = self.directory / "kubeconfig"
        self._kubeconfig.write_text(json.dumps(config))

    def __enter__(self) -> Self:
        try:
            self._stack.enter_context(self.etcd)
            self._stack.callback(self.kill)
            self.start()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start(self) -> None:
        assert self.process is None, "the API server is already running"
        options = {
            "etcd-servers": self.etcd.url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            # It would publish that address, and refuse it for being loopback.
            "endpoint-reconciler-type": "none",
            "secure-port": self.port,
            "tls-cert-file": self._tls / "server.crt",
            "tls-private-key-file": self._tls / "server.key",
            "token-auth-file": self.directory / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-key-file": self._tls / "client.crt",
            "service-account-signing-key-file": self._tls / "client.key",
            "service-cluster-ip-range": "10.96.0.0/24",
            "allow-privileged": "true",
        }
        self.process = self._spawn("kube-apiserver", options)
        wait_until(self._is_ready, "the API server is ready", timeout=300)

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None

    @contextmanager
    def controllers(self, *names: str) -> Iterator[None]:
        """Runs these of Kubernetes's own controllers."""
        options = {
            "kubeconfig": self._kubeconfig,
            "controllers": ",".join(names),
            "leader-elect": "false",
            "secure-port": 0,
        }
        process = self._spawn("kube-controller-manager", options)
        try:
            yield
        finally:
            process.kill()
            process.wait()

    def kubectl(self, *args: str | Path, given: object = None) -> str:
        """Runs it as an administrator in `NAMESPACE`, with `given` as JSON on its input."""
        own = [f"--kubeconfig={self._kubeconfig}", f"--cache-dir={self.directory / 'cache'}"]
        result = subprocess.run(
            ["kubectl", *own, f"--namespace={NAMESPACE}", *args],
            input=json.dumps(given),
            capture_output=True,
            text=True,
        )
        if result.returncode != 0:
            raise RuntimeError(f"kubectl {args} failed: {result.stderr}")
        return result.stdout

    def get(self, *what: str) -> Any:
        return json.loads(self.kubectl("get", "--output=json", *what))

    def as_pod(self, account: str) -> list[str]:
        """The start of a command that gets what a pod of this service account would."""
        files = self.directory / account
        files.mkdir(exist_ok=True)
        (files / "token").write_text(self.kubectl("create", "token", account))
        (files / "namespace").write_text(NAMESPACE)
        shutil.copy(self._tls / "ca.crt", files)
        place = "/var/run/secrets/kubernetes.io"
        script = (
            f'mount -t tmpfs none /var/run && mkdir -p {place} && cp -r "$0" {place}/serviceaccount'
        )
        server = ["KUBERNETES_SERVICE_HOST=127.0.0.1", f"KUBERNETES_SERVICE_PORT={self.port}"]
        private = ["unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', str(files)]
        return [*private, "env", *server]

    def _spawn(self, name: str, options: dict[str, object]) -> subprocess.Popen[bytes]:
        program = shutil.which(name)
        if program is None:
            raise FileNotFoundError(f"no {name}: install conda-forge's kubernetes-server")
        with (self.directory / f"{name}.log").open("ab") as log:
            return subprocess.Popen(
                [program, *(f"--{option}={value}" for option, value in options.items())],
                env={},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _is_ready(self) -> bool:
        assert self.process is not None
        if self.process.poll() is not None:
            log = (self.directory / "kube-apiserver.log").read_text(errors="replace")
            raise RuntimeError(f"the API server exited:\n{log[-4000:]}")
        trust = ssl.create_default_context(cafile=self._tls / "ca.crt")
        login = {"Authorization": f"Bearer {self._token}"}
        try:
            request = urllib.request.Request(f"{self.url}/readyz", headers=login)
            urllib.request.urlopen(request, timeout=10, context=trust).close()
        except OSError:
            return False
        return True
