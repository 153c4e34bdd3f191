"""Saved guests on hosts with other processors, with and without a CPU template."""

import json

import pytest
from e2b import Sandbox

from harness import Lab, LabNode
from harness.witness import LIFETIME

#: Hides `adx`, which is bit 19.
MODIFIER = {"register": "ebx", "bitmap": "0b0" + "x" * 19}
LEAF = {"leaf": "0x7", "subleaf": "0x0", "flags": 1, "modifiers": [MODIFIER]}


@pytest.mark.full
def test_a_guest_needs_its_features_and_with_a_cpu_template_not_its_model(vmm, tmp_path):
    def reboot(processor):
        node.stop()
        lab.cut_power()
        lab.processor = processor
        lab.boot()
        node.start()

    with Lab(tmp_path) as lab:
        (lab.root / "lab/cpu.json").write_text(json.dumps({"cpuid_modifiers": [LEAF]}))
        has_template = vmm == "firecracker"
        template = "firecracker.cpu_template = '/lab/cpu.json'" * has_template
        node = LabNode(lab, vmm, config=f"pool.enabled = false\n{template}")
        node.start()
        node.use()
        sandbox = Sandbox.create(timeout=LIFETIME)
        flags = sandbox.commands.run("tee /dev/shm/word </proc/cpuinfo").stdout
        assert ("bmi2" in flags.split(), "adx" in flags.split()) == (True, not has_template)
        sandbox.pause()

        if has_template:
            reboot("EPYC,model=49,-adx")
            sandbox.connect(request_timeout=600)
            assert sandbox.commands.run("cat /dev/shm/word").stdout == flags
        else:
            reboot("EPYC,-adx")
            reply = node.request("POST", f"/sandboxes/{sandbox.sandbox_id}/connect", {"timeout": 9})
            assert (reply.status, "gives guests no adx" in reply.json()["message"]) == (409, True)
            assert node.state(sandbox.sandbox_id) == "paused"
