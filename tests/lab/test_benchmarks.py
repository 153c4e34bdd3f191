"""The benchmarks' own ways with a VMM work on KVM and ublk. What they measure is not judged."""

import json

import pytest

from benches.lab import rows_in_lab


# Between them, they restore a bare VMM, save its guest and let it go on.
@pytest.mark.full
@pytest.mark.parametrize("name", ["resume_cold", "snapshot_64m"])
def test_rows_run_unchanged_beside_the_bare_vmm(vmm, name, tmp_path):
    output = rows_in_lab(tmp_path, name, firecracker=vmm == "firecracker", quick=True)
    row = json.loads(output.splitlines()[-1])
    assert (row["name"], row["ours"] > 0, row["baseline"] > 0) == (name, True, True)
    assert "fsyncs" in row["note"]
    assert f"vmm={vmm} accelerator=kvm disks=ublk" in output
