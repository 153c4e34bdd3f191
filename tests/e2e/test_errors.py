"""A refused request gets the status and body of E2B's contract, and changes nothing."""

import pytest
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
)

from harness import wait_until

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
    ("POST", "/aenv/sandboxes/{id}/fork", {}),
    ("POST", "/aenv/sandboxes/{id}/rewind", {"snapshotID": "base"}),
]
OTHER_ROUTES = [
    ("POST", "/sandboxes", BASE),
    ("POST", "/v2/sandboxes", BASE),
    ("GET", "/v2/sandboxes", None),
    ("GET", "/snapshots", None),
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
        if method == "POST":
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


def test_an_option_that_is_not_implemented_is_refused_by_name(refused):
    for name, value in {
        "volumeMounts": [{"name": "data", "path": "/data"}],
        "autoResume": {"enabled": True},
        "iam": {"tokens": {"a": {"audience": "b", "tokenType": "JWT-SVID"}}},
    }.items():
        assert name in refused(400, "POST", "/v2/sandboxes", {**BASE, name: value})
    assert "memory" in refused(400, "POST", "/sandboxes/{id}/pause", {"memory": False})


def test_a_paused_sandbox_refuses_what_needs_it_running(node, sandbox, refused):
    sandbox.pause()
    wait_until(lambda: not node.vms(), "the VMM is gone")
    for operation in ("pause", "fork", "snapshots"):
        refused(409, "POST", f"/sandboxes/{{id}}/{operation}", {})
    refused(404, "POST", "/sandboxes/{id}/timeout", {"timeout": 60})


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


def test_the_agents_control_port_is_not_proxied(node, sandbox):
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49982"}
    assert node.request("POST", "/warm", headers=headers).status >= 400
