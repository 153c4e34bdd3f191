"""A node that is stopped cleanly leaves nothing running, and comes back with everything."""

import time

from e2b import Sandbox

from harness import wait_until


def test_sigterm_pauses_every_sandbox_and_a_start_resumes_those_that_ran(new_node):
    node = new_node()
    running, paused, killed = (Sandbox.create(timeout=900, metadata={"a": "b"}) for _ in range(3))
    for sandbox in (running, paused):
        sandbox.commands.run("echo -n $E2B_SANDBOX_ID | tee on-disk /dev/shm/in-memory")
    sleeper = running.commands.run("sleep infinity", background=True, timeout=0)
    sleeper.disconnect()
    running.create_snapshot(name="kept")
    paused.pause()
    killed.kill()
    snapshots = node.snapshots()
    began = time.time()
    left = running.get_info().end_at.timestamp() - began

    assert node.stop() == 0
    stopped = time.time()
    assert node.processes() == set()
    assert node.mounts() == []
    wait_until(lambda: time.time() > stopped + 3, "some time has passed")
    restarted = time.time()
    node.start()

    assert running.files.read("on-disk") == running.sandbox_id, "the old handle works"
    deadline = running.get_info().end_at.timestamp()
    assert restarted + left - (stopped - began) <= deadline <= time.time() + left + 1
    assert {s["sandboxID"]: (s["state"], s["metadata"]) for s in node.sandboxes()} == {
        running.sandbox_id: ("running", {"a": "b"}),
        paused.sandbox_id: ("paused", {"a": "b"}),
    }
    assert node.snapshots() == snapshots
    for sandbox in (running, paused):
        sandbox.connect()
        assert sandbox.files.read("on-disk") == sandbox.sandbox_id
        assert sandbox.files.read("/dev/shm/in-memory") == sandbox.sandbox_id
    assert [process.pid for process in running.commands.list()] == [sleeper.pid]
    assert Sandbox.create("kept").files.read("/dev/shm/in-memory") == running.sandbox_id

    node.delete_everything()
    node.assert_no_leaks()


def test_a_generated_key_is_private_and_survives_a_restart(new_node):
    node = new_node(env={"AENV_API_KEY": ""})
    key_file = node.home / "secrets/api-key"
    assert key_file.stat().st_mode & 0o077 == 0
    assert node.request("GET", "/v2/sandboxes").status == 401
    node.api_key = key_file.read_text().strip()
    node.restart()
    assert node.request("GET", "/v2/sandboxes").status == 200
    assert node.api_key not in node.log()
