"""Benchmarks' own tasks build from their unchanged Dockerfiles, and get their right rewards.

`AENV_REAL_TASKS` names a folder that is prepared beforehand, with all that the tasks download:

    images/           an OCI layout. Each image's tag is its name in the tasks' `FROM` lines
    mirror/HOST/PATH  what guests get from `http://HOST/PATH` and `https://HOST/PATH`
    identity.pem      a key and a certificate for every HOST, which the images trust
    tasks/NAME.json   one task, with the keys below. Paths on the host are relative to `tasks/`

    builds    each template's `name` and `context`, in order. The last is the task's
    memory    its memory, in MiB
    env       the sandbox's variables
    solution  `files`, from paths in the guest to files or folders here, and the `command` to run
    tests     the same, for a command that prints the summary of `pytest -rA`
    passing   how many tests pass with the solution
    failing   how many fail without it. Leave it out to save that run
"""

import json
import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from e2b import CommandExitException, Sandbox

from harness import Node
from harness.internet import NODE, RESOLVER, Internet
from harness.mirror import Mirror
from harness.registry import Registry

FOLDER = Path(os.environ.get("AENV_REAL_TASKS", "")).absolute()
TASKS = sorted(FOLDER.glob("tasks/*.json"))
LIFETIME = 3600

pytestmark = [
    pytest.mark.full,
    pytest.mark.timeout(LIFETIME),
    pytest.mark.skipif(
        not os.environ.get("AENV_REAL_TASKS"),
        reason="REAL TASKS WERE NOT TESTED: set AENV_REAL_TASKS to a folder of them",
    ),
]


def push_images(registry):
    """Returns the hosts that the images' names start with."""
    hosts = set()
    for image in json.loads((FOLDER / "images/index.json").read_text())["manifests"]:
        name = image["annotations"]["org.opencontainers.image.ref.name"]
        host, path = re.fullmatch(r"(?:([^/]*\.[^/]*)/)?(.*)", name).groups()
        registry.push(FOLDER / "images", path, tag=name)
        hosts.add(host)
    return sorted(hosts - {None})


@pytest.fixture(scope="module")
def mirror():
    return Mirror(FOLDER / "mirror", FOLDER / "identity.pem")


@pytest.fixture(scope="module")
def node(mirror, tmp_path_factory):
    """A node to which one registry is all of the images' own."""
    directory = tmp_path_factory.mktemp("real")
    internet = Internet(directory)
    mirror.join(internet)
    with ExitStack() as stack:
        stack.enter_context(internet)
        registry = stack.enter_context(Registry(directory / "registry", address=NODE, port=80))
        hosts = push_images(registry)
        names = directory / "hosts"
        names.write_text(f"{Path('/etc/hosts').read_text()}\n{NODE} {' '.join(hosts)}\n")
        subprocess.run(["mount", "--bind", names, "/etc/hosts"], check=True)
        stack.callback(subprocess.run, ["umount", "/etc/hosts"], check=True)
        config = f"""
            [network.egress]
            resolvers = ['{RESOLVER}']
            [image.resolver]
            search_registries = ['{registry.host}']
            insecure_registries = {[registry.host, *hosts]}
        """
        node = stack.enter_context(Node(directory, config=config))
        node.use()
        yield node


def run(sandbox, stage):
    """Returns the stage's exit status and what it printed."""
    files = []
    for target, name in stage.get("files", {}).items():
        source = FOLDER / "tasks" / name
        for path in filter(Path.is_file, [source, *source.rglob("*")]):
            inside = str(target / path.relative_to(source))
            files.append({"path": inside, "data": path.read_bytes()})
    sandbox.files.write_files(files)
    try:
        result = sandbox.commands.run(stage["command"], timeout=LIFETIME)
    except CommandExitException as error:
        result = error
    print(f"$ {stage['command']}\n{result.stdout}{result.stderr}")
    return result.exit_code, result.stdout


def verdicts(sandbox, task):
    return re.findall(r"^(PASSED|FAILED|ERROR) \S+\.py", run(sandbox, task["tests"])[1], re.M)


def test_the_folder_has_tasks():
    assert TASKS, f"{FOLDER} has no tasks/*.json"


@pytest.mark.parametrize("path", TASKS, ids=lambda path: path.stem)
def test_a_task_passes_its_tests_with_its_solution(node, mirror, path):
    task = json.loads(path.read_text())
    mirror.missing.clear()
    with ExitStack() as stack:
        stack.callback(lambda: print("not in the mirror:", *mirror.missing, sep="\n  "))
        for build in task["builds"]:
            name, context = build["name"], str(path.parent / build["context"])
            built = node.cli(
                "build", context, "--name", name, f"--memory={task['memory']}", check=False
            )
            print(built.stdout, built.stderr)
            assert built.returncode == 0

        with Sandbox.create(name, envs=task["env"], timeout=LIFETIME) as sandbox:
            assert run(sandbox, task["solution"])[0] == 0
            assert verdicts(sandbox, task) == ["PASSED"] * task["passing"]
        if "failing" in task:
            with Sandbox.create(name, envs=task["env"], timeout=LIFETIME) as sandbox:
                assert verdicts(sandbox, task).count("FAILED") == task["failing"] > 0
