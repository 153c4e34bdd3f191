"""Sandboxes move between real nodes, and have exactly one owner whatever fails on the way."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from e2b import Sandbox

from harness import Cluster, wait_until
from harness.certificates import issue
from harness.failpoints import unanswered
from harness.images import output, start_cold, tree
from harness.registry import Registry, build_layout
from harness.witness import LIFETIME, Witness, make_template

CONFIG = "[orchestrator]\nmax_sandboxes = 4\n"
NO_ROOM = "sandbox_capacity_unavailable"
slow = pytest.mark.full


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), 2, CONFIG, "directory") as cluster:
        yield cluster


@pytest.fixture
def cluster(pair):
    """Two nodes, with the SDK pointed at the first. Every test is also one for leaks."""
    pair.nodes[0].use()
    yield pair
    print(pair.log())
    for node in pair.nodes:
        if not node.running():
            node.start()
    wait_until(lambda: not parcels(pair), "no parcel is left in the repository", 120)
    for node in pair.nodes:
        node.delete_everything()
    for node in pair.nodes:
        node.assert_no_leaks()
        node.cli("journal", "verify")


@pytest.fixture
def witness(cluster):
    make_template(cluster.nodes[0])
    witness = Witness.create(cluster.nodes[0])
    witness.write()
    return witness


def parcels(cluster):
    return list(cluster.store.glob("snapshots/move-*/snapshot.json"))


def address(node):
    return {"node": node.id, "url": node.url}


def move(sandbox_id, source, to):
    to = to if isinstance(to, dict) else address(to)
    return source.cluster_request("POST", f"/sandboxes/{sandbox_id}/move", {"to": to})


def moved(sandbox_id, source, target):
    reply = move(sandbox_id, source, target)
    assert reply.status == 204, reply
    target.use()


def spread(parent, source, count, shares, key=None, timeout=LIFETIME):
    body = {
        "request": {"count": count, "timeout": timeout},
        "allowPaused": False,
        "shares": [{"to": to, "count": n} for to, n in shares],
    }
    headers = {"Idempotency-Key": key}
    return source.cluster_request("POST", f"/sandboxes/{parent}/fork", body, headers=headers)


def where(sandbox_id, node):
    with node.inside():
        return node.cluster_request("GET", f"/sandboxes/{sandbox_id}").json()


def detail(sandbox_id, node):
    """Without its domain, which has the port of the node that is asked."""
    return node.request("GET", f"/sandboxes/{sandbox_id}").json() | {"domain": None}


def events(sandbox_id, node):
    with node.inside():
        return node.request("GET", f"/sandboxes/{sandbox_id}/events").json()


def kinds(sandbox_id, node):
    return [event["kind"] for event in events(sandbox_id, node)]


def copies(sandbox_id, cluster):
    return sum(list(node.vms().values()).count(sandbox_id) for node in cluster.nodes)


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def arm(node, failpoint):
    node.kill()
    node.start(env={"AENV_FAILPOINT": failpoint})


def died(node):
    assert node.process.wait(timeout=300) == -signal.SIGKILL


def test_running_sandbox_moves_there_and_back_with_its_processes_and_all_it_has(cluster):
    first, second = cluster.nodes
    network = {"deny_out": ["192.0.2.0/24"], "allow_public_traffic": False}
    sandbox = Sandbox.create(
        timeout=900, envs={"TOKEN": "hush-hush"}, metadata={"run": "7"}, network=network
    )
    name = sandbox.sandbox_id
    sandbox.commands.run("exec sleep 9999", background=True, timeout=0).disconnect()
    probe = "pgrep sleep; echo $TOKEN; cat /dev/shm/memory disk"
    output(sandbox, "echo 1 | tee /dev/shm/memory disk")
    seen, before = output(sandbox, probe), detail(name, first)

    for epoch, (source, target) in enumerate([(first, second), (second, first)], 1):
        moved(name, source, target)
        assert (where(name, source), source.state(name)) == ({"is": "absent"}, None)
        assert (where(name, target)["epoch"], target.state(name)) == (epoch, "running")
        after = detail(name, target)
        assert 0 <= seconds(after["endAt"]) - seconds(before["endAt"]) < 120
        assert {**after, "endAt": None} == {**before, "endAt": None}
        there = Sandbox.connect(name, timeout=1)
        assert there.traffic_access_token == sandbox.traffic_access_token
        assert output(there, probe) == seen
        output(there, f"echo {epoch} | tee -a /dev/shm/memory disk")
        seen = output(there, probe)
        assert (copies(name, cluster), target.snapshots()) == (1, [])
        source.assert_no_leaks()
        assert "hush-hush" not in target.cli("journal", "show", "--output", "json").stdout
    assert "moved" in second.cli("journal", "tree", "--sandbox", name).stdout


@slow
def test_paused_sandbox_stays_paused_and_can_be_rewound_to_its_own_snapshot(cluster, witness):
    (first, second), name = cluster.nodes, witness.sandbox_id
    snapshot = Sandbox.connect(name).create_snapshot().snapshot_id
    then = witness.copy(name)
    witness.write()
    kept = {"pausedRetentionSeconds": 7200}
    assert first.request("PUT", f"/sandboxes/{name}/paused-retention", kept).status == 204
    Sandbox.pause(name)
    before = detail(name, first)
    moved(name, first, second)
    assert (detail(name, second), copies(name, cluster)) == (before, 0)

    witness.node = then.node = second
    Sandbox.connect(name)
    witness.check()
    rewind = second.request("POST", f"/aenv/sandboxes/{name}/rewind", {"snapshotID": snapshot})
    assert rewind.status == 204, rewind
    then.check()


@slow
def test_drives_move_and_a_pause_without_memory_boots_there(cluster, busybox, tmp_path):
    first, second = cluster.nodes
    with first.inside(), Registry(tmp_path / "registry") as registry:
        image = registry.push(build_layout(tmp_path / "root", [busybox]), "root:1")
        data = build_layout(tmp_path / "drive", [tree(tmp_path / "data", {"a": "given"})])
        data = {"image": registry.push(data, "data:1")}
        drive = {"driveID": "w", "source": data, "mountPath": "/work", "readOnly": False}
        sandbox = start_cold(first, image, attachedDrives=[drive])
    name = sandbox.sandbox_id
    output(sandbox, "echo written > /work/b", user="root")
    moved(name, first, second)
    assert output(Sandbox.connect(name), "cat /work/b") == "written"
    assert second.request("POST", f"/sandboxes/{name}/pause", {"memory": False}).status == 204
    moved(name, second, first)
    assert detail(name, first)["pauseMode"] == "filesystem"
    assert output(Sandbox.connect(name), "cat /work/a /work/b") == "givenwritten"


@slow
def test_requests_that_meet_a_move_are_served_or_told_that_it_is_not_here(cluster, witness):
    first, second = cluster.nodes
    with ThreadPoolExecutor(2) as pool:
        moving = [pool.submit(move, witness.sandbox_id, first, second) for _ in range(2)]
        # One that is in the guest as it stops gets no answer.
        while b"not found" not in (reply := witness.call("GET", "/")).body:
            assert reply.status in (200, 502), reply
        assert where(witness.sandbox_id, first)["is"] != "here", reply
        witness.node = second
        witness.check()
        assert [it.result().status for it in moving] == [204, 204]
    assert kinds(witness.sandbox_id, first).count("move_requested") == 1


@slow
def test_target_that_will_not_do_refuses_before_the_sandbox_is_disturbed(cluster, tmp_path):
    first, second = cluster.nodes
    name = Sandbox.create(timeout=LIFETIME).sandbox_id

    def refused(to, status, words):
        reply = move(name, first, to)
        assert (reply.status, words in reply.json()["message"]) == (status, True), reply

    refused(address(first), 400, "is this one")
    refused({"node": second.id, "url": f"{second.url}/path"}, 400, "URL")
    refused({"node": "another", "url": second.url}, 409, f"this is node {second.id}")
    assert move("0" * 32, first, second).status == 404
    second.cluster_request("PUT", "/draining", {"draining": True})
    refused(second, 503, "draining")
    second.cluster_request("PUT", "/draining", {"draining": False})
    for env, words in [
        ({"AENV_SANDBOX_ACCESS_TOKEN_HASH_SEED": "another-seed-altogether"}, "tokens"),
        ({"AENV_SNAPSHOT_STORE": str(tmp_path / "other")}, "share a repository"),
        ({"AENV_CLUSTER_KEY": "k" * 32}, "key is wrong"),
    ]:
        second.kill()
        second.start(env=env)
        refused(second, 409, words)
    second.vanish()
    refused(second, 502, "does not answer")
    assert set(kinds(name, first)[2:]) == {"move_requested", "move_failed"}

    first.kill()
    process = first.spawn(env={"AENV_SANDBOX_ACCESS_TOKEN_HASH_SEED": "another-seed-altogether"})
    assert process.wait(timeout=60) != 0
    assert "secrets/token-seed" in first.log()[-1000:]


@slow
def test_move_over_https_needs_the_targets_authority(cluster, tmp_path):
    first, second = cluster.nodes
    name, tls = Sandbox.create(timeout=LIFETIME).sandbox_id, issue(tmp_path, second.address)
    second.kill()
    files = {"CERT": "server.crt", "KEY": "server.key"}
    second.start(env={f"AENV_SANDBOX_PROXY_TLS_{k}_PATH": str(tls / v) for k, v in files.items()})
    to = {"node": second.id, "url": second.url.replace("http:", "https:")}
    assert move(name, first, to).status == 502
    first.kill()
    first.start(env={"AENV_CLUSTER_CA_FILE": str(tls / "ca.crt")})
    assert (move(name, first, to).status, second.state(name)) == (204, "running")


@slow
def test_fork_spreads_from_one_capture_and_each_slot_is_a_sandbox_or_an_error(cluster, witness):
    (first, second), parent = cluster.nodes, witness.sandbox_id
    shares = [(address(second), 5), ({"node": "another", "url": second.url}, 1)]
    assert spread(parent, first, 5, shares).status == 400
    assert spread(parent, first, 10, shares).json()["error_code"] == NO_ROOM
    reply = spread(parent, first, 7, shares, "spread", 600)
    answered = time.time()
    assert reply.status == 201, reply
    slots = reply.json()
    errors = [slot["error"].get("error_code") for slot in slots if "error" in slot]
    assert errors == [NO_ROOM, "sandbox_no_compatible_node"]
    children = [witness.copy(slot["sandbox"]["sandboxID"]) for slot in slots if "sandbox" in slot]
    for child in children[1:]:
        child.node = second
    for child in children:
        assert 540 < seconds(detail(child.sandbox_id, child.node)["endAt"]) - answered <= 600
        child.write()
    for each in [witness, *children]:
        each.check()
    assert (len(first.vms()), len(second.vms()), kinds(parent, first).count("forked")) == (2, 4, 1)
    states = [name for name in second.layers() - second.base_layers if name.endswith(".vmstate")]
    images = [events(child.sandbox_id, second)[0]["image"] for child in children[1:]]
    assert (len(states), len({str(image["memory"]["layers"]) for image in images})) == (4, 1)

    body, key = {"count": 7, "timeout": 600}, {"Idempotency-Key": "spread"}
    assert first.request("POST", f"/sandboxes/{parent}/fork", body, headers=key).json() == slots


@slow
def test_fork_that_a_crash_cuts_short_is_finished_and_its_key_gives_the_same_children(
    cluster, witness
):
    first, second = cluster.nodes
    for step in ["move-requested", "move-packed", "move-released", "move-answered"]:

        def fork(key=step):
            return spread(witness.sandbox_id, first, 3, [(address(second), 2)], key)

        arm(first, step)
        unanswered(first, fork)
        first.start()
        children = [witness.copy(slot["sandbox"]["sandboxID"]) for slot in fork().json()]
        children[1].node = children[2].node = second
        assert (len(first.sandboxes()), len(second.sandboxes())) == (2, 2), step
        for child in children:
            child.check()
            assert child.node.request("DELETE", f"/sandboxes/{child.sandbox_id}").status == 204
        wait_until(lambda: not parcels(cluster), "the parcel is gone")


@slow
def test_source_that_is_killed_at_any_step_finishes_the_move(cluster, witness):
    (source, target), name = cluster.nodes, witness.sandbox_id
    steps = ["requested", "ahead", "held", "packed", "offered", "released", "answered", "discarded"]
    for epoch, step in enumerate(steps, 1):
        arm(source, f"move-{step}")
        unanswered(source, lambda: move(name, source, target))  # noqa: B023
        assert copies(name, cluster) <= 1
        source.start()
        wait_until(lambda: where(name, source)["is"] == "absent", f"moved after {step}", 120)  # noqa: B023
        witness.node = target
        witness.write()
        witness.check()
        assert (where(name, target)["epoch"], copies(name, cluster)) == (epoch, 1)
        wait_until(lambda: not parcels(cluster), "the parcel is gone")
        source, target = target, source


@slow
def test_target_that_is_killed_takes_the_sandbox_once_or_leaves_it_running(cluster, witness):
    (source, target), name = cluster.nodes, witness.sandbox_id
    answers = []
    for step in ["arrival-offered", "arrival-prepared"]:
        arm(target, step)
        unanswered(target, lambda: answers.append(move(name, source, target).status))
        assert answers.pop() == 502
        target.start()
        witness.write()
        witness.check()
        assert where(name, target) == {"is": "absent"}

    for step in ["arrival-delivered", "incoming-placed", "arrival-journalled", "launch-spawned"]:
        arm(target, step)
        with ThreadPoolExecutor(1) as pool:
            moving = pool.submit(move, name, source, target)
            died(target)
            assert where(name, source)["is"] != "here"
            target.start()
            assert moving.result().status in (204, 504)
        wait_until(lambda: where(name, source)["is"] == "absent", f"moved after {step}", 120)  # noqa: B023
        witness.node = target
        witness.write()
        witness.check()
        assert copies(name, cluster) == 1
        source, target = target, source


@slow
def test_target_that_is_cut_off_fails_the_move_or_gets_the_sandbox_later(cluster, witness):
    (source, target), name = cluster.nodes, witness.sandbox_id
    with cluster.partitioned(target):
        assert move(name, source, target).status == 502
        witness.check()

    arm(source, "move-released")
    unanswered(source, lambda: move(name, source, target))
    with cluster.partitioned(target):
        source.start()
        assert move(name, source, target).status == 504
        assert where(name, source) == {"is": "leaving", "epoch": 1, "to": address(target)}
        assert source.request("POST", f"/sandboxes/{name}/connect", {}).status == 404
        assert copies(name, cluster) == 0
    wait_until(lambda: where(name, source)["is"] == "absent", "the sandbox is delivered", 120)
    witness.node = target
    witness.check()


@slow
def test_source_that_returns_late_revives_nothing(cluster, witness):
    (source, target), name = cluster.nodes, witness.sandbox_id
    arm(source, "move-answered")
    unanswered(source, lambda: move(name, source, target))
    with cluster.partitioned(source):
        with source.inside():
            source.start()
        witness.node = target
        witness.write()
        witness.check()
        assert (where(name, source)["is"], copies(name, cluster)) == ("leaving", 1)
        assert target.request("DELETE", f"/sandboxes/{name}").status == 204
        target.restart()
    wait_until(lambda: where(name, source)["is"] == "absent", "the delivery is confirmed", 120)
    assert (kinds(name, target).count("moved_in"), kinds(name, target)[-1]) == (1, "killed")
    assert copies(name, cluster) == 0


@slow
def test_node_that_is_stopped_in_mid_move_keeps_the_sandbox(cluster, witness):
    (source, target), name = cluster.nodes, witness.sandbox_id
    arm(source, "move-held")
    unanswered(source, lambda: move(name, source, target))
    target.process.send_signal(signal.SIGSTOP)
    try:
        source.start()
        assert source.stop() == 0
    finally:
        target.process.send_signal(signal.SIGCONT)
    source.start()
    assert where(name, target) == {"is": "absent"}
    Sandbox.connect(name)
    witness.check()
