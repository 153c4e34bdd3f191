"""The port outlives the node: an unchanged client sees a delay, and never an error."""

import os
import resource
import signal
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from e2b import PtySize, Sandbox

from harness import chaos, npm_program, procfs, wait_until
from harness.service import service
from harness.witness import make_template

ROUNDS = int(os.environ.get("AENV_CHAOS_ROUNDS", 200 if os.environ.get("AENV_FULL") == "1" else 20))


@contextmanager
def javascript_loop():
    command = [npm_program("node"), Path(__file__).with_name("loop.js")]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as loop:
        yield
    assert loop.returncode == 0


def test_sdk_loops_see_no_error_across_kills_and_takeovers(new_node):
    node = new_node()
    make_template(node)
    disturb = chaos.kill_or_replace([node])
    chaos.survive(
        node, disturb, rounds=ROUNDS, trainers=2, longest_life=1.5, others=javascript_loop()
    )
    node.cli("journal", "verify")
    node.delete_everything()
    node.kill_front()
    node.assert_no_leaks()


@pytest.mark.full
@pytest.mark.parametrize("count", [1, 2])
def test_sdk_loops_see_none_through_a_gateway(tmp_path, count):
    with service("gateway", tmp_path, nodes=count) as it:
        it.api.use()
        make_template(it.api)
        disturb, others = chaos.kill_or_replace(it.nodes), javascript_loop()
        chaos.survive(
            it.api, disturb, rounds=ROUNDS // 5, trainers=2, longest_life=1.5, others=others
        )


def test_commands_terminals_and_files_need_no_node_and_a_call_waits_for_one(node, sandbox):
    stream = sandbox.commands.run("read line; echo $line", background=True, stdin=True, timeout=0)
    untouched = Sandbox.create(timeout=900)
    wait_until((node.home / "front/routes" / untouched.sandbox_id).exists, "it has a route")
    node.kill()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(Sandbox.create)
        try:
            sandbox.commands.send_stdin(stream.pid, "across\n")
            assert stream.wait().stdout == "across\n"
            untouched.files.write("note", "new")
            assert untouched.commands.run("cat note").stdout == "new"
            with urllib.request.urlopen(untouched.download_url("note")) as download:
                assert download.read() == b"new"
            terminal = untouched.pty.create(PtySize(rows=24, cols=80), timeout=0)
            untouched.pty.send_stdin(terminal.pid, b"exit 0\n")
            assert terminal.wait().exit_code == 0
            health = node.request("GET", "/health")
            assert (health.status, health.json()["error_code"]) == (503, "node_restarting")
            assert not waiting.done()
        finally:
            node.start()
        assert waiting.result().is_running()
    assert len(node.sandboxes()) == 3


def test_a_front_that_dies_resets_its_streams_and_keeps_its_port(node, sandbox):
    script = "echo before; until [ -e go ]; do sleep .1; done; echo after; touch said; sleep 900"
    command = sandbox.commands.run(script, background=True, timeout=0)
    assert next(iter(command))[0] == "before\n"
    command.disconnect()
    with socket.create_connection((node.address, node.port), timeout=60) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nHost: node\r\n\r\n")
        assert b" 204 " in client.recv(4096)
        node.kill_front_server()
        with pytest.raises(ConnectionResetError):
            client.recv(1)
    sandbox.commands.run("touch go; until [ -e said ]; do sleep .1; done")
    reader = sandbox.commands.connect(command.pid, timeout=0)
    assert next(iter(reader))[0] == "after\n"
    reader.disconnect()

    os.kill(supervisor := node.front_pid("supervisor"), signal.SIGKILL)
    wait_until(lambda: node.front_pid("supervisor") not in (supervisor, None), "it has another")
    node.kill()
    node.kill_front_server()
    assert sandbox.commands.run("echo alone").stdout == "alone\n"
    node.start()
    node.kill_front()
    assert node.request("GET", "/health").status == 204, "the node's own copy of the port queued it"


def test_a_replaced_front_carries_its_streams_to_their_ends_and_then_exits(node, sandbox):
    def fronts():
        return len(node.fronts())

    stream = sandbox.commands.run("read line; echo $line", background=True, stdin=True, timeout=0)
    first = node.front_pid("server")
    node.take_over()
    node.wait_healthy()
    assert (node.front_pid("server"), fronts()) == (first, 2), "nothing has changed"

    node.take_over(env={"AENV_SANDBOX_PROXY_DOMAINS": "another.test"})
    node.wait_healthy()
    assert (procfs.alive(first), fronts()) == (True, 3)
    sandbox.commands.send_stdin(stream.pid, "across\n")
    assert stream.wait().stdout == "across\n"
    # A connection that the SDK has kept is told to leave with its next answer.
    wait_until(
        lambda: sandbox.is_running() and sandbox.get_info() and fronts() == 2, "it has exited"
    )
    node.restart()


def test_a_takeover_cuts_no_stream_while_an_import_is_slow(node, sandbox):
    stream = sandbox.commands.run("read line; echo $line", background=True, stdin=True, timeout=0)
    with socket.create_connection((node.address, node.port), timeout=120) as slow:
        head = f"POST /aenv/images/import HTTP/1.1\r\nHost: node\r\nX-API-Key: {node.api_key}\r\n"
        slow.sendall(f"{head}Content-Length: 1000000\r\n\r\n".encode())
        incoming = str(node.home / "incoming")
        wait_until(lambda: incoming in str(procfs.open_files(node.process.pid)), "it has begun")
        node.take_over()
        sandbox.commands.send_stdin(stream.pid, "across\n")
        assert stream.wait().stdout == "across\n"
    node.wait_healthy()


def test_idle_connections_make_way_and_harm_no_guest(node, sandbox):
    supervisor = node.front_pid("supervisor")
    resource.prlimit(supervisor, resource.RLIMIT_NOFILE, (256, 256))
    node.kill_front_server()
    stream = sandbox.commands.run("read line; echo $line", background=True, stdin=True, timeout=0)
    with ExitStack() as idle:
        for number in range(300):
            client = idle.enter_context(socket.create_connection((node.address, node.port)))
            client.send(b"GET /hea"[: number % 8])
        assert node.request("POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots", {}).status == 201
        assert len(procfs.open_files(node.front_pid("server"))) < 128
    sandbox.commands.send_stdin(stream.pid, "whole\n")
    assert stream.wait().stdout == "whole\n"
    node.kill_front()


def test_a_call_waits_as_long_as_is_set_and_a_new_address_is_not_ignored(new_node):
    node = new_node(config="sandbox_proxy.node_wait_secs = 1", address="0.0.0.0")
    node.kill()
    reply = node.request("POST", "/v2/sandboxes", {"templateID": "base"})
    assert (reply.status, reply.json()["error_code"]) == (503, "node_unreachable")

    node.address = "127.0.0.1"
    node.start()
    assert node.sandboxes() == []
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", node.port))

    node.kill()
    (node.home / "front").rename(node.directory / "gone")
    wait_until(lambda: not node.fronts(), "the front has gone with its directory")
