"""Metrics, logs and the node's own description."""

import json
import time
from datetime import UTC, datetime, timedelta

import pytest
from e2b import Sandbox
from prometheus_client.parser import text_string_to_metric_families

from harness import wait_until


def test_metrics_are_the_guests_and_outlast_a_pause(node, sandbox):
    info = sandbox.get_info()
    sample = wait_until(sandbox.get_metrics, "there is a sample")[-1]
    assert sample.cpu_count == info.cpu_count
    assert 0 < sample.mem_used < sample.mem_total <= info.memory_mb << 20
    assert sample.mem_total > info.memory_mb << 19
    assert 0 < sample.disk_used < sample.disk_total
    assert abs(sample.timestamp - datetime.now(UTC)) < timedelta(minutes=1)
    assert sandbox.get_metrics(end=info.started_at - timedelta(seconds=2)) == []

    route = f"/sandboxes/metrics?sandbox_ids={sandbox.sandbox_id},{'0' * 32},nonesuch"
    latest = node.request("GET", route).json()["sandboxes"]
    assert {key: row["memTotal"] for key, row in latest.items()} == {
        sandbox.sandbox_id: sample.mem_total
    }
    sandbox.pause()
    assert sample in sandbox.get_metrics()
    assert node.request("GET", route).json() == {"sandboxes": {}}


@pytest.mark.full
def test_a_busy_guest_is_sampled_though_nobody_asks(sandbox):
    sandbox.commands.run("head -c 64M /dev/zero >/dev/shm/held")
    began = time.time()
    sandbox.commands.run("while ((SECONDS < 25)); do :; done", timeout=0)
    sandbox.pause()
    samples = [it for it in sandbox.get_metrics() if it.timestamp.timestamp() > began]
    assert len(samples) >= 2
    assert max(sample.cpu_used_pct for sample in samples) > 25
    assert samples[-1].mem_used > 64 << 20


def test_logs_tell_a_sandboxs_life_also_after_its_end(node, sandbox):
    def messages(query):
        reply = node.request("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs?{query}")
        return [entry["message"] for entry in reply.json()["logs"]]

    sandbox.pause()
    sandbox.kill()
    life = ["Sandbox started", "Sandbox paused", "Sandbox ended: requested"]
    assert messages("level=info") == life
    assert messages("level=info&direction=backward&limit=2") == life[:0:-1]
    assert messages("search=paused") == ["Sandbox paused"]

    route = f"/sandboxes/{sandbox.sandbox_id}/logs"
    logs = node.request("GET", route).json()
    assert [json.loads(row["line"])["message"] for row in logs["logs"]] == messages("")
    paused = next(entry for entry in logs["logEntries"] if entry["message"] == life[1])
    millis = round(datetime.fromisoformat(paused["timestamp"]).timestamp() * 1000)
    assert messages(f"level=info&cursor={millis}") == life[1:]
    assert node.request("GET", f"{route}?start={millis}").json()["logEntries"][-1]["fields"] == {
        "kind": "killed",
        "logger": "lifecycle",
        "reason": "requested",
    }
    assert node.request("GET", f"{route}?start={millis + 3_600_000}").json()["logs"] == []


def test_the_node_describes_itself_and_counts_its_sandboxes(node):
    (before,) = node.request("GET", "/nodes").json()
    running, paused = Sandbox.create(), Sandbox.create()
    paused.pause()
    detail = node.request("GET", f"/nodes/{before['id']}").json()
    assert (detail["status"], detail["sandboxCount"], detail["sandboxPausedCount"]) == (
        "ready",
        1,
        1,
    )
    assert detail["createSuccesses"] == before["createSuccesses"] + 2
    metrics, size = detail["metrics"], running.get_info().memory_mb << 20
    assert metrics["allocatedMemoryBytes"] == metrics["pausedAllocatedMemoryBytes"] == size
    assert 0 < metrics["memoryUsedBytes"] < metrics["memoryTotalBytes"]
    assert 0 < metrics["disks"][0]["usedBytes"] < metrics["disks"][0]["totalBytes"]
    assert node.request("GET", "/nodes/nonesuch").status == 404
    assert node.request("GET", f"/nodes?clusterID={'1' * 32}").json() == []


def test_without_configuration_a_local_client_is_given_names_under_localhost(node, monkeypatch):
    # As with the README's variables, the client's own domain is not the node's.
    monkeypatch.setenv("E2B_DOMAIN", "elsewhere.invalid")
    sandbox = Sandbox.create(timeout=900)
    for it in (sandbox, Sandbox.connect(sandbox.sandbox_id), *sandbox.fork()):
        assert it.get_host(49983) == f"49983-{it.sandbox_id}.localhost:{node.port}"
    for host in (sandbox.get_host(49983), f"49983-{sandbox.sandbox_id}.any.test"):
        assert node.request("GET", "/envs", headers={"Host": host}).status == 401
    remote = {"Host": "api.node.test:8443"}
    detail = node.request("GET", f"/sandboxes/{sandbox.sandbox_id}", headers=remote)
    assert detail.json()["domain"] == "node.test:8443"


def test_prometheus_can_read_what_a_node_did_and_the_log_names_each_sandbox(new_node):
    node = new_node(env={"AENV_LOG_FORMAT": "json"})
    sandbox = Sandbox.create()
    sandbox.pause()
    assert node.request("DELETE", "/sandboxes/not-a-label").status == 404

    text = node.request("GET", "/metrics", headers={"X-API-Key": None}).body.decode()
    samples = [it for family in text_string_to_metric_families(text) for it in family.samples]

    def value(name, **labels):
        (found,) = (it for it in samples if it.name == f"aenv_{name}" and it.labels == labels)
        return found.value

    assert value("operation_duration_seconds_count", operation="pause", outcome="done") == 1
    assert value("stage_duration_seconds_bucket", step="launch", stage="agent", le="+Inf") == 2
    assert value("stage_duration_seconds_sum", step="capture", stage="memory") > 0
    route = {"method": "DELETE", "route": "/sandboxes/{id}", "status": "404"}
    assert value("http_request_duration_seconds_count", **route) == 1
    assert (value("sandboxes", state="active"), value("sandboxes", state="paused")) == (0, 1)
    assert value("pool_misses_total", pool="network") >= 1
    assert value("disk_used_bytes", kind="paused sandboxes") > 0
    assert value("disk_limit_bytes", kind="remote blocks") == 100 << 30
    assert value("journal_commit_duration_seconds_count") <= value("journal_position")
    assert sandbox.sandbox_id not in text and "not-a-label" not in text

    def told():
        lines = map(json.loads, node.log().splitlines())
        return [line["message"] for line in lines if line.get("sandbox") == sandbox.sandbox_id]

    wait_until(lambda: told() == ["started", "paused"], "the log has both")
