"""Each command has a cgroup, which holds all that it starts."""

import pytest
from e2b import CommandExitException, TimeoutException

from harness import wait_until
from harness.images import output

#: A pipeline, and a daemon that has left its parent and its session.
TREE = "(setsid sleep 301 >/dev/null 2>&1 &); sleep 302 | (echo up; cat)"


def sleepers(sandbox):
    return output(sandbox, "pgrep -a '^sleep' | cut -d' ' -f3 | sort").split()


def start_tree(sandbox, script=TREE):
    command = sandbox.commands.run(script, background=True, timeout=0)
    wait_until(lambda: {"301", "302"} <= set(sleepers(sandbox)), "the tree has started")
    return command


def test_a_kill_or_a_deadline_ends_a_commands_whole_tree_and_no_other(sandbox):
    cgroup = output(sandbox, "sleep 300 >/dev/null 2>&1 & cut -d: -f3 /proc/self/cgroup")
    assert cgroup.startswith("/aenv/")

    command = start_tree(sandbox)
    assert command.kill()
    with pytest.raises(CommandExitException) as raised:
        command.wait()
    assert raised.value.error == "signal: killed"
    wait_until(lambda: sleepers(sandbox) == ["300"], "the tree has ended")

    def times_out_once_started():
        with pytest.raises(TimeoutException):
            sandbox.commands.run(TREE.replace("echo up", "touch up"), timeout=2)
        return sandbox.files.exists("up")

    wait_until(times_out_once_started, "a deadline has met a started tree")
    wait_until(lambda: sleepers(sandbox) == ["300"], "the tree has ended")

    output(sandbox, f"mkdir /sys/fs/cgroup{cgroup}/inner; pkill sleep", "root")
    gone = f"test -e /sys/fs/cgroup{cgroup} || echo gone"
    wait_until(lambda: output(sandbox, gone), "the empty cgroup has gone")


def test_a_deadline_spares_what_a_shell_that_has_exited_left_behind(sandbox):
    # The subshell of the `&&` holds the command's output open.
    script = "cd . && nohup sleep 301 >log 2>&1 & touch left"

    def times_out_once_left():
        with pytest.raises(TimeoutException):
            sandbox.commands.run(script, timeout=2)
        return sandbox.files.exists("left")

    wait_until(times_out_once_left, "a deadline has passed after the shell's exit")
    wait_until(lambda: not sandbox.commands.list(), "the command has ended")
    assert "301" in sleepers(sandbox)


def test_sigterm_reaches_the_rest_of_the_tree_once_the_command_has_ended(node, sandbox):
    detail = node.request("GET", f"/sandboxes/{sandbox.sandbox_id}").json()
    headers = {
        "E2b-Sandbox-Id": sandbox.sandbox_id,
        "E2b-Sandbox-Port": "49983",
        "X-Access-Token": detail["envdAccessToken"],
    }
    body = {"process": {"pid": start_tree(sandbox).pid}, "signal": "SIGNAL_SIGTERM"}
    assert node.request("POST", "/process.Process/SendSignal", body, headers=headers).status == 200
    wait_until(lambda: not sleepers(sandbox), "the tree has ended")


def test_commands_run_and_are_killed_whatever_the_guest_does_to_its_cgroups(sandbox):
    for change in (
        "rmdir /sys/fs/cgroup/aenv/*/ 2>/dev/null; true",
        "umount /sys/fs/cgroup",
        "mount -t cgroup2 none /sys/fs/cgroup",
    ):
        output(sandbox, change, "root")
        start_tree(sandbox).kill()
        wait_until(lambda: not sleepers(sandbox), f"the tree has ended, after {change}")

    # With no cgroup to be had, a kill still reaches the process group.
    output(sandbox, "mount -o remount,ro /sys/fs/cgroup", "root")
    start_tree(sandbox, "sleep 301 | sleep 302").kill()
    wait_until(lambda: not sleepers(sandbox), "the pipeline has ended")


@pytest.mark.parametrize("user", ["user", pytest.param("root", marks=pytest.mark.full)])
def test_the_next_command_starts_beside_a_fork_bomb_which_can_be_killed(sandbox, user):
    script = "cut -d: -f3 /proc/self/cgroup; exec 2>/dev/null; :(){ :|:& };:"
    bomb = sandbox.commands.run(script, background=True, user=user, timeout=0)
    cgroup = "/sys/fs/cgroup" + next(iter(bomb))[0].strip()
    refusals = f"cut -d' ' -f2 {cgroup}/pids.events"
    wait_until(lambda: output(sandbox, refusals, user) != "0", "the bomb is at its limit", 600)
    assert output(sandbox, "echo alive | cat", user) == "alive"
    assert bomb.kill()
    gone = f"test -e {cgroup} || echo gone"
    wait_until(lambda: output(sandbox, gone), "the bomb has ended", 600)
