"""The node is killed, or replaced, and no sandbox notices."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

from harness import failpoints, wait_until
from harness.witness import Witness, ending, make_template


@pytest.fixture
def witness(node):
    make_template(node)
    return Witness.create(node)


def test_a_killed_nodes_guests_run_on_and_are_adopted_as_they_were(node, witness):
    sandbox = Sandbox.connect(witness.sandbox_id)
    detail = node.request("GET", f"/sandboxes/{sandbox.sandbox_id}").json()
    vms, processes = node.vms(), sandbox.commands.list()
    witness.write()
    upper = node.home / "vms" / sandbox.sandbox_id / "disk0.upper"

    node.kill()
    written = upper.stat().st_mtime_ns
    wait_until(lambda: upper.stat().st_mtime_ns != written, "the guest writes with no node")
    node.start()

    assert node.request("GET", f"/sandboxes/{sandbox.sandbox_id}").json() == detail
    assert (node.vms(), sandbox.commands.list()) == (vms, processes)
    witness.check()


def test_a_deadline_that_passed_while_no_node_ran_is_applied_unless_a_renewal_waits(node):
    pausing, renewed = Sandbox.create(), Sandbox.create()
    killing = Sandbox.create(lifecycle={"on_timeout": "kill"})
    for sandbox in (pausing, renewed, killing):
        sandbox.set_timeout(6)
    deadline = killing.get_info().end_at.timestamp()
    node.kill()
    with ThreadPoolExecutor(1) as pool:
        renewing = pool.submit(renewed.set_timeout, 900)
        wait_until(lambda: time.time() > deadline, "the deadlines have passed")
        node.start()
        renewing.result()
    assert ending(node, killing.sandbox_id)["reason"] == "expired"
    wait_until(lambda: node.state(pausing.sandbox_id) == "paused", "it is paused")
    assert node.state(renewed.sandbox_id) == "running"


@pytest.mark.parametrize("shift", [0, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 2))])
def test_a_crash_between_any_two_steps_of_a_capture_loses_nothing(node, witness, shift):
    for number, failpoint in enumerate(failpoints.CAPTURE_STEPS):
        witness.write()
        failpoints.OPERATIONS[(number + shift) % 3](node, witness, failpoint)
        witness.check()


def test_a_crash_while_a_vm_starts_or_goes_leaves_one_vm_per_sandbox(node, witness):
    for failpoint in failpoints.LAUNCH_STEPS:
        witness.write()
        failpoints.fork(node, witness, failpoint)
        Sandbox.pause(witness.sandbox_id)
        route = f"/v2/sandboxes/{witness.sandbox_id}/connect"
        assert failpoints.interrupted(node, failpoint, route, {}).status == 201
        witness.check()
    failpoints.pause(node, witness, "release-killed")
    witness.check()
    assert list(node.vms().values()) == [witness.sandbox_id]
    created = failpoints.interrupted(
        node, "launch-spawned", "/v2/sandboxes", {"templateID": "base"}
    )
    route = f"/sandboxes/{created.json()['sandboxID']}"
    assert failpoints.interrupted(node, "release-killed", route, None, "DELETE").status == 204
    assert [row["sandboxID"] for row in node.sandboxes()] == [witness.sandbox_id]


def test_an_idempotency_key_gives_the_first_answer_again_after_a_crash(node):
    def create(**body):
        body = {"templateID": "base", **body}
        return node.request("POST", "/v2/sandboxes", body, headers={"Idempotency-Key": "create-1"})

    first = create()
    node.kill()
    node.start()
    again = create()
    assert (again.status, again.json(), len(node.sandboxes())) == (201, first.json(), 1)
    other = create(timeout=60)
    assert (other.status, other.json()["error_code"]) == (409, "idempotency_request_mismatch")


def test_a_second_node_is_refused_unless_it_takes_over(node, sandbox):
    assert node.spawn().wait() == 1
    assert "--takeover" in node.log().splitlines()[-1]
    assert sandbox.is_running()


def test_a_successor_that_cannot_run_leaves_the_node_in_place(node, sandbox):
    assert node.spawn("--takeover", env={"AENV_API_KEY": "not a key"}).wait() == 1
    assert sandbox.is_running() and node.running()


def test_a_guest_that_was_stopped_for_long_gets_its_clock_back(node, sandbox):
    node.kill()
    node.start(env={"AENV_FAILPOINT": "capture-stopped"})
    route = f"/sandboxes/{sandbox.sandbox_id}/snapshots"
    failpoints.unanswered(node, lambda: node.request("POST", route, {}))
    stopped = time.time()
    wait_until(lambda: time.time() > stopped + 3, "the guest's clock is well behind")
    node.start()

    def is_not_behind():
        before = time.time()
        sandbox.files.write("now", "")
        return sandbox.files.get_info("now").modified_time.timestamp() > before - 1

    wait_until(is_not_behind, "the guest has caught up", 30)


def test_a_takeover_refuses_no_connection_and_breaks_no_stream(node, sandbox):
    stream = sandbox.commands.run("read line; echo $line", background=True, stdin=True, timeout=0)
    vms, over = node.vms(), threading.Event()

    def keep_asking():
        answers = []
        while not over.is_set():
            route = f"/sandboxes/{sandbox.sandbox_id}/timeout"
            answers.append(node.request("POST", route, {"timeout": 900}).status)
        return answers

    old = node.process
    with ThreadPoolExecutor() as pool:
        asking = [pool.submit(keep_asking) for _ in range(3)]
        try:
            starts = node.log().count("listening on")
            node.process = node.spawn("--takeover")
            wait_until(lambda: node.log().count("listening on") > starts, "the new node listens")
            assert sandbox.is_running()
        finally:
            over.set()
        assert {status for client in asking for status in client.result()} == {204}

    sandbox.commands.send_stdin(stream.pid, "across\n")
    assert stream.wait().stdout == "across\n"
    assert old.wait(timeout=60) == 0
    assert node.vms() == vms
    assert node.request("GET", f"/sandboxes/{sandbox.sandbox_id}/events").status == 200
