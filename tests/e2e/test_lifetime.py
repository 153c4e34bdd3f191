"""Deadlines, and lists."""

from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, datetime, timedelta

import pytest
from e2b import Sandbox, SandboxQuery, SandboxState

from harness import wait_until


def state_after_expiry(node, sandbox):
    wait_until(lambda: node.state(sandbox.sandbox_id) != "running", "the sandbox has expired")
    return node.state(sandbox.sandbox_id)


@pytest.mark.parametrize(
    ("lifecycle", "state"),
    [(None, "paused"), ({"on_timeout": "pause"}, "paused"), ({"on_timeout": "kill"}, None)],
)
def test_expiry_pauses_unless_the_sandbox_asked_to_be_killed(node, lifecycle, state):
    asked_at = datetime.now(UTC)
    sandbox = Sandbox.create(timeout=2, lifecycle=lifecycle)
    assert state_after_expiry(node, sandbox) == state
    assert datetime.now(UTC) - asked_at >= timedelta(seconds=2)


def test_a_config_key_makes_killing_the_default(new_node):
    node = new_node(config="[orchestrator]\ndefault_auto_pause = false\n")
    by_default = Sandbox.create(timeout=1)
    by_request = Sandbox.create(timeout=1, lifecycle={"on_timeout": "pause"})
    assert state_after_expiry(node, by_default) is None
    assert state_after_expiry(node, by_request) == "paused"


def test_a_sandbox_paused_by_expiry_resumes_with_its_files(node, sandbox):
    sandbox.files.write("work", "unsaved")
    sandbox.set_timeout(0)
    assert state_after_expiry(node, sandbox) == "paused"
    assert sandbox.connect().files.read("work") == "unsaved"


def test_set_timeout_overwrites_and_connect_only_extends(sandbox):
    original = sandbox.get_info().end_at
    sandbox.connect(timeout=100)
    assert sandbox.get_info().end_at == original
    sandbox.set_timeout(200)
    assert sandbox.get_info().end_at < original
    sandbox.connect(timeout=2000)
    assert sandbox.get_info().end_at > original


def test_a_refresh_only_extends(node, sandbox):
    def refreshed(duration):
        route = f"/sandboxes/{sandbox.sandbox_id}/refreshes"
        assert node.request("POST", route, {"duration": duration}).status == 204
        return sandbox.get_info().end_at

    original = sandbox.get_info().end_at
    assert refreshed(60) == original
    assert refreshed(3600) > original + timedelta(seconds=2000)


def test_retention_counts_from_the_pause_and_can_be_replaced(node):
    def retention():
        (row,) = node.sandboxes()
        expiry = row["expiresAt"] and datetime.fromisoformat(row["expiresAt"])
        return row["pausedRetentionSeconds"], expiry

    body = {"templateID": "base", "pausedRetentionSeconds": 3600}
    sandbox_id = node.request("POST", "/v2/sandboxes", body).json()["sandboxID"]
    assert retention() == (3600, None)
    before = datetime.now(UTC)
    Sandbox.pause(sandbox_id)
    assert before < retention()[1] - timedelta(hours=1) < datetime.now(UTC)
    Sandbox.set_paused_retention(sandbox_id, 7200)
    assert before < retention()[1] - timedelta(hours=2) < datetime.now(UTC)
    Sandbox.set_paused_retention(sandbox_id, None)
    assert retention() == (None, None)


def test_lists_filter_by_state_and_metadata_and_come_in_pages(node):
    awkward = {"k y": "a&b=c%20 é"}
    ids = [Sandbox.create(metadata=metadata).sandbox_id for metadata in (awkward, {"k y": "x"}, {})]
    Sandbox.pause(ids[1])

    def listed(**query):
        return [info.sandbox_id for info in Sandbox.list(SandboxQuery(**query)).next_items()]

    assert listed(metadata=awkward) == [ids[0]]
    assert listed(state=[SandboxState.PAUSED]) == [ids[1]]
    assert listed(state=[SandboxState.RUNNING]) == [ids[2], ids[0]]
    assert Sandbox.get_info(ids[0]).metadata == awkward

    pages = Sandbox.list(limit=2)
    seen = [[info.sandbox_id for info in pages.next_items()] for _ in range(2)]
    assert (seen, pages.has_next) == ([[ids[2], ids[1]], [ids[0]]], False)

    def one_by_one(query):
        found, token = [], ""
        while token is not None:
            page = node.request("GET", f"/v2/sandboxes?limit=1&{query}&nextToken={token}")
            found += [row["sandboxID"] for row in page.json()]
            token = page.headers.get("x-next-token")
        return found

    second = node.request("GET", f"/sandboxes/{ids[1]}").json()
    assert one_by_one(f"startedAfter={second['startedAt']}") == [ids[2], ids[1]]
    assert one_by_one(f"startedAfter={second['startedAt']}&order=asc") == ids[1:]
    assert one_by_one("template=base&state=running&order=asc") == [ids[0], ids[2]]
    # In a cluster, each node's `base` has an ID of its own.
    alike = [it for it in ids if Sandbox.get_info(it).template_id == second["templateID"]]
    assert one_by_one(f"template={second['templateID']}") == alike[::-1]
    assert one_by_one("template=other") == []


def test_the_unversioned_routes_of_e2bs_cli_work_too(node):
    body = {"templateID": "base", "timeout": 300, "secure": True}
    created = node.request("POST", "/sandboxes", body)
    assert created.status == 201
    assert created.headers["x-agentenv-sandbox-id"] == created.json()["sandboxID"]
    route = f"/sandboxes/{created.json()['sandboxID']}"
    assert node.request("POST", f"{route}/connect", {"timeout": 300}).status == 200
    assert node.request("POST", f"{route}/pause").status == 204
    resumed = node.request("POST", f"{route}/connect", {"timeout": 300})
    assert (resumed.status, resumed.json()) == (201, created.json())
    assert node.request("DELETE", route).status == 204


@pytest.mark.parametrize(("given", "status"), [({}, 401), ({"secure": False}, 200)])
def test_only_an_explicit_false_leaves_the_agent_open(node, given, status):
    body = {"templateID": "base", "timeout": 300, **given}
    created = node.request("POST", "/sandboxes", body).json()
    agent = {"E2b-Sandbox-Id": created["sandboxID"], "E2b-Sandbox-Port": "49983"}
    assert node.request("GET", "/envs", headers=agent).status == status
    token = {"X-Access-Token": created.get("envdAccessToken")}
    assert node.request("GET", "/envs", headers=agent | token).status == 200


def test_the_nodes_default_retention_is_for_sandboxes_that_name_none(new_node):
    node = new_node(config="orchestrator.default_paused_retention_secs = 7200\n")
    for given, expected in [({}, 7200), ({"pausedRetentionSeconds": 90_000}, 90_000)]:
        created = node.request("POST", "/v2/sandboxes", {"templateID": "base", **given}).json()
        Sandbox.pause(created["sandboxID"])
        paused = node.request("GET", f"/sandboxes/{created['sandboxID']}").json()
        assert paused["pausedRetentionSeconds"] == expected and paused["expiresAt"]


def test_a_start_on_a_full_node_waits_for_room_unless_its_client_cannot(new_node):
    node = new_node(config="orchestrator.max_sandboxes = 1\n")
    first, body = Sandbox.create(timeout=900), {"templateID": "base", "timeout": 900}
    hurried = node.request("POST", "/v2/sandboxes", body, headers={"X-Aenv-No-Wait": "1"})
    assert hurried.status == 429
    with pytest.raises(TimeoutError):
        node.request("POST", "/v2/sandboxes", body, timeout=1)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(Sandbox.create, timeout=900)
        assert wait([waiting], timeout=1).not_done
        assert "aenv_admission_refusals_total 1\n" in node.request("GET", "/metrics").body.decode()
        node.take_over()
        assert wait([waiting], timeout=1).not_done
        node.kill()
        node.start()
        first.kill()
        second = waiting.result()
    assert [it["sandboxID"] for it in node.sandboxes()] == [second.sandbox_id]


def test_a_resume_by_traffic_on_a_full_node_waits_for_room_unless_its_client_cannot(new_node):
    node = new_node(config="orchestrator.max_sandboxes = 1\n")
    sleeper = Sandbox.create(timeout=900, lifecycle={"on_timeout": "pause", "auto_resume": True})
    sleeper.pause()
    other = Sandbox.create(timeout=900)
    route = {"E2b-Sandbox-Id": sleeper.sandbox_id, "E2b-Sandbox-Port": "8080"}
    with pytest.raises(TimeoutError):
        node.request("GET", "/", headers=route, timeout=1)
    other.pause()
    # That request has left the queue, so the room is still there.
    other.connect()
    assert node.state(sleeper.sandbox_id) == "paused"

    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(sleeper.commands.run, "echo up") for _ in range(3)]
        assert not wait(waiting, timeout=1).done
        assert node.request("GET", "/", headers=route | {"X-Aenv-No-Wait": "1"}).status == 429
        node.take_over()
        assert not wait(waiting, timeout=1).done
        other.kill()
        assert [it.result().stdout for it in waiting] == ["up\n"] * 3
    events = node.request("GET", f"/sandboxes/{sleeper.sandbox_id}/events").json()
    assert [it["kind"] for it in events].count("resume_requested") == 1
