"""A command's output and exit status outlive its connection."""

import base64

from e2b import Sandbox

# Prints a line, then waits for a word and exits with its length.
SCRIPT = 'echo before; read word; echo "$word"; echo oops >&2; exit ${#word}'


def ask(node, sandbox, path):
    detail = node.request("GET", f"/sandboxes/{sandbox.sandbox_id}").json()
    headers = {
        "E2b-Sandbox-Id": sandbox.sandbox_id,
        "E2b-Sandbox-Port": "49983",
        "X-Access-Token": detail["envdAccessToken"],
    }
    reply = node.request("GET", f"/aenv/commands{path}", headers=headers)
    assert reply.status == 200, reply
    return reply.json()


def text(stream):
    return base64.b64decode(stream["data"]).decode()


def start(sandbox):
    command = sandbox.commands.run(SCRIPT, background=True, stdin=True, timeout=0)
    assert next(iter(command))[0] == "before\n"
    return command


def finish(node, sandbox, pid, word):
    sandbox.commands.send_stdin(pid, f"{word}\n")
    assert_finished(node, sandbox, pid, word)


def assert_finished(node, sandbox, pid, word):
    command = ask(node, sandbox, f"/{pid}?waitMs=60000")
    assert (text(command["stdout"]), text(command["stderr"])) == (f"before\n{word}\n", "oops\n")
    assert command["end"]["exitCode"] == len(word)


def test_a_client_that_left_reads_on_from_its_offset(node, sandbox):
    assert ask(node, sandbox, "") == {"commands": []}
    command = start(sandbox)
    command.disconnect()
    finish(node, sandbox, command.pid, "after")
    rest = ask(node, sandbox, f"/{command.pid}?stdout=7")["stdout"]
    assert (rest["offset"], text(rest), rest["next"]) == (7, "after\n", 13)
    assert [listed["args"][-1] for listed in ask(node, sandbox, "")["commands"]] == [SCRIPT]


def test_results_and_running_commands_travel_with_a_pause_and_a_fork(node, sandbox):
    done, running = start(sandbox), start(sandbox)
    finish(node, sandbox, done.pid, "early")
    sandbox.pause()
    sandbox.connect()
    (child,) = sandbox.fork(count=1, timeout=900)
    assert isinstance(child, Sandbox), child
    for member, word in ((sandbox, "parent"), (child, "kid")):
        assert_finished(node, member, done.pid, "early")
        finish(node, member, running.pid, word)


def test_a_commands_result_is_read_after_its_node_was_killed(node, sandbox):
    command = start(sandbox)
    node.kill()
    node.start()
    finish(node, Sandbox.connect(sandbox.sandbox_id), command.pid, "adopted")
