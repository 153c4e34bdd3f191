"""Getting a host ready: the package, `aenv doctor`, Firecracker's download, and the settings."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from e2b import Sandbox

from harness import aenv_binary, deps_path, repository


def aenv(directory, *args, config="", **env):
    """Runs a command on a home in `directory`, whose deps are links to the real ones."""
    (directory / "config.toml").write_text(config)
    if not (directory / "deps").exists():
        (directory / "deps").mkdir()
        for part in ("kernel", "base"):
            (directory / "deps" / part).symlink_to(deps_path() / part)
    env = {"PATH": os.environ["PATH"], "AENV_HOME_PATH": directory, **env}
    command = [aenv_binary(), "--config", directory / "config.toml", *args]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_the_package_installs_an_aenv_that_works_outside_the_checkout(
    new_node, tmp_path, monkeypatch
):
    env = {**os.environ, "AENV_BIN": str(aenv_binary()), "DPKG_DEB_COMPRESSOR_LEVEL": "1"}
    command = [repository() / "scripts/deb", "out"]
    built = subprocess.run(command, env=env, cwd=tmp_path, check=True, stdout=subprocess.PIPE)
    root = tmp_path / "root"
    (root / "var/lib/dpkg").mkdir(parents=True)
    dpkg = ["dpkg", f"--root={root}", "--log=/dev/null", "--force-depends,script-chrootless"]
    subprocess.run([*dpkg, "--install", built.stdout.splitlines()[-1]], check=True)
    assert "ExecStart=/usr/bin/aenv" in (root / "lib/systemd/system/aenv.service").read_text()
    assert "ublkb*" in (root / "lib/udev/rules.d/59-aenv-ublk.rules").read_text()

    example = (repository() / "examples/01_pause_and_fork.py").read_text()
    monkeypatch.chdir(root)
    monkeypatch.setenv("AENV_BIN", str(root / "usr/bin/aenv"))
    node = new_node(config=(root / "etc/aenv/config.toml").read_text())
    subprocess.run([sys.executable, "-c", example, "--forks", "2"], check=True)
    assert node.stop() == 0
    assert node.cgroups(with_parents=True) == []

    subprocess.run([*dpkg, "--purge", "aenv"], check=True)
    assert not (root / "usr/bin/aenv").exists()


@pytest.mark.full
def test_an_exported_setup_boots_guests_on_a_host_with_no_tools(new_node, tmp_path):
    file, other = tmp_path / "setup.tar.zst", tmp_path / "other"
    assert aenv(tmp_path, "setup", "--export", file).returncode == 0
    imported = aenv(tmp_path, "setup", "--import", file, PATH="", AENV_DEPS_PATH=other)
    assert imported.returncode == 0, imported
    new_node(env={"AENV_DEPS_PATH": str(other)})
    assert (
        Sandbox.create().commands.run("ls /lib/modules/*/modules.dep >&2 && echo ok").stdout
        == "ok\n"
    )
    shutil.rmtree(other)


def test_doctor_foretells_the_backends_and_changes_nothing(node, tmp_path):
    result = aenv(tmp_path, "doctor")
    found = {row["check"]: row["detail"] for row in json.loads(result.stdout)}
    for name, value in (word.split("=") for word in node.backends().split()[1:4]):
        assert found[name].startswith(value)
    assert result.returncode == 0
    assert sorted(os.listdir(tmp_path)) == ["config.toml", "deps"]

    bare = aenv(tmp_path, "doctor", "--output=table", PATH="", AENV_DEPS_PATH=tmp_path / "none")
    problems = [line for line in bare.stdout.splitlines() if line.split()[1] == "problem"]
    assert (bare.returncode, len(problems)) == (1, 2)
    assert "install qemu" in problems[0] and "run `aenv setup`" in problems[1]


@pytest.fixture
def release(tmp_path):
    """The URL and checksum of a mock of upstream's archive, whose program only has a version."""
    with tarfile.open(tmp_path / "release.tgz", "w:gz") as archive:
        for ending, text in [(".debug", b"symbols"), ("", b"#!/bin/sh\necho Firecracker v1.16.1")]:
            entry = tarfile.TarInfo(f"release-v1.16.1-x86_64/firecracker-v1.16.1-x86_64{ending}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        checksum = hashlib.sha256((tmp_path / "release.tgz").read_bytes()).hexdigest()
        yield f"http://127.0.0.1:{server.server_port}/release.tgz", checksum
        server.shutdown()


def test_setup_installs_firecracker_only_if_its_checksum_matches(tmp_path, release):
    url, checksum = release
    installed = tmp_path / "deps/firecracker"

    def setup(**keys):
        config = "".join(f"firecracker.{key} = '{value}'\n" for key, value in keys.items())
        return aenv(tmp_path, "setup", "--firecracker", config=config)

    assert f"has the checksum {checksum}, and not 382a02a8" in setup(url=url).stderr
    assert "set [firecracker] sha256" in setup(url=url, version="1.99.0").stderr
    missing = setup(url=f"{url}x?token=hunter2", sha256=checksum).stderr
    assert "404" in missing and "hunter2" not in missing
    assert "holds no firecracker-v1.15" in setup(url=url, sha256=checksum, version="1.15.1").stderr
    assert not installed.exists()

    installed.write_text("#!/bin/sh\necho Firecracker v1.15.1")
    installed.chmod(0o755)
    assert setup(url=url, sha256=checksum.upper()).returncode == 0
    assert subprocess.check_output(installed) == b"Firecracker v1.16.1\n"
    assert setup(url="http://127.0.0.1:1/").returncode == 0, "it is not fetched again"


def test_a_setting_that_would_be_ignored_is_refused_with_advice(tmp_path):
    config = "runtime_path = '/run/aenv'\r\n[machine]\r\nvcpus = 2\r\n"
    error = aenv(tmp_path, "serve", config="\ufeff" + config).stderr
    assert "line 1: runtime_path is not supported: " in error
    assert "line 3: unknown field `vcpus` in [machine]: did you mean `vcpu_count`?" in error
    for name, value in [("AENV_NODE_ID", "a"), ("API_ADDR", "8000"), ("AENV_LOG_FORMAT", "xml")]:
        result = aenv(tmp_path, "serve", **{name: value})
        assert (result.returncode, name in result.stderr) == (1, True)


def test_a_detached_node_that_cannot_start_says_why(tmp_path):
    result = aenv(tmp_path, "serve", "--detach", API_ADDR="192.0.2.1:8000")
    assert (result.returncode, "cannot listen on 192.0.2.1:8000" in result.stderr) == (1, True)
