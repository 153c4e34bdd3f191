"""The agent when memory or disk runs out, a reader stalls, or a file is huge."""

import hashlib
import random

import pytest
from e2b import CommandExitException, NotEnoughSpaceException, SandboxException

from harness import procfs, wait_until

# More than the agent keeps for a reader, with all the sockets on the way.
FLOOD = 32_000_000


def agent_status(sandbox):
    return sandbox.commands.run("cat /proc/$PPID/status").stdout


def test_a_command_that_exhausts_memory_is_told_so_and_nothing_else_dies(sandbox):
    bystander = sandbox.commands.run("head -n 1", background=True, stdin=True, timeout=0)
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run("tail /dev/zero", timeout=0)
    assert raised.value.error == "signal: killed: the sandbox ran out of memory"
    bystander.send_stdin("alive\n")
    assert bystander.wait().stdout == "alive\n"


def test_an_upload_to_a_full_disk_says_so(sandbox):
    sandbox.commands.run("mount -t tmpfs -o size=64k tmpfs /mnt", user="root")
    with pytest.raises(NotEnoughSpaceException):
        sandbox.files.write("/mnt/large", bytes(1 << 20))


def test_a_stalled_reader_holds_up_no_other(sandbox):
    script = f"read; head -c {FLOOD} /dev/zero"
    stalled = sandbox.commands.run(script, background=True, stdin=True, timeout=0)
    reader = sandbox.commands.connect(stalled.pid, timeout=0)
    stalled.send_stdin("\n")
    assert len(reader.wait().stdout) == FLOOD
    with pytest.raises(SandboxException, match="fell more than 8 MiB behind"):
        stalled.wait()


@pytest.mark.full
def test_a_command_finishes_though_its_only_reader_stalls(sandbox):
    stalled = sandbox.commands.run(f"head -c {FLOOD} /dev/zero", background=True, timeout=0)
    wait_until(lambda: not sandbox.commands.list(), "the command has finished")
    with pytest.raises(SandboxException, match="fell more than 8 MiB behind"):
        stalled.wait()


@pytest.mark.full
def test_a_gibibyte_passes_each_way_in_bounded_memory(node, sandbox):
    block = random.Random(0).randbytes((1 << 20) - 8)
    sent, received = hashlib.md5(), hashlib.md5()

    def content():
        for n in range(1024):
            chunk = n.to_bytes(8) + block
            sent.update(chunk)
            yield chunk

    pid = node.front_pid("server")
    with open(f"/proc/{pid}/clear_refs", "w") as peak:
        peak.write("5")
    before = procfs.status_kib(pid, "VmHWM")

    sandbox.files.write("huge", content(), request_timeout=0)
    assert sandbox.files.get_info("huge").size == 1 << 30
    for chunk in sandbox.files.read("huge", format="stream", request_timeout=0):
        received.update(chunk)
    assert received.digest() == sent.digest()

    agent = procfs.kib(agent_status(sandbox), "VmHWM")
    growth = procfs.status_kib(pid, "VmHWM") - before
    print(f"peak memory: agent {agent} KiB, node {growth} KiB more than before")
    assert agent < 16 << 10
    assert growth < 64 << 10
