"""Traffic reaches a guest's servers by every form of routing, and only with the right to."""

import os
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox

from harness import Node, npm_program, wait_until

HERE = Path(__file__).parent
DOMAIN = "sandboxes.test"
RESUMES = {"on_timeout": "pause", "auto_resume": True}
PRIVATE = {"allow_public_traffic": False}
TOKEN = "e2b-traffic-access-token"
CONFIG = """
[sandbox_proxy]
tls_cert_path = "cert.pem"
tls_key_path = "key.pem"
"""


def issue_certificate(directory):
    """Makes `ca.pem`, and under it `cert.pem` and `key.pem` for the node and its sandboxes."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for options in (
        "-subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=node -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key"
        f" -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:*.{DOMAIN},IP:127.0.0.1",
    ):
        command = f"{request} {options}".split()
        subprocess.run(command, cwd=directory, check=True, capture_output=True)


def snapshot_servers(directory):
    sandbox = Sandbox.create()
    identity = (directory / "cert.pem").read_text() + (directory / "key.pem").read_text()
    sandbox.files.write("identity.pem", identity)
    sandbox.files.write("server.py", (HERE / "guest_server.py").read_text())
    server = sandbox.commands.run("exec python server.py", background=True, timeout=0)
    assert next(iter(server))[0].startswith("ready")
    server.disconnect()
    sandbox.create_snapshot("servers")
    sandbox.kill()


@pytest.fixture(scope="module")
def tls_node(tmp_path_factory):
    """A node with TLS and domains, and the snapshot `servers`, in which guest_server.py runs."""
    directory = tmp_path_factory.mktemp("proxy")
    issue_certificate(directory)
    node = Node(directory, config=CONFIG)
    node.env["AENV_SANDBOX_PROXY_DOMAINS"] = f"{DOMAIN}:{node.port}, second.test"
    with node:
        node.use()
        snapshot_servers(directory)
        yield node
        node.delete_everything()
        node.assert_no_leaks()


@pytest.fixture
def node(tls_node):
    tls_node.use()
    yield tls_node
    for row in tls_node.sandboxes():
        Sandbox.kill(row["sandboxID"])


@pytest.fixture
def sandbox(node):
    return Sandbox.create("servers")


def get(node, sandbox, port, path="/", method="GET", **headers):
    """A request by host name, without the API key."""
    headers = {"X-API-Key": None, "Host": sandbox.get_host(port), **headers}
    return node.request(method, path, headers=headers)


@contextmanager
def https(node, sandbox, port, path="/", *, http2=True, headers=()):
    """Opens `https://` + `get_host()`, verified, as if DNS had a wildcard for the node."""
    host = sandbox.get_host(port)
    trust = ssl.create_default_context(cafile=node.directory / "ca.pem")
    with (
        httpx.Client(verify=trust, http2=http2, timeout=120) as client,
        client.stream(
            "GET",
            f"https://127.0.0.1:{node.port}{path}",
            headers=[("Host", host), *headers],
            extensions={"sni_hostname": host.split(":")[0]},
        ) as reply,
    ):
        yield reply


def kinds(node, sandbox):
    events = node.request("GET", f"/sandboxes/{sandbox.sandbox_id}/events").json()
    return [event["kind"] for event in events]


def test_every_form_of_routing_reaches_the_server_with_the_path_as_sent(node, sandbox):
    path, sandbox_id = "//a%2Fb/../c?q=%20&q=+", sandbox.sandbox_id
    e2b = {"E2b-Sandbox-Id": sandbox_id, "E2b-Sandbox-Port": "8000"}
    agentenv = {"x-agentenv-sandbox-id": sandbox_id, "x-agentenv-target-port": "8000"}
    assert sandbox.get_host(8000) == f"8000-{sandbox_id}.{DOMAIN}:{node.port}"
    for prefix, headers in [
        ("", e2b),
        ("", agentenv),
        ("/proxy", agentenv),
        ("", {"Host": sandbox.get_host(8000), **e2b, "E2b-Sandbox-Port": "1"}),
        ("", {"Host": f"8000-{sandbox_id}.second.test"}),
        ("", {"Host": f"8000-{sandbox_id}.localhost"}),
    ]:
        seen = node.request("GET", f"{prefix}/x{path}", headers=headers).json()
        assert seen["path"] == f"/x{path}"
        assert seen["headers"]["x-forwarded-uri"] == f"{prefix}/x{path}"
        assert not any("sandbox-" in name or "key" in name for name in seen["headers"])

    assert get(node, sandbox, 8000, "/health").json()["path"] == "/health"
    unlisted = {"Host": f"8000-{sandbox_id}.other.test"}
    assert node.request("GET", "/health", headers=unlisted).status == 204
    assert node.request("GET", "/proxy/x").status == 400
    assert get(node, sandbox, 0).status == 400

    claims = {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Host": "lie", "X-API-Key": "the app's"}
    seen = get(node, sandbox, 8000, Connection="x-forwarded-proto", **claims).json()["headers"]
    assert seen["host"] == seen["x-forwarded-host"] == sandbox.get_host(8000)
    assert seen["x-forwarded-for"] == "192.0.2.1, 127.0.0.1"
    assert (seen["x-forwarded-proto"], seen["x-forwarded-method"]) == ("http", "GET")
    assert seen["x-api-key"] == "the app's"


def test_loopback_servers_are_reached_unless_the_sandbox_hides_them(node, sandbox):
    assert get(node, sandbox, 8001).status == 200
    closed = get(node, sandbox, 8002)
    assert (closed.status, closed.json()["port"]) == (502, 8002)
    hiding = Sandbox.create("servers", network={"expose_localhost_ports": False})
    assert get(node, hiding, 8000).status == 200
    assert "port is not open" in get(node, hiding, 8001).json()["message"]


def test_a_masked_host_and_https_ports_apply_and_are_reported(node):
    network = {"mask_request_host": "app.test:${PORT}", "https_ports": [8443, 8001]}
    sandbox = Sandbox.create("servers", network=network, lifecycle=RESUMES)
    for port in (8000, 8443):
        seen = get(node, sandbox, port).json()["headers"]
        assert seen["host"] == f"app.test:{port}"
        assert seen["x-forwarded-host"] == sandbox.get_host(port)
    assert "handshake" in get(node, sandbox, 8001).json()["message"]
    info = sandbox.get_info()
    assert network.items() <= info.network.items()
    assert RESUMES.items() <= info.lifecycle.items()
    assert info.allow_internet_access
    assert info.sandbox_domain == f"{DOMAIN}:{node.port}"


def test_a_private_sandbox_and_its_fork_each_demand_their_own_token(node):
    parent = Sandbox.create("servers", network=PRIVATE)
    (child,) = parent.fork(timeout=300)
    assert Sandbox.connect(parent.sandbox_id).traffic_access_token == parent.traffic_access_token
    for sandbox, other in ((parent, child), (child, parent)):
        for wrong in (None, "", other.traffic_access_token, node.api_key):
            assert get(node, sandbox, 8000, **{TOKEN: wrong}).status == 403
        seen = get(node, sandbox, 8000, **{TOKEN: sandbox.traffic_access_token}).json()
        assert TOKEN not in seen["headers"]
        assert sandbox.is_running()


def test_many_requests_share_one_resume_and_a_wrong_token_causes_none(node):
    sandbox = Sandbox.create("servers", timeout=100, network=PRIVATE, lifecycle=RESUMES)
    sandbox.files.write("work", "kept")
    sandbox.pause()
    expired = sandbox.download_url("work", use_signature_expiration=-60)
    assert get(node, sandbox, 8000, **{TOKEN: "wrong"}).status == 403
    assert get(node, sandbox, 49983, "/health", **{"X-Access-Token": "wrong"}).status == 403
    assert httpx.get(expired).status_code == 403
    assert "resume_requested" not in kinds(node, sandbox)

    def request(_):
        return get(node, sandbox, 8000, **{TOKEN: sandbox.traffic_access_token}).status

    before = datetime.now(UTC)
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(request, range(12))) == [200] * 12
    assert kinds(node, sandbox).count("resume_requested") == 1
    assert sandbox.get_info().end_at >= before + timedelta(seconds=300)

    sandbox.set_timeout(0)
    wait_until(lambda: kinds(node, sandbox).count("pause_requested") == 2, "it has expired")
    assert sandbox.files.read("work") == "kept"
    sandbox.pause()
    assert httpx.get(sandbox.download_url("work"), timeout=120).text == "kept"


def test_a_signed_url_finds_its_own_sandbox(node, sandbox):
    other = Sandbox.create("servers")
    for each in (sandbox, other):
        url = each.upload_url("a b+é", user="user", use_signature_expiration=600)
        assert each.sandbox_id not in url
        httpx.post(url, files={"file": each.sandbox_id.encode()}, timeout=120).raise_for_status()
    for each in (sandbox, other):
        assert httpx.get(each.download_url("a b+é"), timeout=120).text == each.sandbox_id

    url = sandbox.download_url("server.py")
    assert httpx.get(url.replace("server.py", "identity.pem")).json()["code"] == 401
    assert httpx.post(url, files={"file": b""}).status_code == 401
    expired = httpx.get(sandbox.download_url("server.py", use_signature_expiration=-60))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}
    sandbox.pause()
    assert "was not found" in httpx.get(url).json()["message"]


def test_a_browser_gets_past_its_preflight_and_can_read_a_refusal(node):
    sandbox = Sandbox.create("servers", network=PRIVATE)
    for host, path, announced in [
        ("localhost", "/process.Process/List", "e2b-sandbox-id, e2b-sandbox-port, x-access-token"),
        ("localhost", "/files?signature=a", "content-type"),
        (sandbox.get_host(49983), "/process.Process/List", "x-access-token"),
        (sandbox.get_host(8000), "/", TOKEN),
    ]:
        asked = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": announced,
        }
        reply = node.request("OPTIONS", path, headers={"Host": host, "X-API-Key": None, **asked})
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (204, "*")
        assert reply.headers["Access-Control-Allow-Headers"] == announced
    refusal = get(node, sandbox, 8000)
    assert (refusal.status, refusal.headers["Access-Control-Allow-Origin"]) == (403, "*")


def test_get_host_works_over_tls_in_both_versions_of_http(node, sandbox):
    for http2, version in ((True, "HTTP/2"), (False, "HTTP/1.1")):
        cookies = [("Cookie", "a=1"), ("Cookie", "b=2")] if http2 else [("Cookie", "a=1; b=2")]
        with https(node, sandbox, 8000, http2=http2, headers=cookies) as reply:
            reply.read()
        seen = reply.json()["headers"]
        assert (reply.http_version, seen["x-forwarded-proto"]) == (version, "https")
        assert (seen["host"], seen["cookie"]) == (sandbox.get_host(8000), "a=1; b=2")


def test_events_arrive_at_once_and_their_streams_are_aborted_with_the_vm(node, sandbox):
    with ExitStack() as stack:
        streams = [
            stack.enter_context(https(node, sandbox, port, "/events", http2=http2)).iter_lines()
            for port in (8000, 8001)
            for http2 in (True, False)
        ]
        assert [next(lines) for lines in streams] == ["data: first"] * 4
        sandbox.kill()
        for lines in streams:
            with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
                list(lines)


@pytest.mark.parametrize("host", ["localhost", f"8000-{'0' * 32}.localhost"])
def test_a_refusal_that_leaves_a_body_unread_says_that_the_connection_ends(node, host):
    with socket.create_connection(("127.0.0.1", node.port), timeout=120) as client:
        client.sendall(
            f"POST /sandboxes HTTP/1.1\r\nHost: {host}\r\nContent-Length: 9\r\n\r\n".encode()
        )
        with client.makefile("rb") as answer:
            assert b"\r\nconnection: close\r\n" in answer.read()


def test_a_plain_connection_is_reset_with_the_vm_and_not_closed(node, sandbox):
    with socket.create_connection(("127.0.0.1", node.port), timeout=120) as client:
        client.sendall(f"GET /events HTTP/1.1\r\nHost: {sandbox.get_host(8000)}\r\n\r\n".encode())
        lines = client.makefile("rb")
        assert b"data: first\n" in lines
        sandbox.kill()
        with pytest.raises(ConnectionResetError):
            lines.read()


PYTHON_CLIENT = """
from e2b import Sandbox
sandbox = Sandbox.create("servers")
cat = sandbox.commands.run("cat", background=True, stdin=True)
cat.send_stdin("both ways")
assert next(iter(cat))[0] == "both ways"
data = bytes(range(256)) * 4096
sandbox.files.write("data", data)
assert sandbox.files.read("data", format="bytes") == data
"""


def test_both_sdks_work_over_tls(node):
    url, ca = f"https://127.0.0.1:{node.port}", str(node.directory / "ca.pem")
    env = {**os.environ, "E2B_API_URL": url, "E2B_SANDBOX_URL": url, "SSL_CERT_FILE": ca}
    subprocess.run([sys.executable, "-c", PYTHON_CLIENT], env=env, check=True)

    env = {"E2B_API_KEY": node.api_key, "E2B_DOMAIN": f"{DOMAIN}:{node.port}"}
    command = [npm_program("node"), HERE / "tls.test.js"]
    subprocess.run(command, env={**env, "NODE_EXTRA_CA_CERTS": ca}, check=True)


def test_a_bad_certificate_or_domain_stops_a_successor_before_it_takes_over(node):
    for variable, value, message in [
        ("TLS_KEY_PATH", node.directory / "ca.key", "cannot be used together"),
        ("TLS_KEY_PATH", node.directory / "ca.pem", "no unencrypted private key"),
        ("TLS_CERT_PATH", node.directory / "nonesuch", "nonesuch"),
        ("DOMAINS", "*.sandboxes.test", "is not a domain"),
    ]:
        known = len(node.log())
        successor = node.spawn("--takeover", env={f"AENV_SANDBOX_PROXY_{variable}": str(value)})
        assert successor.wait(timeout=120) != 0
        assert message in node.log()[known:]
    assert node.running()


def test_a_websocket_outlives_a_takeover(node, sandbox):
    with socket.create_connection(("127.0.0.1", node.port), timeout=120) as client:
        upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a\r\n"
        client.sendall(
            f"GET / HTTP/1.1\r\nHost: {sandbox.get_host(8000)}\r\n{upgrade}\r\n".encode()
        )
        with client.makefile("rb") as replies:
            assert b" 101 " in replies.readline()
            while replies.readline().strip():
                pass
            starts = node.log().count("listening on")
            old, node.process = node.process, node.spawn("--takeover")
            wait_until(lambda: node.log().count("listening on") > starts, "the successor serves")
            assert sandbox.is_running()
            client.sendall(b"\x81\x82\0\0\0\0hi")
            assert replies.read(4) == b"\x81\x02hi"
    assert old.wait(timeout=120) == 0
