"""An idle sandbox gives its memory back, and neither its clients nor its programs can tell."""

import random
import signal
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import PtySize, Sandbox

from harness import Node, procfs, wait_until
from harness.failpoints import SLEEP_STEPS, WAKE_STEPS
from harness.internet import RESOLVER, Internet
from harness.memory import Hog, await_sleep, check_timers, events, is_asleep
from harness.witness import LIFETIME

SOON = "[orchestrator]\nidle_sleep_secs = 1\nmetrics_interval_secs = 1\n"
#: Each of these is waiting for something that a sleep would lose, or put off.
RESTLESS = [
    "while :; do sleep 0.5; done",
    """python3 -ISc 'import socket as s; a = s.socket(type=s.SOCK_DGRAM)
a.bind(("", 0)); a.recv(1)'""",
    """python3 -ISc 'import socket as s; a, b = s.socketpair()
a.setsockopt(s.SOL_SOCKET, s.SO_RCVTIMEO, (900).to_bytes(16, "little")); a.recv(1)'""",
]


@pytest.fixture(scope="module")
def sleepy_node(tmp_path_factory):
    config = SOON + f"[network.egress]\nresolvers = ['{RESOLVER}']\n"
    with Node(tmp_path_factory.mktemp("sleepy"), config=config) as node:
        yield node


@pytest.fixture
def sleepy(sleepy_node):
    sleepy_node.use()
    yield sleepy_node
    sleepy_node.delete_everything()
    sleepy_node.assert_no_leaks()


def create():
    return Sandbox.create(timeout=LIFETIME)


def test_by_default_it_sleeps_and_only_traffic_wakes_it(node, sandbox):
    (hog := Hog(sandbox, 4)).await_filled()
    # Its stream's keep-alive would wake it.
    hog.command.disconnect()
    wait_until(sandbox.get_metrics, "it has a sample")
    await_sleep(node, sandbox)
    wakes = events(node, sandbox, "wake_requested")
    assert sandbox.sandbox_id not in node.vms().values()
    sandbox.set_timeout(LIFETIME)
    assert [it.state.value for it in Sandbox.list().next_items()] == ["running"]
    asked = time.time()
    wait_until(
        lambda: any(it.timestamp.timestamp() > asked for it in sandbox.get_metrics()),
        "it has a sample from its sleep",
    )
    assert sandbox.get_metrics()[-1].mem_used > 0
    assert events(node, sandbox, "wake_requested") == wakes
    reader = sandbox.commands.connect(hog.command.pid, timeout=0)
    sandbox.commands.send_stdin(reader.pid, "whole\n")
    assert reader.wait().stdout == "whole 4\n"
    assert not events(node, sandbox, "incident")


def test_its_timers_go_off_on_time_and_its_clocks_are_right_across_a_crash(sleepy):
    def crash():
        sleepy.kill()
        sleepy.start()

    check_timers(sleepy, create(), 15, crash)


def test_a_terminal_and_a_download_go_on_and_a_reset_is_heard(sleepy, tmp_path):
    go_on = threading.Semaphore(0)

    def serve(connection):
        connection.sendall(b"first\n")
        go_on.acquire(timeout=300)
        connection.sendall(b"second\n")
        go_on.acquire(timeout=300)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.close()

    internet = Internet(tmp_path)
    internet.add_host(["slow.test"], {81: serve})
    with internet:
        sandbox = create()
        terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0)
        script = "cat </dev/tcp/slow.test/81 2>&1; true"
        output = iter(sandbox.commands.run(script, background=True, timeout=0))
        for line in ("first", "second"):
            assert next(output)[0] == f"{line}\n"
            await_sleep(sleepy, sandbox)
            go_on.release()
        assert "Connection reset" in "".join(it[0] for it in output)
    await_sleep(sleepy, sandbox)
    sandbox.pty.send_stdin(terminal.pid, b"echo $((6 * 7)); exit\n")
    shown = []
    terminal.wait(on_pty=shown.append)
    assert b"42" in b"".join(shown)


def test_a_guest_that_would_miss_something_stays_awake(sleepy):
    sandboxes = [create() for _ in RESTLESS]
    for sandbox, command in zip(sandboxes, RESTLESS, strict=True):
        sandbox.commands.run(command, background=True, timeout=0)
    # Each may have slept while it waited for its command.
    before = [events(sleepy, it, "sleep_requested") for it in sandboxes]
    idle = create()
    for _ in range(3):
        idle.commands.run("python3 -ISc 'import socket'")
        await_sleep(sleepy, idle)
    assert all(len(it.commands.list()) == 1 for it in sandboxes)
    assert [events(sleepy, it, "sleep_requested") for it in sandboxes] == before


@pytest.mark.full
def test_a_guest_that_stays_awake_gives_its_cold_cache_back(sleepy):
    sandbox = create()
    sandbox.commands.run(RESTLESS[0], background=True, timeout=0)
    sandbox.commands.run("head -c 200M /dev/zero >large; sync")
    vmm = sleepy.vm_pid(sandbox.sandbox_id)

    def used_mib():
        return procfs.kib(procfs.read(vmm, "status"), "RssAnon") >> 10

    full = used_mib()
    wait_until(lambda: used_mib() < full - 80, "the cache is given back", 300)
    assert sandbox.commands.run("cksum <large").stdout.split()[1] == str(200 << 20)


@pytest.mark.parametrize("rounds", [4, pytest.param(60, marks=pytest.mark.full)])
def test_no_command_is_left_asleep_however_it_meets_a_sleep(sleepy, rounds):
    def work(seed):
        sandbox, chance = create(), random.Random(seed)
        for number in range(rounds):
            time.sleep(chance.uniform(1, 1.5))
            # The first keep-alive, which would wake it, is later than this.
            result = sandbox.commands.run(f"sleep 0.2; echo {number}", timeout=45)
            assert result.stdout == f"{number}\n"
        await_sleep(sleepy, sandbox)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_a_sleeper_is_forked_and_outlives_every_process_of_its_host(new_node):
    node, sandbox = new_node(config=SOON), create()
    sandbox.commands.run("mkfifo gate; (read -r word <gate; echo $word >heard) >/dev/null 2>&1 &")
    await_sleep(node, sandbox)
    forked = node.request("POST", f"/sandboxes/{sandbox.sandbox_id}/fork", {"timeout": LIFETIME})
    child = Sandbox.connect(forked.json()[0]["sandbox"]["sandboxID"], timeout=LIFETIME)
    await_sleep(node, child)
    node.kill_all()
    node.start()
    for it in (sandbox, child):
        assert is_asleep(node, it)
        heard = it.commands.run("echo again >gate; until [ -s heard ]; do :; done; cat heard")
        assert heard.stdout == "again\n"


@pytest.mark.full
def test_a_crash_at_any_step_of_an_idle_sleep_leaves_no_command_asleep(new_node):
    node, sandbox = new_node(config=SOON), create()
    for step in SLEEP_STEPS + WAKE_STEPS:
        command = sandbox.commands.run(f"sleep 12; echo {step}", background=True, timeout=45)
        if step in WAKE_STEPS:
            await_sleep(node, sandbox)
        node.kill()
        node.start(env={"AENV_FAILPOINT": step}, wait=False)
        assert node.process.wait(timeout=300) == -signal.SIGKILL, step
        node.start()
        assert command.wait().stdout == f"{step}\n"
    node.cli("journal", "verify")
    node.delete_everything()
    node.assert_no_leaks()
