"""What a node does as one of a cluster: its key, feed, claims and limits, and shared templates."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from e2b import Sandbox

from harness import Cluster, wait_until
from harness.cluster import KEY_HEADER

NO_ROOM = "sandbox_capacity_unavailable"
BASE = {"templateID": "base", "timeout": 900}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    config = "[orchestrator]\nmax_sandboxes = 2\nstart_wait_secs = 0\n"
    with Cluster(tmp_path_factory.mktemp("cluster"), 1, config, "directory") as cluster:
        yield cluster


@pytest.fixture
def member(cluster):
    node = cluster.nodes[0]
    node.use()
    yield node
    node.cluster_request("PUT", "/draining", {"draining": False})
    node.delete_everything()


@contextmanager
def feed(node, after=None):
    """Gives a function that reads up to the first line with something in a field."""
    query = f"?journal={after['journal']}&after={after['position']}" if after else ""
    with closing(http.client.HTTPConnection(node.address, node.port, timeout=120)) as connection:
        key = {KEY_HEADER: node.env["AENV_CLUSTER_KEY"]}
        connection.request("GET", f"/aenv/cluster/feed{query}", headers=key)
        lines = map(json.loads, connection.getresponse())
        yield lambda field="journal": next((line for line in lines if line[field]), None)


def create(node, key=None, **options):
    return node.request("POST", "/v2/sandboxes", BASE | options, headers={"Idempotency-Key": key})


def assert_no_room(reply, status=429):
    assert (reply.status, reply.json()["error_code"]) == (status, NO_ROOM)
    assert reply.headers["Retry-After"] == "1"
    assert status != 429 or "maximum number of concurrent" in reply.json()["message"]


def test_cluster_routes_take_the_cluster_key_alone_and_no_guest_sees_it(member, cluster):
    for key in (None, "x" * 43, cluster.api_key):
        headers = {KEY_HEADER: key, "X-API-Key": cluster.api_key}
        assert member.cluster_request("GET", "/status", headers=headers).status == 401
    assert member.request("GET", "/v2/sandboxes", headers={"X-API-Key": cluster.key}).status == 401

    sandbox = Sandbox.create(timeout=900)
    echo = (
        "perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalPort => 8080, Listen => 1);"
        'while ($c = $s->accept) { local $/ = "\\r\\n\\r\\n"; $h = <$c>;'
        'print $c "HTTP/1.0 200 OK\\r\\n\\r\\n$h"; close $c }\''
    )
    sandbox.commands.run(echo, background=True, timeout=0).disconnect()
    route = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8080", "X-Seen": "yes"}

    def echoed():
        reply = member.cluster_request("GET", "/status", headers=route)
        return reply.status == 200 and reply.body.decode()

    head = wait_until(echoed, "the guest answers")
    assert "x-seen" in head.lower() and cluster.key not in head


def test_feed_lists_everything_and_then_goes_on_from_a_position(member):
    with feed(member) as read:
        first = read()
        status, (base,) = first["status"], first["templates"]
        assert first["reset"] and first["added"] == []
        assert (status["node"], status["ready"]) == (member.id, True) and status["repository"]
        assert base["name"] == "base:default" and base["platform"] in status["platforms"]
        assert status["capacity"]["sandboxes"] == 2

        owned = {"id": create(member).json()["sandboxID"], "epoch": 0}
        line = read("added")
        assert line["added"] == [owned]
        assert line["status"]["load"] == {"sandboxes": 1, "memoryMib": base["memoryMib"]}

    member.delete_everything()
    with feed(member, first) as read:
        line = read()
        assert (line["reset"], line["added"], line["removed"]) == (False, [], [owned])
        assert line["status"] == status
        assert read()["status"] is None
    with feed(member, first | {"journal": "another"}) as read:
        assert read()["reset"]


def test_burst_fills_a_node_exactly_and_what_it_refused_can_be_asked_again(member):
    keys = [f"burst-{number}" for number in range(12)]
    options = {"autoResume": {"enabled": True}}
    with ThreadPoolExecutor(len(keys)) as pool:
        replies = list(pool.map(lambda key: create(member, key, **options), keys))
    by_key = dict(zip(keys, replies, strict=True))
    made = {key: reply.json() for key, reply in by_key.items() if reply.status == 201}
    refused = sorted(set(keys) - set(made))
    assert len(made) == len(member.sandboxes()) == len(member.vms()) == 2
    for key in refused:
        assert_no_room(by_key[key])
    key, first = made.popitem()
    path = f"/sandboxes/{first['sandboxID']}"
    assert create(member, key, **options).json() == first
    assert_no_room(member.request("POST", f"{path}/fork", {}))
    assert_no_room(member.request("POST", "/sandboxes-cold", {"image": "localhost:1/none"}))

    def holder(key, node, **more):
        claim = {"key": key, "node": node, **more}
        return member.cluster_request("POST", "/claims", claim).json()["node"]

    assert holder(key, "other", replaces=member.id) == member.id
    assert [holder("new", "a"), holder("new", "b"), holder("new", "b", replaces="a")] == list("aab")
    assert member.cluster_request("POST", "/claims", {"key": "k" * 256, "node": "a"}).status == 400

    assert member.request("POST", f"{path}/pause").status == 204
    assert create(member, refused[0], **options).status == 201
    assert_no_room(member.request("POST", f"{path}/connect", {}))
    route = {"E2b-Sandbox-Id": first["sandboxID"], "E2b-Sandbox-Port": "8080"}
    assert_no_room(member.request("GET", "/", headers=route))
    assert member.state(first["sandboxID"]) == "paused"


def test_draining_outlasts_a_takeover_that_an_open_feed_does_not_hold_up(member):
    sandbox = Sandbox.create(timeout=900)
    assert member.cluster_request("PUT", "/draining", {"draining": True}).status == 204
    assert_no_room(create(member), 503)
    with feed(member) as read:
        assert read()["status"]["draining"]
        old, member.process = member.process, member.spawn("--takeover")
        assert old.wait(timeout=120) == 0
        assert read("reset") is None
    assert member.cluster_request("GET", "/status").json()["draining"]
    assert_no_room(create(member), 503)
    sandbox.pause()
    assert member.cluster_request("PUT", "/draining", {"draining": False}).status == 204
    assert sandbox.connect().commands.run("echo back").stdout == "back\n"


@pytest.mark.full
def test_templates_of_a_dead_node_are_listed_on_another_also_while_s3_is_away(tmp_path):
    with Cluster(tmp_path, 2) as cluster:
        first, second = cluster.nodes

        def snapshots(node):
            return sorted(row["snapshotID"] for row in node.snapshots())

        def get(path):
            reply = second.request("GET", path)
            assert reply.status == 200, reply
            return reply.json()

        first.use()
        sandbox = Sandbox.create(timeout=900)
        names = ["app:v1", "app:v2", "used", None]
        made = sorted(sandbox.create_snapshot(name=name).snapshot_id for name in names)
        assert snapshots(second) == made
        assert second.layers() == second.base_layers
        assert get("/snapshots/used")["committed"]
        assert first.request("DELETE", "/templates/used").status == 204
        made.remove("aenv/used:default")
        assert snapshots(second) == made
        first.vanish()

        rows = {row["templateID"]: row for row in get("/v2/templates")}
        assert sorted(rows) == ["app", "base"]
        assert all(rows["app"][size] == rows["base"][size] for size in ("memoryMB", "diskSizeMB"))
        assert get("/templates/aliases/app")["templateID"] == "app"
        assert [row["tag"] for row in get("/templates/app/tags")] == ["v1", "v2"]
        assert len(get(f"/snapshots?sandboxID={sandbox.sandbox_id}")) == 3

        assert second.request("DELETE", "/templates/app").status == 204
        (unnamed,) = snapshots(second)
        first.start()
        assert snapshots(first) == [unnamed]
        cluster.s3.stop()
        assert snapshots(second) == [unnamed]
        assert [row["templateID"] for row in get("/templates")] == ["base"]


def test_node_that_refused_a_key_serves_it_only_under_a_new_claim(member):
    def claimed(claim):
        headers = {"Idempotency-Key": "twice", "X-Aenv-Claim": f"{member.id}#{claim}"}
        return member.request("POST", "/v2/sandboxes", BASE, headers=headers)

    assert [create(member).status for _ in range(2)] == [201, 201]
    assert_no_room(claimed("first"))
    member.delete_everything()
    # The gateway that was refused may have started the sandbox on another node by now.
    assert claimed("first").json()["error_code"] == "claim_spent"
    member.kill()
    member.start()
    assert claimed("first").json()["error_code"] == "claim_spent"
    with ThreadPoolExecutor(3) as pool:
        made = {reply.json()["sandboxID"] for reply in pool.map(claimed, ["second"] * 3)}
    assert made == {row["sandboxID"] for row in member.sandboxes()} and len(made) == 1
