"""The lab, and nodes in it on each VMM."""

import os

import pytest

from harness import Lab, LabNode

firecracker = pytest.param(
    "firecracker",
    marks=pytest.mark.skipif(
        not os.environ.get("AENV_FIRECRACKER"),
        reason="FIRECRACKER WAS NOT TESTED: AENV_FIRECRACKER does not name its binary",
    ),
)


@pytest.fixture(scope="session", params=["qemu", firecracker])
def vmm(request):
    return request.param


@pytest.fixture(scope="session")
def shared_node(vmm, tmp_path_factory):
    """Booting the lab and then `base` is slow, so tests share both. `.lab` is the lab."""
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        # Filling a pool would take the lab's only processor from the test.
        node = LabNode(lab, vmm, config="pool.enabled = false")
        node.start()
        yield node
