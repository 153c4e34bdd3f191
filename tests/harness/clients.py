"""Running Harbor, verifiers and Inspect, each from a Python environment of its own."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from .api import Api
from .paths import deps_path, repository
from .registry import busybox_layer

TASKS = repository() / "tests/clients"
#: What the tasks' Dockerfiles start from.
SHELL_IMAGE = "tasks/shell:1"
_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HARBOR_TELEMETRY": "off",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


def run(client: str, api: Api, directory: Path, program: str, *args: str | Path) -> str:
    """Runs a program of `client` against `api`, at home in `directory`. Returns its output."""
    path = deps_path().with_name("clients") / client / "bin" / program
    if not path.exists():
        raise FileNotFoundError(f"no {path}: `scripts/test --full` installs it")
    directory.mkdir(parents=True, exist_ok=True)
    env = {"PATH": os.environ["PATH"], "HOME": str(directory), "PYTHONPATH": str(directory)}
    done = subprocess.run(
        [path, *args],
        cwd=directory,
        env=env | api.client_env() | _OFFLINE,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def harbor(api: Api, directory: Path, tasks: Path, *options: str) -> list[float | str]:
    """Runs one job with the oracle agent. Returns each trial's reward, or else its error."""
    job = ["--path", str(tasks), "--env=e2b", "--agent=oracle", "--jobs-dir=jobs", "--quiet"]
    run("harbor", api, directory, "harbor", "run", *job, *options)
    trials = [json.loads(path.read_text()) for path in directory.glob("jobs/*/*/result.json")]
    return [
        it["exception_info"]["exception_message"]
        if it["exception_info"]
        else it["verifier_result"]["rewards"]["reward"]
        for it in trials
    ]


def shell_layer(directory: Path) -> Path:
    """Busybox, and this host's `bash` and `install`, which harnesses' own commands need."""
    busybox_layer(directory)
    programs = ["/bin/bash", "/bin/install"]
    libraries = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", *programs], text=True))
    for path in {*programs, *libraries}:
        copy = directory / path.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        # It may be a link to busybox.
        copy.unlink(missing_ok=True)
        shutil.copy(path, copy)
    return directory


def with_layer(layout: Path, top: Path, copy: Path) -> Path:
    """A copy of a layout's image `latest`, with the directory `top` as one more layer."""
    shutil.copytree(layout, copy)
    subprocess.run(["umoci", "insert", "--image", f"{copy}:latest", top, "/"], check=True)
    return copy
