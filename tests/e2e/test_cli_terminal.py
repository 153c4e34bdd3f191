"""`aenv connect` and completion, in tmux."""

import os
import re
import subprocess

import pytest
from e2b import Sandbox

from harness import aenv_binary, wait_until


class Tmux:
    """A server of its own, with bash in one window."""

    def __init__(self, directory):
        (directory / "aenv").symlink_to(aenv_binary())
        self.socket = directory / "tmux"
        self.env = {**os.environ, "PATH": f"{directory}:{os.environ['PATH']}", "PS1": "local> "}
        self("new-session", "-d", "-x", "120", "-y", "40", "bash", "--norc")
        self.shows("local>")

    def __call__(self, *args):
        command = ["tmux", "-f", "/dev/null", "-S", self.socket, *args]
        return subprocess.check_output(command, env=self.env, text=True)

    def shows(self, pattern):
        try:
            return wait_until(lambda: re.search(pattern, self.screen(), re.M), pattern)
        except TimeoutError:
            pytest.fail(f"no {pattern!r} in:\n{self.screen()}")

    def screen(self):
        return self("capture-pane", "-pJ").rstrip()

    def run(self, line, until):
        self("send-keys", "-l", line)
        self("send-keys", "Enter")
        return self.shows(until)


@pytest.fixture
def tmux(node, tmp_path):
    tmux = Tmux(tmp_path)
    yield tmux
    tmux("kill-server")


def test_connect_wakes_a_sandbox_follows_resizes_and_passes_ctrl_c(tmux, sandbox):
    sandbox.pause()
    tmux.run(f"aenv cn {sandbox.sandbox_id[:6]}", r"user@.*\$\Z")
    tmux.run("stty size", "^40 120")
    tmux("resize-window", "-x", "90", "-y", "30")
    tmux.run("until stty size | grep ^30; do :; done", "^30 90")

    tmux.run("sh -c 'echo asleep; exec sleep inf'", "^asleep")
    tmux("send-keys", "C-c")
    tmux.run("echo status $?", "^status 130")
    tmux.run("exit 7", r"local>\Z")
    tmux.run("echo left $?", "^left 7")


def test_a_shell_outlasts_leaving_it_a_crash_of_the_node_and_its_front_and_a_pause(
    node, tmux, sandbox
):
    tmux.run(f"aenv connect {sandbox.sandbox_id}", r"user@.*\$\Z")
    tmux.run("n=0; echo count $((++n))", "^count 1")
    tmux("send-keys", "~", ".")
    tmux.shows(r"The shell runs on[\s\S]*local>\Z")
    tmux.run(f"aenv connect {sandbox.sandbox_id} --reattach", "Back in shell")
    tmux.run("echo count $((++n))", "^count 2")

    # As one job, since the shell would lose a Ctrl-C that came between two.
    tmux.run("sh -c 'while sleep 0.2; do echo tick $((ticks += 1)); done'", "^tick 1")
    node.vanish()
    last = max(map(int, re.findall(r"tick (\d+)", tmux.screen())))
    node.start()
    wait_until(lambda: int(re.findall(r"tick (\d+)", tmux.screen())[-1]) > last + 2, "it is back")
    tmux("send-keys", "C-c")
    tmux.run("clear; echo count $((++n))", "^count 3")

    Sandbox.pause(sandbox.sandbox_id)
    again = tmux.shows(r"was paused\nTo go back: (.*?) *\nlocal>")[1]
    tmux.run(f"echo left $?; {again}", r"^left 130[\s\S]*Back in shell")
    tmux.run("echo count $((++n))", "^count 4")


def test_lists_are_tables_and_ids_complete_by_state(tmux, sandbox):
    paused = Sandbox.create(timeout=900)
    paused.pause()
    tmux.run("aenv ls; source <(aenv completion bash); echo done $?", r"^SANDBOX ID[\s\S]*^done 0")
    for command, it in [("resume", paused), ("exec", sandbox)]:
        tmux("send-keys", "C-u", f"aenv {command} ", *it.sandbox_id[:1], "Tab")
        tmux.shows(f"aenv {command} {it.sandbox_id}")
    env = {**os.environ, "AENV_COMPLETE": "fish"}
    offered = subprocess.check_output(
        [aenv_binary(), "--", "aenv", "resume", ""], env=env, text=True
    )
    assert paused.sandbox_id in offered and sandbox.sandbox_id not in offered
