"""Pause and resume lose nothing."""

import os
import signal
import time

import pytest
from e2b import GuestUnresponsiveException, Sandbox, SandboxNotRunningException

from harness import wait_until
from harness.memory import events

RESUMES_ON_TRAFFIC = {"on_timeout": "pause", "auto_resume": True}

# Both ends of one TCP connection. Each line of input is sent, and answered with the line before
# it, so there is always a line waiting in the socket when the sandbox is paused.
TCP_PAIR = """
import socket, sys
server = socket.create_server(("127.0.0.1", 0))
near = socket.create_connection(server.getsockname())
far = server.accept()[0].makefile()
near.sendall(b"start\\n")
print("connected", flush=True)
for line in sys.stdin:
    near.sendall(line.encode())
    print(far.readline(), end="", flush=True)
"""


def next_line(output):
    line = ""
    while not line.endswith("\n"):
        stdout, stderr, _ = next(output)
        assert not stderr
        line += stdout
    return line.strip()


def test_twenty_pauses_lose_no_unsynced_write_and_no_tcp_connection(sandbox):
    sandbox.files.write("pair.py", TCP_PAIR)
    pair = sandbox.commands.run("exec python pair.py", background=True, stdin=True, timeout=0)
    assert next_line(iter(pair)) == "connected"
    pair.disconnect()

    in_flight = "start"
    for round in range(20):
        write = f"echo {round} >>log; head -c 100k /dev/urandom | tee {round} | md5sum >>sums"
        sandbox.commands.run(write)
        assert sandbox.pause()
        sandbox.connect(timeout=900)

        attached = sandbox.commands.connect(pair.pid)
        attached.send_stdin(f"{round}\n")
        assert next_line(iter(attached)) == in_flight
        attached.disconnect()
        in_flight = str(round)

    sandbox.commands.run("sync; echo 3 >/proc/sys/vm/drop_caches", user="root")
    assert sandbox.files.read("log").split() == [str(round) for round in range(20)]
    sums = sandbox.commands.run("for file in {0..19}; do md5sum <$file; done").stdout
    assert sums == sandbox.files.read("sums")


def test_a_guest_paused_in_the_middle_of_writing_keeps_every_block(sandbox):
    sandbox.commands.run("head -c 4M /dev/urandom >/dev/shm/source")
    copy_until_told = """
        for ((i = 0; ; i++)); do
            dd if=/dev/shm/source of=copy$((i % 4)) bs=64k oflag=direct status=none || exit
            cmp /dev/shm/source copy$((i % 4)) || exit
            test -e stop && break
        done
        echo intact >verdict
    """
    writer = sandbox.commands.run(copy_until_told, background=True, timeout=0)
    writer.disconnect()
    wait_until(lambda: sandbox.files.exists("copy0"), "the writer has begun")
    for _ in range(5):
        sandbox.pause()
        sandbox.connect(timeout=900)
    sandbox.files.write("stop", "")
    wait_until(lambda: not sandbox.commands.list(), "the writer has ended")
    assert sandbox.files.read("verdict") == "intact\n"


def test_a_paused_sandbox_has_no_vm_and_takes_no_commands(node, sandbox):
    vmm = node.vm_pid(sandbox.sandbox_id)
    assert vmm in node.processes()
    assert sandbox.pause()
    wait_until(lambda: vmm not in node.processes(), "the VMM has ended")
    assert not sandbox.is_running()
    assert not sandbox.pause()
    with pytest.raises(SandboxNotRunningException):
        sandbox.commands.run("true")


def test_a_resumed_sandbox_keeps_its_token_environment_and_boot(node):
    sandbox = Sandbox.create(envs={"SECRET": "kept"})
    identity = "echo $SECRET $E2B_SANDBOX_ID; cat /proc/sys/kernel/random/boot_id"
    before = sandbox.commands.run(identity).stdout
    assert before.startswith(f"kept {sandbox.sandbox_id}\n")
    sandbox.pause()
    Sandbox.connect(sandbox.sandbox_id)
    assert sandbox.commands.run(identity).stdout == before


def test_the_clock_catches_up_after_a_pause(sandbox):
    sandbox.pause()
    paused_at = time.time()
    wait_until(lambda: time.time() > paused_at + 3, "the guest's clock is well behind")
    sandbox.connect()
    before = time.time()
    guest = float(sandbox.commands.run("echo $EPOCHREALTIME").stdout)
    assert before - 1 < guest < time.time() + 1


def boot_id(sandbox):
    return sandbox.files.read("/proc/sys/kernel/random/boot_id")


def pause_mode(node, sandbox):
    return node.request("GET", f"/sandboxes/{sandbox.sandbox_id}").json().get("pauseMode")


def test_a_pause_without_memory_keeps_unsynced_files_and_boots_afresh(node):
    sandbox = Sandbox.create(envs={"SECRET": "kept"}, lifecycle=RESUMES_ON_TRAFFIC)
    first_boot = boot_id(sandbox)
    sandbox.commands.run("sleep 900", background=True, timeout=0).disconnect()
    sandbox.files.write("work", "unsynced")
    assert sandbox.pause(mode="filesystem", strict=True)
    assert not sandbox.is_running(), "traffic must not boot it"
    assert pause_mode(node, sandbox) == "filesystem"

    sandbox.connect()
    assert boot_id(sandbox) != first_boot
    assert sandbox.commands.list() == []
    assert sandbox.commands.run("cat work; echo $SECRET").stdout == "unsyncedkept\n"
    assert pause_mode(node, sandbox) is None

    second_boot = boot_id(sandbox)
    sandbox.pause()
    assert pause_mode(node, sandbox) == "full"
    assert boot_id(sandbox) == second_boot


@pytest.mark.full
def test_a_connect_without_memory_boots_only_a_paused_sandbox(node, sandbox):
    first_boot = boot_id(sandbox)
    sandbox.commands.run("echo saved >work; sync")
    assert boot_id(sandbox.connect(on_resume="reboot")) == first_boot
    resume = f"/sandboxes/{sandbox.sandbox_id}/resume"
    assert node.request("POST", resume, {"memory": False}).status == 409
    sandbox.pause()
    assert boot_id(sandbox.connect(on_resume="reboot")) != first_boot
    assert sandbox.files.read("work") == "saved\n"


@pytest.mark.full
def test_expiry_can_pause_without_memory(node):
    sandbox = Sandbox.create(lifecycle={"on_timeout": {"action": "pause", "mode": "filesystem"}})
    first_boot = boot_id(sandbox)
    sandbox.files.write("work", "unsynced")
    sandbox.set_timeout(0)
    assert wait_until(lambda: pause_mode(node, sandbox), "it is paused") == "filesystem"
    assert sandbox.connect().files.read("work") == "unsynced"
    assert boot_id(sandbox) != first_boot


def test_a_snapshot_without_memory_boots_and_leaves_its_source_whole(sandbox):
    first_boot = boot_id(sandbox)
    sandbox.files.write("work", "before")
    snapshot = sandbox.create_snapshot(mode="filesystem")
    sandbox.files.write("later", "after")
    clone = Sandbox.create(snapshot.snapshot_id)
    assert (clone.files.read("work"), clone.files.exists("later")) == ("before", False)
    assert boot_id(clone) != first_boot

    sandbox.pause()
    assert boot_id(sandbox.connect()) == first_boot
    sandbox.commands.run("sync; echo 3 >/proc/sys/vm/drop_caches", user="root")
    assert sandbox.files.read("work") + sandbox.files.read("later") == "beforeafter"


@pytest.mark.full
def test_a_strict_pause_leaves_a_silent_guest_running(node, sandbox):
    vmm = node.vm_pid(sandbox.sandbox_id)
    os.kill(vmm, signal.SIGSTOP)
    try:
        with pytest.raises(GuestUnresponsiveException):
            sandbox.pause(strict=True)
    finally:
        os.kill(vmm, signal.SIGCONT)
    assert node.state(sandbox.sandbox_id) == "running"
    assert sandbox.commands.run("echo alive").stdout == "alive\n"


def test_an_emulated_kernel_avoids_the_instruction_that_qemu_gets_wrong(node, sandbox):
    """With `cmpxchg16b` in the kernel's allocator, a restore now and then ends in a panic."""
    kernel_uses_it = "cx16" in sandbox.files.read("/proc/cpuinfo").split()
    assert kernel_uses_it == ("accelerator=kvm" in node.backends())
    loader = sandbox.commands.run("/lib64/ld-linux-x86-64.so.2 --help").stdout
    assert "x86-64-v2 (supported" in loader


def test_a_mass_expiry_saves_a_few_at_a_time_and_holds_up_no_client(node, sandbox):
    count = len(os.sched_getaffinity(0)) // 2 + 5
    abandoned = sandbox.fork(count=count, timeout=900)
    pids = [node.vm_pid(it.sandbox_id) for it in abandoned]
    try:
        for it, pid in zip(abandoned, pids, strict=True):
            # Its capture then lasts for as long as the test likes.
            os.kill(pid, signal.SIGSTOP)
            it.set_timeout(0)
        wait_until(
            lambda: all(events(node, it, "pause_requested") for it in abandoned), "all expire"
        )
        wait_until(lambda: [*node.home.glob("vms/*/capture-*.begun")], "one is being saved")
        sandbox.pause()
        # A client that comes back for the last in the queue does not wait for the others.
        os.kill(pids.pop(), signal.SIGCONT)
        abandoned.pop().kill()
        assert 0 < len(list(node.home.glob("vms/*/capture-*.begun"))) < len(pids)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    wait_until(lambda: not node.vms(), "all are paused")
    assert abandoned[-1].connect().commands.run("echo back").stdout == "back\n"
