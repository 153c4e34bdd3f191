"""Harbor, verifiers and Inspect, unchanged, with warm pools and room for two sandboxes."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Node, clients, standins
from harness.clients import SHELL_IMAGE, TASKS
from harness.images import tree
from harness.registry import build_layout

full = pytest.mark.full


@pytest.fixture(scope="module")
def small_node(tmp_path_factory, registry):
    directory = tmp_path_factory.mktemp("harnesses")
    layer = clients.shell_layer(directory / "root")
    registry.push(build_layout(directory / "oci", [layer]), SHELL_IMAGE)
    config = f"""
        machine = {{ vcpu_count = 1, mem_size_mib = 256 }}
        orchestrator.max_sandboxes = 2
        image.resolver.search_registries = ["{registry.host}"]
        [pool]
    """
    with Node(directory, config=config) as node:
        yield node


@pytest.fixture
def node(small_node):
    """With no template but `base`, and no cached step."""
    yield small_node
    small_node.delete_everything()
    for name in templates(small_node):
        small_node.request("DELETE", f"/templates/{name}")
    small_node.request("DELETE", "/aenv/build-cache")


def templates(node):
    rows = node.request("GET", "/templates").json()
    return {row["templateID"]: row["buildCount"] for row in rows if not row["isDefault"]}


def refusals(node):
    metrics = node.request("GET", "/metrics").body.decode()
    return sum(map(int, re.findall(r"^aenv_admission_refusals_total (\d+)", metrics, re.M)))


def test_harbor_trial_scores_1(node, tmp_path):
    assert clients.harbor(node, tmp_path, TASKS / "harbor/sort") == [1]
    assert not node.sandboxes()


@full
def test_harbor_trial_with_no_solution_scores_0(node, tmp_path):
    assert clients.harbor(node, tmp_path, TASKS / "harbor/sort", "--agent=nop") == [0]


@full
@pytest.mark.timeout(2400)
def test_three_harbor_workers_share_their_builds_and_wait_for_room(node, tmp_path):
    def worker(number):
        return clients.harbor(node, tmp_path / str(number), TASKS / "harbor", "--n-concurrent=3")

    before = refusals(node)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(worker, range(3))) == [[1, 1, 1]] * 3
    assert list(templates(node).values()) == [1, 1, 1]
    assert refusals(node) > before and not node.sandboxes()


@full
def test_verifiers_scores_solved_tasks_and_not_untouched_ones(node, tmp_path):
    shutil.copy(TASKS / "sums.py", tmp_path)
    runtime = {"type": "e2b", "image": SHELL_IMAGE, "cpu": 1, "memory": 0.25}
    options = [word for it in runtime.items() for word in (f"--runtime.{it[0]}", str(it[1]))]
    clients.run(
        "verifiers", node, tmp_path, "vf-validate", "sums", "-c", "2", "--no-rich", *options
    )
    (results,) = tmp_path.glob("outputs/*/results.jsonl")
    rows = [json.loads(line) for line in results.read_text().splitlines()]
    assert [row["reason"] for row in rows] == ["valid"] * 3, rows
    assert list(templates(node).values()) == [1] and not node.sandboxes()


def inspect(node, directory, task):
    """Returns the score of each sample, or else its error."""
    shutil.copytree(TASKS / "inspect", directory, dirs_exist_ok=True)
    shutil.copy(shutil.which("busybox"), directory / "compose")
    options = ["--model=mockllm/model", "--max-sandboxes=2", "--log-format=json", "--display=plain"]
    clients.run("inspect", node, directory, "inspect", "eval", f"tasks.py@{task}", *options)
    (log,) = (json.loads(path.read_text()) for path in directory.glob("logs/*.json"))
    assert log["status"] == "success", log["error"]["traceback"]
    return [sample.get("error") or sample["scores"]["exact"]["value"] for sample in log["samples"]]


@full
def test_inspect_samples_build_one_dockerfile_at_once(node, tmp_path):
    assert inspect(node, tmp_path, "single") == ["C"] * 3
    assert not node.sandboxes()


@full
@pytest.mark.timeout(2400)
def test_inspect_runs_two_compose_services(node, registry, tmp_path):
    # Inspect installs Docker from the internet in `ubuntu:24.04`. The stand-in has Debian's
    # already, and in its top layer the three programs that would fetch it do nothing.
    scripts = {"apt-get": "", "curl": "", "gpg": 'touch "$3"'}
    files = {f"usr/local/bin/{name}": f"#!/bin/sh\n{text}\n" for name, text in scripts.items()}
    top = tree(tmp_path / "top", files)
    for name in files:
        (top / name).chmod(0o755)
    registry.push(
        clients.with_layer(standins.layout("docker"), top, tmp_path / "oci"), "ubuntu:24.04"
    )
    assert inspect(node, tmp_path / "run", "compose") == ["C"] * 2
    assert not node.sandboxes()
