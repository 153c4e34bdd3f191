"""Debian images that stand in for public ones, since tests have no route to a registry.

`python -m harness.standins` makes those that are missing. It needs root and Debian's archive.
"""

import gzip
import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .paths import deps_path
from .registry import build_layout

SUITE = "bookworm"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
#: What each has besides Debian's essential packages and apt.
PACKAGES = {
    "debian": ["sudo"],
    "jupyter": ["python3-ipykernel", "python3-matplotlib"],
    "docker": ["docker.io", "docker-cli", "docker-compose", "docker-buildx", "kmod", "sudo"],
    "postgres": ["postgresql"],
    "systemd": ["systemd", "systemd-sysv", "dbus", "udev", "procps"],
    "workload": ["git", "python3", "libpython3.11-testsuite"],
}
#: Those that are not of `SUITE`. Compose v2 came with Debian 13.
_SUITES = {"docker": "trixie"}
_DPKG = ["force-unsafe-io", *(f"path-exclude=/usr/share/{d}/*" for d in ("doc", "locale", "man/*"))]
_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}


def layout(name: str) -> Path:
    """The OCI layout of a stand-in, whose tag is `latest`."""
    if not _path(name).exists():
        raise FileNotFoundError(f"no image {name}: in tests/, run `python -m harness.standins`")
    return _path(name)


def unpack(name: str, directory: Path) -> Path:
    """Writes a stand-in's files as a plain tar file, as `docker import` takes it."""
    layer = max((layout(name) / "blobs/sha256").iterdir(), key=lambda blob: blob.stat().st_size)
    with gzip.open(layer) as packed, (directory / f"{name}.tar").open("wb") as plain:
        shutil.copyfileobj(packed, plain)
    return directory / f"{name}.tar"


def _suite(name: str) -> str:
    return _SUITES.get(name, SUITE)


def _path(name: str) -> Path:
    recipe = hashlib.sha256(repr((_suite(name), PACKAGES[name], _DPKG, _ENV)).encode()).hexdigest()
    return deps_path().with_name("standins") / f"{name}-{recipe[:8]}"


def _apt_settings(suite: str) -> tuple[str, list[str]]:
    """Debian's archive as the host has it, and how the host reaches it."""
    listing = ["apt-get", "indextargets", "--no-release-info", "--format"]
    listing += ["$(REPO_URI) $(RELEASE)", "Component: main"]
    targets = [line.split() for line in subprocess.check_output(listing, text=True).splitlines()]
    # Vendors name their suites after Debian's too, but only Debian's archive also has `-updates`.
    archives = [uri for uri, release in targets if release.endswith("-updates")]
    archives += [uri for uri, _ in targets if uri.rstrip("/").endswith("/debian")]
    if not archives:
        raise RuntimeError("the host's apt sources do not name Debian's archive")
    config = subprocess.check_output(["apt-config", "dump", "--no-empty"], text=True).splitlines()
    transport = tuple(f"acquire::{name}" for name in ("http", "check-", "force", "retries"))
    options = [line for line in config if line.lower().startswith(transport)]
    return f"deb [signed-by={KEYRING}] {archives[0]} {suite} main", options


def _make(name: str) -> None:
    source, options = _apt_settings(_suite(name))
    _path(name).parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_path(name).parent) as scratch:
        root = Path(scratch, "root.tar")
        # In a namespace of their own, mmdebstrap's mounts cannot outlive it.
        command = ["unshare", "--mount", "--propagation=private", "mmdebstrap", "--mode=root"]
        command += ["--variant=apt", "--architectures=amd64", "--quiet"]
        command += [f"--include={package}" for package in PACKAGES[name]]
        command += [f"--dpkgopt={option}" for option in _DPKG]
        command += [f"--aptopt={option}" for option in options]
        # These hold the host's network settings.
        command += [
            '--customize-hook=cd "$1"/etc; rm -f resolv.conf; : >apt/apt.conf.d/99mmdebstrap'
        ]
        subprocess.run([*command, _suite(name), root, source], check=True)
        shutil.move(build_layout(Path(scratch, "layout"), [root], env=_ENV), _path(name))


if __name__ == "__main__":
    for wanted in sys.argv[1:] or PACKAGES:
        if not _path(wanted).exists():
            _make(wanted)
        print(_path(wanted))
