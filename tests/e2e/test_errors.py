"""A refused request gets the status and body of E2B's contract, and changes nothing."""

from contextlib import closing

import pytest
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
)

from harness import Node, wait_until

UNKNOWN = "0123456789abcdef0123456789abcdef"
BASE = {"templateID": "base"}

#: Every route that names a sandbox, with a body that it accepts.
SANDBOX_ROUTES = [
    ("GET", "/sandboxes/{id}", None),
    ("DELETE", "/sandboxes/{id}", None),
    ("POST", "/sandboxes/{id}/connect", {"timeout": 60}),
    ("POST", "/v2/sandboxes/{id}/connect", {}),
    ("POST", "/sandboxes/{id}/timeout", {"timeout": 60}),
    ("POST", "/sandboxes/{id}/pause", {}),
    ("POST", "/sandboxes/{id}/fork", {}),
    ("POST", "/sandboxes/{id}/snapshots", {}),
    ("POST", "/sandboxes/{id}/refreshes", {}),
    ("PUT", "/sandboxes/{id}/paused-retention", {"pausedRetentionSeconds": None}),
    ("GET", "/sandboxes/{id}/metrics", None),
    ("GET", "/sandboxes/{id}/logs", None),
    ("GET", "/v2/sandboxes/{id}/logs", None),
    ("POST", "/aenv/sandboxes/{id}/fork", {}),
    ("POST", "/aenv/sandboxes/{id}/rewind", {"snapshotID": "base"}),
]
OTHER_ROUTES = [
    ("POST", "/sandboxes", BASE),
    ("POST", "/v2/sandboxes", BASE),
    ("GET", "/v2/sandboxes", None),
    ("GET", "/snapshots", None),
    ("GET", "/nodes", None),
    ("GET", f"/sandboxes/metrics?sandbox_ids={UNKNOWN}", None),
    ("DELETE", "/templates/base", None),
]


@pytest.fixture
def refused(node, sandbox):
    """Sends a request, with `{id}` for the sandbox's ID, and returns the error's message."""

    def observe():
        return node.sandboxes(), node.snapshots(), node.vms().get(vmm)

    def send(status, method, path, body=None, **options):
        before = observe()
        reply = node.request(method, path.replace("{id}", sandbox.sandbox_id), body, **options)
        assert reply.status == status, (method, path, body, reply.body)
        assert reply.headers.get_content_type() == "application/json"
        assert reply.json()["code"] == status
        assert observe() == before
        assert reply.json()["message"]
        return reply.json()["message"]

    vmm = node.vm_pid(sandbox.sandbox_id)
    return send


def test_a_wrong_or_missing_key_is_401_on_every_route(node, refused):
    for key in (None, "", "e2b_wrong", node.api_key[:-1], node.api_key + "0"):
        for route in SANDBOX_ROUTES + OTHER_ROUTES:
            refused(401, *route, headers={"X-API-Key": key})
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_wrong")


def test_malformed_json_is_400_on_every_route(refused):
    for method, path, _ in SANDBOX_ROUTES + OTHER_ROUTES:
        if method in ("POST", "PUT"):
            for body in (b'{"timeout":', b"\xff\xfe", b'"text"', b"[" * 10_000):
                refused(400, method, path, body)


def test_an_unknown_sandbox_is_404_on_every_route(refused):
    for unknown in (UNKNOWN, "not-an-id", "%2e%2e%2f"):
        for method, path, body in SANDBOX_ROUTES:
            refused(404, method, path.replace("{id}", unknown), body)
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect(UNKNOWN)
    assert not Sandbox.kill(UNKNOWN)


def test_an_unknown_template_is_404(refused):
    for name in ("nonesuch", "base:nonesuch", UNKNOWN):
        assert name in refused(404, "POST", "/v2/sandboxes", {"templateID": name})
    refused(404, "DELETE", "/templates/nonesuch")
    refused(404, "POST", "/aenv/sandboxes/{id}/rewind", {"snapshotID": "nonesuch"})
    with pytest.raises(SandboxException, match="404"):
        Sandbox.create("nonesuch")


def test_an_unknown_route_or_method_has_the_error_body_too(refused):
    refused(404, "GET", "/nonesuch")
    refused(405, "PUT", "/v2/sandboxes")


def test_a_value_out_of_range_is_400(refused):
    for body in ({}, {**BASE, "metadata": {"k": 1}}, {**BASE, "envVars": {"A=B": "c"}}):
        refused(400, "POST", "/v2/sandboxes", body)
    for timeout in (0, -1, 2**62, "soon"):
        refused(400, "POST", "/v2/sandboxes", {**BASE, "timeout": timeout})
    for count in (0, -1, 101):
        assert "count" in refused(400, "POST", "/sandboxes/{id}/fork", {"count": count})
    refused(400, "POST", "/sandboxes/{id}/timeout", {})
    refused(400, "POST", "/sandboxes/{id}/snapshots", {"name": "../no good"})
    for query in ("limit=0", "limit=many", "state=asleep", "nextToken=%21"):
        refused(400, "GET", f"/v2/sandboxes?{query}")


def test_a_bad_lifecycle_network_or_query_option_is_refused_by_name(refused):
    for name, options in [
        ("autoResume", {"autoResume": True}),
        ("autoResume", {"autoResume": {"enabled": True}, "autoPauseMemory": False}),
        ("autoPause", {"autoPause": False, "autoPauseMemory": False}),
        ("pausedRetentionSeconds", {"pausedRetentionSeconds": 3599}),
        ("pausedRetentionSeconds", {"pausedRetentionSeconds": 2**32}),
        ("allowPublicTraffic", {"network": {"allowPublicTraffic": "no"}}),
        ("maskRequestHost", {"network": {"maskRequestHost": "a\r\nb: c"}}),
        ("httpsPorts", {"network": {"httpsPorts": [49983]}}),
        ("httpsPorts", {"network": {"httpsPorts": [65536]}}),
        ("httpsPorts", {"network": {"httpsPorts": list(range(1, 130))}}),
        ("nonesuch", {"network": {"nonesuch": 1}}),
        ("nonesuch", {"nonesuch": 1}),
    ]:
        assert name in refused(400, "POST", "/v2/sandboxes", {**BASE, **options})
    for name, *request in [
        ("memory", "POST", "/sandboxes/{id}/pause", {"memory": "no"}),
        ("duration", "POST", "/sandboxes/{id}/refreshes", {"duration": 3601}),
        ("pausedRetentionSeconds", "PUT", "/sandboxes/{id}/paused-retention", {}),
        ("start", "GET", "/sandboxes/{id}/metrics?start=2&end=1"),
        ("sandbox_ids", "GET", "/sandboxes/metrics"),
        ("sandbox_ids", "GET", "/sandboxes/metrics?sandbox_ids=" + ",".join([UNKNOWN] * 101)),
        ("limit", "GET", "/sandboxes/{id}/logs?limit=1001"),
        ("level", "GET", "/v2/sandboxes/{id}/logs?level=loud"),
    ]:
        assert name in refused(400, *request)


def test_a_feature_that_is_not_implemented_is_refused_by_name(refused):
    for feature, options in {
        "volumes": {"volumeMounts": [{"name": "data", "path": "/data"}]},
        "IAM": {"iam": {"tokens": {"a": {"audience": "b", "tokenType": "JWT-SVID"}}}},
        "extension hooks": {"customExtensionParams": {"a": 1}},
        "boot arguments": {"extraBootArgs": "quiet"},
        "header rules": {"network": {"rules": {"a.test": [{"transform": {"headers": {}}}]}}},
        "SOCKS": {"network": {"egressProxy": {"address": "a.test:1080"}}},
    }.items():
        assert feature in refused(400, "POST", "/v2/sandboxes", {**BASE, **options})
    for feature, *request in [
        ("volumes", "POST", "/volumes", {"name": "data"}),
        ("secrets", "GET", "/secrets/a"),
        ("extension hooks", "PATCH", "/sandboxes/{id}/custom-extension-params", {}),
    ]:
        assert feature in refused(400, *request)
    assert "volumes" in refused(400, "GET", "/volumecontent/a/file", headers={"X-API-Key": None})


def test_a_paused_sandbox_refuses_what_needs_it_running(node, sandbox, refused):
    sandbox.pause()
    wait_until(lambda: not node.vms(), "the VMM is gone")
    for operation in ("pause", "fork", "snapshots"):
        refused(409, "POST", f"/sandboxes/{{id}}/{operation}", {})
    refused(404, "POST", "/sandboxes/{id}/timeout", {"timeout": 60})
    refused(404, "POST", "/sandboxes/{id}/refreshes", {})


def test_the_proxy_tells_a_missing_sandbox_from_a_closed_port(sandbox, refused):
    def routed(sandbox_id, port):
        return {"E2b-Sandbox-Id": sandbox_id, "E2b-Sandbox-Port": port}

    assert "was not found" in refused(502, "GET", "/health", headers=routed(UNKNOWN, "49983"))
    assert "port is not open" in refused(502, "GET", "/", headers=routed(sandbox.sandbox_id, "81"))


def test_envd_wants_the_sandboxs_token_and_not_the_api_key(node, sandbox, refused):
    routed = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49983"}
    for token in (None, "wrong", node.api_key):
        headers = {**routed, "X-Access-Token": token}
        refused(401, "POST", "/filesystem.Filesystem/MakeDir", {"path": "made"}, headers=headers)
        refused(401, "GET", "/files?path=/etc/passwd", headers=headers)
    assert not sandbox.files.exists("made")


def test_the_agents_private_port_and_routes_are_not_proxied_by_any_form(sandbox, refused):
    for path, headers in [
        ("/warm", {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49982"}),
        ("/warm", {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "+049982"}),
        ("/proxy/warm", {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49982"}),
        ("/warm", {"Host": sandbox.get_host(49982)}),
        ("/init", {"Host": sandbox.get_host(49983)}),
    ]:
        assert "private" in refused(404, "POST", path, headers=headers)


@pytest.mark.full
def test_the_sandbox_that_builds_base_is_hidden_during_and_after_its_life(tmp_path):
    def assert_hidden(builder):
        for method, path, body in [*SANDBOX_ROUTES, ("GET", "/sandboxes/{id}/events", None)]:
            assert node.request(method, path.replace("{id}", builder), body).status == 404, path
        reply = node.request("GET", "/health", headers={"Host": f"49983-{builder}.localhost"})
        assert "was not found" in reply.json()["message"]
        assert node.sandboxes() == []

    with closing(Node(tmp_path)) as node:
        node.start(wait=False)
        (builder,) = wait_until(node.vms, "the builder boots").values()
        assert_hidden(builder)
        node.wait_healthy()
        assert_hidden(builder)
