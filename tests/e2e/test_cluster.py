"""Three nodes behind two gateways, with etcd and S3."""

import http.client
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from e2b import Sandbox, Template

from harness import Gateway, Scheduler, repository, wait_until
from harness.cluster import KEY_HEADER
from harness.gateway import listing
from harness.images import detail, output, pull, start_cold, tree
from harness.registry import build_layout
from harness.site import site as start_site

ROOM = 3
NO_ROOM = "sandbox_capacity_unavailable"


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    with start_site(tmp_path_factory.mktemp("site"), ROOM) as site:
        yield site


@pytest.fixture
def site(shared_site):
    shared_site.wait_ready()
    shared_site.gateways[0].use()
    yield shared_site
    print(shared_site.log())
    for node in shared_site.cluster.nodes:
        node.cluster_request("PUT", "/draining", {"draining": False})
    for row in shared_site.gateways[1].sandboxes():
        shared_site.gateways[1].request("DELETE", f"/sandboxes/{row['sandboxID']}")


@pytest.fixture(scope="module")
def home(shared_site):
    """A node whose `base` stays in the repository, so that no move from it has to upload that."""
    gateway, node = shared_site.gateways[0], shared_site.cluster.nodes[0]
    gateway.use()
    with create(node.id) as sandbox:
        taken = post(gateway, f"/sandboxes/{sandbox.sandbox_id}/snapshots", {"name": "kept"})
        assert taken.status == 201, taken
    committed(gateway, "kept")
    return node


def create(node=None, **options):
    return Sandbox.create(timeout=900, api_headers={"X-Aenv-Node": node} if node else {}, **options)


def committed(gateway, name):
    wait_until(lambda: detail(gateway, name)["committed"], f"{name} is committed", timeout=600)


def remember(sandbox, word):
    """Keeps `word` in the guest's memory alone."""
    sandbox.commands.run(f"echo {word} >/dev/shm/word")
    return sandbox


def recall(sandbox):
    return sandbox.files.read("/dev/shm/word").strip()


def post(gateway, path, body, key=None):
    return gateway.request("POST", path, body, headers={"Idempotency-Key": key})


@contextmanager
def events(gateway, after=None):
    """Gives an iterator of IDs and events."""
    with closing(http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=120)) as connection:
        headers = {"X-API-Key": gateway.api_key} | ({"Last-Event-ID": after} if after else {})
        connection.request("GET", "/aenv/events", headers=headers)
        lines = (line.decode().strip() for line in connection.getresponse())
        yield ((line[4:], json.loads(next(lines)[6:])) for line in lines if line.startswith("id: "))


def test_the_first_example_runs_through_a_gateway(site):
    example = repository() / "examples/01_pause_and_fork.py"
    subprocess.run([sys.executable, example, f"--forks={ROOM - 1}"], check=True)
    other = site.gateways[1]
    assert other.sandboxes() == []
    wait_until(
        lambda: not any("counter" in row["snapshotID"] for row in other.snapshots()),
        "its snapshot is withdrawn",
    )
    assert len(json.loads(other.cli("node", "ls").stdout)) == 3
    key = {KEY_HEADER: site.cluster.key}
    assert other.request("GET", "/aenv/cluster/status", headers=key).status == 404


@pytest.mark.full
def test_a_spread_forks_children_answer_at_once_through_the_other_gateway(site, home):
    first, second = site.gateways
    parent = remember(create(home.id), "inherited")
    route, body = f"/sandboxes/{parent.sandbox_id}/fork", {"count": 2 * ROOM, "timeout": 900}
    children = [slot["sandbox"]["sandboxID"] for slot in post(first, route, body, "fork").json()]
    owners = [second.owner(child) for child in children]
    assert len(set(owners)) == 3 and owners.count(first.owner(parent.sandbox_id)) == ROOM - 1
    second.use()
    assert [recall(Sandbox.connect(child)) for child in children] == ["inherited"] * len(children)

    again = post(second, route, body, "fork").json()
    assert [slot["sandbox"]["sandboxID"] for slot in again] == children
    assert post(second, route, body).json()["error_code"] == NO_ROOM
    assert len(second.sandboxes()) == 1 + len(children)


@pytest.mark.full
def test_a_key_makes_one_sandbox_through_any_gateway_and_a_burst_overfills_no_node(site):
    def attempt(number, key):
        body = {"templateID": "base", "timeout": 900}
        return post(site.gateways[number % 2], "/v2/sandboxes", body, key)

    with ThreadPoolExecutor(12) as pool:
        same = pool.map(attempt, range(4), ["once"] * 4)
        assert len({reply.json()["sandboxID"] for reply in same}) == 1
        burst = list(pool.map(attempt, range(3 * ROOM + 1), [None] * 12))
    assert sorted(reply.status for reply in burst) == [201] * (3 * ROOM - 1) + [429] * 2
    assert [len(node.sandboxes()) for node in site.cluster.nodes] == [ROOM] * 3
    assert attempt(0, "once").status == 201

    rows = [row for node in site.cluster.nodes for row in node.sandboxes()]
    pages, listed = Sandbox.list(limit=2), []
    while pages.has_next:
        listed += pages.next_items()
    assert sorted(it.sandbox_id for it in listed) == sorted(row["sandboxID"] for row in rows)
    assert listed == sorted(listed, key=lambda it: (it.started_at, it.sandbox_id), reverse=True)


@pytest.mark.full
def test_a_paused_sandbox_leaves_a_full_node_on_connect_and_on_traffic(site, home):
    gateway, home = site.gateways[0], home.id
    connected = remember(create(home), "connected")
    woken = remember(create(home, lifecycle={"on_timeout": "pause", "auto_resume": True}), "woken")
    connected.pause()
    woken.pause()
    # The gateway counts a new sandbox twice for a moment, and could send the last one away.
    for _ in range(ROOM):
        body = {"templateID": "base", "timeout": 900}
        assert site.node(home).request("POST", "/sandboxes", body).status == 201
    wait_until(lambda: gateway.fleet()[home]["running"] == ROOM, "the gateway knows it to be full")

    assert recall(connected.connect()) == "connected"
    assert output(woken, "cat /dev/shm/word") == "woken"
    for sandbox in (connected, woken):
        (holder,) = site.holders(sandbox.sandbox_id)
        assert holder != home


@pytest.mark.full
def test_a_moved_sandbox_keeps_its_snapshots_signed_urls_and_history(site, home):
    first, second = site.gateways
    source, target = home.id, site.cluster.nodes[1].id
    with events(first) as stream:
        sandbox = remember(create(source), "before")
        bookmark = next(at for at, event in stream if event["kind"] == "started")
    snapshot, url = sandbox.create_snapshot(), sandbox.download_url("/dev/shm/word")
    remember(sandbox, "after")
    assert second.cli("node", "move", sandbox.sandbox_id, target).stdout.endswith(f"{target}\n")
    assert site.holders(sandbox.sandbox_id) == [target]
    assert httpx.get(url, timeout=120).text == "after\n"
    second.cli("rewind", sandbox.sandbox_id, snapshot.snapshot_id)
    assert recall(sandbox) == "before"

    sandbox.kill()
    history = second.request("GET", f"/sandboxes/{sandbox.sandbox_id}/events").json()
    assert (history[0]["kind"], history[0]["node"]) == ("create_requested", source)
    assert (history[-1]["kind"], history[-1]["node"]) == ("killed", target)
    logs = second.request("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs?level=info").json()
    assert logs["logs"][0]["message"] == "Sandbox started"
    assert logs["logs"][-1]["message"].startswith("Sandbox ended")

    unread = history[[event["kind"] for event in history].index("started") + 1 :]
    with events(second, bookmark) as stream:
        while unread:
            if (event := next(stream)[1]).get("sandbox") == sandbox.sandbox_id:
                unread.remove(event)


@pytest.mark.full
def test_a_repeated_fork_or_snapshot_gets_its_first_answer_after_a_move_and_a_kill(site, home):
    gateway, sandbox = site.gateways[0], create(home.id)

    def answers():
        bodies = {"fork": {"timeout": 900}, "snapshots": {}}
        route = f"/sandboxes/{sandbox.sandbox_id}"
        replies = [post(gateway, f"{route}/{it}", bodies[it], f"moved-{it}") for it in bodies]
        assert [reply.status for reply in replies] == [201, 201]
        return [reply.json() for reply in replies]

    first = answers()
    gateway.cli("node", "move", sandbox.sandbox_id, site.cluster.nodes[1].id)
    assert answers() == first
    sandbox.kill()
    assert answers() == first
    assert len(gateway.sandboxes()) == 1
    port = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "80"}
    assert "ended as requested" in gateway.request("GET", "/", headers=port).json()["message"]


@pytest.mark.full
def test_a_drain_empties_a_node_loses_nothing_and_can_be_repeated_and_undone(site, home):
    gateway, node = site.gateways[0], home
    sandboxes = [remember(create(node.id), f"word{number}") for number in range(ROOM)]
    sandboxes[0].pause()
    with ThreadPoolExecutor(1) as pool:
        draining = pool.submit(gateway.cli, "node", "drain", node.id)
        while not draining.done():
            ids = [row["sandboxID"] for row in site.gateways[1].sandboxes()]
            assert len(ids) == len(set(ids))
            assert site.gateways[1].state(sandboxes[1].sandbox_id) == "running"
            wait([draining], timeout=0.2)
    assert draining.result().stdout == f"Drained node {node.id}: {ROOM} moved\n"
    assert draining.result().stderr.count("Moved ") == ROOM
    assert (node.sandboxes(), node.vms()) == ([], {})
    assert [gateway.state(it.sandbox_id) for it in sandboxes] == ["paused", "running", "running"]
    assert gateway.cli("node", "drain", node.id).stdout.endswith(": 0 moved\n")
    assert gateway.owner(create(node.id).sandbox_id) != node.id

    node.stop()
    try:
        assert [recall(it.connect()) for it in sandboxes] == ["word0", "word1", "word2"]
    finally:
        node.start()
    gateway.wait_for("draining", node.id)
    gateway.cli("node", "undrain", node.id)
    gateway.wait_for("ready", node.id)
    assert gateway.owner(create(node.id).sandbox_id) == node.id


@pytest.mark.full
def test_a_template_is_built_through_one_gateway_and_starts_on_every_node(site, tmp_path):
    first, second = site.gateways
    recipe = Template(file_context_path=tree(tmp_path, {"note": "copied"})).from_template("base")
    lines = []
    build = Template.build(
        recipe.copy("note", "/note", user="root"), "app", memory_mb=256, on_build_logs=lines.append
    )
    assert any("COPY" in line.message for line in lines)
    committed(second, "app")
    second.use()
    for node in site.cluster.nodes:
        sandbox = create(node.id, template="app")
        assert (second.owner(sandbox.sandbox_id), sandbox.files.read("/note")) == (
            node.id,
            "copied",
        )
    (row,) = (row for row in second.request("GET", "/templates").json() if "app" in row["aliases"])
    assert (row["buildID"], row["spawnCount"]) == (build.build_id, 3)
    assert len(second.request("GET", "/templates/app/builds").json()) == 1
    assert "COPY" in second.cli("template", "watch", "app").stderr

    Template.assign_tags("app", ["v1", "v2"])
    Template.remove_tags("app", "v2")
    assert sorted(tag.tag for tag in Template.get_tags("app")) == ["default", "v1"]

    url = urlsplit(first.request("GET", "/templates/app/files/abc").json()["url"])
    assert url.port == first.port
    upload = f"{url.path}?{url.query}"
    assert second.request("PUT", upload, bytes(1024), headers={"X-API-Key": None}).status == 204
    assert second.request("PUT", upload.replace("/abc", "/abd"), bytes(1024)).status == 401
    assert second.request("GET", "/templates/app/files/abc").json()["present"]

    second.cli("template", "delete", "app")
    assert not Template.exists("app")


@pytest.mark.full
def test_an_imported_image_is_found_by_its_build_and_its_cold_start(site, tmp_path, busybox):
    first, second = site.gateways
    layout = build_layout(tmp_path / "oci", [busybox], env={"PATH": "/bin"})
    first.cli("pull", f"oci:{layout}", "--name", "imported", "--memory", "256")
    assert output(create(template="imported"), "echo built") == "built"
    first.cli("template", "delete", "imported")

    archive = subprocess.run(["tar", "-cC", layout, "."], capture_output=True, check=True).stdout
    node = {"X-Aenv-Node": first.owner(create().sandbox_id)}
    imported = first.request("POST", "/aenv/images/import", archive, headers=node)
    sandbox = start_cold(second, json.loads(imported.body.splitlines()[-1])["image"])
    assert second.owner(sandbox.sandbox_id) == node["X-Aenv-Node"]
    assert pull(first, "Not A Name")["error"]["code"] == 400
    assert json.loads(first.cli("df").stdout)


@pytest.mark.full
def test_a_static_list_needs_no_state_and_a_scheduler_can_run_apart(site, tmp_path):
    cluster, ids = site.cluster, [node.id for node in site.cluster.nodes]
    with ExitStack() as stack:
        gateway = Gateway(tmp_path / "static", cluster.env, *listing(cluster.urls))
        stack.enter_context(gateway).use()
        gateway.wait_for("ready", *ids)
        sandboxes = [remember(create(), f"word{number}") for number in range(3)]
        assert sorted(gateway.owner(it.sandbox_id) for it in sandboxes) == sorted(ids)
        gateway.kill()
        gateway.start()
        assert len(gateway.sandboxes()) == 3
        assert [recall(it) for it in sandboxes] == ["word0", "word1", "word2"]

        first, second = (
            stack.enter_context(Scheduler(tmp_path / name, cluster.env, *listing(cluster.urls)))
            for name in ("scheduler0", "scheduler1")
        )
        assert gateway.stop() == 0
        gateway.args = [f"--scheduler={first.url}", f"--scheduler={second.url}"]
        gateway.start()
        assert recall(sandboxes[0]) == "word0"
        assert first.stop() == 0
        assert recall(remember(create(), "new")) == "new"


@pytest.mark.full
def test_a_stopping_gateway_lets_a_websocket_finish(site, tmp_path):
    sandbox = create()
    sandbox.files.write("server.py", (Path(__file__).parent / "guest_server.py").read_text())
    certificate = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -keyout - -out -"
    identity = subprocess.run(certificate.split(), capture_output=True, check=True).stdout
    sandbox.files.write("identity.pem", identity)
    next(iter(sandbox.commands.run("exec python server.py", background=True, timeout=0)))
    urls, patient = listing(site.cluster.urls), "[gateway]\nshutdown_grace_secs = 600\n"
    with Gateway(tmp_path, site.cluster.env, *urls, config=patient) as gateway:
        with socket.create_connection(("127.0.0.1", gateway.port), timeout=120) as client:
            upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a\r\n"
            host = f"8000-{sandbox.sandbox_id}.localhost"
            client.sendall(f"GET / HTTP/1.1\r\nHost: {host}\r\n{upgrade}\r\n".encode())
            with client.makefile("rb") as replies:
                assert b" 101 " in replies.readline()
                while replies.readline().strip():
                    pass
                gateway.process.terminate()
                wait_until(lambda: not gateway.healthy(), "the gateway has closed its port")
                client.sendall(b"\x81\x82\0\0\0\0hi")
                assert replies.read(4) == b"\x81\x02hi"
        assert gateway.process.wait(timeout=120) == 0
