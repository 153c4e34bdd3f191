"""The kernel's modules on KVM and ublk."""

from e2b import Sandbox


def test_modules_load_in_a_restored_guest_and_in_its_fork(node):
    sandbox = Sandbox.create(timeout=900)
    load = "ip link add {0}0 type {0} && grep -o '^{0} ' /proc/modules"
    assert sandbox.commands.run(load.format("dummy"), user="root", timeout=0).stdout == "dummy \n"
    (child,) = sandbox.fork(timeout=900)
    assert child.commands.run(load.format("ifb"), user="root", timeout=0).stdout == "ifb \n"
