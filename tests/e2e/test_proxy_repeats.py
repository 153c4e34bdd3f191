"""A guest's server may close a kept connection just as a request is sent on it."""

import httpx

#: Answers the first request of each connection with its body, and hangs up on the second.
SERVER = r"""
import socket
server = socket.create_server(("", 8000))
print("ready", flush=True)
while True:
    with server.accept()[0] as client, client.makefile("rb") as stream:
        for is_first in (True, False):
            head = b"".join(iter(lambda: stream.readline().strip(b"\n").lstrip(b"\r"), b""))
            length = head.partition(b"Content-Length: ")[2].split()[:1] or [0]
            body = stream.read(int(length[0]))
            if head:
                print(*head.decode().split()[:2], file=open("seen", "a"), flush=True)
            if not is_first or b"/never" in head:
                break
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
"""


def test_an_idempotent_request_is_repeated_once_and_no_other_is(node, sandbox):
    sandbox.files.write("server.py", SERVER)
    server = sandbox.commands.run("exec python3 server.py", background=True, timeout=0)
    assert next(iter(server))[0].startswith("ready")
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
    expected = []
    with httpx.Client(base_url=node.url, headers=headers, timeout=None, trust_env=False) as client:
        for method, path, body, status, times in [
            ("GET", "/", b"", 200, 2),
            ("PUT", "/", bytes(range(256)) * 1024, 200, 2),
            ("PUT", "/too-long-to-keep", bytes(2 << 20), 502, 1),
            ("POST", "/", b"once", 502, 1),
            ("GET", "/never", b"", 502, 2),
        ]:
            assert client.get("/keep").status_code == 200
            reply = client.request(method, path, content=body)
            assert reply.status_code == status, (method, path)
            assert status == 502 or reply.content == body
            expected += ["GET /keep", *[f"{method} {path}"] * times]
        # On a new connection, a server that hangs up means it.
        assert client.get("/never").status_code == 502
    assert sandbox.files.read("seen").splitlines() == [*expected, "GET /never"]
