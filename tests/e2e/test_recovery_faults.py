"""Something other than the node fails: a VMM, the block daemon, the journal."""

import os
import signal
import time

import pytest
from e2b import Sandbox
from e2b.exceptions import SandboxNotRunningException

from harness import wait_until
from harness.witness import Witness, ending, make_template


def test_a_dead_vmm_ends_its_sandbox_and_its_streams_with_the_reason(node, sandbox):
    stream = sandbox.commands.run("sleep infinity", background=True, timeout=0)
    os.kill(node.vm_pid(sandbox.sandbox_id), signal.SIGKILL)
    with pytest.raises(SandboxNotRunningException):
        stream.wait()
    last = ending(node, sandbox.sandbox_id)
    assert (last["reason"], last["platform_fault"]) == ("vm_crashed", True)
    assert "signal 9" in last["detail"]


def test_a_vmm_that_died_while_no_node_ran_is_not_taken_for_an_expiry(node):
    sandbox = Sandbox.create(lifecycle={"on_timeout": "kill"})
    pid = node.vm_pid(sandbox.sandbox_id)
    sandbox.set_timeout(3)
    deadline = sandbox.get_info().end_at.timestamp()
    node.kill()
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: time.time() > deadline, "the deadline has passed")
    node.start()
    assert ending(node, sandbox.sandbox_id)["reason"] == "vm_crashed"


@pytest.mark.parametrize("key", ["o", "c"], ids=["power-off", "panic"])
def test_a_guest_that_stops_itself_is_no_fault_of_the_platform(node, sandbox, key):
    with pytest.raises(SandboxNotRunningException):
        sandbox.commands.run(f"echo {key} >/proc/sysrq-trigger; sleep infinity", user="root")
    last = ending(node, sandbox.sandbox_id)
    assert (last["reason"], last["platform_fault"]) == ("guest_stopped", False)


def test_guests_carry_on_through_kills_of_the_block_daemon(node):
    make_template(node)
    witness = Witness.create(node)
    for role in ["server", "server", "supervisor", "server"]:
        witness.write()
        pid = node.block_pid(role)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda r=role, old=pid: node.block_pid(r) not in (old, None), "it is replaced")
        witness.check()
        Sandbox.pause(witness.sandbox_id)
        Sandbox.connect(witness.sandbox_id)
    witness.check()


def test_a_device_that_cannot_be_recovered_ends_its_sandbox_and_no_other(node, sandbox):
    upper = node.home / "vms" / sandbox.sandbox_id / "disk0.upper"
    neighbour = Sandbox.create(timeout=900)
    upper.unlink()
    os.kill(node.block_pid("server"), signal.SIGKILL)
    assert ending(node, sandbox.sandbox_id)["reason"] == "block_daemon_lost"
    assert neighbour.commands.run("echo whole").stdout == "whole\n"


def test_losing_the_whole_daemon_ends_running_sandboxes_and_keeps_their_checkpoints(node):
    make_template(node)
    running, paused = Witness.create(node), Witness.create(node)
    for witness in (running, paused):
        witness.write()
        Sandbox.pause(witness.sandbox_id)
    Sandbox.connect(running.sandbox_id)

    daemon = [node.block_pid("server"), node.block_pid("supervisor")]
    for how in (signal.SIGSTOP, signal.SIGKILL):
        for pid in daemon:
            os.kill(pid, how)

    last = ending(node, running.sandbox_id)
    assert last["reason"] == "block_daemon_lost"
    Sandbox.connect(paused.sandbox_id)
    paused.check()
    running.copy(Witness.create(node, last["kept"]).sandbox_id).check()


def test_a_damaged_journal_stops_the_node_until_it_is_repaired(new_node):
    node = new_node()
    sandbox = Sandbox.create()
    sandbox.files.write("kept", "whole")
    sandbox.pause()
    Sandbox.create().kill()
    assert node.stop() == 0
    (segment,) = node.home.glob("journal/*.segment")
    damaged = bytearray(segment.read_bytes())
    # A sector is 512 bytes, so this is in the batch before the last: the second sandbox's kill.
    damaged[len(damaged.rstrip(b"\0")) - 700] ^= 1
    segment.write_bytes(damaged)
    layers = node.layers()

    assert node.spawn().wait() == 1
    complaint = node.log().splitlines()[-1]
    assert segment.name in complaint and "offset" in complaint
    assert (segment.read_bytes(), node.layers()) == (damaged, layers)
    verdict = node.cli("journal", "verify", check=False)
    assert verdict.returncode == 1 and segment.name in verdict.stdout + verdict.stderr

    node.cli("journal", "repair")
    (original,) = node.home.glob(f"journal.before-repair-*/{segment.name}")
    assert original.read_bytes() == damaged
    node.start()
    assert sandbox.connect().files.read("kept") == "whole"
