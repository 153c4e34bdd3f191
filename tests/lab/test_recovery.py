"""Crashes and power cuts on KVM and ublk."""

import json

import pytest
from e2b import Sandbox

from harness import chaos, failpoints
from harness.witness import Witness, ending, make_template


def test_a_power_cut_keeps_paused_sandboxes_snapshots_and_last_checkpoints(node):
    make_template(node)
    running, paused = Witness.create(node), Witness.create(node)
    running.write()
    Sandbox.pause(running.sandbox_id)
    Sandbox.connect(running.sandbox_id, timeout=900)
    at_checkpoint = running.copy("")
    running.write()
    paused.write()
    Sandbox.pause(paused.sandbox_id)

    node.lab.cut_power()
    node.lab.boot()
    node.start()

    last = ending(node, running.sandbox_id)
    assert (last["reason"], last["platform_fault"]) == ("host_restarted", True)
    Sandbox.connect(paused.sandbox_id)
    paused.check()
    at_checkpoint.copy(Witness.create(node, last["kept"]).sandbox_id).check()
    node.cli("journal", "verify")


def test_a_vmm_that_the_kernel_kills_for_memory_is_told_from_a_crash(node):
    sandbox = Sandbox.create(timeout=900)
    pid = json.loads(node.lab.run(f"cat {node.home}/vms/*/vm.json").stdout)["pid"]
    node.lab.run(f"echo 1000 >/proc/{pid}/oom_score_adj; echo f >/proc/sysrq-trigger")
    assert ending(node, sandbox.sandbox_id)["reason"] == "host_out_of_memory"


@pytest.mark.full
def test_kills_of_the_node_and_the_block_daemon_under_load_lose_no_sandbox(node):
    make_template(node)
    rounds = iter(range(1000))

    def kill(_):
        node.kill()
        if next(rounds) % 3 == 2:
            node.lab.run(f"kill -9 $(cat {node.home}/block/server.pid)")
        node.start(wait=False)

    chaos.survive(node, kill, rounds=12, trainers=1, longest_life=10)


@pytest.mark.full
def test_a_crash_between_any_two_steps_of_a_capture_loses_nothing(node):
    make_template(node)
    witness = Witness.create(node)
    for number, failpoint in enumerate(failpoints.CAPTURE_STEPS):
        witness.write()
        failpoints.OPERATIONS[number % 3](node, witness, failpoint)
        witness.check()
