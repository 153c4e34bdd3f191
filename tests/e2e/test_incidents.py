"""What harms or holds up a guest without ending it: the guest is kept, and an event says why."""

import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest
from e2b import CommandExitException, NotFoundException, Sandbox, SandboxNotRunningException

from harness import failpoints, wait_until
from harness.images import output
from harness.s3 import S3
from harness.witness import ending, incidents


def blame(node, sandbox):
    return {
        cause: it["platform_fault"] for cause, it in incidents(node, sandbox.sandbox_id).items()
    }


def test_a_guest_that_cannot_be_resumed_is_kept_until_it_can_be(new_node):
    node = new_node()
    sandbox = Sandbox.create(timeout=900)
    sandbox.files.write("/dev/shm/kept", "whole")
    vmm = node.vm_pid(sandbox.sandbox_id)
    node.kill()
    node.start(env={"AENV_FAILPOINT": "capture-marked"})
    route = f"/sandboxes/{sandbox.sandbox_id}/snapshots"
    failpoints.unanswered(node, lambda: node.request("POST", route, {}))

    control = node.home / "vms" / sandbox.sandbox_id / "control.sock"
    away = control.rename(control.with_name("away"))
    node.start()
    wait_until(node.snapshots, "the snapshot is finished")
    assert blame(node, sandbox) == {"vmm_unresponsive": True}
    node.kill()
    node.start()
    away.rename(control)
    assert sandbox.files.read("/dev/shm/kept") == "whole"
    assert node.vm_pid(sandbox.sandbox_id) == vmm


@contextmanager
def spare_descriptors(pid, count):
    limit = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    taken = {int(name) for name in os.listdir(f"/proc/{pid}/fd")}
    free = sorted(set(range(len(taken) + count)) - taken)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (free[count - 1] + 1, limit[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limit)


def test_a_node_that_runs_out_of_descriptors_at_any_step_ends_no_guest(new_node):
    node = new_node()
    sandbox = Sandbox.create(timeout=900)
    sandbox.files.write("/dev/shm/kept", "whole")
    vmm, route = node.vm_pid(sandbox.sandbox_id), f"/sandboxes/{sandbox.sandbox_id}"
    for method, path, body in [
        ("POST", "snapshots", {}),
        ("PUT", "network", {"denyOut": ["0.0.0.0/0"]}),
    ]:
        statuses = []
        for count in (1, 2, 3, 4, 6):
            with ThreadPoolExecutor() as pool, spare_descriptors(node.process.pid, count):
                reply = pool.submit(node.request, method, f"{route}/{path}", body)
                # Some steps are repeated until they have their descriptor.
                wait([reply], timeout=2)
            statuses.append(reply.result().status)
            assert sandbox.files.read("/dev/shm/kept") == "whole"
        assert 500 in statuses, path
    assert (node.vm_pid(sandbox.sandbox_id), blame(node, sandbox)["egress_lost"]) == (vmm, True)
    sandbox.pause()


def test_a_guests_own_lack_of_memory_is_an_event_that_blames_no_platform(node, sandbox):
    assert blame(node, sandbox) == {}
    with pytest.raises(CommandExitException):
        sandbox.commands.run(
            "echo 1000 >/proc/self/oom_score_adj; echo f >/proc/sysrq-trigger; sleep 99",
            user="root",
        )
    sandbox.kill()
    assert blame(node, sandbox) == {"guest_out_of_memory": False}
    assert "Killed process" in incidents(node, sandbox.sandbox_id)["guest_out_of_memory"]["detail"]
    assert ending(node, sandbox.sandbox_id)["reason"] == "requested"


def test_a_restart_of_the_agent_is_an_event_on_that_sandbox_alone(node, sandbox):
    sandbox.commands.run("(sleep 1; kill -9 $PPID) >/dev/null 2>&1 &", user="root")
    assert wait_until(lambda: blame(node, sandbox), "it is noticed") == {"agent_restarted": True}
    wait_until(sandbox.is_running, "the agent is back")
    copy = Sandbox.create(sandbox.create_snapshot().snapshot_id)
    assert blame(node, copy) == {}


def test_an_io_error_is_an_event_and_the_panic_after_it_is_the_platforms_fault(node, sandbox):
    sandbox.commands.run("head -c 4M /dev/urandom >/file; sync", user="root")
    os.truncate(node.home / "vms" / sandbox.sandbox_id / "disk0.upper", 4096)
    with pytest.raises(CommandExitException, match="Input/output error"):
        sandbox.commands.run("dd if=/file of=/dev/null iflag=direct bs=1M", user="root")
    assert blame(node, sandbox) == {"io_error": True}
    sandbox.commands.run("sleep 1; echo c >/proc/sysrq-trigger", user="root", background=True)
    last = ending(node, sandbox.sandbox_id)
    assert (last["reason"], last["platform_fault"]) == ("storage_failed", True)


@pytest.mark.full
def test_a_guest_outlasts_a_long_outage_of_the_bucket_that_holds_its_memory(new_node, tmp_path):
    with S3(tmp_path / "s3") as s3:
        config = s3.node_config() + "[ublk.overlaybd]\ndownload_enable = false\n"
        new_node(config=config)
        source = Sandbox.create(timeout=900)
        read = "md5sum /dev/shm/big big"
        output(source, "head -c 16M /dev/urandom >/dev/shm/big; head -c 8M /dev/urandom >big")
        sums = output(source, read)
        output(source, "sync; echo 3 >/proc/sys/vm/drop_caches", user="root")
        snapshot = source.create_snapshot(name="shared").snapshot_id
        source.kill()

        node = new_node(config=config)
        sandbox = Sandbox.create(snapshot, timeout=900)
        reading = sandbox.commands.run(f"read; {read}", background=True, stdin=True, timeout=0)
        s3.stop()
        until = time.monotonic() + 75
        with ThreadPoolExecutor() as pool:
            pool.submit(sandbox.commands.send_stdin, reading.pid, "\n", request_timeout=600)
            harm = wait_until(lambda: blame(node, sandbox), "a read waits", 300)
            wait_until(lambda: time.monotonic() > until, "the outage is a long one")
            s3.start()
        assert reading.wait().stdout.strip() == sums
        assert harm == blame(node, sandbox) == {"origin_unreachable": True}


def test_the_404_of_an_ended_sandbox_names_the_reason_which_its_events_have_by_then(node, sandbox):
    route = f"/sandboxes/{sandbox.sandbox_id}"
    os.kill(node.vm_pid(sandbox.sandbox_id), signal.SIGKILL)
    while (reply := node.request("GET", route)).status == 200:
        pass
    last = node.request("GET", f"{route}/events").json()[-1]
    assert (reply.status, last["kind"], last["reason"]) == (404, "killed", "vm_crashed")
    for refusal in (reply, node.request("POST", f"{route}/timeout", {"timeout": 9})):
        assert "ended as vm_crashed, a fault of the platform: the VMM" in refusal.json()["message"]
    with pytest.raises(NotFoundException):
        sandbox.connect()
    told = "The sandbox was not found: it ended as vm_crashed, a fault of the platform: The sandbox"
    for call in (sandbox.commands.run, sandbox.files.read):
        with pytest.raises(SandboxNotRunningException, match=told):
            call("true")
    assert not sandbox.is_running()

    killed = Sandbox.create()
    killed.kill()
    message = node.request("GET", f"/sandboxes/{killed.sandbox_id}").json()["message"]
    assert message == f"sandbox {killed.sandbox_id} was not found: it ended as requested"
