"""A command's status and output are its own, however long it is and whenever it is read."""

import json
import os
import subprocess

import pytest
from e2b import CommandExitException, InvalidArgumentException, SandboxException

from harness import aenv_binary, npm_program, repository, wait_until

MIB = 1 << 20
#: Debian's, which fails where there is no console, with a line that would be seen.
LOGOUT = """echo bye
if [ "$SHLVL" = 1 ]; then
    [ -x /usr/bin/clear_console ] && /usr/bin/clear_console -q
fi
"""
NAMES = ['say "hi".txt', "a\\b", "c\\\\d", "end\\", 'e\\"f', "50% a%20b", "two\r\nlines", "é;\t=日"]


def outcome(command):
    try:
        result = command.wait()
    except CommandExitException as error:
        result = error
    return result.exit_code, result.stdout, result.stderr


def run(sandbox, script, **options):
    return outcome(sandbox.commands.run(script, background=True, timeout=0, **options))


def test_logout_files_change_neither_a_scripts_status_nor_its_output(node, sandbox):
    files = ["/home/user/.bash_logout", "/root/.bash_logout", "/etc/bash.bash_logout"]
    sandbox.files.write_files([{"path": path, "data": LOGOUT} for path in files])
    for script, expected in [
        ("set -e; exit 0", (0, "", "")),
        ("set -euo pipefail; exit 3", (3, "", "")),
        ("set -e; trap 'echo left $?' EXIT; f() { exit 4; }; f", (4, "left 4\n", "")),
        ("set -e; trap 'exit 5' EXIT", (5, "", "")),
        ("set -e; logout 6; echo on", (6, "", "")),
        ("exit", (0, "", "")),
    ]:
        assert run(sandbox, script) == expected, script
    assert run(sandbox, "set -e; exit 0", user="root", envs={"PATH": "/bin"}) == (0, "", "")
    done = node.cli("exec", sandbox.sandbox_id, "--", "bash", "-elc", "exit 7", check=False)
    assert (done.returncode, done.stdout, done.stderr) == (7, "", "")
    piped = [aenv_binary(), "connect", sandbox.sandbox_id]
    done = subprocess.run(piped, input="set -e; exit 0\n", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_a_script_has_what_its_profiles_define_and_its_children_read_none(sandbox):
    sandbox.files.write("/etc/profile.d/tool.sh", "tool() { echo $1; }; declare -a list=(a b)")
    sandbox.files.write(".bash_profile", "bash -c 'echo once'; mine=kept")
    script = "tool $mine${list[1]}; bash -c 'echo ${BASH_ENV-none}'; env | grep -c ^AENV_[BL]"
    assert run(sandbox, script, envs={"SSH_CLIENT": "x"}) == (1, "once\nkeptb\nnone\n0\n", "")
    sandbox.files.write(".bash_profile", "set -e\n[ -f none ] && . none")
    assert run(sandbox, "echo ran") == (0, "ran\n", "")


def test_a_command_of_a_mebibyte_means_what_a_short_one_does(node, sandbox):
    script = """set -e; trap 'echo "left $?"' EXIT
wc -c <<'END'
{}
END
read -r line; echo "$0 $# $LINENO $line" 'a\\b "$1"'; ls /proc/self/fd | wc -l; echo no >&2; exit 3
"""
    for text in ("short", "é'\"$\\" * (MIB // 6 + 1)):
        command = sandbox.commands.run(script.format(text), background=True, stdin=True, timeout=0)
        command.send_stdin("typed\n")
        printed = f'{len(text.encode()) + 1}\n/bin/bash 0 5 typed a\\b "$1"\n4\nleft 3\n'
        assert outcome(command) == (3, printed, "no\n")

    # Linux does not let the CLI itself have so long an argument.
    words = ["x" * 1024] * 1024
    counted = node.cli("exec", sandbox.sandbox_id, "--", "sh", "-c", "echo $#", "sh", *words)
    assert counted.stdout == "1024\n"

    with pytest.raises(InvalidArgumentException, match="over the limit of 1572864"):
        sandbox.commands.run("#" * (2 * MIB))
    with pytest.raises(InvalidArgumentException, match=r"variable has .* limit of 131071"):
        sandbox.commands.run("true", envs={"LONG": "x" * MIB})

    sandbox.files.remove("/bin/bash")
    assert run(sandbox, f"#{'x' * MIB}\necho $0 $#; exit 3") == (3, "/bin/sh 0\n", "")


def test_a_batch_upload_keeps_its_names(sandbox):
    sandbox.files.write_files([{"path": f"up/{name}", "data": name} for name in NAMES])
    assert {entry.name for entry in sandbox.files.list("up")} == set(NAMES)


def test_the_javascript_sdk_keeps_names_and_runs_a_long_command(sandbox):
    program = """
    import { Sandbox } from "e2b";
    const sandbox = await Sandbox.connect(process.env.SANDBOX);
    const names = JSON.parse(process.env.NAMES);
    await sandbox.files.write(names.map((name) => ({ path: `up/${name}`, data: name })));
    const long = `#${"x".repeat(1 << 20)}\\nset -e; echo ran; exit 0`;
    process.stdout.write((await sandbox.commands.run(long, { timeoutMs: 0 })).stdout);
    """
    command = [npm_program("node"), "--input-type=module", "-e", program]
    env = os.environ | {"SANDBOX": sandbox.sandbox_id, "NAMES": json.dumps(NAMES)}
    assert (
        subprocess.check_output(command, env=env, cwd=repository() / "tests", text=True) == "ran\n"
    )
    assert {entry.name for entry in sandbox.files.list("up")} == set(NAMES)


def unread(sandbox, script):
    """Starts a command that says `read` to a reader, and runs `script` when it has none."""
    script = f"echo read; read; {script}"
    command = sandbox.commands.run(script, background=True, stdin=True, timeout=0)
    assert next(iter(command))[0] == "read\n"
    # A pause ends every stream for certain, which a client's hanging up does only in a while.
    sandbox.pause()
    sandbox.connect()
    sandbox.commands.send_stdin(command.pid, "\n")
    return command.pid


def test_connecting_gives_the_output_that_no_reader_was_sent(sandbox):
    pid = unread(sandbox, "seq 50000; echo oops >&2; exit 5")
    wait_until(lambda: not sandbox.commands.list(), "the command has finished")
    numbers = "".join(f"{n + 1}\n" for n in range(50000))
    assert outcome(sandbox.commands.connect(pid)) == (5, numbers, "oops\n")
    assert outcome(sandbox.commands.connect(pid)) == (5, "", "")

    pid = unread(sandbox, "echo missed; touch said; read; echo live")
    wait_until(lambda: sandbox.files.exists("said"), "the command has written")
    command = sandbox.commands.connect(pid)
    command.send_stdin("\n")
    assert outcome(command) == (0, "missed\nlive\n", "")


def test_the_end_of_a_finished_commands_output_is_not_passed_off_as_the_whole(sandbox):
    pid = unread(sandbox, f"head -c {MIB + 7} /dev/zero")
    wait_until(lambda: not sandbox.commands.list(), "the command has finished")
    with pytest.raises(SandboxException, match="exit status 0, and the first 7 bytes"):
        sandbox.commands.connect(pid)
    assert outcome(sandbox.commands.connect(pid)) == (0, "\0" * MIB, "")
