"""envd's process service, and what `base` offers it."""

import hashlib

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxNotRunningException,
    TimeoutException,
)

from harness import wait_until


def read_until(output, text):
    """Reads a command's or a terminal's output up to `text`."""
    seen = ""
    while text not in seen:
        stdout, stderr, pty = next(output)
        seen += stdout or stderr or pty.decode(errors="replace")
    return seen


def test_base_has_what_e2bs_clients_assume(sandbox):
    result = sandbox.commands.run("""
        set -e
        whoami; pwd; sudo whoami; python -c 'print(1)'; python3 -c 'import ssl; print(2)'
        git init -q /code/repo; curl --version >/dev/null; ss -ltn >/dev/null; pgrep -P 0 >/dev/null
        touch /usr/local/bin/mine /tmp/mine; getent hosts localhost >/dev/null
    """)
    assert result.stdout.split() == ["user", "/home/user", "root", "1", "2"]
    assert result.stderr == ""


def test_a_failing_command_reports_its_status_and_both_streams(sandbox):
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run("echo out; echo err >&2; exit 3")
    failure = raised.value
    assert (failure.exit_code, failure.stdout, failure.stderr) == (3, "out\n", "err\n")


def test_user_directory_and_environment_apply(node):
    sandbox = Sandbox.create(envs={"A": "sandbox", "B": "sandbox"})
    result = sandbox.commands.run(
        'echo "$(whoami) $PWD $A $B"', user="root", cwd="/tmp", envs={"B": "it's $mine"}
    )
    assert result.stdout == "root /tmp sandbox it's $mine\n"
    with pytest.raises(InvalidArgumentException):
        sandbox.commands.run("true", cwd="/nonesuch")
    with pytest.raises(AuthenticationException):
        sandbox.commands.run("true", user="nonesuch")


def test_output_arrives_while_the_command_runs(sandbox):
    command = sandbox.commands.run("echo one; read; echo two", background=True, stdin=True)
    output = iter(command)
    assert read_until(output, "\n") == "one\n"
    command.send_stdin("\n")
    assert read_until(output, "\n") == "two\n"


def test_large_output_arrives_whole_and_in_order(sandbox):
    expected = "".join(f"{n}\n" for n in range(1, 300_001))
    assert sandbox.commands.run("seq 300000").stdout == expected


def test_input_can_be_sent_streamed_and_closed(sandbox):
    chunks = [bytes([n]) * 50_000 for n in range(8)]
    command = sandbox.commands.run("md5sum", background=True, stdin=True)
    command.send_stdin(chunks[0])
    sandbox.commands.stream_input(command.pid, chunks[1:])
    command.close_stdin()
    assert command.wait().stdout.split()[0] == hashlib.md5(b"".join(chunks)).hexdigest()
    assert sandbox.commands.run("cat").stdout == ""


def test_a_killed_command_ends_as_e2b_reports_it(sandbox):
    command = sandbox.commands.run("sleep infinity", background=True)
    assert command.kill()
    with pytest.raises(CommandExitException) as raised:
        command.wait()
    assert (raised.value.exit_code, raised.value.error) == (-1, "signal: killed")
    assert not sandbox.commands.kill(999_999)


def test_sigterm_reaches_the_commands_handler(node, sandbox):
    script = "trap 'echo handled; exit' TERM; echo armed; while :; do sleep .1; done"
    command = sandbox.commands.run(script, background=True)
    output = iter(command)
    read_until(output, "armed\n")
    detail = node.request("GET", f"/sandboxes/{sandbox.sandbox_id}").json()
    headers = {
        "E2b-Sandbox-Id": sandbox.sandbox_id,
        "E2b-Sandbox-Port": "49983",
        "X-Access-Token": detail["envdAccessToken"],
    }
    body = {"process": {"pid": command.pid}, "signal": "SIGNAL_SIGTERM"}
    assert node.request("POST", "/process.Process/SendSignal", body, headers=headers).status == 200
    assert read_until(output, "\n") == "handled\n"


def test_a_command_is_killed_at_its_deadline(sandbox):
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep infinity", timeout=2)
    wait_until(lambda: not sandbox.commands.list(), "the command is gone")


def test_a_background_command_outlives_its_stream_and_can_be_reattached(sandbox):
    command = sandbox.commands.run("head -n 1", background=True, stdin=True)
    command.disconnect()
    assert [(p.pid, p.args[-1]) for p in sandbox.commands.list()] == [(command.pid, "head -n 1")]
    listeners = [sandbox.commands.connect(command.pid) for _ in range(2)]
    sandbox.commands.send_stdin(command.pid, "heard\n")
    assert [listener.wait().stdout for listener in listeners] == ["heard\n"] * 2
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(999_999)


def test_a_terminal_has_its_size_follows_resizes_and_takes_ctrl_c(sandbox):
    shell = sandbox.pty.create(PtySize(rows=30, cols=100))
    output = iter(shell)

    def type(keys, until):
        sandbox.pty.send_stdin(shell.pid, keys)
        read_until(output, until)

    type(b"stty size\n", "30 100")
    sandbox.pty.resize(shell.pid, PtySize(rows=40, cols=120))
    type(b"stty size\n", "40 120")
    type(b"sh -c 'echo asleep$((1+1)); exec sleep infinity'\n", "asleep2")
    type(b"\x03", "$ ")
    sandbox.pty.send_stdin(shell.pid, b"exit\n")
    with pytest.raises(CommandExitException) as raised:
        shell.wait()
    assert raised.value.exit_code == 130


def test_killing_a_sandbox_fails_its_open_streams_as_not_running(sandbox):
    command = sandbox.commands.run("sleep infinity", background=True)
    sandbox.kill()
    with pytest.raises(SandboxNotRunningException):
        command.wait()


def test_a_server_in_the_guest_is_reached_through_the_proxy(node, sandbox):
    sandbox.files.write("page", "served")
    sandbox.commands.run("python -m http.server 8080", background=True).disconnect()
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8080"}
    wait_until(lambda: node.request("GET", "/", headers=headers).status != 502, "it listens")
    assert node.request("GET", "/page", headers=headers).body == b"served"


def test_a_new_account_works_at_once_with_its_groups_and_home(sandbox):
    sandbox.commands.run("useradd --create-home --groups video ada", user="root")
    assert sandbox.files.write("note", "hers", user="ada").path == "/home/ada/note"
    result = sandbox.commands.run("id -Gn; stat -c %U note", user="ada")
    assert result.stdout == "ada video\nada\n"
