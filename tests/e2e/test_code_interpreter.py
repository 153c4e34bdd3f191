"""The recipe in `templates/code-interpreter`, with E2B's `e2b-code-interpreter`."""

import base64
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from e2b import TimeoutException
from e2b.connection_config import ConnectionConfig
from e2b_code_interpreter import Sandbox
from packaging.version import Version

from harness import repository, standins, wait_until
from harness.isolation import free_port

RECIPE = repository() / "templates/code-interpreter"
TOKEN = "the-access-token"


class Envd(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.headers["X-Access-Token"] == TOKEN else 401)
        self.end_headers()
        self.wfile.write(b"{}")


@pytest.fixture
def envd():
    with HTTPServer(("127.0.0.1", 0), Envd) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def on_the_host(tmp_path, envd):
    """The SDK, pointed at the recipe's server running outside any sandbox."""
    port = free_port()
    options = ["--address=127.0.0.1", f"--port={port}", f"--envd={envd}"]
    env = {**os.environ, "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    command = [sys.executable, RECIPE / "server.py", *options]
    with subprocess.Popen(command, cwd=tmp_path, env=env) as server:

        def listens():
            assert server.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(listens, "the server listens")
            yield Sandbox(
                sandbox_id="none",
                sandbox_domain="localhost",
                envd_version=Version("0.6.13"),
                envd_access_token=TOKEN,
                traffic_access_token=None,
                connection_config=ConnectionConfig(sandbox_url=f"http://127.0.0.1:{port}"),
            )
        finally:
            # Its kernels notice, and exit.
            server.kill()


def keeps_state_and_reports_errors(sandbox):
    first = sandbox.run_code("import os, sys\nx = 41\nprint('out')\nprint('err', file=sys.stderr)")
    assert ("".join(first.logs.stdout), "".join(first.logs.stderr)) == ("out\n", "err\n")
    second = sandbox.run_code("x + 1")
    assert (second.text, second.execution_count) == ("42", 2)
    error = sandbox.run_code("x / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "x / 0" in error.traceback
    assert sandbox.run_code("os.environ['ONCE']", envs={"ONCE": "'\n"}).text == repr("'\n")
    assert sandbox.run_code("'ONCE' in os.environ").text == "False"


def runs_nothing_without_the_token(sandbox):
    url = sandbox.connection_config.get_sandbox_url(sandbox.sandbox_id, sandbox.sandbox_domain)
    route = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49999"}
    for token in ({}, {"X-Access-Token": "wrong"}):
        cell = {"code": "ran = True"}
        reply = httpx.post(f"{url}/execute", json=cell, headers=route | token, timeout=300)
        assert reply.status_code == 401
    assert sandbox.run_code("ran").error.name == "NameError"


def test_server_keeps_contexts_apart_and_survives_its_cells(on_the_host):
    sandbox = on_the_host
    keeps_state_and_reports_errors(sandbox)
    runs_nothing_without_the_token(sandbox)
    with pytest.raises(TimeoutException):
        sandbox.run_code("while True: pass", timeout=1)
    assert sandbox.run_code("x").text == "41"
    shown = sandbox.run_code("from IPython.display import HTML\ndisplay(HTML('<b>'))").results
    assert [(result.html, result.is_main_result) for result in shown] == [("<b>", False)]

    context = sandbox.create_code_context(cwd="/usr")
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    assert sandbox.run_code("import os; os.getcwd()", context=context).text == "'/usr'"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("os", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    assert len(sandbox.list_code_contexts()) == 1

    assert sandbox.run_code("os._exit(1)").error.name == "DeadKernelError"
    assert sandbox.run_code("1 + 1").text == "2"
    with pytest.raises(Exception, match="no kernel for cobol"):
        sandbox.run_code("STOP RUN.", language="cobol")


@pytest.mark.full
@pytest.mark.timeout(2400)
def test_recipe_builds_offline_plots_and_keeps_variables_across_a_fork(new_node, registry):
    node = new_node(config=f'[image.resolver]\nsearch_registries = ["{registry.host}"]\n')
    registry.push(standins.layout("jupyter"), "debian:bookworm-slim")
    node.cli("build", str(RECIPE), "--name", "code-interpreter-v1")

    sandbox = Sandbox.create(timeout=1800)
    keeps_state_and_reports_errors(sandbox)
    (plot,) = sandbox.run_code("import matplotlib.pyplot as p\np.plot([1, 2])\np.show()").results
    assert base64.b64decode(plot.png, validate=True).startswith(b"\x89PNG\r\n")

    (child,) = sandbox.fork(timeout=1800)
    assert child.run_code("x += 1; x").text == "42"
    assert sandbox.run_code("x").text == "41"
    runs_nothing_without_the_token(child)

    other = Sandbox.create(timeout=1800, envs={"GIVEN": "yes"})
    given = other.run_code("import os; os.environ['GIVEN'], os.getcwd()")
    assert given.text == "('yes', '/home/user')"
    draw = "import random; random.random()"
    assert sandbox.run_code(draw).text != other.run_code(draw).text
