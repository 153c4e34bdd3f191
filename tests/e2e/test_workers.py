"""Several workers that share templates: identical builds, rebuilds, images and sizes on demand."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from e2b import Sandbox, Template, wait_for_port, wait_for_timeout
from e2b.exceptions import BuildException, SandboxException

from harness import wait_until
from harness.images import output
from harness.registry import build_layout
from harness.service import service

SMALL = "[machine]\nvcpu_count = 1\nmem_size_mib = 256\n"
#: A ready command that holds a build in flight for as long as a test needs.
NEVER = "sleep 900"
full = pytest.mark.full


@pytest.fixture(scope="module", params=["node", pytest.param("gateway", marks=full)])
def shared_service(request, tmp_path_factory):
    with service(request.param, tmp_path_factory.mktemp("workers")) as running:
        yield running


@pytest.fixture
def api(shared_service):
    shared_service.api.use()
    yield shared_service.api
    shared_service.empty()


@pytest.fixture
def nodes(shared_service):
    return shared_service.nodes


@pytest.fixture(scope="module")
def image(shared_service, tmp_path_factory, busybox):
    oci = tmp_path_factory.mktemp("oci")
    layout = build_layout(oci, [busybox], env={"FROM_IMAGE": "yes"}, workdir="/tmp")
    return shared_service.registry.push(layout, "tools/small:1")


def names(api):
    return {row["templateID"] for row in api.request("GET", "/templates").json()}


def tags(name):
    return {tag.tag: tag.build_id for tag in Template.get_tags(name)}


def create(template, **options):
    return Sandbox.create(template, timeout=900, request_timeout=600, **options)


def at_once(count, call):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: call(), range(count)))


def on(node):
    """The SDK's options that have a gateway choose this node."""
    return {"api_headers": {"X-Aenv-Node": node.id}} if hasattr(node, "id") else {}


def build_of(sandbox):
    return sandbox.files.read("/.e2b").split("BUILD_ID=")[1].strip()


def test_one_of_several_identical_builds_runs_and_the_others_can_find_it(api, image):
    def start(ready=NEVER):
        try:
            template = Template().from_image(image).set_ready_cmd(ready)
            return Template.build_in_background(template, "task:v1").build_id
        except BuildException as error:
            return str(error)

    answers = at_once(3, start)
    (build,) = (it for it in answers if not it.startswith("409:"))
    assert sum(build in it for it in answers) == 3
    assert tags("task") == {"v1": build}
    assert [it.build_id for it in Template.list_builds("task").next_items()] == [build]
    assert Template.exists("task") and not Template.exists("task:v1")
    with pytest.raises(SandboxException, match="does not exist") as early:
        create(f"task:{build}")
    assert early.value.status_code == 404
    other = start(f"{NEVER}0")
    assert tags("task") == {"v1": other}


def test_failed_build_stays_behind_its_tag_for_those_who_wait(api, image):
    template = Template().from_image(image.replace("small", "none"))
    for _ in range(2):
        with pytest.raises(BuildException, match="tools/none"):
            Template.build(template, "task:v1")
        assert tags("task") == {"v1": Template.list_builds("task").next_items()[0].build_id}
    assert not Template.exists("task:v1")


@full
def test_build_starts_by_its_id_after_a_rebuild_has_moved_its_tag(api, nodes, image):
    template = Template().from_image(image)
    old = Template.build(template, "task:v1", **on(nodes[0])).build_id
    assert build_of(create(f"task:{old}", **on(nodes[0]))) == old
    new = Template.build(template, "task:v1", **on(nodes[-1])).build_id
    assert tags("task") == {"v1": new} and Template.exists(f"task:{old}")
    for node in nodes:
        started = [create(it, **on(node)) for it in (f"task:{old}", old, f"task:{new}", "task:v1")]
        assert [build_of(it) for it in started] == [old, old, new, new]
        api.delete_everything()

    Template.build_in_background(template.set_ready_cmd(NEVER), "task:v1")
    assert tags("task")["v1"] not in (old, new) and build_of(create("task:v1")) == new
    assert api.request("DELETE", f"/templates/aenv/task:{old}").status == 204
    wait_until(lambda: not Template.exists(f"task:{old}"), "every node has dropped it")


@full
def test_retained_build_and_what_was_made_on_demand_go_after_keep_secs(new_node, registry, busybox):
    node = new_node(config=SMALL)
    image = registry.push(build_layout(node.directory / "oci", [busybox]), "tools/kept:1")
    old, new = (Template.build(Template().from_image(image), "task").build_id for _ in range(2))
    create(image).kill()
    node.restart()
    assert Template.exists(f"task:{old}") and len(names(node)) == 3
    node.config += "[build]\nkeep_secs = 1\n"
    node.restart()
    wait_until(lambda: names(node) == {"base", "task"}, "the image's template has gone")
    assert not Template.exists(f"task:{old}") and build_of(create("task")) == new
    node.delete_everything()
    assert Template.delete("task")
    node.assert_no_leaks()


@full
def test_inspects_identical_builds_share_one_result(api, image):
    template = Template().from_image(image).run_cmd("sleep 3")
    builds = at_once(3, lambda: Template.build(template, "inspect-task").build_id)
    assert len({build_of(create(f"inspect-task:{it}")) for it in builds}) == 1
    early = Template.build_in_background(template, "inspect-early")
    assert build_of(create("inspect-early")) == early.build_id


def test_image_that_is_named_in_full_is_made_into_a_template_once(api, nodes, image):
    sandboxes = at_once(3, lambda: create(image))
    (name,) = names(api) - {"base"}
    for node in nodes:
        shared = partial(node.request, "GET", f"/templates/{name}")
        wait_until(lambda shared=shared: shared().status == 200, "it is shared")
    sandboxes += [create(image, **on(node)) for node in nodes]
    assert len({it.get_info().template_id for it in sandboxes}) == 1
    assert {output(it, "echo $FROM_IMAGE $PWD $(id -un)") for it in sandboxes} == {"yes /tmp root"}
    assert api.state(api.cli("start", image, "--detach").stdout.strip()) == "running"
    assert len(Template.list_builds(name).next_items()) == 1


def test_wrong_name_is_a_404_that_leaves_nothing(api, image):
    for name in ("tasc", "task:v2", "python:3.12", "tools/small:1"):
        reply = api.request("POST", "/v2/sandboxes", {"templateID": name})
        assert (reply.status, "without a registry" in reply.json()["message"]) == (404, True), reply
    reply = api.request("POST", "/v2/sandboxes", {"templateID": image.replace("small", "none")})
    assert (reply.status, "tools/none" in reply.json()["message"]) == (404, True), reply
    for options in ({"templateID": image, "what": 1}, {"cpuCount": 33}, {"memoryMB": "1"}):
        reply = api.request("POST", "/v2/sandboxes", {"templateID": "base", **options})
        assert reply.status == 400, reply
    assert api.request("POST", "/v3/templates", {"name": f"_image-a-{0:032}"}).status == 400
    assert names(api) == {"base"}


@full
def test_resized_template_has_run_its_start_command_once_with_its_settings(api, nodes, image):
    start = (
        'mkdir once && echo "$(id -un) $WORD $(nproc)" > once/said && sleep 2 && httpd -f -p 8080'
    )
    template = Template().from_image(image).set_user("app").set_workdir("/app")
    template = template.set_envs({"WORD": "hush"}).set_start_cmd(start, wait_for_port(8080))
    built = Template.build(template, "app", max_cpu_count=2, max_memory_mb=512, **on(nodes[0]))
    settings = "id -un; pwd; env | grep -v '^E2B_' | sort"
    expected = output(create("app"), settings)

    for sandbox in at_once(2, lambda: create("app", cpu_count=2, memory_mb=384, **on(nodes[-1]))):
        assert output(sandbox, "wget -qO- 127.0.0.1:8080/once/said") == "app hush 2"
        assert output(sandbox, settings) == expected and build_of(sandbox) == built.build_id
        assert 256 << 10 < int(output(sandbox, "head -1 /proc/meminfo").split()[1]) < 384 << 10
        assert (sandbox.get_info().cpu_count, sandbox.get_info().memory_mb) == (2, 384)
    (resized,) = names(api) - {"base", "app"}
    assert len(Template.list_builds(resized).next_items()) == 1
    assert "hush" not in nodes[-1].cli("journal", "show").stdout
    assert Template.delete("app")
    wait_until(lambda: names(api) == {"base"}, "the resized one has gone with its source", 120)


@full
def test_base_and_disks_can_be_resized_and_a_running_guest_cannot(api):
    sandbox = create("base", cpu_count=2, allow_internet_access=False)
    assert output(sandbox, "nproc; whoami; echo kept > file") == "2\nuser"
    path = f"/sandboxes/{sandbox.sandbox_id}/snapshots"
    for name, memory in (("running", True), ("disks", False)):
        assert api.request("POST", path, {"name": name, "memory": memory}).status == 201
    with pytest.raises(SandboxException, match="processes would be lost"):
        create("running", cpu_count=1)
    resized = create("disks", cpu_count=1)
    assert output(resized, "nproc; cat file") == "1\nkept"
    assert resized.get_info().allow_internet_access is False

    Template.build(Template().from_template("disks"), "built")
    assert create("built").get_info().allow_internet_access is True


def test_id_is_taken_as_it_was_given_and_mcp_is_accepted(api):
    reply = api.request("POST", "/v2/sandboxes", {"templateID": "base", "mcp": {"exa": {}}})
    path = f"/sandboxes/{reply.json()['sandboxID']}/snapshots"
    snapshot = api.request("POST", path, {"name": "step:v1"}).json()["snapshotID"]
    assert snapshot == "aenv/step:v1"
    assert api.request("GET", f"/snapshots/{snapshot}").status == 200
    assert [api.request("DELETE", f"/templates/{snapshot}").status for _ in range(2)] == [204, 404]
    assert api.request("POST", "/v2/sandboxes", {"templateID": "base", "mcp": "a"}).status == 400


@full
def test_build_that_waits_its_turn_starts_from_the_build_that_it_named(new_node, registry, busybox):
    node = new_node(config=f"{SMALL}[build]\nmax_concurrent = 1\n")
    image = registry.push(build_layout(node.directory / "oci", [busybox]), "tools/pinned:1")
    old = Template.build(Template().from_image(image).run_cmd("echo old >age"), "app").build_id
    Template.build_in_background(Template().from_image(image).run_cmd("echo new >age"), "app")
    Template.build(Template().from_template(f"app:{old}"), "child")
    assert [output(create(name), "cat age") for name in ("app", "child")] == ["new", "old"]


@full
def test_idle_start_command_has_no_token_and_a_daemon_gets_its_time(api, image):
    dockerfile = f"FROM {image}\nARG TOKEN=hush\nCMD sleep 9999\n"
    Template.build(Template().from_dockerfile(dockerfile), "idle")
    sandbox = create("idle")
    assert "hush" not in repr(sandbox.commands.list())
    assert (
        output(sandbox, "grep -c hush /proc/$(pidof sleep)/environ; pidof sleep | wc -w") == "0\n1"
    )

    late = "(sleep 3; touch ~/up) >/dev/null 2>&1 &"
    template = Template().from_image(image).set_start_cmd(late, wait_for_timeout(20_000))
    Template.build(template, "late")
    assert create("late").files.exists("up")


@full
def test_identical_pulls_at_once_both_succeed(api, image):
    pulls = at_once(2, lambda: api.cli("pull", image, "--name", "twice"))
    assert all(it.stdout.endswith("Build status: ready\n") for it in pulls)


def test_domain_leads_to_where_the_client_asked(api):
    sandbox = create("base")
    assert sandbox.sandbox_domain == f"localhost:{api.port}"
    route, remote = f"/sandboxes/{sandbox.sandbox_id}/fork", {"Host": "api.far.test"}
    (slot,) = api.request("POST", route, {"timeout": 900}, headers=remote).json()
    assert slot["sandbox"]["domain"] == "far.test"


def test_size_that_can_never_fit_is_not_worth_waiting_for(api):
    reply = api.request("POST", "/v2/sandboxes", {"templateID": "base", "memoryMB": 900_000})
    assert (reply.status, "memoryMB" in reply.json()["message"]) == (400, True), reply


@full
def test_size_above_the_nodes_own_limit_is_a_400(new_node):
    node = new_node(config=f"{SMALL}[orchestrator]\nmax_memory_mib = 300\n")
    reply = node.request("POST", "/v2/sandboxes", {"templateID": "base", "memoryMB": 512})
    assert (reply.status, "max_memory_mib is 300" in reply.json()["message"]) == (400, True), reply
