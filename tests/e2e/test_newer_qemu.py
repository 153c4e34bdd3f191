"""What one QEMU has saved goes on in a much newer one, and what cannot is never lost."""

import os
import shutil
from pathlib import Path

import pytest
from e2b import Sandbox, Template, wait_for_file

from harness import wait_until
from harness.images import output
from harness.memory import Hog, events, limit_vmms
from harness.paths import newer_qemu
from harness.witness import LIFETIME, Witness, make_template


class Qemu:
    """A prefix whose QEMU is replaced as a package manager does it."""

    def __init__(self, prefix):
        self.older = Path(shutil.which("qemu-system-x86_64"))
        self.program = prefix / "bin" / self.older.name
        self.program.parent.mkdir()
        for name in ("lib", "share"):
            (prefix / name).symlink_to(f"/usr/{name}")
        self.env = {"PATH": f"{self.program.parent}:{os.environ['PATH']}"}
        self.install(self.older)

    def install(self, program):
        shutil.copy(program, self.program.with_suffix(".new")).rename(self.program)

    def runs(self, node, sandbox_id):
        return self.program.samefile(f"/proc/{node.vm_pid(sandbox_id)}/exe")


@pytest.fixture
def qemu(tmp_path):
    qemu = Qemu(tmp_path)
    yield qemu
    qemu.program.unlink()


def paused_witness(node):
    make_template(node)
    witness = Witness.create(node)
    witness.write()
    Sandbox.pause(witness.sandbox_id)
    return witness


def goes_on(node, qemu, witness):
    Sandbox.connect(witness.sandbox_id, timeout=LIFETIME)
    witness.check()
    assert qemu.runs(node, witness.sandbox_id)
    witness.write()
    Sandbox.pause(witness.sandbox_id)
    Sandbox.connect(witness.sandbox_id, timeout=LIFETIME)
    witness.check()
    Witness.create(node).check()


def refusal(reply):
    assert (reply.status, reply.json()["error_code"]) == (409, "sandbox_no_compatible_node"), reply
    return reply.json()["message"]


def resume(node, sandbox_id):
    return node.request("POST", f"/sandboxes/{sandbox_id}/connect", {"timeout": LIFETIME})


def create(node, template):
    return node.request("POST", "/v2/sandboxes", {"templateID": template})


def build_app():
    """Returns the boot that its memory is from."""
    start = "echo started >>starts; date +%N >/dev/shm/up"
    template = Template().from_template("base").set_start_cmd(start, wait_for_file("/dev/shm/up"))
    Template.build(template, "app", memory_mb=256)
    return boot_of_app()


def boot_of_app():
    sandbox = Sandbox.create("app", request_timeout=600)
    assert output(sandbox, "cat starts") == "started"
    boot = output(sandbox, "cat /dev/shm/up")
    sandbox.kill()
    return boot


def test_paused_and_sleeping_guests_and_snapshots_go_on_after_an_upgrade(new_node, qemu):
    # Standbys would not fit in the limit that puts a guest to sleep.
    node = new_node(env=qemu.env, config="pool.enabled = false")
    witness = paused_witness(node)
    hog = Hog(sleeper := Sandbox.create(timeout=LIFETIME), 8)
    hog.await_filled()
    limit_vmms(node, 150)
    wait_until(lambda: events(node, sleeper, "slept"), "it is asleep")

    qemu.install(newer_qemu())
    limit_vmms(node, 4096)
    hog.check()
    assert qemu.runs(node, sleeper.sandbox_id)
    goes_on(node, qemu, witness)
    # QEMU 11 refuses what this one warns of.
    assert not [it for it in node.home.glob("vms/*/vmm.log") if "deprecated" in it.read_text()]

    Sandbox.pause(witness.sandbox_id)
    qemu.install(qemu.older)
    refused = refusal(resume(node, witness.sandbox_id))
    assert "saved by qemu-emulated-modules-prebooted-balloon 10." in refused
    qemu.install(newer_qemu())
    Sandbox.connect(witness.sandbox_id, timeout=LIFETIME)
    witness.check()


def test_a_template_whose_memory_cannot_run_is_booted_and_a_snapshot_is_refused(new_node, qemu):
    qemu.install(newer_qemu())
    node = new_node(env=qemu.env)
    built = build_app()
    Sandbox.create().create_snapshot(name="taken")

    qemu.install(qemu.older)
    assert built != boot_of_app() == boot_of_app()
    assert "running processes would be lost" in refusal(create(node, "taken"))
    qemu.install(newer_qemu())
    assert boot_of_app() == built


@pytest.mark.full
def test_a_state_that_the_newer_qemu_cannot_load_costs_no_sandbox_and_no_create(new_node, qemu):
    node = new_node(env=qemu.env, config="[snapshot]\npack = false\n")
    built, witness = build_app(), paused_witness(node)
    qemu.install(newer_qemu())
    assert boot_of_app() == built

    # As if a release had dropped a device. The node has to forget that `app` has run.
    node.stop()
    states = {it: it.read_bytes() for it in node.home.glob("layers/*.vmstate")}
    for path, state in states.items():
        path.write_bytes(state.replace(b"cpu_common", b"cpu_gone__"))
    node.start()
    assert boot_of_app() != built
    assert "failed to restore it" in refusal(create(node, "witness"))
    assert "failed to restore it" in refusal(resume(node, witness.sandbox_id))

    for path in filter(Path.exists, states):
        path.write_bytes(states[path])
    goes_on(node, qemu, witness)


@pytest.mark.full
def test_what_the_release_saved_goes_on_in_the_newer_qemu(new_node, qemu, released):
    with released():
        node = new_node(env=qemu.env)
        witness = paused_witness(node)
        node.stop()
    qemu.install(newer_qemu())
    node.start()
    goes_on(node, qemu, witness)
