"""A host that is short of memory makes guests wait, and kills none."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from e2b import Sandbox

from harness import procfs, wait_until
from harness.failpoints import SLEEP_STEPS, WAKE_STEPS
from harness.memory import Hog, contained, crowd, events, is_asleep, limit_vmms, outgrow
from harness.witness import LIFETIME

#: In MiB. The first is above what one of these guests has, and leaves it no room to wake in.
SCANT, PLENTY = 150, 4096


def put_to_sleep(node, sandbox):
    limit_vmms(node, SCANT)
    wait_until(lambda: is_asleep(node, sandbox) and not node.vms(), "it is asleep")


def filled_hog():
    hog = Hog(Sandbox.create(timeout=LIFETIME), 8)
    hog.await_filled()
    return hog


@pytest.mark.parametrize(
    ("container_mib", "count", "mib"),
    [(768, 6, 192), pytest.param(1536, 30, 208, marks=pytest.mark.full)],
)
def test_guests_that_outgrow_a_containers_memory_all_finish(tmp_path, container_mib, count, mib):
    with contained(tmp_path, container_mib) as node:
        sandboxes = crowd(count)
        outgrow(sandboxes, mib)
        assert sum(bool(events(node, it, "woke")) for it in sandboxes) >= count // 2
        causes = {it["cause"] for each in sandboxes for it in events(node, each, "incident")}
        assert causes <= {"memory_short"}
        node.cli("journal", "verify")
        node.delete_everything()
        node.assert_no_leaks()


def test_the_front_holds_a_growing_guest_while_no_node_runs(tmp_path):
    with contained(tmp_path, 640) as node:
        sandbox = Sandbox.create(timeout=LIFETIME)
        sandbox.commands.run("true")
        vmm = node.vm_pid(sandbox.sandbox_id)
        wait_until((node.home / "front/routes" / sandbox.sandbox_id).exists, "it has a route")
        node.kill()
        hog = Hog(sandbox, 700)
        wait_until(lambda: procfs.status(vmm)["State"].startswith("T"), "it is held", 300)
        node.start()
        hog.await_filled()
        hog.check()


def test_a_sleeping_sandbox_runs_to_its_clients_and_its_lost_time_is_an_incident(new_node):
    node = new_node()
    sandbox = (hog := filled_hog()).sandbox
    sandbox.files.write("note", "before")
    put_to_sleep(node, sandbox)
    sandbox.set_timeout(LIFETIME)
    assert node.state(sandbox.sandbox_id) == "running"
    snapshot = sandbox.create_snapshot()
    incident, *_ = wait_until(lambda: events(node, sandbox, "incident"), "it has lost time")
    assert (incident["cause"], incident["platform_fault"]) == ("memory_short", True)
    assert not events(node, sandbox, "wake_requested")

    limit_vmms(node, PLENTY)
    hog.check()
    host, guest = time.time(), float(sandbox.commands.run("date +%s.%N").stdout)
    assert guest > host - 1
    assert Sandbox.create(snapshot.snapshot_id).files.read("note") == "before"


def test_a_sleeping_sandbox_is_paused_or_killed_whole_and_its_streams_then_end(new_node):
    node = new_node()
    hog = filled_hog()
    put_to_sleep(node, hog.sandbox)
    hog.sandbox.pause()
    with pytest.raises(Exception, match=r"\w"):
        hog.command.wait()
    limit_vmms(node, PLENTY)
    hog.command = hog.sandbox.connect(timeout=LIFETIME).commands.connect(hog.command.pid, timeout=0)
    hog.sandbox.commands.send_stdin(hog.command.pid, "again\n")
    assert hog.command.wait().stdout == "again 8\n"
    put_to_sleep(node, hog.sandbox)
    hog.sandbox.kill()
    node.assert_no_leaks()


def test_a_crash_at_any_step_of_a_sleep_or_a_wake_cuts_no_stream(new_node):
    node = new_node()
    hog = filled_hog()
    for step in SLEEP_STEPS + WAKE_STEPS:
        node.kill()
        node.start(env={"AENV_FAILPOINT": step})
        limit_vmms(node, SCANT)
        if step in WAKE_STEPS:
            put_to_sleep(node, hog.sandbox)
            limit_vmms(node, PLENTY)
        assert node.process.wait(timeout=300) == -signal.SIGKILL, step
        with suppress(ValueError):
            limit_vmms(node, PLENTY)
        node.start()
        assert hog.sandbox.commands.run(f"echo {step} >>steps; tail -1 steps").stdout == step + "\n"
    hog.check()
    node.cli("journal", "verify")
    node.delete_everything()
    node.assert_no_leaks()


def test_a_sleeping_sandbox_outlives_every_process_of_its_host(new_node):
    node = new_node()
    sandbox = (hog := filled_hog()).sandbox
    put_to_sleep(node, sandbox)
    node.kill_all()
    limit_vmms(node, PLENTY)
    node.start()
    reader = sandbox.commands.connect(hog.command.pid, timeout=0)
    sandbox.commands.send_stdin(reader.pid, "after\n")
    assert reader.wait().stdout == "after 8\n"
    assert "connections_lost" in {it["cause"] for it in events(node, sandbox, "incident")}


def test_a_guest_that_is_woken_to_flush_its_disks_does_so_across_a_crash(new_node):
    node = new_node()
    sandbox = Sandbox.create(timeout=LIFETIME)
    node.kill()
    node.start(env={"AENV_FAILPOINT": "wake-journalled"})
    sandbox.commands.run("echo buffered >note")
    put_to_sleep(node, sandbox)
    with ThreadPoolExecutor(1) as pool:
        route = f"/sandboxes/{sandbox.sandbox_id}/pause"
        pausing = pool.submit(node.request, "POST", route, {"memory": False}, timeout=300)
        wait_until(lambda: events(node, sandbox, "incident"), "the pause has waited")
        limit_vmms(node, PLENTY)
        assert node.process.wait(timeout=300) == -signal.SIGKILL
        node.start()
        assert pausing.result().status == 204
    assert "did not flush" not in node.log()
    assert sandbox.connect().files.read("note") == "buffered\n"
