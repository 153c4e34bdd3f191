"""Builds, uploads, pulls, imports and pushes outlast their node, with no help from their client."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest
from e2b import Sandbox, Template
from e2b.exceptions import BuildException

from harness import wait_until
from harness.failpoints import across
from harness.images import MIB, noise, output, read_noise
from harness.registry import PASSWORD, USERNAME, Registry, build_layout

MEMORY = 256


@pytest.fixture
def node(builder):
    return builder


@pytest.fixture(scope="module")
def layout(tmp_path_factory, busybox):
    return build_layout(tmp_path_factory.mktemp("oci"), [busybox], env={"FROM_IMAGE": "yes"})


@pytest.fixture(scope="module")
def image(registry, layout):
    return registry.push(layout, "tools/lasting:1")


def crash(node):
    node.kill()
    node.start()


def take_over(node):
    node.take_over()
    node.wait_healthy()


def plans(node):
    return [*(node.home / "builds/plans").iterdir()]


def builds(name):
    return [it.build_id for it in Template.list_builds(name).next_items()]


def test_sdk_build_goes_on_across_a_kill_a_takeover_and_a_kill_in_its_upload(
    node, layout, tmp_path
):
    sums, lines = noise(tmp_path, 1, 5 * MIB), []

    def build():
        template = (
            Template(file_context_path=tmp_path)
            .from_image(name, username=USERNAME, password=PASSWORD)
            .set_envs({"TOKEN": "hush-hush"})
            .copy("noise", "/noise")
            .run_cmd("echo $TOKEN >kept; echo under way; sleep 5")
        )
        return Template.build(
            template, "lasting", memory_mb=MEMORY, on_build_logs=lambda it: lines.append(it.message)
        )

    with Registry(tmp_path / "registry", login=True) as private, ThreadPoolExecutor(1) as pool:
        name = private.push(layout, "private/lasting:1")
        node.kill()
        node.start(env={"AENV_FAILPOINT": "upload-received"})
        building = pool.submit(build)
        assert node.process.wait(timeout=300) == -signal.SIGKILL
        with private.stalled() as asked:
            node.start()
            wait_until(lambda: asked.is_set() or building.done(), "the build pulls")
            (plan,) = plans(node)
            assert all(it.encode() not in plan.read_bytes() for it in ("hush-hush", PASSWORD))
            take_over(node)
        wait_until(lambda: "under way" in lines or building.done(), "the step runs", 600)
        crash(node)
        built = building.result()

    assert builds("lasting") == [built.build_id]
    assert sum("node was restarted" in it for it in lines) == 2
    log = node.request("GET", f"/templates/lasting/builds/{built.build_id}/status").json()
    stored = [it["message"] for it in log["logEntries"]]
    assert lines[lines.index(stored[0]) :][: len(stored)] == stored
    assert any("CACHED COPY" in it for it in stored)
    sandbox = Sandbox.create("lasting")
    assert (read_noise(sandbox), output(sandbox, "cat kept")) == (sums, "hush-hush")
    wait_until(lambda: not plans(node), "the plan is deleted")
    assert [*node.vms().values()] == [sandbox.sandbox_id]
    records = node.log() + node.cli("journal", "export", "--output", "json").stdout
    assert "hush-hush" not in records and PASSWORD not in records
    assert Template.delete("lasting")


@pytest.mark.parametrize("mishap", [crash, take_over])
def test_upload_that_is_half_sent_arrives_whole(node, mishap):
    halves, name = [random.randbytes(3 * MIB) for _ in range(2)], mishap.__name__
    files = node.home / "builds/files"

    def body():
        yield halves[0]
        wait_until(
            lambda: any(it.stat().st_size > 2 * MIB for it in files.glob(".draft*")),
            "the node has read more than the front keeps in memory",
        )
        mishap(node)
        yield halves[1]

    link = node.request("GET", f"/templates/base/files/{name}").json()["url"]
    headers = {"Content-Length": str(6 * MIB)}
    assert httpx.put(link, content=body(), headers=headers, timeout=300).status_code == 204
    assert (files / name).read_bytes() == b"".join(halves)


def test_build_that_kills_its_nodes_fails_with_the_reason(node, image):
    fatal = {"AENV_FAILPOINT": "build-begun"}
    node.kill()
    node.start(env=fatal)
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(Template.build, Template().from_image(image), "fatal")
        for _ in range(10):
            assert node.process.wait(timeout=300) == -signal.SIGKILL
            node.start(env=fatal, wait=False)
        with pytest.raises(BuildException, match="the node went down 10 times"):
            building.result()
    assert Template.delete("fatal")
    crash(node)


@pytest.mark.full
def test_running_and_waiting_builds_go_on_after_a_stop(new_node, registry, image):
    node = new_node(config="[build]\nmax_concurrent = 1\n")
    template = Template().from_image(image)
    with registry.stalled() as asked:
        begun = [Template.build_in_background(template, it, memory_mb=MEMORY) for it in "ab"]
        assert asked.wait(300)
        node.restart()
        with pytest.raises(BuildException, match="409"):
            Template.build_in_background(template, "b", memory_mb=MEMORY)

    def statuses():
        return {Template.get_build_status(it).status.value for it in begun}

    wait_until(lambda: "building" not in statuses(), "both have ended", 600)
    assert statuses() == {"ready"}
    assert node.cli("journal", "show").stdout.count("build_suspended") == 1


@pytest.mark.parametrize("sizes", [[MEMORY], pytest.param([288, 320], marks=pytest.mark.full)])
def test_create_gets_the_template_that_the_last_node_began_for_it(node, image, sizes):
    template = image
    for size in sizes:
        create = partial(Sandbox.create, template, memory_mb=size, request_timeout=600)
        sandbox = across(node, "build-begun", create)
        assert output(sandbox, "echo $FROM_IMAGE") == "yes"
        info = sandbox.get_info()
        made = [it.memory_mb for it in Template.list_builds(info.name).next_items()]
        assert (info.memory_mb, made.count(size)) == (size, 1)
        template = info.template_id


@pytest.mark.parametrize("failpoint", ["image-fetched", "build-begun"])
def test_cli_makes_a_template_of_a_local_image(node, layout, failpoint):
    pull = partial(node.cli, "pull", f"oci:{layout}", "--name", "local", "--memory", str(MEMORY))
    assert across(node, failpoint, pull).stdout.endswith("Build status: ready\n")
    assert output(Sandbox.create("local"), "echo $FROM_IMAGE") == "yes"
    assert Template.delete("local")


@pytest.mark.parametrize("mishap", [crash, take_over])
def test_cli_pulls_and_pushes(node, registry, image, mishap):
    copy = f"{registry.host}/copy:{mishap.__name__}"
    pull = ["pull", image, "--name", "pulled", "--memory", str(MEMORY)]
    for command in (pull, ["push", "pulled", copy]):
        with ThreadPoolExecutor(1) as pool, registry.stalled() as asked:
            running = pool.submit(node.cli, *command)
            assert asked.wait(300)
            mishap(node)
        running.result()
    assert "FROM_IMAGE=yes" in registry.config(copy)["Env"]
    assert Template.delete("pulled")
