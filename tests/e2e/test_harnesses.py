"""Harbor, verifiers and Inspect, unchanged, with warm pools and room for two sandboxes."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

from harness import clients, standins, wait_until
from harness.clients import SHELL_IMAGE, TASKS
from harness.images import tree
from harness.registry import build_layout
from harness.service import service as start_service

full = pytest.mark.full


@pytest.fixture(scope="module", params=["node", pytest.param("gateway", marks=full)])
def shared_service(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("harnesses")
    with start_service(request.param, directory, room=2) as service:
        layer = clients.shell_layer(directory / "root")
        service.registry.push(build_layout(directory / "oci", [layer]), SHELL_IMAGE)
        yield service


@pytest.fixture
def service(shared_service):
    """With no template but `base`, and no cached step."""
    yield shared_service
    shared_service.empty()
    shared_service.api.request("DELETE", "/aenv/build-cache")


@pytest.fixture
def api(service):
    return service.api


def test_harbor_trial_scores_1(api, tmp_path):
    assert clients.harbor(api, tmp_path, TASKS / "harbor/sort") == [1]
    assert not api.sandboxes()


@full
@pytest.mark.parametrize("victim", ["node", "front"])
def test_harbor_trial_scores_1_across_a_kill(service, api, tmp_path, victim):
    task = shutil.copytree(TASKS / "harbor/sort", tmp_path / "sort")
    solution = task / "solution/solve.sh"
    first, rest = solution.read_text().split("\n", 1)
    solution.write_text(f"{first}\ntouch /begun; until [ -e /go ]; do sleep 1; done\n{rest}")
    api.use()

    def solving():
        sandboxes = (Sandbox.connect(row["sandboxID"], timeout=900) for row in api.sandboxes())
        return trial.done() or next((it for it in sandboxes if it.files.exists("/begun")), None)

    with ThreadPoolExecutor(1) as pool:
        trial = pool.submit(clients.harbor, api, tmp_path, task)
        sandbox = wait_until(solving, "the solution runs", 600)
        assert not trial.done(), trial.result()
        for node in service.nodes:
            if victim == "node":
                node.kill()
                node.start()
            else:
                node.kill_front_server()
        assert wait_until(api.healthy, "the port is served") and sandbox.is_running()
        sandbox.files.write("/go", "", user="root")
        assert trial.result() == [1]


@full
def test_harbor_trial_with_no_solution_scores_0(api, tmp_path):
    assert clients.harbor(api, tmp_path, TASKS / "harbor/sort", "--agent=nop") == [0]


@full
@pytest.mark.timeout(2400)
def test_three_harbor_workers_share_their_builds_and_wait_for_room(service, api, tmp_path):
    def worker(number):
        return clients.harbor(api, tmp_path / str(number), TASKS / "harbor", "--n-concurrent=3")

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(worker, range(3))) == [[1, 1, 1]] * 3
    assert list(service.templates().values()) == [1, 1, 1]
    assert not api.sandboxes()
    logs = tmp_path.glob("*/jobs/*/*/trial.log")
    assert any("waiting for a slot" in log.read_text() for log in logs)


@full
def test_verifiers_scores_solved_tasks_and_not_untouched_ones(service, api, tmp_path):
    shutil.copy(TASKS / "sums.py", tmp_path)
    runtime = {"type": "e2b", "image": SHELL_IMAGE, "cpu": 1, "memory": 0.25}
    options = [word for it in runtime.items() for word in (f"--runtime.{it[0]}", str(it[1]))]
    clients.run("verifiers", api, tmp_path, "vf-validate", "sums", "-c", "2", "--no-rich", *options)
    (results,) = tmp_path.glob("outputs/*/results.jsonl")
    rows = [json.loads(line) for line in results.read_text().splitlines()]
    assert [row["reason"] for row in rows] == ["valid"] * 3, rows
    assert list(service.templates().values()) == [1] and not api.sandboxes()


def inspect(api, directory, task):
    """Returns the score of each sample, or else its error."""
    shutil.copytree(TASKS / "inspect", directory, dirs_exist_ok=True)
    shutil.copy(shutil.which("busybox"), directory / "compose")
    options = ["--model=mockllm/model", "--max-sandboxes=2", "--log-format=json", "--display=plain"]
    clients.run("inspect", api, directory, "inspect", "eval", f"tasks.py@{task}", *options)
    (log,) = (json.loads(path.read_text()) for path in directory.glob("logs/*.json"))
    assert log["status"] == "success", log["error"]["traceback"]
    return [sample.get("error") or sample["scores"]["exact"]["value"] for sample in log["samples"]]


@full
def test_inspect_samples_build_one_dockerfile_at_once(api, tmp_path):
    assert inspect(api, tmp_path, "single") == ["C"] * 3
    assert not api.sandboxes()


@full
@pytest.mark.timeout(2400)
def test_inspect_runs_two_compose_services(service, api, tmp_path):
    # Inspect installs Docker from the internet in `ubuntu:24.04`. The stand-in has Debian's
    # already, and in its top layer the three programs that would fetch it do nothing.
    scripts = {"apt-get": "", "curl": "", "gpg": 'touch "$3"'}
    files = {f"usr/local/bin/{name}": f"#!/bin/sh\n{text}\n" for name, text in scripts.items()}
    top = tree(tmp_path / "top", files)
    for name in files:
        (top / name).chmod(0o755)
    service.registry.push(
        clients.with_layer(standins.layout("docker"), top, tmp_path / "oci"), "ubuntu:24.04"
    )
    # Inspect gives `docker info` 10 s, for which an emulated guest needs a core to itself.
    assert inspect(api, tmp_path / "run", "compose") == ["C"]
    assert not api.sandboxes()
